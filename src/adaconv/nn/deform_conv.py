"""The deformable convolution layers."""

from math import sqrt
from typing import ClassVar

import torch
from torch import Tensor, nn

from adaconv.nn.base import Device, Layer, check_channels, check_divides, factory, zero_parameters
from adaconv.ops.deform_conv.function import deform_conv2d
from adaconv.runtime import checks
from adaconv.runtime.checks import Size


class _DeformConv(Layer):
    """The weights and geometry of a deformable convolution."""

    settings: ClassVar[tuple[str, ...]] = (
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "groups",
    )
    bias: nn.Parameter | None

    def _build(
        self,
        in_channels: int,
        out_channels: int,
        geometry: tuple[Size, Size, Size, Size],
        groups: int,
        bias: bool,
        place: dict,
    ) -> None:
        kernel_size, stride, padding, dilation = geometry
        self.in_channels = checks.integer("in_channels", in_channels)
        self.out_channels = checks.integer("out_channels", out_channels)
        self.kernel_size = checks.pair("kernel_size", kernel_size)
        self.stride = checks.pair("stride", stride)
        self.padding = checks.pair("padding", padding, minimum=0)
        self.dilation = checks.pair("dilation", dilation)
        self.groups = check_divides("groups", groups, "in_channels", in_channels)
        check_divides("groups", groups, "out_channels", out_channels)
        shape = out_channels, in_channels // groups, *self.kernel_size
        self.weight = nn.Parameter(torch.empty(shape, **place))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty(out_channels, **place)) if bias else None
        )

    def _convolve(self, input: Tensor, offset: Tensor, mask: Tensor | None) -> Tensor:
        return deform_conv2d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"


class DeformConv2d(_DeformConv):
    """torchvision's layer: `nn.Conv2d`'s arguments, and the caller passes offsets and a mask."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        geometry = kernel_size, stride, padding, dilation
        self._build(in_channels, out_channels, geometry, groups, bias, factory(device, dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / sqrt(self.weight[0].numel())
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor | None = None) -> Tensor:
        """See `adaconv.functional.deform_conv2d` for the shapes."""
        check_channels(input, self.in_channels)
        return self._convolve(input, offset, mask)


class _DeformConvPack(_DeformConv):
    """A deformable convolution with a plain one, `conv_offset`, that predicts its offsets."""

    def _build_predictor(self, deform_groups: int, values_per_tap: int, place: dict) -> None:
        channels = self.in_channels
        self.deform_groups = check_divides("deform_groups", deform_groups, "in_channels", channels)
        values = values_per_tap * deform_groups * self.kernel_size[0] * self.kernel_size[1]
        self.conv_offset = nn.Conv2d(
            channels, values, self.kernel_size, self.stride, self.padding, self.dilation, **place
        )

    def _reset(self, bound: float) -> None:
        zero_parameters(self)
        nn.init.uniform_(self.weight, -bound, bound)

    def offset_parameters(self) -> list[nn.Parameter]:
        return list(self.conv_offset.parameters())

    def predict(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return `deform_conv2d`'s `offset` and `mask` for `input`; v1 has no mask."""
        check_channels(input, self.in_channels)
        return self.conv_offset(input), None

    def forward(self, input: Tensor) -> Tensor:
        return self._convolve(input, *self.predict(input))


class DeformConv2dPack(_DeformConvPack):
    """mmcv's v1 layer, which predicts its own offsets. A new one equals the plain convolution.

    The arguments are `nn.Conv2d`'s, and `deform_groups`: how many blocks of input channels have
    offsets of their own.
    """

    settings = (*_DeformConv.settings, "deform_groups")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        geometry, place = (kernel_size, stride, padding, dilation), factory(device, dtype)
        self._build(in_channels, out_channels, geometry, groups, bias, place)
        self._build_predictor(deform_groups, 2, place)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset(sqrt(6 / self.weight[0].numel()))


class ModulatedDeformConv2dPack(_DeformConvPack):
    """mmcv's v2 layer, which predicts its own offsets and a weight for each sample.

    The arguments are `DeformConv2dPack`'s, and `mask_scale`: the factor on the mask's sigmoid.
    With mmcv's 1 a new layer is half the plain convolution; with the paper's 2 it equals it.
    """

    settings = (*DeformConv2dPack.settings, "mask_scale")
    offset_lr_multiplier = 0.1

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size = 0,
        dilation: Size = 1,
        groups: int = 1,
        deform_groups: int = 1,
        bias: bool = True,
        *,
        mask_scale: float = 1.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.mask_scale = mask_scale
        place = factory(device, dtype)
        geometry = kernel_size, stride, padding, dilation
        self._build(in_channels, out_channels, geometry, groups, bias, place)
        self._build_predictor(deform_groups, 3, place)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset(1 / sqrt(self.groups * self.weight[0].numel()))

    def predict(self, input: Tensor) -> tuple[Tensor, Tensor | None]:
        values, _ = super().predict(input)
        offset, logits = values.split(2 * (values.shape[1] // 3), dim=1)
        mask = logits.sigmoid()
        return offset, mask if self.mask_scale == 1 else mask * self.mask_scale


def respell_offset_keys(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `state` with old mmcv's `<layer>_offset.*` as `<layer>.conv_offset.*`.

    A layer cannot do this itself: `load_state_dict` shows it only the keys under its own name.
    """
    spelling = {
        f"{name}_offset.{kind}": f"{name}.conv_offset.{kind}"
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, _DeformConvPack)
        for kind in ("weight", "bias")
        if f"{name}.conv_offset.{kind}" not in state
    }
    return {spelling.get(key, key): value for key, value in state.items()}
