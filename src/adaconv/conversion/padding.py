"""The ways convolutions pad, for layers that only pad with zeros and evenly."""

from dataclasses import dataclass

from torch import Tensor, nn

from adaconv.conversion.surgery import computes_as
from adaconv.runtime.checks import Pair

_SAME_AT_ANY_STRIDE = ("timm.Conv2dSame", "segmentation_models_pytorch.Conv2dDynamicSamePadding")
_PADDED_BY_CHILD = "segmentation_models_pytorch.Conv2dStaticSamePadding"

# The code known to do no more than pad and then convolve with `weight` and `bias`.
PLAIN_CONVOLUTIONS = ("torch.Conv2d", *_SAME_AT_ANY_STRIDE, _PADDED_BY_CHILD)


@dataclass(frozen=True)
class FixedPadding:
    """A forward pre-hook that pads by `(left, right, top, bottom)`."""

    amounts: tuple[int, ...]
    mode: str = "constant"

    def __call__(self, module: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        return nn.functional.pad(arguments[0], self.amounts, self.mode)


@dataclass(frozen=True)
class SamePadding:
    """A forward pre-hook that pads as TensorFlow's "SAME" does."""

    span: Pair
    stride: Pair

    def __call__(self, module: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        amounts = []
        for axis in (-1, -2):
            total = self.span[axis] - (arguments[0].shape[axis] - 1) % self.stride[axis]
            amounts += [total // 2, total - total // 2]
        return nn.functional.pad(arguments[0], amounts)


def span(conv: nn.Conv2d) -> Pair:
    """The distance from a kernel's first tap to its last."""
    return conv.dilation[0] * (conv.kernel_size[0] - 1), conv.dilation[1] * (
        conv.kernel_size[1] - 1
    )


def split_padding(conv: nn.Conv2d) -> tuple[Pair, FixedPadding | SamePadding | None]:
    """Express `conv`'s padding as even zero padding, or as a hook where it is not that."""
    code, stride = computes_as(conv), (conv.stride[0], conv.stride[-1])
    if code in _SAME_AT_ANY_STRIDE:
        return (0, 0), SamePadding(span(conv), stride)
    amounts = tuple(conv._reversed_padding_repeated_twice)
    mode = "constant" if conv.padding_mode == "zeros" else conv.padding_mode
    if not isinstance(conv.padding, str) and mode == "constant":
        # Networks are dilated after construction by setting `padding` alone.
        amounts = (conv.padding[-1],) * 2 + (conv.padding[0],) * 2
    if code == _PADDED_BY_CHILD:
        extra = getattr(conv.static_padding, "padding", (0,) * 4)
        amounts = tuple(map(sum, zip(amounts, extra, strict=True)))
    left, right, top, bottom = amounts
    if left == right and top == bottom and (mode == "constant" or not any(amounts)):
        return (top, left), None
    return (0, 0), FixedPadding(amounts, mode)
