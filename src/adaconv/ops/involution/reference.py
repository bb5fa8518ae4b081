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
    taps = torch.arange(kernel_w, device=input.device) * dilation[1]
    # A row of taps at a time keeps both the memory and an exported graph small.
    shifted = padded.index_select(4, (taps.unsqueeze(1) + columns).flatten())
    shifted = shifted.unflatten(4, (kernel_w, -1))
    weights = kernel.transpose(3, 4).unsqueeze(2)
    output = input.new_zeros(())
    for u in range(kernel_h):
        products = weights[:, :, :, u] * shifted.index_select(3, rows + u * dilation[0])
        output = output + products.sum(4)
    return output.flatten(1, 2)
