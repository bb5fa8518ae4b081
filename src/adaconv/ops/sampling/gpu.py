"""Bilinear sampling of dense channels-last maps, in Triton.

Channels run along the last axis of a tile; positions have length 1 there.
"""

# Unrolled loops grow tuples, Triton's only sequence.
# mypy: disable-error-code="assignment, misc"

from typing import NamedTuple

import triton
import triton.language as tl

from adaconv.ops.sampling import reference
from adaconv.runtime.gpu.precision import load
from adaconv.runtime.gpu.scatter import scatter

_MAX_SHIFT = tl.constexpr(reference.MAX_SHIFT)


class Sizes(NamedTuple):
    height: int
    width: int
    out_h: int
    out_w: int


@triton.jit
def locate(
    row: tl.tensor, column: tl.tensor, dy: tl.tensor, dx: tl.tensor, live: tl.tensor, sizes: Sizes
) -> tl.tuple:
    """The cell around `(row + dy, column + dx)`.

    Returns:
        Its first pixel, its four corners' weights, which of them are on the map, and the
        position's fractions.
    """
    y, down = _split(row, dy)
    x, right = _split(column, dx)
    upper, lower = live & _within(y, sizes.height), live & _within(y + 1, sizes.height)
    first, second = _within(x, sizes.width), _within(x + 1, sizes.width)
    weights = ((1 - down) * (1 - right), (1 - down) * right, down * (1 - right), down * right)
    inside = (upper & first, upper & second, lower & first, lower & second)
    return (y * sizes.width + x).to(tl.int64), weights, inside, down, right


@triton.jit
def _split(start: tl.tensor, shift: tl.tensor) -> tl.tuple:
    whole = tl.floor(shift)
    pixel = start + tl.where(tl.abs(shift) <= _MAX_SHIFT, whole, _MAX_SHIFT).to(tl.int32)
    return pixel, tl.where(tl.abs(shift) > _MAX_SHIFT, 0.0, shift - whole)


@triton.jit
def _within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return index.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def _corners(origin: tl.tensor, cell: tl.tuple, sizes: Sizes, channels: tl.constexpr) -> tl.tuple:
    upper = origin + cell[0] * channels
    lower = upper + tl.cast(sizes.width, tl.int64) * channels
    return upper, upper + channels, lower, lower + channels


@triton.jit
def add_sample(
    total: tl.tensor,
    origin: tl.tensor,
    cell: tl.tuple,
    factor: tl.tensor,
    sizes: Sizes,
    channels: tl.constexpr,
) -> tl.tensor:
    """Return `total + factor * sample`. `origin` points to each channel's first pixel."""
    corners = _corners(origin, cell, sizes, channels)
    for corner in tl.static_range(4):
        total += factor * cell[1][corner] * load(corners[corner], cell[2][corner], total.dtype)
    return total


@triton.jit
def scatter_sample(
    target: tl.tuple,
    origin: tl.tensor,
    cell: tl.tuple,
    factor: tl.tensor,
    gradient: tl.tensor,
    sizes: Sizes,
    channels: tl.constexpr,
) -> None:
    """Add a sample's `gradient` to the maps'. `origin` is each channel's first index there."""
    corners = _corners(origin, cell, sizes, channels)
    for corner in tl.static_range(4):
        scatter(target, corners[corner], factor * cell[1][corner] * gradient, cell[2][corner])


@triton.jit
def sample_gradients(
    origin: tl.tensor, cell: tl.tuple, gradient: tl.tensor, sizes: Sizes, channels: tl.constexpr
) -> tl.tuple:
    """Sum over channels `gradient` times the sample, its slope in y, and its slope in x."""
    corners = _corners(origin, cell, sizes, channels)
    _, weights, inside, down, right = cell
    dots = ()
    for corner in tl.static_range(4):
        values = load(corners[corner], inside[corner], gradient.dtype)
        dots += (tl.sum(gradient * values, len(gradient.shape) - 1, keep_dims=True),)
    value = (
        weights[0] * dots[0] + weights[1] * dots[1] + weights[2] * dots[2] + weights[3] * dots[3]
    )
    slope_y = (1 - right) * (dots[2] - dots[0]) + right * (dots[3] - dots[1])
    slope_x = (1 - down) * (dots[1] - dots[0]) + down * (dots[3] - dots[2])
    return value, slope_y, slope_x
