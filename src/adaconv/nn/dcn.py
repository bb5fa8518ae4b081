"""The DCNv3 and DCNv4 layers."""

from collections.abc import Sequence
from math import sqrt

import torch
from torch import Tensor, nn

from adaconv.nn.base import Device, Layer, check_channels, check_divides, factory, zero_parameters
from adaconv.ops.deform_aggregate.function import deform_aggregate2d
from adaconv.runtime import checks
from adaconv.runtime.checks import Size


class _Aggregation(Layer):
    """The core that both versions wrap, on `(N, H, W, C)` tensors."""

    settings = ("channels", "kernel_size", "stride", "pad", "dilation", "group", "offset_scale")

    def __init__(
        self,
        channels: int,
        geometry: tuple[Size, Size, Size, Size],
        group: int,
        offset_scale: float,
        center_feature_scale: bool,
        remove_center: bool,
        place: dict,
    ) -> None:
        super().__init__()
        kernel_size, stride, pad, dilation = geometry
        self.channels = checks.integer("channels", channels)
        self.kernel_size = kernel_h, kernel_w = checks.pair("kernel_size", kernel_size)
        self.stride, self.dilation = (
            checks.pair("stride", stride),
            checks.pair("dilation", dilation),
        )
        self.pad = checks.pair("pad", pad, minimum=0)
        centred = self.dilation[0] * (kernel_h - 1) / 2, self.dilation[1] * (kernel_w - 1) / 2
        if self.pad != centred:
            raise ValueError(
                f"pad must be dilation * (kernel_size - 1) / 2 = ({centred[0]:g}, {centred[1]:g}), "
                f"as each position predicts the offsets of the kernel centred on it; got {pad}"
            )
        if remove_center and (kernel_h * kernel_w % 2 == 0 or kernel_h * kernel_w == 1):
            raise ValueError(f"remove_center needs an odd kernel_size above 1; got {kernel_size}")
        self.group = check_divides("group", group, "channels", channels)
        self.offset_scale = offset_scale
        self.center_feature_scale = center_feature_scale
        self.remove_center = remove_center
        self.taps = kernel_h * kernel_w - bool(remove_center)
        if center_feature_scale:
            weight = torch.empty(group, channels, **place)
            self.center_feature_scale_proj_weight = nn.Parameter(weight)
            self.center_feature_scale_proj_bias = nn.Parameter(weight.new_empty(group))

    def _reset(self, projections: Sequence[nn.Module], side: nn.Module) -> None:
        zero_parameters(self)
        for projection in projections:
            if isinstance(projection, nn.Linear):
                nn.init.xavier_uniform_(projection.weight)
        for module in side.modules():
            if isinstance(module, (nn.Conv2d, nn.LayerNorm)):
                module.reset_parameters()

    def _at_outputs(self, maps: Tensor) -> Tensor:
        return maps if self.stride == (1, 1) else maps[:, :: self.stride[0], :: self.stride[1]]

    def _all_taps(self, values: Tensor) -> Tensor:
        """Flatten `(N, Ho, Wo, group, values)`, giving a removed centre tap zeros."""
        if self.remove_center:
            before, after = values.chunk(2, -1)
            centre = torch.zeros_like(values[..., : values.shape[-1] // self.taps])
            values = torch.cat((before, centre, after), -1)
        return values.flatten(3)

    def _aggregate(self, value: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        geometry = self.kernel_size, self.stride, self.pad, self.dilation
        return deform_aggregate2d(value, offset, mask, *geometry, self.group, self.offset_scale)

    def _blend_centre(self, output: Tensor, value: Tensor, source: Tensor) -> Tensor:
        if not self.center_feature_scale:
            return output
        share = nn.functional.linear(
            source, self.center_feature_scale_proj_weight, self.center_feature_scale_proj_bias
        ).sigmoid()
        output, value = (
            x.unflatten(3, (self.group, -1)) for x in (output, self._at_outputs(value))
        )
        return output.addcmul(share.unsqueeze(-1), value - output).flatten(3)


class DCNv3(_Aggregation):
    """InternImage's layer. Maps `(N, H, W, C)` to `(N, ceil(H / stride), ceil(W / stride), C)`.

    Args:
        channels: `C`.
        kernel_size, stride, pad, dilation: as for `nn.Conv2d`; `pad` must centre the kernel.
        group: how many blocks of channels have offsets and weights of their own.
        offset_scale: stretches the offsets and the regular grid.
        dw_kernel_size: of the depthwise convolution before the predictors; `kernel_size` if None.
        center_feature_scale: blend each group's result with its input, by a predicted share.
        remove_center: leave out the middle tap.
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: Size = 3,
        stride: Size = 1,
        pad: Size = 1,
        dilation: Size = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: Size | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        geometry, place = (kernel_size, stride, pad, dilation), factory(device, dtype)
        options = group, offset_scale, center_feature_scale, remove_center
        super().__init__(channels, geometry, *options, place)
        self.dw_conv = nn.Sequential(
            _depthwise(channels, dw_kernel_size or kernel_size, self.stride, place),
            nn.Sequential(_ChannelsLast(), nn.LayerNorm(channels, eps=1e-6, **place)),
            nn.GELU(),
        )
        self.offset = nn.Linear(channels, 2 * group * self.taps, **place)
        self.mask = nn.Linear(channels, group * self.taps, **place)
        self.input_proj = nn.Linear(channels, channels, **place)
        self.output_proj = nn.Linear(channels, channels, **place)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset((self.input_proj, self.output_proj), self.dw_conv)

    def offset_parameters(self) -> list[nn.Parameter]:
        return [*self.offset.parameters(), *self.mask.parameters()]

    def forward(self, input: Tensor) -> Tensor:
        check_channels(input, self.channels, "NHWC")
        value, side = self.input_proj(input), self.dw_conv(input.permute(0, 3, 1, 2))
        offset = self.offset(side).unflatten(3, (self.group, 2 * self.taps))
        mask = self.mask(side).unflatten(3, (self.group, self.taps)).softmax(-1)
        output = self._aggregate(value, self._all_taps(offset), self._all_taps(mask))
        return self.output_proj(self._blend_centre(output, value, side))


class DCNv4(_Aggregation):
    """FlashInternImage's layer: `DCNv3` without the softmax, on `(N, H * W, C)` tokens.

    Args:
        channels, kernel_size, stride, pad, dilation, group, offset_scale: as for `DCNv3`.
        dw_kernel_size: of a depthwise convolution before the predictor; None for none.
        center_feature_scale, remove_center: as for `DCNv3`.
        output_bias: give the output projection a bias.
        without_pointwise: leave out the value and output projections.
    """

    def __init__(
        self,
        channels: int = 64,
        kernel_size: Size = 3,
        stride: Size = 1,
        pad: Size = 1,
        dilation: Size = 1,
        group: int = 4,
        offset_scale: float = 1.0,
        dw_kernel_size: Size | None = None,
        center_feature_scale: bool = False,
        remove_center: bool = False,
        output_bias: bool = True,
        without_pointwise: bool = False,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        place, geometry = factory(device, dtype), (kernel_size, stride, pad, dilation)
        super().__init__(
            channels, geometry, group, offset_scale, center_feature_scale, remove_center, place
        )
        self.offset_mask_dw: nn.Module = nn.Identity()
        if dw_kernel_size is not None:
            self.offset_mask_dw = _depthwise(channels, dw_kernel_size, (1, 1), place)
        # Checkpoints hold the predictor padded to a multiple of 8 outputs.
        self.offset_mask = nn.Linear(channels, (3 * group * self.taps + 7) // 8 * 8, **place)
        self.value_proj: nn.Module = nn.Identity()
        self.output_proj: nn.Module = nn.Identity()
        if not without_pointwise:
            self.value_proj = nn.Linear(channels, channels, **place)
            self.output_proj = nn.Linear(channels, channels, bias=output_bias, **place)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self._reset((self.value_proj, self.output_proj), self.offset_mask_dw)

    def offset_parameters(self) -> list[nn.Parameter]:
        return list(self.offset_mask.parameters())

    def forward(self, input: Tensor, shape: Sequence[int] | None = None) -> Tensor:
        """Return `(N, Ho * Wo, C)`. `shape` is `(H, W)`; without it the map must be square."""
        checks.check_tensor("input", input, ("N", "H*W", "C"), input)
        tokens = input.shape[1]
        height, width = (int(sqrt(tokens)),) * 2 if shape is None else shape
        if height * width != tokens:
            raise ValueError(f"shape must be the (H, W) of input's {tokens} tokens; got {shape}")
        maps = input.unflatten(1, (height, width))
        check_channels(maps, self.channels, "NHWC")
        side = self.offset_mask_dw(maps.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        predicted = self.offset_mask(self._at_outputs(side))[..., : 3 * self.group * self.taps]
        offset, mask = predicted.unflatten(3, (self.group, 3 * self.taps)).split(2 * self.taps, -1)
        value = self.value_proj(maps)
        output = self._aggregate(value, self._all_taps(offset), self._all_taps(mask))
        return self.output_proj(self._blend_centre(output, value, output)).flatten(1, 2)


class _ChannelsLast(nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return input.permute(0, 2, 3, 1)


def _depthwise(channels: int, size: Size, stride: checks.Pair, place: dict) -> nn.Conv2d:
    height, width = checks.pair("dw_kernel_size", size)
    if height % 2 == 0 or width % 2 == 0:
        raise ValueError(f"dw_kernel_size must be odd; got {size}")
    padding = height // 2, width // 2
    return nn.Conv2d(channels, channels, (height, width), stride, padding, groups=channels, **place)
