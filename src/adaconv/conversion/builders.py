"""The replacement for one convolution, by kind. A ValueError says why there is none."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch import nn

from adaconv.conversion import surgery
from adaconv.conversion.padding import FixedPadding, SamePadding, span, split_padding
from adaconv.nn import (
    BoxConv2d,
    DeformConv2dPack,
    Involution2d,
    ModulatedDeformConv2dPack,
    ShapeConv2d,
)
from adaconv.nn.base import check_divides, factory
from adaconv.runtime.checks import Size, pair


def _deform(conv: nn.Conv2d, modulated: bool = False, deform_groups: int = 1) -> nn.Module:
    padding, hook = split_padding(conv)
    arguments = surgery.conv_arguments(conv) | _place(conv)
    arguments |= {"padding": padding, "deform_groups": deform_groups}
    del arguments["padding_mode"]
    if modulated:
        return _inherit(ModulatedDeformConv2dPack(**arguments, mask_scale=2.0), conv, hook)
    return _inherit(DeformConv2dPack(**arguments), conv, hook)


def _shape(conv: nn.Conv2d) -> nn.Module:
    arguments, hook = surgery.conv_arguments(conv) | _place(conv), None
    if surgery.computes_as(conv) != "torch.Conv2d":
        arguments["padding"], hook = split_padding(conv)
    return _inherit(ShapeConv2d(**arguments), conv, hook)


def _involution(conv: nn.Conv2d, kernel_size: Size | None = None, **options: Any) -> nn.Module:
    _check_size_kept(conv)
    if conv.in_channels != conv.out_channels:
        raise ValueError("it changes the channel count, which involution keeps")
    options = {"dilation": conv.dilation} | options | _place(conv)
    layer = Involution2d(conv.in_channels, kernel_size or conv.kernel_size, conv.stride, **options)
    return _succeed(layer, conv)


def _box(
    conv: nn.Conv2d,
    num_filters: int = 4,
    max_input_h: int = 16,
    max_input_w: int = 16,
    **options: Any,
) -> nn.Module:
    """A 1x1 convolution that mixes the channels, then boxes; for a depthwise one, only boxes."""
    _check_size_kept(conv)
    place, (stride_h, stride_w) = _place(conv), pair("stride", conv.stride)
    options |= {"stride_h": stride_h, "stride_w": stride_w} | place
    if conv.groups == conv.in_channels:
        filters = conv.out_channels // conv.in_channels
        layer = BoxConv2d(conv.in_channels, filters, max_input_h, max_input_w, **options)
        return _succeed(layer, conv)
    check_divides("num_filters", num_filters, "out_channels", conv.out_channels)
    planes = conv.out_channels // num_filters
    layers = OrderedDict[str, nn.Module](
        reduce=nn.Conv2d(conv.in_channels, planes, 1, bias=conv.bias is not None, **place),
        box=BoxConv2d(planes, num_filters, max_input_h, max_input_w, **options),
    )
    return _succeed(nn.Sequential(layers), conv)


BUILDERS: dict[str, Callable[..., nn.Module]] = {
    "deform": _deform,
    "shape": _shape,
    "involution": _involution,
    "box": _box,
}
KEEP_WEIGHTS = ("deform", "shape")


def _place(conv: nn.Conv2d) -> dict[str, Any]:
    return factory(conv.weight.device, conv.weight.dtype)


def _check_size_kept(conv: nn.Conv2d) -> None:
    """Require an output of `ceil(size / stride)`, which is all that involution and boxes give."""
    (rows, columns), hook = split_padding(conv)
    totals = 2 * rows, 2 * columns
    if isinstance(hook, FixedPadding):
        totals = sum(hook.amounts[2:]), sum(hook.amounts[:2])
    if totals != span(conv) and not isinstance(hook, SamePadding):
        raise ValueError("its padding does not keep the size of the map")


def _succeed(layer: nn.Module, conv: nn.Conv2d) -> nn.Module:
    return surgery.take_over(layer.requires_grad_(conv.weight.requires_grad), conv)


def _inherit(layer: nn.Module, conv: nn.Conv2d, padding: Callable[..., Any] | None) -> nn.Module:
    """Succeed `conv` with its very parameters, so that ties and optimisers still hold."""
    _succeed(layer, conv)
    layer.register_parameter("weight", conv._parameters["weight"])
    layer.register_parameter("bias", conv._parameters["bias"])
    if padding is not None:
        layer._forward_pre_hooks = OrderedDict(layer._forward_pre_hooks)  # `conv` must not get it.
        layer.register_forward_pre_hook(padding)
    return layer
