"""Where the samples of eight bins lie along one axis. A bin's weights are its two axes' product."""

from typing import Any, NamedTuple

import numpy as np

from adaconv.ops.roi.reference import MAX_COORDINATE
from adaconv.runtime.cpu.blocks import clear
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.pointers import Pointer, as_indices
from adaconv.runtime.cpu.shuffles import stack
from adaconv.runtime.cpu.tiles import Tile, TileType, floor, load, store, to_indices, where, zeros

BINS = 8
# An axis is a list of entries. Each holds, for every bin, a pixel's place in a plane, its weight,
# and that weight's slope.
WEIGHT, SLOPE, ENTRY = BINS, 2 * BINS, 3 * BINS


class Side(NamedTuple):
    """A RoI along one axis, in input pixels."""

    start: float
    length: float
    bin_length: float
    samples: float
    step: float
    # However large the bin, only this many of its samples can be on the map.
    visited: int


class Axis(NamedTuple):
    entries: Pointer
    length: int


@inline
def entry(axis: Axis, index: int, bin_: int) -> tuple[int, float, float]:
    """One bin's place, weight and slope."""
    values = axis.entries + index * ENTRY
    return as_indices(values)[bin_], values[WEIGHT + bin_], values[SLOPE + bin_]


def axis_size(size: int, samples: int) -> int:
    """Scratch elements for one axis of a map `size` long."""
    return ENTRY * 2 * (samples or 2 * size + 6)


def axis_geometry(real: Any) -> tuple[Any, Any]:
    """Specialise on the dtype, so that samples are kept or dropped as the reference's are."""
    Bins = TileType(real, 1, BINS)

    @inline
    def bounded(value: float) -> float:
        most = real(MAX_COORDINATE)
        return most if value > most else -most if value < -most else value

    @inline
    def side(
        box: Pointer, bins: int, size: int, scale: float, samples: int, sensitive: bool
    ) -> Side:
        low, high, half = bounded(box[0]), bounded(box[2]), real(0.5)
        if sensitive:
            low = np.copysign(np.floor(abs(low) + half), low)
            high = np.copysign(np.floor(abs(high) + half), high) + real(1)
        start = low * real(scale) - half
        length = high * real(scale) - half - start
        if sensitive and length < real(0.1):
            length = real(0.1)
        bin_length = length / real(bins)
        count, visited = real(samples), samples
        if not samples:
            count = np.ceil(bin_length)
            visited = int(min(count, 2 * size + 6)) if count > 0 else 0
        return Side(start, length, bin_length, count, bin_length / max(count, real(1)), visited)

    @inline
    def list_pixels(
        entries: Pointer,
        side: Side,
        shift: Tile,
        bins: Tile,
        size: int,
        stride: int,
        sensitive: bool,
    ) -> tuple[Axis, Tile]:
        """Fill `entries`. Also returns the factors that turn their sums into means."""
        most = MAX_COORDINATE
        shift = where(shift > most, most, where(shift < -most, -most, shift))
        start = side.start + shift * side.length + bins * side.bin_length
        phase, margin = (0.0, 0.5) if sensitive else (0.5, 1.0)
        index, kept = zeros(Bins), zeros(Bins)
        if side.visited < side.samples:
            index = floor((-margin - start) / side.step - 1)
            index = where(index > 0, index, 0)
        # Samples that lie close together share their pixels. Others list two each.
        reach = (side.visited - 1) * side.step
        merged = 0 <= reach < 2 * side.visited - 3
        count = int(reach) + 3 if merged else 2 * side.visited
        first = floor(start + (index + phase) * side.step)
        clear(entries, count * ENTRY if merged else 0)
        for sample in range(side.visited):
            position = start + (index + phase) * side.step
            on_map = (
                (position >= -margin) & (position <= size - 1 + margin) & (index < side.samples)
            )
            pixel = floor(position)
            if merged:  # Rounding must not move a sample past the last entry.
                pixel = where(pixel > first + (count - 2), first + (count - 2), pixel)
            keep = where(on_map, zeros(Bins) + 1, 0)
            fraction = where(on_map, position - pixel, 0)
            slope = where((position >= 0) & (position < size - 1), keep, 0)
            index, kept = index + 1, kept + keep
            if merged:
                nearest = int(sample * side.step)
                for slot in range(max(nearest - 1, 0), min(nearest + 4, count)):
                    before, after = pixel == first + slot, pixel == first + (slot - 1)
                    values = entries + slot * ENTRY
                    weight = where(before, keep - fraction, where(after, fraction, 0))
                    store(values + WEIGHT, 0, load(Bins, values + WEIGHT, 0) + weight)
                    rise = where(after, slope, 0) - where(before, slope, 0)
                    store(values + SLOPE, 0, load(Bins, values + SLOPE, 0) + rise)
            else:
                values = entries + 2 * sample * ENTRY
                store(values, ENTRY, stack(pixel, pixel + 1))
                store(values + WEIGHT, ENTRY, stack(keep - fraction, fraction))
                store(values + SLOPE, ENTRY, stack(0 - slope, slope))
        for slot in range(count):
            values = entries + slot * ENTRY
            pixel = first + slot if merged else load(Bins, values, 0)
            pixel = where(pixel > 0, where(pixel < size - 1, pixel, size - 1), 0)
            # An entry that does not count is off the map, not at a pixel that may be NaN.
            unused = (load(Bins, values + WEIGHT, 0) == 0) & (load(Bins, values + SLOPE, 0) == 0)
            place = to_indices(where(unused, -1, pixel))
            store(as_indices(values), 0, where(place < size, place, size - 1) * stride)
        divisor = kept if sensitive else zeros(Bins) + side.samples
        return Axis(entries, count), where(
            start >= -np.inf, 1 / where(divisor > 1, divisor, 1), start
        )

    return side, list_pixels
