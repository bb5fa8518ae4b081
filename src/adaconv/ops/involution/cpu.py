"""Involution on CPUs.

A task copies a patch of a few groups into channels-last scratch memory. Vectors then run along a
group's channels, and a tile holds one row of one position's window.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adaconv.runtime.cpu import host
from adaconv.runtime.cpu.blocks import at, clear, read, write
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import Grid, View, kernel
from adaconv.runtime.cpu.planning import (
    TASKS_PER_THREAD,
    cached_plan,
    ceil_div,
    even_size,
    round_up,
)
from adaconv.runtime.cpu.pointers import Pointer
from adaconv.runtime.cpu.shuffles import sum_lanes, sum_rows
from adaconv.runtime.cpu.tiles import TileType, load, store, zeros

# What a pass computes, from the other two.
OUTPUT, GRAD_KERNEL, GRAD_INPUT = range(3)


class Plan(NamedTuple):
    kernel_h: int
    stride_h: int
    stride_w: int
    padding_h: int
    padding_w: int
    dilation_h: int
    dilation_w: int
    group_width: int
    # A task's share of the channels, and of the rows and columns of what the pass computes.
    channels: int
    rows: int
    columns: int
    # Output rows whose kernels are in scratch memory at once.
    band: int
    # Where each buffer starts in scratch memory, after the input patch.
    outputs_at: int
    kernels_at: int


class Span(NamedTuple):
    """A task's range along one axis."""

    first_output: int
    outputs: int
    first_input: int
    inputs: int


