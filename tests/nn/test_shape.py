import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import adaconv
from adaconv.functional import shape_conv2d
from adaconv.nn import ShapeConv2d


def trained(*arguments, **options):
    layer = ShapeConv2d(*arguments, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    return layer


@pytest.mark.parametrize("mode", ["zeros", "reflect", "replicate", "circular"])
@pytest.mark.parametrize(("kernel", "padding"), [(3, (1, 2)), (1, 0), (7, "same")])
def test_a_new_layer_is_the_plain_convolution(kernel, padding, mode):
    layer = ShapeConv2d(4, 6, kernel, 1, padding, 1, 2, True, mode)
    plain = torch.nn.Conv2d(4, 6, kernel, 1, padding, 1, 2, True, mode)
    plain.weight, plain.bias = layer.weight, layer.bias
    input = torch.randn(2, 4, 6, 7)
    assert torch.equal(layer(input), plain(input))
    assert ("Shape" in layer.state_dict()) == (kernel > 1)


@given(
    outputs=st.integers(1, 20),
    channels=st.integers(1, 40),
    groups=st.integers(1, 3),
    kernel=st.sampled_from([3, 7]),
    layout=st.sampled_from([torch.contiguous_format, torch.channels_last]),
    frozen=st.sets(st.sampled_from(["weight", "Base", "Shape"]), max_size=2),
)
def test_kernel_and_gradients_follow_the_formula(outputs, channels, groups, kernel, layout, frozen):
    layer = trained(channels * groups, outputs * groups, kernel, groups=groups, bias=False)
    layer.double().to(memory_format=layout)
    for name in frozen:
        layer.get_parameter(name).requires_grad_(False)
    filters = layer.weight.reshape(outputs, groups * channels, -1, 1)
    mean = filters.mean(2, keepdim=True)
    variation = ((layer.Shape + layer.D_diag) * (filters - mean).mT).sum(3, keepdim=True)
    expected = (layer.Base * mean + variation).reshape(layer.weight.shape)
    with adaconv.backend("numba"):
        found, upstream = layer.effective_weight(), torch.randn_like(expected)
    torch.testing.assert_close(found, expected)
    trainable = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    torch.testing.assert_close(
        torch.autograd.grad(found, trainable, upstream),
        torch.autograd.grad(expected, trainable, upstream),
    )


def test_the_kernel_keeps_the_weights_layout():
    layer = ShapeConv2d(4, 6, 3).to(torch.float64, memory_format=torch.channels_last)
    with adaconv.backend("numba"):
        assert layer.effective_weight().is_contiguous(memory_format=torch.channels_last)


def test_reloading_in_evaluation_mode_never_folds():
    source, input = trained(3, 4, 3), torch.randn(1, 3, 5, 5)
    layer = source
    for _ in range(2):
        state, layer = layer.state_dict(), ShapeConv2d(3, 4, 3).eval()
        layer.load_state_dict(state)
    assert torch.equal(layer(input), source(input))
    layer.train()(input).sum().backward()
    assert layer.Shape.grad.any()
    assert layer.Base.grad.any()


@pytest.mark.parametrize("kernel", [3, 7])
def test_autocast_leaves_the_recomposition_in_float32(kernel):
    layer = trained(3, 4, kernel)
    expected = layer.effective_weight()
    with torch.autocast("cpu"):
        assert torch.equal(layer.effective_weight(), expected)


def test_the_function_equals_the_layer_and_checks_its_shapes():
    layer, input = trained(4, 6, 3, 2, 1, groups=2), torch.randn(1, 4, 5, 6)
    shape = layer.Shape + layer.D_diag
    found = shape_conv2d(input, layer.weight, layer.Base, shape, layer.bias, 2, 1, groups=2)
    assert torch.equal(found, layer(input))
    with pytest.raises(ValueError, match=r"shape must have shape \(4, 9, 9\)"):
        shape_conv2d(input, layer.weight, layer.Base, shape[:2], groups=2)
