"""Both RoI pooling operators."""

import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import roi_align

from adaconv.functional import deform_psroi_pool, deform_roi_pool
from tests import calls

both = pytest.mark.parametrize("build", [calls.roi_pool, calls.psroi_pool])


@pytest.fixture
def ramp(backend):
    """The value at row y and column x is 100 * y + x."""
    steps = torch.arange(12.0, device=backend.device)
    return (100 * steps.unsqueeze(1) + steps)[None, None]


@pytest.mark.parametrize("samples", [0, 2])
def test_without_offsets_it_is_roi_align(backend, samples):
    call = calls.roi_pool(samples=samples, offset=False).to(backend.device, torch.float64)

    def rigid(input, rois, offset, **options):
        return roi_align(input, rois, aligned=True, **options)

    assert_close(call.results(), call.results(function=rigid), rtol=1e-12, atol=1e-12)


def test_offsets_are_x_then_y_in_units_of_the_roi(ramp):
    rois, offset = ramp.new_tensor([[0, 2, 3, 6, 5]]), ramp.new_tensor([1, 2]).view(1, 2, 1, 1)
    # The centre (3.5, 3.5) moves by a quarter of the width 4, and half of the height 2.
    assert_close(deform_roi_pool(ramp, rois, offset, 1, gamma=0.25).item(), 454.5)


def test_position_sensitive_corners_round_away_from_zero(ramp):
    rois = ramp.new_tensor([[0, 2.5, 4.5, 8, 8]])
    # The only sample is the corner (3, 5), less half a pixel.
    assert_close(deform_psroi_pool(ramp, rois, None, 1.0, 1, 1, 1).item(), 452.5)


def test_dropped_samples_count_only_in_the_aligned_mean(ramp):
    ones, rois = torch.ones_like(ramp), ramp.new_tensor([[0, -8, 2, 8, 6]])
    assert_close(deform_roi_pool(ones, rois, None, 1, sampling_ratio=2).item(), 0.5)
    assert_close(deform_psroi_pool(ones, rois, None, 1.0, 1, 1, 1, sample_per_part=2).item(), 1.0)


def test_each_bin_reads_its_own_score_map(ramp):
    maps = torch.arange(8.0).to(ramp).view(1, 8, 1, 1).expand(-1, -1, 5, 5)
    output = deform_psroi_pool(maps, ramp.new_tensor([[0, 0, 0, 3, 3]]), None, 1.0, 2, 2, 2)
    assert_close(output.flatten(), maps[0, :, 0, 0])


def test_each_of_22_bins_finds_its_own_offset(backend):
    if backend.interpreted:
        pytest.skip("needs compiled kernels")
    # Dividing in floating point first picks a wrong cell at this size.
    call = calls.psroi_pool(batch=1, bins=22, parts=22, count=1)
    calls.assert_matches_reference(call.to(backend.device))


@both
def test_no_rois_give_an_empty_result_and_zero_gradients(backend, build):
    results = build(count=0).to(backend.device).results()
    assert results["output"].shape[0] == results["offset"].shape[0] == 0
    assert not results["input"].any()


@both
@pytest.mark.parametrize("index", [-1, 2, 0.5, 1e20, torch.nan])
def test_a_bad_batch_index_is_an_error(backend, build, index):
    call = build().to(backend.device)
    call.tensors["rois"][3, 0] = index
    with pytest.raises(ValueError, match=r"rois\[3\] has batch index .* \[0, 2\)"):
        call()


@both
@pytest.mark.parametrize("axis", [0, 1])
def test_a_nan_offset_spoils_only_its_bin(backend, build, axis):
    call = build().to(backend.device)
    expected = call()
    channels = slice(None) if build is calls.roi_pool else slice(1)
    call.tensors["offset"][2, axis, 1, 0] = expected[2, channels, 1, 0] = torch.nan
    assert_close(call.results()["output"], expected, equal_nan=True)


@both
@pytest.mark.parametrize("corner", [1, 2, 3, 4])
def test_a_nan_corner_spoils_only_its_roi(backend, build, corner):
    call = build().to(backend.device)
    expected = call()
    call.tensors["rois"][2, corner] = expected[2] = torch.nan
    assert_close(call.results()["output"], expected, equal_nan=True)


@both
@pytest.mark.parametrize("far", [1e9, -3e38, torch.inf, -torch.inf])
def test_an_enormous_offset_is_outside_the_map(backend, build, far):
    call = build(batch=1).to(backend.device)
    call.tensors["offset"][0, 0::2] = call.tensors["offset"][1, 1::2] = far
    assert not any(result.any() for result in call.results().values())


@pytest.mark.parametrize("side", [1e3, 1e6, 1e12, torch.inf])
def test_an_enormous_roi_visits_only_the_map(ramp, side):
    ones, rois = torch.ones_like(ramp).double(), ramp.new_tensor([[0, 0, 0, side, side]]).double()
    # Of one sample for each pixel of the RoI, 13 a side are within a pixel of the map.
    assert_close(
        deform_roi_pool(ones, rois, None, 1).item(), (13 / side) ** 2, rtol=1e-9, atol=1e-25
    )


def test_an_inverted_roi_is_empty_unless_the_sample_count_is_fixed(ramp):
    rois = ramp.new_tensor([[0, 6, 5, 2, 3], [0, 4, 4, 4, 4]])
    assert not deform_roi_pool(ramp, rois, None, 1).any()
    pooled = deform_roi_pool(ramp, rois, None, 1, sampling_ratio=2)
    assert_close(pooled.flatten(), ramp.new_tensor([353.5, 353.5]))


@pytest.mark.parametrize("scale", [torch.inf, torch.nan, 1e38, -1e38])
def test_a_wild_scale_stays_in_bounds(scale):
    rois = torch.tensor([[0.0, 0, 0, 9, 9]])
    output = deform_roi_pool(torch.ones(1, 4, 40, 300), rois, None, 2, scale)
    assert not output.nan_to_num(0).any()
