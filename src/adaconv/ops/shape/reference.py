"""ShapeConv's kernel in plain PyTorch."""

import torch
from torch import Tensor


def recompose(filters: Tensor, base: Tensor, shape: Tensor) -> Tensor:
    """Mix the taps of `(R, C, taps)` filters by their channels' matrices."""
    # Taking out a filter's mean and putting it back adds this much of the mean to each tap.
    gain, (rows, _, taps) = base - shape.sum(2), filters.shape
    if rows > taps:  # It folds into the matrices, where those are the smaller tensor.
        return torch.einsum("cms,rcs->rcm", shape + gain.unsqueeze(2) / taps, filters)
    return torch.einsum("cms,rcs->rcm", shape, filters) + gain * filters.mean(2, keepdim=True)
