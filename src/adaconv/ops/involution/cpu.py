"""Involution on CPUs.

A task copies a patch of a few groups into channels-last scratch memory. Vectors then run along a
group's channels, and a tile holds one row of one position's window.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adaconv.ops.involution.cpu_plan import GRAD_INPUT, GRAD_KERNEL, OUTPUT, Plan, plan_pass
from adaconv.runtime.cpu.blocks import Corner, Triple, at, clear, read, write
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import View, kernel
from adaconv.runtime.cpu.pointers import Pointer
from adaconv.runtime.cpu.shuffles import sum_lanes, sum_rows
from adaconv.runtime.cpu.tiles import TileType, load, store, zeros


class Span(NamedTuple):
    """A task's range along one axis."""

    first_output: int
    outputs: int
    first_input: int
    inputs: int


@inline
def _span(target: int, start: int, count: int, axis: tuple[int, int, int, int, int]) -> Span:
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


class Band(NamedTuple):
    """Some rows of a tensor, channels-last: in place if they lie so, else in scratch memory."""

    data: Pointer
    strides: Triple
    corner: Corner
    size: Triple


@inline
def _open(view: View, corner: Corner, size: Triple, spare: Pointer, filled: bool) -> Band:
    if view.strides[1] == 1:
        return Band(at(view, corner), view.strides[1:], corner, size)
    strides = 1, size[2] * size[0], size[0]
    if filled:
        read(spare, strides, view, corner, size)
    return Band(spare, strides, corner, size)


@inline
def _close(view: View, band: Band) -> None:
    if view.strides[1] != 1:
        write(view, band.corner, band.size, band.data, band.strides)


def _position(dtype: Any, target: int, kernel_w: int, lanes: int) -> Any:
    Pixel, Window = TileType(dtype, 1, lanes), TileType(dtype, kernel_w, lanes)
    Weights, WeightRow = TileType(dtype, kernel_w, 1), TileType(dtype, 1, kernel_w)

    @inline
    def position(
        window: Pointer,
        steps: tuple[int, int],
        weights: Pointer,
        rows: int,
        output: Pointer,
        first: bool,
    ) -> None:
        """One pass for `lanes` channels of one position, over `rows` rows of its window."""
        value = zeros(Pixel) if target == OUTPUT else load(Pixel, output, 0)
        for _ in range(rows):
            pixels = load(Window, window, steps[1])
            if target == OUTPUT:
                value += sum_rows(load(Weights, weights, 1) * pixels)
            elif target == GRAD_KERNEL:
                sums = sum_lanes(pixels * value)
                store(weights, 0, sums if first else sums + load(WeightRow, weights, 0))
            else:
                store(window, steps[1], pixels + load(Weights, weights, 1) * value)
            window += steps[0]
            weights += kernel_w
        if target == OUTPUT:
            store(output, 0, value)

    return position


@kernel
def _involution(
    dtype: Any, target: int, kernel_w: int, lanes: int, blocks: int
) -> Callable[..., None]:
    position = _position(dtype, target, kernel_w, lanes)

    @inline
    def sweep(
        patch: Pointer, pitch: int, height: int, top: int, weights: Band, outputs: Band, plan: Plan
    ) -> None:
        """Visit a band's positions. `top` is its first window's row in a patch `height` high."""
        channels, taps = outputs.size[0], plan.kernel_h * kernel_w
        steps = plan.dilation_h * pitch, plan.dilation_w * channels
        for row in range(outputs.size[1]):
            skipped = max(0, -(top // plan.dilation_h))
            rows = min(plan.kernel_h, -((top - height) // plan.dilation_h)) - skipped
            windows = patch + (top * pitch + skipped * steps[0])
            for column in range(outputs.size[2]):
                window = windows + column * plan.stride_w * channels
                output = outputs.data + (row * outputs.strides[1] + column * outputs.strides[2])
                group = weights.data + (row * weights.strides[1] + column * weights.strides[2])
                if target == GRAD_KERNEL and rows < plan.kernel_h:
                    clear(group, weights.size[0])
                group += skipped * kernel_w
                for _ in range(channels // (blocks * lanes)):
                    for block in range(blocks):
                        position(window, steps, group, rows, output, block == 0)
                        window += lanes
                        output += lanes
                    group += taps
            top += plan.stride_h

    def task(
        index: int, scratch: Pointer, input: View, kernels: View, output: View, plan: Plan
    ) -> None:
        extent = input.shape if target == GRAD_INPUT else output.shape
        index, chunk = divmod(index, -(-extent[1] // plan.channels))
        index, tile_x = divmod(index, -(-extent[3] // plan.columns))
        image, tile_y = divmod(index, -(-extent[2] // plan.rows))
        reach_h, reach_w = (plan.kernel_h - 1) * plan.dilation_h, (kernel_w - 1) * plan.dilation_w
        along_h = input.shape[2], output.shape[2], reach_h, plan.stride_h, plan.padding_h
        along_w = input.shape[3], output.shape[3], reach_w, plan.stride_w, plan.padding_w
        y = _span(target, tile_y * plan.rows, plan.rows, along_h)
        x = _span(target, tile_x * plan.columns, plan.columns, along_w)
        channel, taps = chunk * plan.channels, plan.kernel_h * kernel_w
        channels = min(plan.channels, extent[1] - channel)
        first_group, groups = channel // (blocks * lanes), channels // (blocks * lanes)

        # The patch has the columns of every window, padding included, but only the image's rows.
        origin = left = x.first_output * plan.stride_w - plan.padding_w
        right = left + (x.outputs - 1) * plan.stride_w + reach_w + 1
        if target == GRAD_INPUT:  # A stride may leave pixels out of every window.
            origin, right = min(left, x.first_input), max(right, x.first_input + x.inputs)
        pitch = (right - origin) * channels
        pixels, strides = scratch + (x.first_input - origin) * channels, (1, pitch, channels)
        corner, size = (
            (image, channel, y.first_input, x.first_input),
            (channels, y.inputs, x.inputs),
        )
        clear(scratch, y.inputs * pitch)
        if target != GRAD_INPUT:
            read(pixels, strides, input, corner, size)

        for row in range(y.first_output, y.first_output + y.outputs, plan.band):
            rows = min(plan.band, y.first_output + y.outputs - row)
            place = (image, channel, row, x.first_output), (channels, rows, x.outputs)
            outputs = _open(output, place[0], place[1], scratch + plan.outputs_at, target != OUTPUT)
            place = (
                (image, first_group * taps, row, x.first_output),
                (groups * taps, rows, x.outputs),
            )
            weights = _open(
                kernels, place[0], place[1], scratch + plan.kernels_at, target != GRAD_KERNEL
            )
            top = row * plan.stride_h - plan.padding_h - y.first_input
            sweep(
                scratch + (left - origin) * channels, pitch, y.inputs, top, weights, outputs, plan
            )
            if target == OUTPUT:
                _close(output, outputs)
            elif target == GRAD_KERNEL:
                _close(kernels, weights)
        if target == GRAD_INPUT:
            write(input, corner, size, pixels, strides)

    return task


def _run(target: int, input: Tensor, kernel: Tensor, output: Tensor, *window: list[int]) -> None:
    kernels = kernel.flatten(1, 3)
    lanes, grid, plan = plan_pass(
        target,
        input.shape,
        kernel.shape,
        kernels.stride(1) == 1,
        (*window[0], *window[1], *window[2]),
        torch.get_num_threads(),
    )
    compiled = _involution(input.dtype, target, kernel.shape[3], lanes, plan.group_width // lanes)
    compiled(grid, input, kernels, output, plan)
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
