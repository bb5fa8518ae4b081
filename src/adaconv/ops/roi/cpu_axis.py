"""Where a bin's samples lie along one axis. A bin's weights are the product of its two axes'."""

from typing import Any, NamedTuple

import numpy as np

from adaconv.ops.roi.reference import MAX_COORDINATE
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.pointers import Pointer, as_indices
from adaconv.runtime.cpu.tiles import TileType, store, zeros

# A bin's axis is a list of entries: a pixel's place in a plane, its weight, and that weight's slope.
ENTRY, WEIGHT, SLOPE = 4, 1, 2


class Side(NamedTuple):
    """A RoI along one axis, in input pixels."""

    start: float
    length: float
    bin_length: float
    samples: float
    step: float


def axis_size(size: int) -> int:
    """Scratch elements for one axis of a map `size` long."""
    return ENTRY * (size + 5)


def axis_geometry(real: Any) -> tuple[Any, Any, Any]:
    """Specialise on the dtype, so that samples are kept or dropped as the reference's are."""
    Blank = TileType(real, 1, 2 * ENTRY)

    @inline
    def bounded(value: float) -> float:
        most = real(MAX_COORDINATE)
        return most if value > most else -most if value < -most else value

    @inline
    def side(
        low: float, high: float, bins: int, scale: float, samples: int, sensitive: bool
    ) -> Side:
        low, high, half = bounded(low), bounded(high), real(0.5)
        if sensitive:
            low = np.copysign(np.floor(abs(low) + half), low)
            high = np.copysign(np.floor(abs(high) + half), high) + real(1)
        start = low * real(scale) - half
        length = high * real(scale) - half - start
        if sensitive and length < real(0.1):
            length = real(0.1)
        bin_length = length / real(bins)
        count = real(samples) if samples else np.ceil(bin_length)
        return Side(start, length, bin_length, count, bin_length / max(count, real(1)))

    @inline
    def list_pixels(
        entries: Pointer,
        side: Side,
        shift: float,
        bin_: int,
        size: int,
        stride: int,
        sensitive: bool,
    ) -> tuple[int, float]:
        """Fill `entries`. Returns their number, and the factor that makes their sum a mean."""
        start = side.start + shift * side.length + real(bin_) * side.bin_length
        phase, margin = (real(0), real(0.5)) if sensitive else (real(0.5), real(1))
        last = real(size - 1)
        index, turn, visited = real(0), real(1), side.samples
        if side.step < 0:  # Pixels are listed in rising order.
            index, turn = side.samples - real(1), real(-1)
        elif side.step > 0.5 and visited > 2 * size + 6:  # Most samples are off the map.
            index = max(np.floor((-margin - start) / side.step - real(1)), real(0))
            visited = min(real(2 * size + 6), side.samples - index)
        end, previous, kept = -2 * ENTRY, -2, 0
        store(entries, 0, zeros(Blank))
        while visited > 0:
            position = start + (index + phase) * side.step
            index, visited = index + turn, visited - real(1)
            if not (position >= -margin and position <= last + margin):
                continue
            slope = real((position >= 0) & (position < last))
            position = min(max(position, real(0)), last)
            pixel = int(position)
            fraction = position - real(pixel)
            end += ENTRY * min(pixel - previous, 2)
            previous, kept, entry = pixel, kept + 1, entries + end
            as_indices(entry)[0] = pixel * stride
            as_indices(entry + ENTRY)[0] = min(pixel + 1, size - 1) * stride
            entry[WEIGHT] += real(1) - fraction
            entry[ENTRY + WEIGHT] += fraction
            entry[SLOPE] -= slope
            entry[ENTRY + SLOPE] += slope
            store(entry + 2 * ENTRY, 0, zeros(Blank))
        divisor = max(real(kept) if sensitive else side.samples, real(1))
        return end // ENTRY + 2, start if np.isnan(start) else real(1) / divisor

    return bounded, side, list_pixels
