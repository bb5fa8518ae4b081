"""Scattered gradients under `torch.use_deterministic_algorithms(True)`."""

import pytest
import torch
from torch.testing import assert_close

from tests import calls

pytestmark = pytest.mark.usefixtures("deterministic")

SCATTERING = [
    (calls.deform_conv, {"kernel": (1, 2), "offset_groups": 1}),
    (calls.deform_aggregate, {"kernel": (1, 2)}),
    (calls.roi_pool, {}),
    (calls.psroi_pool, {}),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("build", "arguments"), SCATTERING)
def test_matches_the_reference(device, build, arguments, dtype):
    calls.assert_matches_reference(build(batch=1, **arguments).to(device, dtype))


def test_the_order_of_the_terms_changes_no_bit(device):
    call = calls.roi_pool(batch=1, samples=2, offset=False, count=20).to(device)
    grad_output = torch.randn_like(call())
    flipped = call.having(rois=call.tensors["rois"].flip(0)).results(grad_output.flip(0))
    assert torch.equal(call.results(grad_output)["input"], flipped["input"])


@pytest.mark.parametrize("value", [torch.nan, 1e30])
def test_a_bad_term_harms_no_other_element(device, value):
    call = calls.deform_aggregate(batch=1, kernel=(1, 1), padding=0).to(device)
    call.tensors["offset"].fill_(0.5)
    grad_output = torch.randn_like(call()) * 1e-20
    clean = call.results(grad_output)["input"]
    grad_output[0, 2, 3, 1] = value
    found = call.results(grad_output)["input"]
    expected = clean.clone()
    expected[0, 2:4, 3:5, 1] = value * call.tensors["mask"][0, 2, 3, 0] / 4
    assert_close(found, expected, rtol=1e-6, atol=0, equal_nan=True)
