"""The public ShapeConv function."""

from contextlib import nullcontext

import torch
from torch import Tensor

from adaconv.ops.shape import reference
from adaconv.runtime import backend, checks
from adaconv.runtime.checks import Size
from adaconv.runtime.operator import Operator
from adaconv.runtime.tensors import autocast_dtype

# The CPU kernel unrolls a filter. Larger ones make matrices that suit a BLAS, as all do on a GPU.
_MAX_KERNEL_TAPS = 25


def shape_conv2d(
    input: Tensor,
    weight: Tensor,
    base: Tensor,
    shape: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
) -> Tensor:
    """Convolve with each filter `w` recomposed as `base * mean(w) + shape[q] @ (w - mean(w))`.

    Args:
        input: `(N, C, H, W)`.
        weight: `(O, C / groups, Kh, Kw)`.
        base: `(1,)`, the factor on each filter's mean.
        shape: `(C, Kh * Kw, Kh * Kw)`: channel, output tap, input tap. Filter `weight[o, c]` uses
            `q = (o % groups) * (C / groups) + c`. Identities and a `base` of 1 give `conv2d`.
        bias, stride, padding, dilation, groups: as for `conv2d`.
    """
    kernel = recompose(weight, base, shape, groups)
    return torch.conv2d(input, kernel, bias, stride, padding, dilation, groups)


def recompose(weight: Tensor, base: Tensor, shape: Tensor, groups: int) -> Tensor:
    """Return the kernel that `shape_conv2d` convolves with."""
    checks.check_tensor("weight", weight, ("O", "C/groups", "Kh", "Kw"), weight)
    checks.check_tensor("base", base, "1", weight)
    checks.check_tensor("shape", shape, ("C", "Kh*Kw", "Kh*Kw"), weight)
    outputs, group_channels, kernel_h, kernel_w = weight.shape
    if outputs % checks.integer("groups", groups):
        raise ValueError(f"groups must divide weight's {outputs} output channels; got {groups}")
    channels, taps = groups * group_channels, kernel_h * kernel_w
    checks.check_shape("base", base, (1,), "one factor for the layer")
    checks.check_shape("shape", shape, (channels, taps, taps), "a matrix per input channel")
    filters = weight.reshape(outputs // groups, channels, taps)
    if weight.is_cpu and taps <= _MAX_KERNEL_TAPS and backend.request.name != "triton":
        return _operator(filters, base, shape).reshape(weight.shape)
    autocasts = autocast_dtype(weight) != weight.dtype
    with torch.autocast(weight.device.type, enabled=False) if autocasts else nullcontext():
        return reference.recompose(filters, base, shape).reshape(weight.shape)


_operator = Operator(
    "shape_recompose",
    package="adaconv.ops.shape",
    tensors=["Tensor input", "Tensor base", "Tensor shape"],
    options=[],
    reference=reference.recompose,
    allocate=lambda filters, *_: torch.empty_like(filters),
    multiply_adds=lambda filters, *_: filters[2],
    validate=lambda *_: None,
)
