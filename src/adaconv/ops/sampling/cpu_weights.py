"""The layout that weights are read from: a matrix for each block, chunk of taps and panel."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from adaconv.ops.sampling.cpu_planes import Planes, block_channels
from adaconv.runtime.cpu.blocks import at, clear, copy
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import Grid, View, kernel
from adaconv.runtime.cpu.pointers import Pointer
from adaconv.runtime.cpu.replay import temporary


class Matrices(NamedTuple):
    # Each weight group's blocks, outputs, and panels of `panel` outputs.
    blocks: int
    outputs: int
    panels: int
    panel: int
    taps: int
    chunks: int
    chunk: int
    # A matrix's size, and its strides for an output and for a channel. Taps hold whole blocks.
    size: int
    output_stride: int
    channel_stride: int


@inline
def matrix_of(matrices: Matrices, block: int, chunk: int) -> int:
    """Where the first panel's matrix starts."""
    return (block * matrices.chunks + chunk) * matrices.panels * matrices.size


@inline
def move_matrix(
    matrix: Pointer,
    weight: View,
    planes: Planes,
    matrices: Matrices,
    which: tuple[int, int, int],
    out: bool,
) -> None:
    """Fill the matrix of a `(block, chunk, panel)` from a flat weight, or copy it `out` to one."""
    block, tap, output = which[0], which[1] * matrices.chunk, which[2] * matrices.panel
    channel, channels = block_channels(planes, block)
    outputs = min(matrices.panel, matrices.outputs - output)
    size = outputs, channels, min(matrices.chunk, matrices.taps - tap)
    tap_stride = planes.lanes * matrices.channel_stride
    ours = matrix, (matrices.output_stride, matrices.channel_stride, tap_stride)
    output += block // matrices.blocks * matrices.outputs
    start = at(weight, (output, channel % weight.shape[1], 0, tap))
    theirs = start, (weight.strides[0], weight.strides[1], weight.strides[3])
    if not out and size[0] * size[1] * size[2] < matrices.size:
        clear(matrix, matrices.size)
    target, source = (theirs, ours) if out else (ours, theirs)
    copy(target[0], target[1], source[0], source[1], size)


@kernel
def _transfer(dtype: Any) -> Callable[..., None]:
    def task(
        block: int,
        scratch: Pointer,
        packed: Pointer,
        weight: View,
        planes: Planes,
        matrices: Matrices,
        unpack: int,
    ) -> None:
        for panel in range(matrices.panels):
            for chunk in range(matrices.chunks):
                matrix = packed + (matrix_of(matrices, block, chunk) + panel * matrices.size)
                move_matrix(matrix, weight, planes, matrices, (block, chunk, panel), unpack > 0)

    return task


def flat_weight(weight: Tensor, planes: Planes, matrices: Matrices) -> Tensor:
    """The weight as `(outputs, channels, 1, taps)`."""
    _transfer(weight.dtype)  # Compiled now, so that a larger image does not wait for it.
    return weight.reshape(planes.blocks // matrices.blocks * matrices.outputs, -1, 1, matrices.taps)


def _run(
    packed: Tensor, weight: Tensor, planes: Planes, matrices: Matrices, unpack: bool
) -> Tensor:
    flat = flat_weight(weight, planes, matrices)
    grid = Grid(planes.blocks, 0, 8 * packed.numel())
    _transfer(weight.dtype)(grid, packed, flat, planes, matrices, unpack)
    return flat


def pack_weight(weight: Tensor, planes: Planes, matrices: Matrices) -> Tensor:
    """Copy an `(O, C / groups, Kh, Kw)` weight into new matrices."""
    packed = temporary(weight, planes.blocks * matrices.chunks * matrices.panels * matrices.size)
    _run(packed, weight, planes, matrices, False)
    return packed


def unpack_weight(weight: Tensor, packed: Tensor, planes: Planes, matrices: Matrices) -> None:
    """Copy matrices into an `(O, C / groups, Kh, Kw)` weight."""
    flat = _run(packed, weight, planes, matrices, True)
    if flat.data_ptr() != weight.data_ptr():
        weight.copy_(flat.view(weight.shape))
