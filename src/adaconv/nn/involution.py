"""The involution layer."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor, nn

from adaconv.nn.base import Device, Layer, check_channels, check_divides, factory, has_hooks
from adaconv.ops.generated_involution.function import can_generate, generated_involution2d
from adaconv.ops.involution.function import involution2d
from adaconv.runtime import checks
from adaconv.runtime.checks import Size


class Involution2d(Layer):
    """Generates a kernel for each position from that position's features, and applies it.

    Maps `(N, C, H, W)` to `(N, C, ceil(H / stride), ceil(W / stride))`.

    Args:
        channels: `C`.
        kernel_size: odd. The padding keeps the kernel centred.
        stride: the generator sees the input averaged over blocks of this size.
        dilation: as for `nn.Conv2d`.
        group_channels: how many channels share a kernel.
        reduction: the generator's hidden width is `channels // reduction`.
        norm_layer: builds the generator's normalisation from that width.
    """

    settings = ("channels", "kernel_size", "stride", "dilation", "group_channels", "reduction")

    def __init__(
        self,
        channels: int,
        kernel_size: Size,
        stride: Size = 1,
        *,
        dilation: Size = 1,
        group_channels: int = 16,
        reduction: int = 4,
        norm_layer: Callable[[int], nn.Module] | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels = checks.integer("channels", channels)
        self.kernel_size = kernel_h, kernel_w = checks.pair("kernel_size", kernel_size)
        if kernel_h % 2 == 0 or kernel_w % 2 == 0:
            raise ValueError(f"kernel_size must be odd; got {kernel_size}")
        self.stride = checks.pair("stride", stride)
        self.dilation = checks.pair("dilation", dilation)
        self.padding = self.dilation[0] * (kernel_h // 2), self.dilation[1] * (kernel_w // 2)
        self.group_channels = check_divides("group_channels", group_channels, "channels", channels)
        self.groups = channels // group_channels
        self.reduction = checks.integer("reduction", reduction, maximum=channels)

        hidden, place = channels // reduction, factory(device, dtype)
        reduce = nn.Conv2d(channels, hidden, 1, bias=False, **place)
        norm = norm_layer(hidden).to(**place) if norm_layer else nn.BatchNorm2d(hidden, **place)
        span = nn.Conv2d(hidden, self.groups * kernel_h * kernel_w, 1, **place)
        self.conv1 = nn.Sequential(OrderedDict(conv=reduce, bn=norm, relu=nn.ReLU(inplace=True)))
        self.conv2 = nn.Sequential(OrderedDict(conv=span))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for module in (*self.conv1, *self.conv2):
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            elif reset := getattr(module, "reset_parameters", None):
                reset()

    def generate_kernel(self, input: Tensor) -> Tensor:
        """Return the `(N, groups, Kh, Kw, Ho, Wo)` kernels for `input`."""
        return self.conv2(self._features(input)).unflatten(1, (self.groups, *self.kernel_size))

    def _features(self, input: Tensor) -> Tensor:
        check_channels(input, self.channels)
        if self.stride != (1, 1):
            input = nn.functional.avg_pool2d(
                input, self.stride, ceil_mode=True, count_include_pad=False
            )
        return self.conv1(input)

    def _plain_span(self) -> nn.Conv2d | None:
        """The generator's last convolution, unless someone has changed or is watching it."""
        stage = self.conv2
        if not _is_plain(stage, nn.Sequential) or len(stage) != 1:
            return None
        (span,) = stage
        if not (isinstance(span, nn.Conv2d) and _is_plain(span, nn.Conv2d)):
            return None
        geometry = span.kernel_size, span.stride, span.padding, span.groups
        generator = vars(self).get("generate_kernel", type(self).generate_kernel)
        pointwise = geometry == ((1, 1), (1, 1), (0, 0), 1)
        return span if pointwise and generator is Involution2d.generate_kernel else None

    def forward(self, input: Tensor) -> Tensor:
        window = self.stride, self.padding, self.dilation
        if isinstance(input, Tensor) and can_generate(input) and (span := self._plain_span()):
            generator = self._features(input), span.weight, span.bias
            return generated_involution2d(input, *generator, self.kernel_size, *window)
        return involution2d(input, self.generate_kernel(input), *window)


def _is_plain(module: nn.Module, kind: type) -> bool:
    return type(module) is kind and "forward" not in vars(module) and not has_hooks(module)
