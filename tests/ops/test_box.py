import pytest
import torch
from torch.nn.functional import avg_pool2d, conv2d
from torch.testing import assert_close

from adaconv.functional import box_conv2d
from tests import calls
from tests.calls import Call


def one_box(input, *edges, **options):
    boxes = input.new_tensor(edges).expand(input.shape[1], 1, 4)
    return Call("box_conv2d", {"input": input, "boxes": boxes}, options)


@pytest.fixture
def column(backend):
    return torch.tensor([1.0, 10, 100, 1000], device=backend.device).view(1, 1, 4, 1)


def test_whole_pixel_boxes(backend):
    input = torch.randn(2, 3, 5, 7, device=backend.device)
    assert_close(one_box(input, 0, 0, 0, 0)(), input)
    assert_close(one_box(input, -1, 1, -1, 1)(), avg_pool2d(input, 3, 1, 1))


def test_x_is_the_row_axis_and_edges_cover_parts_of_pixels(column):
    expected = column.new_tensor([3.5, 35.5, 355, 1050])
    assert_close(one_box(column, -0.5, 0.25, 0, 0, normalize=False)().flatten(), expected)
    assert_close(one_box(column, -0.5, 0.25, 0, 0)().flatten(), expected / 1.75)
    assert_close(one_box(column.mT, 0, 0, -0.5, 0.25, normalize=False)().flatten(), expected)


def test_the_slope_at_a_whole_pixel_is_that_of_the_line_outside(column):
    at_second_row = column.new_tensor([0, 1, 0, 0]).view_as(column)
    results = one_box(column, 0, 0, 0, 0, normalize=False).results(at_second_row)
    assert_close(results["boxes"].flatten(), column.new_tensor([-1, 100, 0, 0]))


def test_inexact_boxes_shrink_and_pass_the_gradient_straight_through(backend):
    input = torch.randn(1, 2, 5, 7, device=backend.device)
    shrunk = one_box(input, -1.7, 0.9, 0.2, 2.5, exact=False)
    assert_close(shrunk.results(), one_box(input, -1, 0, 1, 2).results())


def test_each_channel_keeps_its_boxes_together(backend):
    input, boxes = calls.box().to(backend.device).tensors.values()
    assert_close(box_conv2d(input, boxes)[:, 2 * 2 + 1], box_conv2d(input, boxes[:, 1:])[:, 2])


@pytest.mark.parametrize("stride", [(2, 2), (3, 1), (9, 9)])
def test_a_stride_samples_the_full_output(backend, stride):
    call = calls.box().to(backend.device)
    assert_close(call.having(stride=stride)(), call()[..., :: stride[0], :: stride[1]])


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    "edges",
    [(9, 12, 0, 1), (0, 1, -1e9, -9), (2, -2, 0, 1), (2, -2, 2, -2), (1, 0, 0, 0)],
    ids=["below", "far left", "inverted", "inverted twice", "no height"],
)
def test_a_box_that_covers_no_pixel_gives_zero(column, edges, exact):
    results = one_box(column, *edges, exact=exact).results()
    assert not any(result.any() for result in results.values())


@pytest.mark.parametrize("far", [1e6, 2.0**31, 3e38, torch.inf])
def test_an_enormous_box_sums_the_image(column, far):
    results = one_box(column, -far, far, -far, far, normalize=False).results()
    assert_close(results["output"], torch.full_like(column, 1111))
    assert not results["boxes"].any()
    means = one_box(column, -far, far, -far, far).results()
    assert all(result.abs().max() < 1e-6 for result in means.values())


@pytest.mark.parametrize("edge", range(4))
def test_a_nan_edge_spoils_only_its_channel(backend, edge):
    call = calls.box().to(backend.device)
    expected = call()
    expected[:, 3] = call.tensors["boxes"][1, 1, edge] = torch.nan
    assert_close(call.results()["output"], expected, equal_nan=True)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e12])
@pytest.mark.parametrize(("pixel", "count"), [(0, 4), (12, 9)])
def test_a_bad_pixel_changes_only_the_boxes_that_cover_it(backend, value, pixel, count):
    input = torch.randn(1, 1, 24, 24, device=backend.device)
    clean = avg_pool2d(input, 3, 1, 1)
    input[0, 0, pixel, pixel] = value
    output = one_box(input, -1, 1, -1, 1)()
    changed = ~torch.isclose(output, clean, atol=1e-5)
    assert changed.sum() == count
    direct = avg_pool2d(input, 3, 1, 1)
    assert torch.equal(output.isfinite(), direct.isfinite())
    assert_close(output[direct.isfinite()], direct[direct.isfinite()])


def _direct_sum(input, edges):
    """A box within 3x3 pixels, as a convolution."""
    top, bottom, left, right = edges
    one = torch.ones_like(top)
    weights = torch.stack([-top, one, bottom]).outer(torch.stack([-left, one, right]))
    return conv2d(input, (weights / weights.sum())[None, None], padding=1)


def test_as_accurate_as_a_direct_sum_on_a_large_bright_image(backend):
    # The reference's matrices grow with the square of the side.
    side = 48 if backend.interpreted else 512 if backend.name == "reference" else 2048
    input = torch.randn(1, 1, side, side, device=backend.device) + 100
    call = one_box(input, -0.75, 0.5, -0.25, 0.625)
    grad_output = calls.upstream(input) + 100

    def direct(dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in call.tensors.values()]
        output = _direct_sum(leaves[0], leaves[1].flatten())
        [grad_input] = torch.autograd.grad(output, leaves[0], grad_output.to(dtype), True)
        [grad_boxes] = torch.autograd.grad(output, leaves[1], calls.upstream(output))
        return output.detach(), grad_input, grad_boxes

    bright = call.results(grad_output, ["input"])
    found = bright["output"], bright["input"], call.results(wanted=["boxes"])["boxes"]
    for ours, plain, exact in zip(found, direct(torch.float32), direct(torch.float64), strict=True):
        assert (ours - exact).abs().max() <= 4 * (plain - exact).abs().max()
