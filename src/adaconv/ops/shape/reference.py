"""ShapeConv's kernel in plain PyTorch."""

import torch
from torch import Tensor


def recompose(filters: Tensor, base: Tensor, shape: Tensor) -> Tensor:
    """Mix the taps of `(R, C, taps)` filters by their channels' matrices."""
    if filters.shape[0] <= filters.shape[2]:
        mean = filters.mean(2, keepdim=True)
        return torch.einsum("cms,rcs->rcm", shape, filters - mean) + base * mean
    # The matrices are the smaller tensor, so taking out the mean and putting it back folds there.
    mixing = shape + (base - shape.sum(2, keepdim=True)) / shape.shape[2]
    return torch.einsum("cms,rcs->rcm", mixing, filters)
