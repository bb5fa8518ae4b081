"""Involution with generated kernels, in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from adaconv.ops.involution import reference


def involution2d(
    input: Tensor,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel_size: Sequence[int],
    *window: Sequence[int],
) -> Tensor:
    """Filter `input` with the kernels that a 1x1 convolution makes of `features`."""
    kernel = torch.conv2d(features, weight, bias).unflatten(1, (-1, *kernel_size))
    return reference.involution2d(input, kernel, *window)
