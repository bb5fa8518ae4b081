"""A box's extent along one axis, and the sliding sum over it.

The sum never subtracts (van Herk's scheme, usually used for maxima), unlike an integral image. So
it is as accurate as a direct sum, and a NaN or an outlier reaches only the boxes that cover it.
"""

from typing import NamedTuple

import numpy as np

from adaconv.ops.box.reference import MAX_EDGE
from adaconv.runtime.cpu import host
from adaconv.runtime.cpu.jit import inline, routine
from adaconv.runtime.cpu.pointers import Pointer, prefetch
from adaconv.runtime.cpu.shuffles import total
from adaconv.runtime.cpu.tiles import load, shape_for, store, zeros

# Lines are summed in strips of this many lanes: a cache line of float32.
LANES = 16
# Where a plane is wide enough, a strip of four registers shares the cost of each step.
WIDE_LANES = host.VECTOR_BYTES


class Window(NamedTuple):
    """Pixels are counted from the output position."""

    first: int
    last: int
    # How much of the first and last pixels is covered.
    first_weight: float
    last_weight: float
    # The pixels that the low and high edges grow into.
    before: int
    after: int
    # The factor on the sum, and its relative fall as the window grows.
    scale: float
    dilution: float


class Lines(NamedTuple):
    """`length` lines, `pitch` apart. A source has one more, of zeros."""

    data: Pointer
    pitch: int
    length: int


@routine
def window(low: float, high: float, size: int, normalize: int, exact: int) -> Window:
    """Describe the window from `low` to `high`, inclusive, on an axis of `size` pixels."""
    if np.isnan(low) or np.isnan(high):
        return Window(size, size + 1, 0.0, 0.0, size, size, np.nan, np.nan)
    low, high = min(max(low, -MAX_EDGE), MAX_EDGE), min(max(high, -MAX_EDGE), MAX_EDGE)
    if not exact:
        low, high = np.ceil(low), np.floor(high)
    length = high - low + 1
    if length <= 0:
        return Window(size, size + 1, 0.0, 0.0, size, size, 0.0, 0.0)
    scale, dilution = (1 / length, 1 / length) if normalize else (1.0, 0.0)
    low, high = min(max(low, -size - 1), size + 1), min(max(high, -size - 1), size + 1)
    first, last = int(np.floor(low)), int(np.ceil(high))
    before, after = int(np.ceil(low)) - 1, int(np.floor(high)) + 1
    if first >= last:  # Within one pixel.
        return Window(first, first + 1, length, 0.0, before, after, scale, dilution)
    return Window(first, last, first + 1 - low, high + 1 - last, before, after, scale, dilution)


@routine
def slide(
    lanes: int,
    target: Lines,
    source: Lines,
    window: Window,
    partial: Pointer,
    keep: bool,
    ahead: Pointer,
) -> None:
    """Write each line's weighted window sum to `target`, or add it if `keep`.

    Lines are `lanes` long, a constant. `partial` is scratch memory for `2 * length + 3` of them.
    Meanwhile `length * LANES` elements from `ahead` are brought into the cache.
    """
    Line = shape_for(partial, 1, lanes)
    count, block = source.length, window.last - window.first
    # With no weight on the last pixel, even a NaN there must not count.
    last = window.last if window.last_weight > 0 else count
    start = 0
    # The windows of one block of outputs all hold the gap before line `start + last`. Each is a
    # sum backwards from that gap plus a sum forwards from it.
    while start < count:
        outputs = min(block, count - start)
        running = zeros(Line)
        step = min(block, max(outputs, count - window.first - start))
        while step > 0:
            step -= 1
            line = load(Line, _line(source, start + window.first + step), 0)
            store(partial + step * lanes, 0, running + line * window.first_weight)
            running += line
        running = zeros(Line)
        while step < outputs:
            line = load(Line, _line(source, start + last + step), 0)
            value = load(Line, partial + step * lanes, 0) + running + line * window.last_weight
            running += line
            address = target.data + (start + step) * target.pitch
            value *= window.scale
            store(address, 0, value + load(Line, address, 0) if keep else value)
            prefetch(ahead + (start + step) * LANES)
            step += 1
        start += block


@inline
def _line(source: Lines, index: int) -> Pointer:
    # As unsigned numbers, lines before the first are past the last too.
    return source.data + np.int64(min(np.uint64(index), np.uint64(source.length))) * source.pitch


@routine
def shifted_dot(left: Lines, right: Lines, shift: int) -> float:
    """The sum of `left[i] * right[i + shift]` over all lines, whole pitches included."""
    Line = shape_for(left.data, 1, LANES)
    position = max(0, -shift) * left.pitch
    end = min(left.length, left.length - shift) * left.pitch
    ours, theirs = left.data, right.data + shift * left.pitch
    result = 0.0
    while position < end:
        # Short runs in the tensor's precision, added up in float64.
        stop, even, odd = min(end, position + 128 * LANES), zeros(Line), zeros(Line)
        while position < stop:
            product = load(Line, ours + position, 0) * load(Line, theirs + position, 0)
            even, odd = odd, even + product
            position += LANES
        result += total(even + odd)
    return result
