"""Deformable convolution on CPUs: samples go into a cache-sized panel, then a matrix product."""

from collections.abc import Callable, Sequence
from math import gcd
from typing import Any

import torch
from torch import Tensor

from adaconv.ops.deform_conv import cpu_bfloat16
from adaconv.ops.sampling.cpu_depthwise import plan_depthwise
from adaconv.ops.sampling.cpu_launch import (
    Mixer,
    Operands,
    Plan,
    plan_backward,
    plan_forward,
    run_backward,
    run_forward,
)
from adaconv.ops.sampling.cpu_loops import Step, backward_task, forward_task
from adaconv.ops.sampling.cpu_planes import Planes, plan_planes
from adaconv.ops.sampling.cpu_table import PIXELS, TAPS, Window, bilinear, plane_of
from adaconv.ops.sampling.cpu_weights import Matrices, matrix_of, move_matrix
from adaconv.runtime.cpu.blocks import clear
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import View, kernel
from adaconv.runtime.cpu.planning import cached_plan, ceil_div, even_size, odd_lines, round_up
from adaconv.runtime.cpu.pointers import Pointer, prefetch
from adaconv.runtime.cpu.product import product, product_shape
from adaconv.runtime.cpu.tiles import TileType, load, store, zeros
from adaconv.runtime.tensors import compute_dtype

keeps_dtypes = cpu_bfloat16.suits


def _sampler(dtype: Any, block_lanes: int, pitch: int) -> Any:
    gather, _ = bilinear(dtype, block_lanes)

    @inline
    def sample(step: Step, input: Pointer, planes: Planes) -> None:
        """Fill the panel: a row of taps and channels for each pixel."""
        for pixel in range(step.pixels):
            plane = input + plane_of(step.table, planes, step.block, pixel)
            row = step.scratch + pixel * pitch
            for tap in range(step.taps):
                store(row + tap * block_lanes, 0, gather(step.table, plane, planes, pixel, tap))

    return sample


def _panel_pitch(block_lanes: int, lanes: int) -> int:
    return odd_lines(round_up(TAPS * block_lanes, lanes))


