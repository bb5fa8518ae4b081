"""Involution on CPUs. A task copies a patch of a few groups, and sweeps it band by band."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from adaconv.ops.involution.cpu_generator import generator, pack_generator
from adaconv.ops.involution.cpu_patch import Band, Patch, close_band, move_patch, open_band, span
from adaconv.ops.involution.cpu_plan import (
    COLUMNS,
    GRAD_INPUT,
    GRAD_KERNEL,
    OUTPUT,
    Plan,
    plan_pass,
)
from adaconv.ops.involution.cpu_sweeps import along_channels, along_columns
from adaconv.runtime.cpu.blocks import clear
from adaconv.runtime.cpu.kernel import View, kernel
from adaconv.runtime.cpu.pointers import Pointer


@kernel
def _involution(
    dtype: Any, target: int, kernel_w: int, lanes: int, blocks: int
) -> Callable[..., None]:
    """Groups are `blocks` vectors of `lanes` channels. With one lane, vectors run along rows."""
    cell, planar = blocks * lanes, lanes == 1
    can_generate, generate = not planar and target != GRAD_KERNEL, generator(dtype)
    if planar:
        sweep = along_columns(dtype, target)
    else:
        sweep = along_channels(dtype, target, kernel_w, lanes, blocks)

    def task(
        index: int,
        scratch: Pointer,
        input: View,
        kernels: View,
        output: View,
        weight: View,
        bias: View,
        plan: Plan,
    ) -> None:
        extent = input.shape if target == GRAD_INPUT else output.shape
        index, chunk = divmod(index, -(-extent[1] // plan.channels))
        index, tile_x = divmod(index, -(-extent[3] // plan.columns))
        image, tile_y = divmod(index, -(-extent[2] // plan.rows))
        reach_h = (plan.kernel_h - 1) * plan.dilation_h
        reach_w = (plan.kernel_w - 1) * plan.dilation_w
        along_h = input.shape[2], output.shape[2], reach_h, plan.stride_h, plan.padding_h
        along_w = input.shape[3], output.shape[3], reach_w, plan.stride_w, plan.padding_w
        y = span(target, tile_y * plan.rows, plan.rows, along_h)
        x = span(target, tile_x * plan.columns, plan.columns, along_w)
        channel, taps = chunk * plan.channels, plan.kernel_h * plan.kernel_w
        channels = min(plan.channels, extent[1] - channel)
        first_value, values = (
            channel // plan.group_width * taps,
            channels // plan.group_width * taps,
        )
        columns = -(-x.outputs // COLUMNS) * COLUMNS if planar else x.outputs

        origin = left = x.first_output * plan.stride_w - plan.padding_w
        right = left + (columns - 1) * plan.stride_w + reach_w + 1
        if target == GRAD_INPUT:  # A stride may leave pixels out of every window.
            origin, right = min(left, x.first_input), max(right, x.first_input + x.inputs)
        phases = plan.stride_w if planar else 1
        length = -((origin - right) // phases)
        pitch = phases * length * cell
        plane = (-(-y.inputs * pitch // 16) | 1) * 16
        patch = Patch(scratch, cell, phases, length, pitch, plane, y.inputs, left - origin)
        corner = image, channel, y.first_input, x.first_input
        size = channels, y.inputs, x.inputs
        clear(scratch, channels // cell * plane)
        if target != GRAD_INPUT:
            move_patch(patch, x.first_input - origin, input, corner, size, False)

        spare_outputs, spare_kernels = scratch + plan.outputs_at, scratch + plan.kernels_at
        if planar:
            output_strides = kernel_strides = (-(-plan.band * columns // 16) | 1) * 16, columns, 1
            whole = columns == x.outputs
            outputs_in_place = whole and output.strides[3] == 1 and target != OUTPUT
            kernels_in_place = whole and kernels.strides[3] == 1 and target != GRAD_KERNEL
            if not whole:  # The lanes past a row's end must add nothing.
                clear(spare_outputs, plan.generator_at - plan.outputs_at)
        else:
            output_strides = 1, columns * channels, channels
            kernel_strides = 1, columns * plan.kernel_pitch, plan.kernel_pitch
            outputs_in_place, kernels_in_place = output.strides[1] == 1, kernels.strides[1] == 1
        matrix = scratch + plan.generator_at
        if can_generate and weight.shape[0] > 0:
            pack_generator(matrix, plan.kernel_pitch, weight, bias, first_value, values)

        for row in range(y.first_output, y.first_output + y.outputs, plan.band):
            rows = min(plan.band, y.first_output + y.outputs - row)
            place = (image, channel, row, x.first_output), (channels, rows, x.outputs)
            outputs = Band(spare_outputs, output_strides, place[0], place[1])
            outputs = open_band(output, outputs, outputs_in_place, target != OUTPUT)
            place = (image, first_value, row, x.first_output), (values, rows, x.outputs)
            weights = Band(spare_kernels, kernel_strides, place[0], place[1])
            if can_generate and weight.shape[0] > 0:
                generate(weights, kernels, matrix)
            else:
                weights = open_band(kernels, weights, kernels_in_place, target != GRAD_KERNEL)
            result = outputs if target == OUTPUT else weights
            if planar and target != GRAD_INPUT:
                clear(result.data, result.size[0] * result.strides[0])
            top = row * plan.stride_h - plan.padding_h - y.first_input
            sweep(patch, top, weights, outputs, plan)
            if target == OUTPUT:
                close_band(output, result, outputs_in_place)
            elif target == GRAD_KERNEL:
                close_band(kernels, result, kernels_in_place)
        if target == GRAD_INPUT:
            move_patch(patch, x.first_input - origin, input, corner, size, True)

    return task


def run_pass(
    target: int,
    input: Tensor,
    kernels: Tensor,
    output: Tensor,
    kernel_shape: Sequence[int],
    window: Sequence[Sequence[int]],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    """Compute `target` from the other two of `input`, 4-D `kernels` and `output`.

    With a `weight` and a 4-D `bias`, `kernels` holds the features that they turn into kernels.
    """
    constants, grid, plan = plan_pass(
        target,
        input.shape,
        kernel_shape,
        kernels.stride(1) == 1,
        0 if weight is None else weight.shape[1],
        (*window[0], *window[1], *window[2]),
        input.element_size(),
        torch.get_num_threads(),
    )
    _involution(input.dtype, target, *constants)(grid, input, kernels, output, weight, bias, plan)


def forward(output: Tensor, input: Tensor, kernel: Tensor, *window: list[int]) -> None:
    """Fill `output`."""
    run_pass(OUTPUT, input, kernel.flatten(1, 3), output, kernel.shape, window)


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
        run_pass(GRAD_INPUT, grad_input, kernel.flatten(1, 3), grad_output, kernel.shape, window)
    if grad_kernel is not None:
        flat = grad_kernel.flatten(1, 3)
        run_pass(GRAD_KERNEL, input, flat, grad_output, kernel.shape, window)
        if flat.data_ptr() != grad_kernel.data_ptr():
            grad_kernel.copy_(flat.view(kernel.shape))
