"""The public ShapeConv function."""

import torch
from torch import Tensor

from adaconv.runtime import checks
from adaconv.runtime.checks import Size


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
    # Taking out the mean and putting it back folds into the small matrices.
    mixing = shape + (base - shape.sum(2, keepdim=True)) / taps
    filters = weight.reshape(outputs // groups, channels, taps)
    return torch.einsum("cms,ocs->ocm", mixing, filters).reshape(weight.shape)
