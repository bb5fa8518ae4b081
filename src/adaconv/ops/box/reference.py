"""Box convolution in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Farther than any image reaches, yet the area of such a box is finite in float32.
MAX_EDGE = 1e18


def box_conv2d(
    input: Tensor, boxes: Tensor, stride: Sequence[int], normalize: bool, exact: bool
) -> Tensor:
    """Multiply each map by its boxes' row weights on the left and column weights on the right."""
    top, bottom, left, right = boxes.clamp(-MAX_EDGE, MAX_EDGE).unbind(-1)
    rows = _weights(top, bottom, input.shape[2], stride[0], normalize, exact)
    columns = _weights(left, right, input.shape[3], stride[1], normalize, exact)
    # A zero weight times NaN is NaN, so pixels that are not finite are traced separately.
    finite = input.isfinite()
    output = _filter(input.where(finite, 0), rows, columns)
    spoiled = _filter(*(mask.to(input.dtype) for mask in (~finite, rows > 0, columns > 0)))
    return output + torch.zeros_like(output).masked_fill(spoiled > 0, torch.nan)


def _filter(maps: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return (rows @ maps.unsqueeze(2) @ columns.transpose(2, 3)).flatten(1, 2)


def _weights(
    low: Tensor, high: Tensor, size: int, stride: int, normalize: bool, exact: bool
) -> Tensor:
    """How much of each pixel each output's box covers along one axis: `(C, F, outputs, size)`."""
    if not exact:
        # Straight through: the rounded value, with the gradient of the unrounded one.
        low = low.detach().ceil() + (low - low.detach())
        high = high.detach().floor() + (high - high.detach())
    pixels = torch.arange(size, device=low.device)
    outputs = torch.arange((size + stride - 1) // stride, device=low.device) * stride
    distance = (pixels - outputs.unsqueeze(1)).to(low.dtype)
    low, high = low[..., None, None], high[..., None, None]
    weights = _ramp(high - (distance - 1)) + _ramp((distance + 1) - low) - 1
    length = high - low + 1
    empty = length <= 0
    if normalize:
        weights = weights / length.masked_fill(empty, 1)
    return weights.masked_fill(empty, 0)


def _ramp(overlap: Tensor) -> Tensor:
    """Clamp to [0, 1], with the slope at a whole-pixel edge taken from outside the box."""
    return overlap.masked_fill(overlap < 0, 0).masked_fill(overlap >= 1, 1)
