"""The sums over a bin's pixels and their gradients, on packed planes or on the input itself."""

from typing import Any, NamedTuple

from numba import types

from adaconv.ops.roi.cpu_axis import BINS, ENTRY, SLOPE, WEIGHT, Axis, entry
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.pointers import Pointer, as_indices
from adaconv.runtime.cpu.shuffles import gather, scatter_add, total
from adaconv.runtime.cpu.tiles import Tile, TileType, load, store, where, zeros

# Few enough that their pixels stay in the cache from one entry to the next.
_CHANNELS = 8


class Maps(NamedTuple):
    """Where the pixels and their gradients start, and the step to the next block or channel."""

    pixels: Pointer
    gradients: Pointer
    step: int
    length: int


def along_channels(dtype: Any, lanes: int, backward: bool) -> Any:
    """One bin, with a vector for each block of packed channels."""
    Block = TileType(dtype, 1, lanes)

    @inline
    def pool(
        values: Pointer,
        maps: Maps,
        rows: Axis,
        columns: Axis,
        bin_: int,
        share: float,
        wants: tuple[bool, bool],
    ) -> tuple[float, float]:
        """Fill `values`. Backward, spread them, and return the gradient of the bin's y and x."""
        grad_y, grad_x = 0.0, 0.0
        for block in range(maps.length):
            value = values + block * lanes
            sums = load(Block, value, 0) * share if backward else zeros(Block)
            along_y, along_x = zeros(Block), zeros(Block)
            for i in range(rows.length):
                row, weight_y, slope_y = entry(rows, i, bin_)
                for j in range(columns.length):
                    column, weight_x, slope_x = entry(columns, j, bin_)
                    place = block * maps.step + (row + column) * lanes
                    if not backward:
                        sums += load(Block, maps.pixels + place, 0) * (weight_y * weight_x)
                    if backward and wants[0]:
                        target = maps.gradients + place
                        store(target, 0, load(Block, target, 0) + sums * (weight_y * weight_x))
                    if backward and wants[1]:
                        pixel = load(Block, maps.pixels + place, 0)
                        along_y += pixel * (slope_y * weight_x)
                        along_x += pixel * (weight_y * slope_x)
            if backward:
                grad_y, grad_x = grad_y + total(along_y * sums), grad_x + total(along_x * sums)
            else:
                store(value, 0, sums * share)
        return grad_y, grad_x

    return pool


def along_bins(dtype: Any, backward: bool) -> Any:
    """A vector of bins, channel by channel, with each pixel read on its own."""
    Bins, Places = TileType(dtype, 1, BINS), TileType(types.int32, 1, BINS)

    @inline
    def pool(
        values: tuple[Pointer, int],
        maps: Maps,
        starts: Tile,
        rows: Axis,
        columns: Axis,
        share: Tile,
        wants: tuple[bool, bool],
    ) -> tuple[Tile, Tile]:
        """`values` has a row for each channel, and `starts` is where each bin's score map is."""
        grad_y, grad_x = zeros(Bins) * share, zeros(Bins) * share
        for channel in range(0 if backward else maps.length):
            store(values[0] + channel * values[1], 0, zeros(Bins) * share)
        for first in range(0, maps.length, _CHANNELS):
            for i in range(rows.length):
                y = rows.entries + i * ENTRY
                row, weight_y = load(Places, as_indices(y), 0), load(Bins, y + WEIGHT, 0) * share
                for j in range(columns.length):
                    x = columns.entries + j * ENTRY
                    column, weight_x = load(Places, as_indices(x), 0), load(Bins, x + WEIGHT, 0)
                    used, weight = (row >= 0) & (column >= 0), weight_y * weight_x
                    places, dots = starts + where(used, row + column, 0), zeros(Bins)
                    for channel in range(first, min(first + _CHANNELS, maps.length)):
                        address, start = values[0] + channel * values[1], channel * maps.step
                        value = load(Bins, address, 0)
                        if not backward:
                            pixels = where(used, gather(maps.pixels + start, places), 0)
                            store(address, 0, value + pixels * weight)
                        if backward and wants[0]:
                            added = where(used, value * weight, 0)
                            scatter_add(maps.gradients + start, places, added)
                        if backward and wants[1]:
                            dots += where(used, gather(maps.pixels + start, places), 0) * value
                    if backward:
                        grad_y += dots * (load(Bins, y + SLOPE, 0) * share * weight_x)
                        grad_x += dots * (weight_y * load(Bins, x + SLOPE, 0))
        return grad_y, grad_x

    return pool
