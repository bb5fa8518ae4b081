"""What the layers share."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from adaconv.runtime import checks
from adaconv.runtime.tensors import compute_dtype

Device = torch.device | str | int | None


class Layer(nn.Module):
    """A module whose repr lists the attributes named in `settings`."""

    settings: ClassVar[tuple[str, ...]] = ()
    offset_lr_multiplier = 1.0

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in self.settings)

    def offset_parameters(self) -> list[nn.Parameter]:
        """The parameters that predict offsets and masks: `offset_lr_multiplier` is for these."""
        return []


class FullPrecisionLayer(Layer):
    """A layer of coordinates, which stay in float32 when it is cast to a half type."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_precision(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            wide = compute_dtype(result)
            return result if result.dtype == wide else tensor.to(result.device, wide)

        return super()._apply(keep_precision, recurse)


def has_hooks(module: nn.Module) -> bool:
    """Whether anything watches or alters `module`'s inputs, outputs or their gradients."""
    # PyTorch has no public way to ask.
    forward = module._forward_pre_hooks or module._forward_hooks
    return bool(forward or module._backward_pre_hooks or module._backward_hooks)


def factory(device: Device, dtype: torch.dtype | None) -> dict[str, Any]:
    """The keyword arguments that place a new parameter."""
    return {"device": device, "dtype": dtype}


def zero_parameters(module: nn.Module) -> None:
    """Make a predictor start from no displacement."""
    for parameter in module.parameters():
        nn.init.zeros_(parameter)


def check_divides(name: str, value: int, total_name: str, total: int) -> int:
    """Return `value` as a positive int that divides `total`."""
    value = checks.integer(name, value)
    if total % value:
        raise ValueError(f"{name} must divide {total_name} = {total}; got {value}")
    return value


def check_channels(input: Tensor, channels: int, axes: str = "NCHW") -> None:
    """Require a batch of feature maps with the layer's channel count."""
    checks.check_input(input, axes)
    if input.shape[axes.index("C")] != channels:
        raise ValueError(
            f"input must have shape ({', '.join(axes)}) with C = {channels} channels; "
            f"got {tuple(input.shape)}"
        )
