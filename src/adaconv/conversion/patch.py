"""Running torchvision's deformable convolution on this library's kernels."""

from functools import cache
from types import CodeType
from typing import Any, Self

import torch
from torch import Tensor

from adaconv.ops.deform_conv.function import deform_conv2d


class Patch:
    """Undoes `patch_torchvision`: by `undo()`, or at the end of a `with` block."""

    def __init__(self, previous: CodeType) -> None:
        self._previous = previous

    def undo(self) -> None:
        """Give torchvision its own function back, however often it was patched."""
        function, original = _target()
        function.__code__ = original

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        _target()[0].__code__ = self._previous


def patch_torchvision() -> Patch:
    """Make `torchvision.ops.deform_conv2d` and `DeformConv2d` run on this library's kernels.

    The function's body is swapped, so code that imported it earlier is reached too.
    """
    function, _ = _target()
    patch = Patch(function.__code__)
    function.__code__ = _redirect.__code__
    return patch


def as_torchvision(input: Tensor, *arguments: Any) -> Tensor:
    """`deform_conv2d` with what torchvision's callers rely on: `input`'s dtype, contiguous."""
    with torch.autocast("cuda" if input.is_cuda else "cpu", enabled=False):
        return deform_conv2d(input, *arguments).contiguous()


@cache
def _target() -> tuple[Any, CodeType]:
    from torchvision.ops import deform_conv2d as function

    return function, function.__code__


def _redirect(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    mask: Any,
) -> Tensor:
    # This body runs with torchvision's globals and default arguments.
    from adaconv.conversion.patch import as_torchvision

    return as_torchvision(input, offset, weight, bias, stride, padding, dilation, mask)
