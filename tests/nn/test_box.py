import copy

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaconv.nn import BoxConv2d

EDGES = ("x_min", "x_max", "y_min", "y_max")


def with_pixels(pixels, *sizes, **options):
    layer = BoxConv2d(1, len(pixels), *sizes, **options)
    stored = torch.tensor(pixels, dtype=torch.float64) / torch.tensor(
        layer.scale
    ).repeat_interleave(2)
    layer.load_state_dict(dict(zip(EDGES, stored.T.unsqueeze(1), strict=True)))
    return layer


@given(
    reach=st.lists(st.tuples(*[st.floats(-3, 3)] * 4), min_size=1, max_size=20),
    size=st.integers(1, 1024),
    factor=st.sampled_from([0.51, 0.86, 8]),
    exact=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_boxes_are_valid_and_clipping_is_idempotent(reach, size, factor, exact, dtype):
    pixels = (np.array(reach) * size).tolist()
    layer = with_pixels(pixels, size, size, factor, exact=exact, dtype=dtype)
    boxes = layer.boxes()
    assert (boxes[..., 1::2] - boxes[..., ::2] > (0 if exact else 1)).all()
    assert ((boxes + 1).abs() <= size + 0.501).all()
    layer.clip_boxes()
    torch.testing.assert_close(layer.boxes(), boxes)
    once = copy.deepcopy(layer.state_dict())
    layer.clip_boxes()
    torch.testing.assert_close(layer.state_dict(), once, rtol=0, atol=0)


@given(edges=st.tuples(*[st.integers(-48, 48)] * 4), exact=st.booleans())
def test_a_box_is_clipped_alike_beside_an_invalid_one(edges, exact):
    box = [edge / 4 for edge in edges]
    alone = with_pixels([box], 8, 10, exact=exact)
    beside = with_pixels([box, (3, -3, 50, 90)], 8, 10, exact=exact)
    assert torch.equal(alone.boxes()[0, 0], beside.boxes()[0, 0])


def test_calls_and_modes_write_nothing():
    layer = with_pixels([(3, -3, 50, 90)], 8, 8)
    before = copy.deepcopy(layer.state_dict())
    input = torch.randn(1, 1, 9, 9)
    assert torch.equal(layer(input), layer.eval()(input))
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_rounding_switched_on_late_leaves_no_empty_box():
    layer = with_pixels([(0.3, 0.4, 0.3, 0.4)], 8, 8).eval()
    layer.exact = False
    torch.testing.assert_close(layer(torch.ones(1, 1, 5, 5))[0, 0, 2, 2], torch.tensor(1.0))


def test_edges_outside_the_valid_range_find_their_way_back():
    target = torch.tensor([-2.0, 1, -1, 3])
    layer = with_pixels([(-30, 30, 4, -4)], 8, 8, 1)
    optimizer = torch.optim.SGD(layer.parameters(), 2e-3)
    for _ in range(100):
        optimizer.zero_grad()
        (layer.boxes() - target).square().sum().backward()
        optimizer.step()
    torch.testing.assert_close(layer.boxes()[0, 0], target, rtol=0, atol=1e-3)


def test_loading_keeps_the_size_in_pixels():
    source, target = BoxConv2d(2, 3, 16, 20, 0.86), BoxConv2d(2, 3, 64, 32)
    state = source.state_dict()
    target.load_state_dict(state)
    torch.testing.assert_close(target.boxes(), source.boxes())
    assert torch.equal(state["x_min"], source.x_min)
    assert "pixels_per_unit" in state


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_equal_scale_loads_exactly_even_if_rounded(dtype):
    state = {key: t.to(dtype) for key, t in BoxConv2d(2, 3, 64, 100, 0.86).state_dict().items()}
    target = BoxConv2d(2, 3, 64, 100, 0.86)
    target.load_state_dict(state)
    assert torch.equal(target.y_max, state["y_max"].float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_leave_the_boxes_alone(dtype):
    layer = BoxConv2d(2, 3, 512, 1024)
    boxes = layer.boxes()
    assert torch.equal(torch.nn.Sequential(layer).to(dtype)[0].boxes(), boxes)
    assert layer(torch.randn(1, 2, 4, 4, dtype=dtype)).dtype == dtype
    assert BoxConv2d(1, 1, 4, 4, dtype=dtype).x_min.dtype == torch.float32


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 28])
def test_initial_boxes_are_seeded_and_valid(size):
    torch.manual_seed(1)
    layer = BoxConv2d(8, 8, size, size)
    torch.manual_seed(1)
    assert torch.equal(BoxConv2d(8, 8, size, size).boxes(), layer.boxes())
    assert torch.equal(torch.stack(layer.get_actual_parameters(), -1), layer.boxes())
    assert size < 5 or layer.boxes().abs().max() <= 0.625 * size - 1.5


def test_stride_samples_the_dense_output():
    dense, strided = BoxConv2d(2, 2, 8, 8), BoxConv2d(2, 2, 8, 8, stride_h=2, stride_w=3)
    strided.load_state_dict(dense.state_dict())
    input = torch.randn(1, 2, 7, 8)
    torch.testing.assert_close(strided(input), dense(input)[..., ::2, ::3])


def test_draw_boxes_outlines_each_box():
    layer = with_pixels([(-4, 1, 2, 3)], 8, 8, 1)
    picture = layer.draw_boxes(resolution=(160, 320))
    assert (picture.shape, picture.dtype) == ((160, 320, 3), np.uint8)
    rows, columns = np.nonzero(np.ptp(picture, axis=2))
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (40, 100, 200, 240)
    assert not picture[60, 220].any()
    assert layer.draw_boxes(0, (160, 320), torch.tensor([0.5]))[40, 220].max() == 127
    with pytest.raises(ValueError, match="one per box"):
        layer.draw_boxes(weights=torch.ones(2))
