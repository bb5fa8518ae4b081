"""What every layer shares with `torch.nn`'s."""

from functools import partial

import pytest
import torch

from adaconv import nn

ROIS = torch.tensor([[0, 1.0, 0.5, 6, 4], [0, 0, 2, 3.5, 5]])


def maps(count):
    return (torch.randn(count, 16, 5, 6),)


def regions(count):
    return torch.randn(1, 16, 5, 6), ROIS[:count]


LAYERS = {
    "involution": (partial(nn.Involution2d, 16, 3, 2), maps),
    "box": (partial(nn.BoxConv2d, 16, 2, 8, 8), maps),
    "shape": (partial(nn.ShapeConv2d, 16, 4, 3), maps),
    "deform": (partial(nn.DeformConv2d, 16, 4, 1), lambda n: (*maps(n), torch.randn(n, 2, 5, 6))),
    "v1": (partial(nn.DeformConv2dPack, 16, 4, 3), maps),
    "v2": (partial(nn.ModulatedDeformConv2dPack, 16, 4, 3), maps),
    "roi": (partial(nn.DeformRoIPoolPack, 2, 16, 8), regions),
    "modulated roi": (partial(nn.ModulatedDeformRoIPoolPack, 2, 16, 8), regions),
    "psroi": (partial(nn.DeformPSRoIPoolPack, 1, 4, 2, 2), regions),
    "rfcn": (partial(nn.DeformPSRoIPoolPack, 1, 4, 2, 2, feature_channels=16), regions),
    "v3": (partial(nn.DCNv3, 16, center_feature_scale=True), lambda n: (torch.randn(n, 5, 6, 16),)),
    "v4": (partial(nn.DCNv4, 16, dw_kernel_size=3), lambda n: (torch.randn(n, 9, 16),)),
}
pytestmark = pytest.mark.parametrize(("build", "inputs"), LAYERS.values(), ids=LAYERS)


def test_reset_parameters_restores_everything_after_the_meta_device(build, inputs):
    layer = build(device="meta", dtype=torch.float64)
    assert {(p.device.type, p.dtype) for p in layer.parameters()} == {("meta", torch.float64)}
    layers = layer.to_empty(device="cpu"), build(dtype=torch.float64)
    for tensor in layer.state_dict().values():
        tensor.fill_(7)
    for each in layers:
        torch.manual_seed(1)
        each.reset_parameters()
    torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict())


def test_an_empty_batch_gives_zero_gradients(build, inputs):
    layer = build()
    output = layer(*inputs(0))
    assert output.shape == (0, *layer(*inputs(2)).shape[1:])
    output.sum().backward()
    assert not any(parameter.grad.any() for parameter in layer.parameters())


def test_autocast_stays_close_to_float32(build, inputs):
    layer, arguments = build(), inputs(2)
    expected = layer(*arguments)
    with torch.autocast("cpu"):
        output = layer(*arguments)
    assert (output - expected).norm() <= 0.02 * expected.norm()
    output.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_it_compiles_as_one_graph(build, inputs):
    layer, arguments = build(), inputs(2)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager", dynamic=True)
    torch.testing.assert_close(compiled(*arguments), layer(*arguments))


def test_the_wrong_channel_count_is_named(build, inputs):
    first, *rest = inputs(2)
    with pytest.raises((ValueError, RuntimeError), match="16 channels"):
        build()(first.narrow(first.shape.index(16), 0, 8), *rest)