@inline
def _span(
    target: int, start: int, count: int, sizes: tuple[int, int], window: tuple[int, int, int]
) -> Span:
    """The outputs that a task visits and the image pixels that it reads or owns."""
    (input_size, output_size), (reach, stride, padding) = sizes, window
    if target == GRAD_INPUT:
        low, high = start, min(start + count, input_size)
        first = max(0, (low + padding - reach + stride - 1) // stride)
        end = min(output_size, (high - 1 + padding) // stride + 1)
    else:
        first, end = start, min(start + count, output_size)
        low = max(0, first * stride - padding)
        high = min(input_size, (end - 1) * stride - padding + reach + 1)
    return Span(first, max(0, end - first), low, max(0, high - low))


@kernel
def _involution(dtype: Any, target: int, kernel_w: int, lanes: int) -> Callable[..., None]:
    Pixel, Window = TileType(dtype, 1, lanes), TileType(dtype, kernel_w, lanes)
    Weights, WeightRow = TileType(dtype, kernel_w, 1), TileType(dtype, 1, kernel_w)

    @inline
    def position(
        window: Pointer, down: int, right: int, weights: Pointer, rows: int, output: Pointer
    ) -> None:
        """One pass for `lanes` channels of one position, over `rows` rows of its window."""
        value = zeros(Pixel) if target == OUTPUT else load(Pixel, output, 0)
        for _ in range(rows):
            pixels = load(Window, window, right)
            if target == OUTPUT:
                value += sum_rows(load(Weights, weights, 1) * pixels)
            elif target == GRAD_KERNEL:
                store(weights, 0, load(WeightRow, weights, 0) + sum_lanes(pixels * value))
            else:
                store(window, right, pixels + load(Weights, weights, 1) * value)
            window += down
            weights += kernel_w
        if target == OUTPUT:
            store(output, 0, value)

    def task(
        index: int, scratch: Pointer, input: View, kernels: View, output: View, plan: Plan
    ) -> None:
        extent = input.shape if target == GRAD_INPUT else output.shape
        index, chunk = divmod(index, -(-extent[1] // plan.channels))
        index, tile_x = divmod(index, -(-extent[3] // plan.columns))
        image, tile_y = divmod(index, -(-extent[2] // plan.rows))
        reach_h, reach_w = (plan.kernel_h - 1) * plan.dilation_h, (kernel_w - 1) * plan.dilation_w
        along_h = reach_h, plan.stride_h, plan.padding_h
        along_w = reach_w, plan.stride_w, plan.padding_w
        y = _span(target, tile_y * plan.rows, plan.rows, (input.shape[2], output.shape[2]), along_h)
        x = _span(
            target, tile_x * plan.columns, plan.columns, (input.shape[3], output.shape[3]), along_w
        )
        channel = chunk * plan.channels
        channels = min(plan.channels, extent[1] - channel)
        taps, groups = plan.kernel_h * kernel_w, channels // plan.group_width

        # The patch has the columns of every window, padding included, but only the image's rows.
        left = x.first_output * plan.stride_w - plan.padding_w
        right = left + (x.outputs - 1) * plan.stride_w + reach_w + 1
        origin = left
        if target == GRAD_INPUT:  # A stride may leave pixels out of every window.
            origin, right = min(left, x.first_input), max(right, x.first_input + x.inputs)
        pitch = (right - origin) * channels
        image_part, patch_strides = (
            scratch + (x.first_input - origin) * channels,
            (1, pitch, channels),
        )
        corner = image, channel, y.first_input, x.first_input
        clear(scratch, y.inputs * pitch)
        if target != GRAD_INPUT:
            read(image_part, patch_strides, input, corner, (channels, y.inputs, x.inputs))

        outputs, output_strides = scratch + plan.outputs_at, (1, x.outputs * channels, channels)
        first_row, end_row = y.first_output, y.first_output + y.outputs
        while first_row < end_row:
            band = min(plan.band, end_row - first_row)
            output_corner = image, channel, first_row, x.first_output
            output_size = channels, band, x.outputs
            kernel_corner = image, channel // plan.group_width * taps, first_row, x.first_output
            kernel_size = groups * taps, band, x.outputs
            weights, strides = (
                scratch + plan.kernels_at,
                (1, x.outputs * groups * taps, groups * taps),
            )
            if target == GRAD_KERNEL:
                clear(weights, band * strides[1])
            elif kernels.strides[1] == 1:
                weights, strides = at(kernels, kernel_corner), kernels.strides[1:]
            else:
                read(weights, strides, kernels, kernel_corner, kernel_size)
            if target != OUTPUT:
                read(outputs, output_strides, output, output_corner, output_size)

            result = outputs
            for row in range(band):
                top = (first_row + row) * plan.stride_h - plan.padding_h - y.first_input
                skipped = max(0, -(top // plan.dilation_h))
                rows = min(plan.kernel_h, -((top - y.inputs) // plan.dilation_h)) - skipped
                windows = scratch + (
                    (top + skipped * plan.dilation_h) * pitch + (left - origin) * channels
                )
                for column in range(x.outputs):
                    window = windows + column * plan.stride_w * channels
                    group = weights + (row * strides[1] + column * strides[2] + skipped * kernel_w)
                    for _ in range(groups):
                        for _ in range(plan.group_width // lanes):
                            down, step = plan.dilation_h * pitch, plan.dilation_w * channels
                            position(window, down, step, group, rows, result)
                            window += lanes
                            result += lanes
                        group += taps

            if target == OUTPUT:
                write(output, output_corner, output_size, outputs, output_strides)
            elif target == GRAD_KERNEL:
                write(kernels, kernel_corner, kernel_size, weights, strides)
            first_row += band
        if target == GRAD_INPUT:
            write(input, corner, (channels, y.inputs, x.inputs), image_part, patch_strides)

    return task


@cached_plan
def _plan(
    target: int,
    input_shape: Sequence[int],
    kernel_shape: Sequence[int],
    interleaved: bool,
    window: Sequence[int],
    threads: int,
) -> tuple[int, Grid, Plan]:
    batch, all_channels, height, width = input_shape
    _, groups, kernel_h, kernel_w, out_h, out_w = kernel_shape
    stride_h, stride_w, _, _, dilation_h, dilation_w = window
    reach_h, reach_w = (kernel_h - 1) * dilation_h, (kernel_w - 1) * dilation_w
    group_width, taps = all_channels // groups, kernel_h * kernel_w
    lanes = max(size for size in range(1, 33) if group_width % size == 0)
    extent_h, extent_w = (height, width) if target == GRAD_INPUT else (out_h, out_w)
    step_h, step_w = (1, 1) if target == GRAD_INPUT else (stride_h, stride_w)

    # Long runs of memory are fast: across groups if the kernels are channels-last, else along rows.
    channels = group_width * even_size(groups, (64 if interleaved else 16) // group_width)
    pixels = host.CACHE_BYTES // (4 * channels)
    columns = even_size(extent_w, max(pixels // (16 * step_w), 2 * reach_w // step_w, 8))
    patch_w = columns * step_w + 2 * reach_w + stride_w
    rows = max(pixels // (columns * step_w * step_h), 2 * reach_h // step_h, 1)
    others = batch * ceil_div(all_channels, channels) * ceil_div(extent_w, columns)
    if threads > 1:
        strips = ceil_div(TASKS_PER_THREAD * threads, others)
        rows = min(rows, max(ceil_div(extent_h, strips), kernel_h))
    rows = even_size(extent_h, rows)

    out_columns = min(
        out_w, (columns + reach_w) // stride_w + 1 if target == GRAD_INPUT else columns
    )
    weights = channels // group_width * taps
    band = even_size(out_h, host.CACHE_BYTES // (16 * out_columns * (weights + channels)))
    outputs_at = round_up(min(height, rows * step_h + reach_h) * patch_w * channels, 16)
    kernels_at = outputs_at + round_up(band * out_columns * channels, 16)
    grid = Grid(
        tasks=others * ceil_div(extent_h, rows),
        scratch=kernels_at + band * out_columns * weights,
        work=batch * all_channels * out_h * out_w * (taps + 8),
    )
    sizes = group_width, channels, rows, columns, band, outputs_at, kernels_at
    return lanes, grid, Plan(kernel_h, *window, *sizes)  # type: ignore[call-arg]


def _run(target: int, input: Tensor, kernel: Tensor, output: Tensor, *window: list[int]) -> None:
    kernels = kernel.flatten(1, 3)
    lanes, grid, plan = _plan(
        target,
        input.shape,
        kernel.shape,
        kernels.stride(1) == 1,
        (*window[0], *window[1], *window[2]),
        torch.get_num_threads(),
    )
    _involution(input.dtype, target, kernel.shape[3], lanes)(grid, input, kernels, output, plan)
    if target == GRAD_KERNEL and kernels.data_ptr() != kernel.data_ptr():
        kernel.copy_(kernels.view(kernel.shape))


def forward(output: Tensor, input: Tensor, kernel: Tensor, *window: list[int]) -> None:
    """Fill `output`."""
    _run(OUTPUT, input, kernel, output, *window)


def backward(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    kernel: Tensor,
    *window: list[int],
) -> None:
    """Fill the gradients of the input and the kernel."""
    grad_input, grad_kernel = gradients
    if grad_input is not None:
        _run(GRAD_INPUT, grad_input, kernel, grad_output, *window)
    if grad_kernel is not None:
        _run(GRAD_KERNEL, input, grad_kernel, grad_output, *window)
