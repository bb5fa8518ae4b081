"""Outputs and gradients that the original implementations gave."""

import pytest
import torch

from tests.calls import Call
from tests.support import load_vector, vector_names

FUNCTIONS = {
    "deform_conv": "deform_conv2d",
    "deform_roi_pool": "deform_roi_pool",
    "deform_psroi_pool": "deform_psroi_pool",
    "dcnv3": "deform_aggregate2d",
}
VECTORS = [(family, name) for family in FUNCTIONS for name in vector_names(family)]


def _options(family, config):
    if family != "dcnv3":
        return {key: value for key, value in config.items() if key != "no_trans"}
    names = {"kernel_size": "kernel", "stride": "stride", "padding": "pad", "dilation": "dilation"}
    pairs = {ours: (config[f"{name}_h"], config[f"{name}_w"]) for ours, name in names.items()}
    return pairs | {"groups": config["group"], "offset_scale": config["offset_scale"]}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-5)])
@pytest.mark.parametrize(("family", "name"), VECTORS)
def test_vector(backend, family, name, dtype, tolerance):
    if backend.interpreted and dtype == torch.float64:
        pytest.skip("the interpreter is slow, and float32 runs the same code")
    stored, config = load_vector(family, name, backend.device)
    arguments = ("input", "rois", "offset", "weight", "bias", "mask")
    tensors = {"offset": None} | {key: stored[key] for key in arguments if key in stored}
    call = Call(FUNCTIONS[family], tensors, _options(family, config)).to(dtype=dtype)

    results = call.results(stored["grad_output"])

    found = {key if key == "output" else f"grad.{key}": value for key, value in results.items()}
    expected = {k: v.to(dtype) for k, v in stored.items() if k.startswith(("output", "grad."))}
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
