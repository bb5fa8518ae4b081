"""What an involution task holds: a patch of the input, and bands of kernels and outputs."""

from typing import NamedTuple

from adaconv.ops.involution.cpu_plan import GRAD_INPUT
from adaconv.runtime.cpu.blocks import Corner, Triple, at, copy, read, write
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import View
from adaconv.runtime.cpu.pointers import Pointer


class Span(NamedTuple):
    """A task's range along one axis."""

    first_output: int
    outputs: int
    first_input: int
    inputs: int


@inline
def span(target: int, start: int, count: int, axis: tuple[int, int, int, int, int]) -> Span:
    """The outputs that a task visits and the image pixels that it reads or owns."""
    input_size, output_size, reach, stride, padding = axis
    if target == GRAD_INPUT:
        low, high = start, min(start + count, input_size)
        first = max(0, (low + padding - reach + stride - 1) // stride)
        end = min(output_size, (high - 1 + padding) // stride + 1)
    else:
        first, end = start, min(start + count, output_size)
        low = max(0, first * stride - padding)
        high = min(input_size, (end - 1) * stride - padding + reach + 1)
    return Span(first, max(0, end - first), low, max(0, high - low))


class Patch(NamedTuple):
    """The columns of every window, padding included, but only the image's rows.

    A plane holds `cell` channels, channels-last. A row's columns are dealt into `phases` runs of
    `length` cells, so that those which a stride visits in turn can be neighbours.
    """

    data: Pointer
    cell: int
    phases: int
    length: int
    pitch: int
    plane: int
    height: int
    # Where the first window starts.
    left: int


@inline
def column_at(patch: Patch, column: int) -> int:
    """Where in a row a column of the patch lies."""
    return (column % patch.phases * patch.length + column // patch.phases) * patch.cell


@inline
def move_patch(
    patch: Patch, first: int, view: View, corner: Corner, size: Triple, out: bool
) -> None:
    """Copy a block of `view` to the patch's columns from `first` on, or `out` of them."""
    channel, down, along = view.strides[1:]
    for phase in range(min(patch.phases, size[2])):
        ours, theirs = (
            patch.data + column_at(patch, first + phase),
            at(view, corner) + phase * along,
        )
        # Planes of single channels move whole, and others a row at a time.
        columns, whole = -((phase - size[2]) // patch.phases), patch.cell == 1
        shape = size[0] // patch.cell, columns, size[1] if whole else patch.cell
        to = patch.plane, patch.cell, patch.pitch if whole else 1
        of = channel * patch.cell, along * patch.phases, down if whole else channel
        for _ in range(1 if whole else size[1]):
            target, source = ((theirs, of), (ours, to)) if out else ((ours, to), (theirs, of))
            copy(target[0], target[1], source[0], source[1], shape)
            ours += patch.pitch
            theirs += down


class Band(NamedTuple):
    """Some rows of a tensor: in place, or in scratch memory."""

    data: Pointer
    strides: Triple
    corner: Corner
    size: Triple


@inline
def open_band(view: View, spare: Band, in_place: bool, filled: bool) -> Band:
    """The part of `view` that `spare` has room for."""
    if in_place:
        return Band(at(view, spare.corner), view.strides[1:], spare.corner, spare.size)
    if filled:
        read(spare.data, spare.strides, view, spare.corner, spare.size)
    return spare


@inline
def close_band(view: View, band: Band, in_place: bool) -> None:
    """Make sure that `view` holds what was written to the band."""
    if not in_place:
        write(view, band.corner, band.size, band.data, band.strides)
