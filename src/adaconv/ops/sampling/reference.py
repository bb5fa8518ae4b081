"""Bilinear sampling in plain PyTorch."""

import torch
from torch import Tensor

# Farther than any map reaches, yet a position plus this fits in 32 bits.
MAX_SHIFT = 2.0**30


def window_starts(count: int, stride: int, padding: int, device: torch.device) -> Tensor:
    """The first input pixel of each output's window along one axis."""
    return torch.arange(count, device=device) * stride - padding


def sample(maps: Tensor, row: Tensor, column: Tensor, dy: Tensor, dx: Tensor) -> Tensor:
    """Sample zero-extended maps at `(row + dy, column + dx)`.

    Args:
        maps: `(N, G, D, H, W)`.
        row, column: whole pixels, broadcast against the shifts. Keeping them apart from the
            shifts keeps small shifts exact on wide maps.
        dy, dx: `(N, G, Ho, Wo)`.

    Returns:
        `(N, G, D, Ho, Wo)`.
    """
    depth, height, width = maps.shape[2:]
    pixels = maps.flatten(3)
    output = maps.new_zeros(())
    columns = _neighbours(column, dx)
    for y, weight_y in _neighbours(row, dy):
        for x, weight_x in columns:
            inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
            index = (y * width + x).where(inside, 0).flatten(2).unsqueeze(2)
            values = pixels.gather(3, index.expand(-1, -1, depth, -1)).unflatten(3, dy.shape[2:])
            weight = (weight_y * weight_x).unsqueeze(2)
            output = output + weight * values.where(inside.unsqueeze(2), 0)
    return output


def _neighbours(start: Tensor, shift: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The two pixels around a position with their weights, whose slopes are right-handed."""
    shift = shift.masked_fill(shift.abs() > MAX_SHIFT, MAX_SHIFT)
    whole = shift.detach().floor()
    pixel = start + whole.masked_fill(whole.isnan(), MAX_SHIFT).long()
    fraction = shift - whole
    return [(pixel, 1 - fraction), (pixel + 1, fraction)]
