"""ShapeConv's kernel in plain PyTorch."""

import torch
from torch import Tensor


def recompose(filters: Tensor, base: Tensor, shape: Tensor) -> Tensor:
    """Mix the taps of `(R, C, taps)` filters by their channels' matrices."""
    # Taking out a filter's mean and putting it back folds into the small matrices.
    mixing = shape + (base - shape.sum(2, keepdim=True)) / shape.shape[2]
    return torch.einsum("cms,rcs->rcm", mixing, filters)
