import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import adaconv
from adaconv.functional import involution2d
from adaconv.nn import Involution2d
from tests import calls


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


@pytest.fixture
def _numba(_reference):
    with adaconv.backend("numba"):
        yield


def stored_kernels(layer, input):
    window = layer.stride, layer.padding, layer.dilation
    return involution2d(input, layer.generate_kernel(input), *window)


@pytest.mark.usefixtures("_numba")
@settings(max_examples=12)
@given(
    size=st.tuples(st.integers(1, 40), st.integers(1, 70)),
    groups=st.integers(1, 6),
    width=st.sampled_from([16, 16, 4]),
    stride=st.integers(1, 3),
    dilation=st.integers(1, 2),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    biased=st.booleans(),
)
def test_kernels_generated_on_the_way_equal_stored_ones(
    size, groups, width, stride, dilation, layout, biased
):
    layer = Involution2d(groups * width, 7, stride, dilation=dilation, group_channels=width).eval()
    span = layer.conv2.conv
    span.bias = torch.nn.Parameter(torch.randn_like(span.bias)) if biased else None
    input = torch.randn(2, groups * width, *size).contiguous(memory_format=layout)
    leaves, results = [input.requires_grad_(), *layer.parameters()], []
    for output in (layer(input), stored_kernels(layer, input)):
        results.append([output, *torch.autograd.grad(output, leaves, calls.upstream(output))])
    for found, expected in zip(*results, strict=True):
        torch.testing.assert_close(found, expected, rtol=0, atol=2e-5 * expected.abs().max().item())


@pytest.mark.usefixtures("_numba")
def test_the_kernels_are_not_kept_for_backward():
    input, sizes = torch.randn(2, 32, 9, 9), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.numel()), lambda _: None
    ):
        Involution2d(32, 7)(input)
    assert max(sizes) == input.numel()


def _hook(layer):
    layer.conv2.conv.register_forward_hook(lambda _, inputs, output: output.tanh())


def _append(layer):
    layer.conv2.append(torch.nn.Tanh())


def _override(layer):
    layer.generate_kernel = lambda input: Involution2d.generate_kernel(layer, input).softmax(2)


def _widen(layer):
    layer.conv2.conv = torch.nn.Conv2d(4, 9, 3, padding=1)


def _parametrize(layer):
    torch.nn.utils.parametrizations.weight_norm(layer.conv2.conv)


@pytest.mark.usefixtures("_numba")
@pytest.mark.parametrize("change", [_hook, _append, _override, _widen, _parametrize])
def test_a_changed_generator_is_respected(change):
    layer, input = Involution2d(16, 3).eval(), torch.randn(1, 16, 8, 8)
    change(layer)
    assert torch.equal(layer(input), stored_kernels(layer, input))
