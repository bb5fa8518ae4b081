"""Summing each channel's own samples: the DCNv3 core or, with weights, a depthwise convolution."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from adaconv.ops.sampling.cpu_launch import Mixer, Plan, plan_backward, plan_forward
from adaconv.ops.sampling.cpu_loops import Step, backward_task, forward_task
from adaconv.ops.sampling.cpu_planes import Planes, plan_planes
from adaconv.ops.sampling.cpu_table import TAPS, bilinear, plane_of
from adaconv.ops.sampling.cpu_weights import Matrices
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import View, kernel
from adaconv.runtime.cpu.planning import cached_plan, ceil_div, even_size
from adaconv.runtime.cpu.pointers import Pointer
from adaconv.runtime.cpu.tiles import TileType, load, store


@kernel
def _forward(dtype: Any, lanes: int, weighted: bool) -> Callable[..., None]:
    Block, (gather, _) = TileType(dtype, 1, lanes), bilinear(dtype, lanes)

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
        panel = step.block % matrices.blocks
        weight += (step.block * matrices.chunks + step.chunk) * matrices.size
        for pixel in range(step.pixels if panels[0] <= panel < panels[1] else 0):
            plane = input + plane_of(step.table, planes, step.block, pixel)
            output = step.outputs + (pixel * step.pitch + panel * lanes)
            total = load(Block, output, 0)
            for tap in range(step.taps):
                sample = gather(step.table, plane, planes, pixel, tap)
                total += sample * load(Block, weight + tap * lanes, 0) if weighted else sample
            store(output, 0, total)

    return forward_task(mix)


@kernel
def _backward(dtype: Any, lanes: int, weighted: bool) -> Callable[..., None]:
    Block, (gather, scatter) = TileType(dtype, 1, lanes), bilinear(dtype, lanes)

    @inline
    def mix(
        step: Step,
        inputs: tuple[Pointer, Pointer],
        weights: tuple[Pointer, Pointer],
        planes: Planes,
        matrices: Matrices,
        wants: tuple[bool, bool, bool],
    ) -> None:
        outputs = step.outputs + step.block % matrices.blocks * lanes
        matrix = (step.block * matrices.chunks + step.chunk) * matrices.size
        for pixel in range(step.pixels):
            start = plane_of(step.table, planes, step.block, pixel)
            plane, grad_plane = inputs[0] + start, inputs[1] + start
            upstream = load(Block, outputs + pixel * step.pitch, 0)
            for tap in range(step.taps):
                gradient = upstream
                if weighted:
                    gradient *= load(Block, weights[0] + (matrix + tap * lanes), 0)
                    if wants[2]:
                        sums = weights[1] + (matrix + tap * lanes)
                        sample = gather(step.table, plane, planes, pixel, tap)
                        store(sums, 0, load(Block, sums, 0) + upstream * sample)
                scatter(step.table, plane, grad_plane, planes, pixel, tap, gradient, wants[:2])

    return backward_task(mix)


@cached_plan
def plan_depthwise(
    backward: bool,
    dtype: torch.dtype,
    input_shape: Sequence[int],
    offset_shape: Sequence[int],
    taps: int,
    weighted: bool,
    threads: int,
) -> Plan:
    """Plan a pass. Each block of channels is its own panel of outputs."""
    _, channels, height, width = input_shape
    group_width = channels * 2 * taps // offset_shape[1]
    planes = plan_planes(channels, height, width, group_width, 128 // dtype.itemsize)
    chunk, lanes, blocks = even_size(taps, TAPS), planes.lanes, planes.blocks_per_run
    matrices = Matrices(
        blocks, group_width, blocks, lanes, taps, ceil_div(taps, chunk), chunk, chunk * lanes, 0, 1
    )
    compiled = (_backward if backward else _forward)(dtype, lanes, weighted)
    # The weight is packed as that of a convolution with a single output.
    packing = matrices._replace(blocks=planes.blocks, outputs=1, panels=1, panel=1)
    mixer = Mixer(
        compiled, planes, matrices, packing, rows=1, scratch=0, work=8 * taps * (lanes + 8)
    )
    return (plan_backward if backward else plan_forward)(mixer, offset_shape, threads)
