"""The paths that need more than one tile, at sizes that the interpreter can afford."""

import pytest
import torch
from torch.testing import assert_close

import adaconv
from tests import calls

POINTWISE = {"batch": 1, "size": (2, 3), "kernel": (1, 1), "padding": 0}
CASES = {
    "runs": (calls.involution, {"size": (9, 25), "groups": 1, "kernel": (3, 1), "stride": (2, 1)}),
    "chunks": (calls.involution, {**POINTWISE, "groups": 2, "width": 36}),
    "stride 3": (calls.involution, {"batch": 1, "groups": 1, "kernel": (2, 1), "stride": 3}),
    "output blocks": (calls.deform_conv, {**POINTWISE, "channels": 8, "outputs": 70}),
    "split sum": (calls.deform_conv, {**POINTWISE, "channels": 80, "offset_groups": 1}),
    "units": (calls.deform_conv, {**POINTWISE, "channels": 64, "offset_groups": 8}),
    "crossed groups": (calls.deform_conv, {**POINTWISE, "channels": 12, "groups": 3}),
    "positions": (calls.deform_conv, {**POINTWISE, "batch": 3, "size": (5, 7)}),
    "patches": (calls.deform_aggregate, {**POINTWISE, "batch": 3, "size": (5, 7), "width": 12}),
    "channel blocks": (calls.roi_pool, {"channels": 68, "samples": 1, "count": 3}),
    "shared parts": (calls.psroi_pool, {"bins": 3, "parts": 2, "samples": 1, "width": 3}),
    "unused parts": (calls.psroi_pool, {"bins": 2, "parts": 3, "samples": 1}),
}


@pytest.mark.parametrize("layout", ["contiguous", "channels_last"])
@pytest.mark.parametrize(("build", "arguments"), CASES.values(), ids=CASES)
def test_matches_the_reference(device, build, arguments, layout):
    call = build(**arguments).to(device)
    call = call.having(**{k: calls.lay_out(each, layout) for k, each in call.present.items()})
    calls.assert_matches_reference(call, layout)


@pytest.mark.parametrize(("size", "stride"), [((150, 3), 1), ((2, 101), (1, 3))])
def test_boxes_of_many_blocks(device, size, stride):
    calls.assert_matches_reference(calls.box(1, size, 6, 4, stride=stride).to(device))


def test_boxes_in_the_programs_of_a_gpu(device, monkeypatch):
    monkeypatch.setattr("adaconv.ops.box.gpu.INTERPRETED", False)
    calls.assert_matches_reference(calls.box(1, (40, 7), 1, 1).to(device))


@pytest.mark.parametrize("value", [torch.nan, 1e12])
def test_a_bad_pixel_stays_within_boxes_of_every_length(device, value):
    input = torch.randn(1, 1, 128, 1, device=device) + 100
    input[0, 0, 61] = value
    boxes = input.new_tensor([[[-length // 3, length / 2, 0, 0] for length in range(80)]])
    call = calls.Call("box_conv2d", {"input": input, "boxes": boxes}, {})
    with adaconv.backend("reference"):
        expected = call.to(dtype=torch.float64)()
    assert_close(call().double(), expected, rtol=1e-6, atol=0, equal_nan=True)


@pytest.mark.parametrize("index", [-1, 2, 0.5, 1e20, torch.nan])
def test_an_unchecked_batch_index_gives_nan(device, monkeypatch, index):
    call = calls.roi_pool(samples=1).to(device)
    expected = call()
    # As during the capture of a CUDA graph.
    monkeypatch.setattr("adaconv.ops.roi.function._operator.validate_values", None)
    call.tensors["rois"][1, 0], expected[1] = index, torch.nan
    results = call.results()
    assert_close(results["output"], expected, equal_nan=True)
    assert results["input"].isfinite().all()
