"""ShapeConv's kernel in plain PyTorch."""

from torch import Tensor


def recompose(filters: Tensor, base: Tensor, shape: Tensor) -> Tensor:
    """Mix the taps of `(R, C, taps)` filters by their channels' matrices."""
    # Taking out a filter's mean and putting it back adds this much of the mean to each tap.
    gain, (rows, _, taps) = base - shape.sum(2), filters.shape
    if rows > taps:  # It folds into the matrices, where those are the smaller tensor.
        return _mix(shape + gain.unsqueeze(2) / taps, filters)
    return _mix(shape, filters) + gain * filters.mean(2, keepdim=True)


def _mix(matrices: Tensor, filters: Tensor) -> Tensor:
    # A CPU's product is several times slower on channels-last filters. The trip through a flat
    # view makes their gradient dense too.
    dense = filters.transpose(0, 1).contiguous()
    return (dense @ matrices.mT).flatten().view_as(dense).transpose(0, 1)
