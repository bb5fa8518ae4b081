"""ShapeConv's kernel on the CPU, where a BLAS would take longer than the convolution itself.

A task owns a block of channels, one to a lane, and walks down all their filters.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from adaconv.runtime.cpu import host
from adaconv.runtime.cpu.blocks import Triple, at, clear, copy
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import Grid, View, kernel
from adaconv.runtime.cpu.planning import ceil_div
from adaconv.runtime.cpu.pointers import Pointer, prefetch
from adaconv.runtime.cpu.shuffles import sum_rows
from adaconv.runtime.cpu.tiles import TileType, load, store

# In scratch memory, filters are (_ROWS, taps, _WIDTH) and matrices (taps, taps, _WIDTH).
_ROWS, _WIDTH = 8, 32
_LINE = 16  # Floats in a cache line.


def forward(output: Tensor, filters: Tensor, base: Tensor, shape: Tensor) -> None:
    _launch(base, None, output, filters, shape, None, None)


def backward(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    filters: Tensor,
    base: Tensor,
    shape: Tensor,
) -> None:
    grad_filters, grad_base, grad_shape = gradients
    shares = filters.new_empty(ceil_div(filters.shape[1], _WIDTH))
    _launch(base, shares, grad_filters, grad_output, shape, filters, grad_shape)
    if grad_base is not None:
        torch.sum(shares, 0, keepdim=True, out=grad_base)


def _launch(base: Tensor, shares: Tensor | None, *tensors: Any) -> None:
    rows, channels, taps = tensors[1].shape
    scratch = (3 * _ROWS + 2 * taps) * taps * _WIDTH
    grid = Grid(ceil_div(channels, _WIDTH), scratch, rows * channels * taps * taps)
    views = [None if tensor is None else tensor.unsqueeze(3) for tensor in tensors]
    _mix(base.dtype, taps)(grid, base, shares, *views)


@kernel
def _mix(dtype: Any, taps: int) -> Callable[..., None]:
    """Mix `source` into `target`.

    Given `filters` this is the backward pass: the matrices are transposed, and their gradient
    goes to `grad_shape` and to each task's share of `base`'s.
    """
    lanes = host.VECTOR_BYTES * 8 // dtype.bitwidth
    single, column = TileType(dtype, 1, lanes), TileType(dtype, taps, lanes)
    pitch = taps * _WIDTH

    def task(
        index: int,
        scratch: Pointer,
        base: Pointer,
        shares: Pointer,
        target: View,
        source: View,
        shape: View,
        filters: View,
        grad_shape: View,
    ) -> None:
        first, is_backward = index * _WIDTH, filters.shape[0] > 0
        width = min(_WIDTH, shape.shape[0] - first)
        given, mixed, plain = scratch, scratch + _ROWS * pitch, scratch + 2 * _ROWS * pitch
        matrices = scratch + 3 * _ROWS * pitch
        sums = matrices + taps * pitch
        clear(scratch, (3 * _ROWS + 2 * taps) * pitch)

        # Taking out a filter's mean and putting it back sets each row's sum to `base`.
        along, down = (pitch, _WIDTH) if is_backward else (_WIDTH, pitch)
        size = taps, taps, width
        copy(matrices, (along, down, 1), at(shape, (first, 0, 0, 0)), shape.strides[2::-1], size)
        _set_row_sums(matrices, along, down, taps, width, base[0])

        for row in range(0, source.shape[0], _ROWS):
            size = taps, min(_ROWS, source.shape[0] - row), width
            start, strides = _block(source, row, first)
            copy(given, (_WIDTH, pitch, 1), start, strides, size)
            if target.shape[0]:
                for lane in range(0, width, lanes):
                    for tap in range(taps):
                        weights = load(column, matrices + (tap * pitch + lane), _WIDTH)
                        for each in range(lane, _ROWS * pitch, pitch):
                            result = sum_rows(weights * load(column, given + each, _WIDTH))
                            store(mixed + (each + tap * _WIDTH), 0, result)
                start, strides = _block(target, row, first)
                copy(start, strides, mixed, (_WIDTH, pitch, 1), size)
            if is_backward:
                start, strides = _block(filters, row, first)
                copy(plain, (_WIDTH, pitch, 1), start, strides, size)
                for lane in range(0, width, lanes):
                    for tap in range(taps):
                        total = load(column, sums + (tap * pitch + lane), _WIDTH)
                        for each in range(lane, size[1] * pitch, pitch):
                            factor = load(single, given + (each + tap * _WIDTH), 0)
                            total += factor * load(column, plain + each, _WIDTH)
                        store(sums + (tap * pitch + lane), _WIDTH, total)

        if is_backward:
            shares[index] = -_set_row_sums(sums, down, along, taps, width, 0.0)
        if grad_shape.shape[0]:
            start, size = at(grad_shape, (first, 0, 0, 0)), (taps, taps, width)
            copy(start, grad_shape.strides[2::-1], sums, (_WIDTH, pitch, 1), size)

    return task


@inline
def _set_row_sums(
    matrices: Pointer, along: int, down: int, taps: int, width: int, wanted: float
) -> float:
    """Shift each row's entries so that they add up to `wanted`. Return the sum of the shifts."""
    shifts = 0.0
    for row in range(taps):
        for lane in range(width):
            entries, shift = matrices + (row * down + lane), float(wanted)
            for tap in range(taps):
                shift -= entries[tap * along]
            shift /= taps
            for tap in range(taps):
                entries[tap * along] += shift
            shifts += shift
    return shifts


@inline
def _block(view: View, row: int, first: int) -> tuple[Pointer, Triple]:
    """The address of a block of filters, and its strides by tap, row and channel."""
    start, (down, across, along, _) = at(view, (row, first, 0, 0)), view.strides
    # Rows lie too far apart for the hardware to foresee the next block.
    step = along if across == 1 else _WIDTH
    for ahead in range(_ROWS, 2 * _ROWS):
        for tap in range(view.shape[2]):
            for element in range(0, _WIDTH, _LINE):
                prefetch(start + (ahead * down + tap * step + element))
    return start, (along, down, across)
