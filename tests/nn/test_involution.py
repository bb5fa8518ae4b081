import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaconv.nn import Involution2d


@given(
    size=st.tuples(st.integers(1, 9), st.integers(1, 9)),
    stride=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    dilation=st.integers(1, 2),
)
def test_ragged_blocks_average_only_their_own_pixels(size, stride, dilation):
    layer = Involution2d(16, 3, stride, dilation=dilation).eval()
    dense = Involution2d(16, 3).eval()
    dense.load_state_dict(layer.state_dict())
    input = torch.randn(1, 16, *size)
    rows = torch.stack([block.mean(2) for block in input.split(stride[0], 2)], 2)
    means = torch.stack([block.mean(3) for block in rows.split(stride[1], 3)], 3)
    torch.testing.assert_close(layer.generate_kernel(input), dense.generate_kernel(means))
    assert layer(input).shape == means.shape


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_kernel_is_a_view_of_the_generators_output(layout):
    layer, seen = Involution2d(32, 3), []
    layer.conv2.register_forward_hook(lambda *call: seen.append(call[-1]))
    input = torch.randn(2, 32, 4, 5).contiguous(memory_format=layout)
    kernel = layer.generate_kernel(input)
    assert kernel.shape == (2, 2, 3, 3, 4, 5)
    assert kernel.data_ptr() == seen[0].data_ptr()
    assert layer(input).is_contiguous(memory_format=layout)


@pytest.mark.parametrize(
    ("arguments", "options", "cause"),
    [
        ((24, 3), {}, "group_channels"),
        ((8, 3), {}, "group_channels"),
        ((16, 4, 2), {}, "odd"),
        ((2, 3), {"group_channels": 2}, "reduction"),
    ],
)
def test_bad_arguments_are_named(arguments, options, cause):
    with pytest.raises(ValueError, match=cause):
        Involution2d(*arguments, **options)
