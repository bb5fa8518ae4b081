"""Deformable convolution and the DCNv3/v4 core."""

import pytest
import torch
import torchvision
from torch.nn.functional import conv2d
from torch.testing import assert_close

from adaconv.functional import deform_conv2d
from tests import calls
from tests.calls import Call


def convolving(maps, dy, dx):
    """Sample `(H, W)` maps once for each pixel; `dy` and `dx` broadcast to that size."""
    offset = torch.stack([shift.expand_as(maps) for shift in (dy, dx)])[None]
    tensors = {"input": maps[None, None], "offset": offset, "weight": maps.new_ones(1, 1, 1, 1)}
    return Call("deform_conv2d", tensors, {})


def aggregating(maps, dy, dx):
    input = maps[None, ..., None]
    offset = torch.stack([shift.expand_as(maps) for shift in (dx, dy)], -1)[None]
    tensors = {"input": input, "offset": offset, "mask": torch.ones_like(input)}
    return Call("deform_aggregate2d", tensors, {"kernel_size": 1})


both_samplers = pytest.mark.parametrize("sampling", [convolving, aggregating])
both_builders = pytest.mark.parametrize("build", [calls.deform_conv, calls.deform_aggregate])


@both_samplers
def test_borders_fade_to_zero_and_slopes_are_right_handed(backend, sampling):
    maps = torch.tensor([[10.0], [20], [50]], device=backend.device).expand(3, 8)
    dy = maps.new_tensor([-1.5, -1, -0.5, 0, 1, 2, 2.5, 3])
    call = sampling(maps, dy, torch.zeros_like(dy))
    results = call.results(torch.ones_like(call.tensors["input"]))
    slopes = results["offset"][0, 0, 0] if sampling is convolving else results["offset"][0, 0, :, 1]
    assert results["output"].flatten()[:8].tolist() == [0, 0, 5, 10, 20, 50, 25, 0]
    assert slopes.tolist() == [0, 10, 10, 10, 30, -50, -50, 0]


@both_samplers
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_keep_a_small_offset_on_a_wide_map(backend, sampling, dtype):
    maps = torch.tensor([0, 1], device=backend.device, dtype=dtype).repeat(1, 320)
    output = sampling(maps, maps.new_tensor(0), maps.new_tensor(0.25))()
    assert output.flatten()[-4:].tolist() == [0.25, 0.75, 0.25, 0.75]


@both_samplers
@pytest.mark.parametrize("far", [1e6, 2.0**31, 2.0**32, 3e38, torch.inf])
def test_an_enormous_offset_is_outside_the_map(backend, sampling, far):
    maps = torch.randn(3, 6, device=backend.device)
    dy, dx = maps.new_tensor([[far, -far, 0.5, 0.5, far, -far], [0.5, 0.5, far, -far, far, far]])
    assert not any(result.any() for result in sampling(maps, dy, dx).results().values())


@both_builders
@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_offset_spoils_only_the_outputs_that_use_it(backend, build, axis):
    call = build().to(backend.device)
    expected, offset = call(), call.tensors["offset"]
    if build is calls.deform_conv:
        offset[1, 20 + axis, 2, 3] = expected[1, :, 2, 3] = torch.nan
    else:
        offset[1, 2, 3, 20 + axis] = expected[1, 2, 3, 4:] = torch.nan
    results = call.results()
    assert_close(results["output"], expected, equal_nan=True)
    assert results["input"][0].isfinite().all()


@both_samplers
def test_samples_off_the_map_do_not_read_a_nan_pixel(backend, sampling):
    maps = torch.full((3, 4), torch.nan, device=backend.device)
    shifts = maps.new_tensor([[9, -9, 0.5, 0.5], [0.5, 0.5, 9, -9]])
    assert not any(result.any() for result in sampling(maps, *shifts).results().values())


@pytest.mark.parametrize("size", [(6, 7), (1, 2)], ids=["ordinary", "smaller than the kernel"])
def test_zero_offsets_give_a_plain_convolution(backend, size):
    window = {"kernel": (3, 2), "stride": (2, 1), "padding": (2, 1), "dilation": (1, 2)}
    call = calls.deform_conv(size=size, groups=2, mask=False, **window).to(backend.device)
    input, offset, weight, bias, _ = call.tensors.values()
    expected = conv2d(input, weight, bias, groups=2, **call.options)
    assert_close(call.having(offset=torch.zeros_like(offset))(), expected)


@pytest.mark.parametrize("mask", [False, True])
def test_agrees_with_torchvision(backend, mask):
    window = {"kernel": (2, 3), "stride": (2, 1), "padding": (1, 2), "dilation": (1, 2)}
    call = calls.deform_conv(channels=12, groups=3, mask=mask, **window)
    call = call.to(backend.device, torch.float64)
    expected = call.results(function=torchvision.ops.deform_conv2d)
    assert_close(call.results(), expected, rtol=1e-12, atol=1e-12)


def test_aggregation_is_a_depthwise_sum_with_both_orders_reversed(backend):
    call = calls.deform_aggregate(kernel=(2, 3), stride=(1, 2)).to(backend.device)
    input, offset, mask = (each.movedim(3, 1) for each in call.tensors.values())
    offset = offset.unflatten(1, (2, 3, 2, 2)).transpose(2, 3).flip(4).flatten(1, 4)
    mask = mask.unflatten(1, (2, 3, 2)).transpose(2, 3).flatten(1, 3)
    expected = deform_conv2d(input, offset, input.new_ones(8, 1, 2, 3), None, (1, 2), 1, 1, mask)
    assert_close(call().movedim(3, 1), expected)
