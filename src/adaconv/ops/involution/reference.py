"""Involution in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad


def involution2d(
    input: Tensor,
    kernel: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """Sum each shifted copy of the input, times that tap's weights."""
    _, groups, kernel_h, kernel_w, out_h, out_w = kernel.shape
    padded = pad(input, (padding[1], padding[1], padding[0], padding[0])).unflatten(1, (groups, -1))
    rows = torch.arange(out_h, device=input.device) * stride[0]
    columns = torch.arange(out_w, device=input.device) * stride[1]
    output = input.new_zeros(())
    for u in range(kernel_h):
        shifted_rows = padded.index_select(3, rows + u * dilation[0])
        for v in range(kernel_w):
            shifted = shifted_rows.index_select(4, columns + v * dilation[1])
            output = output + kernel[:, :, None, u, v] * shifted
    return output.flatten(1, 2)