@kernel
def _forward(dtype: Any, block_lanes: int, rows: int, lanes: int) -> Callable[..., None]:
    pitch = _panel_pitch(block_lanes, lanes)
    Sums, multiply_add = TileType(dtype, rows, lanes), product(dtype, rows, lanes)
    sample = _sampler(dtype, block_lanes, pitch)

    @inline
    def mix(
        step: Step,
        input: Pointer,
        weight: Pointer,
        unpacked: View,
        planes: Planes,
        matrices: Matrices,
        panels: tuple[int, int],
    ) -> None:
        sample(step, input, planes)
        # Leftovers in the last tile's spare rows could be slow denormals.
        clear(step.scratch + step.pixels * pitch, -step.pixels % rows * pitch)
        for panel in range(panels[0], panels[1]):
            matrix = weight + (matrix_of(matrices, step.block, step.chunk) + panel * matrices.size)
            if unpacked.shape[0] > 0:
                matrix, which = step.scratch + PIXELS * pitch, (step.block, step.chunk, panel)
                move_matrix(matrix, unpacked, planes, matrices, which, False)
            ahead = matrix + matrices.size
            for pixel in range(0, step.pixels, rows):
                # The next panel's matrix comes in while this one is in use.
                for _ in range(0 if unpacked.shape[0] else matrices.size * rows // (16 * PIXELS)):
                    prefetch(ahead)
                    ahead += 16
                output = step.outputs + (pixel * step.pitch + panel * lanes)
                samples, depth = step.scratch + pixel * pitch, step.taps * block_lanes
                sums = multiply_add(zeros(Sums), samples, (pitch, 1), matrix, lanes, depth)
                store(output, step.pitch, load(Sums, output, step.pitch) + sums)

    return forward_task(mix)


@kernel
def _backward(dtype: Any, block_lanes: int, rows: int, lanes: int) -> Callable[..., None]:
    pitch = _panel_pitch(block_lanes, lanes)
    Sums, multiply_add = TileType(dtype, rows, lanes), product(dtype, rows, lanes)
    Block, (_, scatter) = TileType(dtype, 1, block_lanes), bilinear(dtype, block_lanes)
    sample = _sampler(dtype, block_lanes, pitch)

    @inline
    def mix(
        step: Step,
        inputs: tuple[Pointer, Pointer],
        weights: tuple[Pointer, Pointer],
        planes: Planes,
        matrices: Matrices,
        wants: tuple[bool, bool, bool],
    ) -> None:
        matrix, stride = matrix_of(matrices, step.block, step.chunk), matrices.output_stride
        columns = step.taps * block_lanes
        if wants[2]:
            if columns % lanes:  # Leftovers in the spare lanes could be slow denormals.
                clear(step.scratch, step.pixels * pitch)
            sample(step, inputs[0], planes)
            for column in range(0, columns, lanes):
                for output in range(0, matrices.outputs, rows):
                    upstream, samples = step.outputs + output, step.scratch + column
                    sums = multiply_add(
                        zeros(Sums), upstream, (1, step.pitch), samples, pitch, step.pixels
                    )
                    target = weights[1] + (matrix + output * stride + column)
                    store(target, stride, load(Sums, target, stride) + sums)
        if not (wants[0] or wants[1]):
            return
        # The panel now takes the samples' gradients.
        for column in range(0, columns, lanes):
            weight = weights[0] + (matrix + column)
            for pixel in range(0, step.pixels, rows):
                upstream = step.outputs + pixel * step.pitch
                sums = multiply_add(
                    zeros(Sums), upstream, (step.pitch, 1), weight, stride, matrices.outputs
                )
                store(step.scratch + (pixel * pitch + column), pitch, sums)
        for pixel in range(step.pixels):
            start = plane_of(step.table, planes, step.block, pixel)
            plane, grad_plane = inputs[0] + start, inputs[1] + start
            for tap in range(step.taps):
                gradient = load(Block, step.scratch + (pixel * pitch + tap * block_lanes), 0)
                scatter(step.table, plane, grad_plane, planes, pixel, tap, gradient, wants[:2])

    return backward_task(mix)


@cached_plan
def _plan(
    backward: bool,
    dtype: torch.dtype,
    input_shape: Sequence[int],
    offset_shape: Sequence[int],
    weight_shape: Sequence[int],
    threads: int,
) -> Plan:
    _, channels, height, width = input_shape
    all_outputs, group_channels, kernel_h, kernel_w = weight_shape
    taps, groups = kernel_h * kernel_w, channels // group_channels
    outputs, chunk = all_outputs // groups, even_size(taps, TAPS)
    most_lanes = (256 if taps <= 4 else 128) // dtype.itemsize
    if backward:  # A single image is divided by blocks.
        most_lanes = min(most_lanes, max(channels // threads, 8))
    run = gcd(group_channels, channels * 2 * taps // offset_shape[1])
    planes = plan_planes(channels, height, width, run, most_lanes)
    depth = chunk * planes.lanes
    if backward:  # Lanes run along the taps and channels.
        rows, lanes = product_shape(depth, dtype.itemsize)
        panel, depth = rows, round_up(depth, lanes)
        strides = depth, 1
    else:  # Lanes run along the outputs.
        rows, lanes = product_shape(outputs, dtype.itemsize)
        panel, strides = lanes, (1, lanes)
    matrices = Matrices(
        planes.blocks // groups,
        *(outputs, ceil_div(outputs, panel), panel),
        *(taps, ceil_div(taps, chunk), chunk),
        *(panel * depth, *strides),
    )
    compiled = (_backward if backward else _forward)(dtype, planes.lanes, rows, lanes)
    work = taps * planes.lanes * (outputs + 16)
    scratch = PIXELS * _panel_pitch(planes.lanes, lanes) + matrices.size
    mixer = Mixer(compiled, planes, matrices, matrices, rows, scratch, work)
    if backward:
        return plan_backward(mixer, offset_shape, threads)
    # For a few tiles, packing each matrix into the cache beats a trip through main memory.
    pixels = offset_shape[0] * offset_shape[2] * offset_shape[3]
    return plan_forward(mixer, offset_shape, threads)._replace(packs_late=pixels <= 3 * PIXELS)


def _choose_plan(backward: bool, input: Tensor, offset: Tensor, weight: Tensor) -> Plan:
    shapes, threads = (backward, input.dtype, input.shape, offset.shape), torch.get_num_threads()
    outputs, group_channels, kernel_h, kernel_w = weight.shape
    if group_channels == 1 and outputs == input.shape[1]:
        return plan_depthwise(*shapes, kernel_h * kernel_w, True, threads)
    return _plan(*shapes, weight.shape, threads)


def _window(weight: Tensor, stride: list[int], padding: list[int], dilation: list[int]) -> Window:
    return Window._make((*weight.shape[2:], *stride, *padding, *dilation, False))


def forward(
    output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *options: list[int],
) -> None:
    """Fill `output`."""
    operands, window = Operands(input, offset, mask, weight), _window(weight, *options)
    if input.dtype == torch.bfloat16:
        cpu_bfloat16.forward(output, operands, bias, window)
    else:
        run_forward(_choose_plan(False, input, offset, weight), output, operands, bias, 1.0, window)


def backward(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *options: list[int],
) -> None:
    """Fill the gradients of the input, offsets, weight, bias and mask."""
    grad_input, grad_offset, grad_weight, grad_bias, grad_mask = gradients
    if grad_bias is not None:
        grad_bias.copy_(grad_output.sum((0, 2, 3), dtype=compute_dtype(input)))
    wanted = Operands(grad_input, grad_offset, grad_mask, grad_weight)
    if all(each is None for each in wanted):
        return
    operands, window = Operands(input, offset, mask, weight), _window(weight, *options)
    if input.dtype == torch.bfloat16:
        cpu_bfloat16.backward(wanted, grad_output, operands, window)
    else:
        plan = _choose_plan(True, input, offset, weight)
        run_backward(plan, wanted, grad_output, operands, 1.0, window)
