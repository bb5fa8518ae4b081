"""Moving blocks between tensors of any strides and scratch memory of a kernel's choice.

This is what lets one compute loop serve NCHW, channels-last and every view of them.
"""

from typing import Any

from adaconv.runtime.cpu import host
from adaconv.runtime.cpu.jit import inline, routine
from adaconv.runtime.cpu.kernel import View
from adaconv.runtime.cpu.pointers import Pointer
from adaconv.runtime.cpu.shuffles import transpose
from adaconv.runtime.cpu.tiles import load, shape_for, store

Triple = tuple[int, int, int]
Corner = tuple[int, int, int, int]


@inline
def at(view: View, corner: Corner) -> Pointer:
    """The address of one element."""
    strides = view.strides
    start = corner[0] * strides[0] + corner[1] * strides[1]
    return view.data + (start + corner[2] * strides[2] + corner[3] * strides[3])


@inline
def read(buffer: Pointer, strides: Triple, view: View, corner: Corner, size: Triple) -> None:
    """Copy `size` channels, rows and columns, from `corner` of `view`, into `buffer`."""
    copy(buffer, strides, at(view, corner), view.strides[1:], size)


@inline
def write(view: View, corner: Corner, size: Triple, buffer: Pointer, strides: Triple) -> None:
    """The reverse of `read`."""
    copy(at(view, corner), view.strides[1:], buffer, strides, size)


@inline
def clear(buffer: Pointer, count: int) -> None:
    """Set `count` elements to 0."""
    for index in range(count):
        buffer[index] = 0


@inline
def _density(count: int, stride: int) -> int:
    return stride if count > 1 else 2**62


@inline
def copy(target: Pointer, to: Triple, source: Pointer, of: Triple, size: Triple) -> None:
    """Copy a 3-D block, given the target's strides `to` and the source's `of`."""
    outer, middle, inner = (size[0], to[0], of[0]), (size[1], to[1], of[1]), (size[2], to[2], of[2])
    _copy(target, source, _plain(outer), _plain(middle), _plain(inner))


@inline
def _plain(axis: Triple) -> Triple:
    # Numba would compile `_copy` again for each mix of constants.
    return axis[0] + 0, axis[1] + 0, axis[2] + 0


@routine
def _copy(target: Pointer, source: Pointer, outer: Triple, middle: Triple, inner: Triple) -> None:
    """Each axis is `(count, target stride, source stride)`."""
    if middle[1] == inner[0] * inner[1] and middle[2] == inner[0] * inner[2]:
        middle, inner = (1, 0, 0), (middle[0] * inner[0], inner[1], inner[2])
    # Innermost goes the axis that is densest in the target, then the densest in the source.
    if _density(outer[0], outer[1]) < _density(inner[0], inner[1]):
        outer, inner = inner, outer
    if _density(middle[0], middle[1]) < _density(inner[0], inner[1]):
        middle, inner = inner, middle
    if _density(outer[0], outer[2]) < _density(middle[0], middle[2]):
        outer, middle = middle, outer
    if middle[1] == inner[0] * inner[1] and middle[2] == inner[0] * inner[2]:
        outer, middle, inner = (1, 0, 0), outer, (middle[0] * inner[0], inner[1], inner[2])
    if inner[2] == 1 and middle[0] < min(outer[0], 8):  # A short loop would be mostly set-up.
        outer, middle = middle, outer
    rows, to_row, of_row = middle
    columns, to_column, of_column = inner
    side = 0  # The longest vector that can be moved.
    if to_column == 1:
        side = columns if of_column == 1 else min(rows, columns) if of_row == 1 else 0
    for _ in range(outer[0]):
        if host.LANES == 16 and side >= 16:
            _in_sixteens(target, source, middle, inner)
        elif side >= 8:
            _in_eights(target, source, middle, inner)
        elif side >= 4:
            _in_fours(target, source, middle, inner)
        else:
            for row in range(rows):
                into, out_of = target + row * to_row, source + row * of_row
                column = 0
                while column < columns:
                    into[column * to_column] = out_of[column * of_column]
                    column += 1
        target += outer[1]
        source += outer[2]


def _in_vectors(side: int) -> Any:
    """An axis's last vector overlaps the one before it, so there is no remainder."""

    @inline
    def move(target: Pointer, source: Pointer, middle: Triple, inner: Triple) -> None:
        (rows, to_row, of_row), (columns, _, of_column) = middle, inner
        vector, square = shape_for(target, 1, side), shape_for(target, side, side)
        if of_column == 1 and columns == side:
            for row in range(rows):
                store(target + row * to_row, 0, load(vector, source + row * of_row, 0))
            return
        if of_column == 1:
            for row in range(rows):
                into, out_of = target + row * to_row, source + row * of_row
                column, last = 0, columns - side
                while column < last:
                    store(into + column, 0, load(vector, out_of + column, 0))
                    column += side
                store(into + last, 0, load(vector, out_of + last, 0))
            return
        # The side with the longer stride is the one in main memory. Follow its rows, but always
        # fill whole cache lines of the target.
        width = columns if to_row > of_column else 16
        first = 0
        while first < columns:
            end, i = min(first + width, columns), 0
            while i < rows:
                row, j = min(i, rows - side), first
                out_of, into = source + row, target + row * to_row
                while j < end:
                    column = min(j, columns - side)
                    block = transpose(load(square, out_of + column * of_column, of_column))
                    store(into + column, to_row, block)
                    j += side
                i += side
            first = end

    return move


_in_sixteens, _in_eights, _in_fours = map(_in_vectors, (16, 8, 4))
