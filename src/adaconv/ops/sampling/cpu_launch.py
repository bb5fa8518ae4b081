"""Dividing and launching the shared loops of deformable convolution and the DCNv3 core."""

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from adaconv.ops.sampling.cpu_loops import Split
from adaconv.ops.sampling.cpu_planes import Planes, pack, unpack
from adaconv.ops.sampling.cpu_table import PIXELS, TABLE_SIZE, Window
from adaconv.ops.sampling.cpu_weights import Matrices, flat_weight, pack_weight, unpack_weight
from adaconv.runtime.cpu.kernel import Grid, Kernel
from adaconv.runtime.cpu.memory import with_huge_pages
from adaconv.runtime.cpu.planning import TASKS_PER_THREAD, ceil_div, even_size, odd_lines, round_up

# Fewer would not repay a strip's copy of the weight's gradient.
_STRIP_PIXELS = 256


class Plan(NamedTuple):
    kernel: Kernel
    grid: Grid
    planes: Planes
    matrices: Matrices
    split: Split
    # How the weight is packed, and whether `mix` does that as it goes.
    packing: Matrices
    packs_late: bool = False


class Operands(NamedTuple):
    """The tensors, or their gradients, all with the axes `(N, C, H, W)`."""

    input: Tensor | None
    offset: Tensor | None
    mask: Tensor | None
    weight: Tensor | None


class Mixer(NamedTuple):
    """An operator's kernel, and what the loops need to know of its `mix`."""

    kernel: Kernel
    planes: Planes
    matrices: Matrices
    packing: Matrices
    # Pixels in a register tile, scratch elements, and multiply-adds a pixel and block.
    rows: int
    scratch: int
    work: int


def plan_forward(mixer: Mixer, offset_shape: Sequence[int], threads: int) -> Plan:
    """Divide the pixels first. Dividing a weight group's outputs repeats its sampling."""
    planes, matrices = mixer.planes, mixer.matrices
    pixels = offset_shape[0] * offset_shape[2] * offset_shape[3]
    panels = planes.blocks // matrices.blocks * matrices.panels
    wanted = 1 if threads == 1 else TASKS_PER_THREAD * threads
    tiles = ceil_div(pixels, PIXELS)
    share = max(512 // matrices.panel, 1)
    if tiles < wanted:
        shares = round_up(ceil_div(wanted, tiles), threads)
        share = min(share, max(ceil_div(panels, shares), 64 // matrices.panel))
    share = even_size(panels, share)
    shares = ceil_div(panels, share)
    if tiles < 4 * wanted and shares % threads:
        tiles = round_up(tiles, threads)
    tile = round_up(ceil_div(pixels, tiles), mixer.rows)
    # Neighbouring tiles read the same input rows, so a task takes several.
    run = tile * max(1, min(16, tiles * shares // (4 * wanted)))
    return _plan(mixer, offset_shape, run, tile, share, 1, shares, share)


def plan_backward(mixer: Mixer, offset_shape: Sequence[int], threads: int) -> Plan:
    """Divide images and blocks so that the slowest task, with its private sums, ends soonest."""
    planes, matrices = mixer.planes, mixer.matrices
    images, image_pixels = offset_shape[0], offset_shape[2] * offset_shape[3]
    group_blocks = _group_blocks(mixer, offset_shape)
    weight_size = planes.blocks * matrices.chunks * mixer.packing.panels * matrices.size

    def divide(runs: int) -> tuple[float, int, int, int, int]:
        run, share = ceil_div(images, runs), ceil_div(planes.blocks, threads // runs)
        # A task reads the gradients of all its blocks' outputs, which must stay in cache.
        share = min(share, max(512 // (matrices.panels * matrices.panel), 1) * matrices.blocks)
        if share >= group_blocks:
            share = share // group_blocks * group_blocks
            pieces, shares = 1, ceil_div(planes.blocks, share)
        else:
            share = even_size(group_blocks, share)
            pieces = ceil_div(group_blocks, share)
            shares = planes.blocks // group_blocks * pieces
        rounds = ceil_div(ceil_div(images, run) * shares, threads)
        located = ceil_div(share, group_blocks) * matrices.taps * (200 if pieces > 1 else 100)
        time = rounds * run * image_pixels * (share * mixer.work + located)
        return time + 16 * weight_size * (runs - 1) / threads, run, share, pieces, shares

    _, run, share, pieces, shares = min(map(divide, range(1, min(images, threads) + 1)))
    tile = round_up(even_size(run * image_pixels, PIXELS), mixer.rows)
    groups = min(ceil_div(share - 1, matrices.blocks) + 1, planes.blocks // matrices.blocks)
    panels = groups * matrices.panels
    return _plan(mixer, offset_shape, run * image_pixels, tile, share, pieces, shares, panels)


def _in_strips(plan: Plan, offset: Tensor, scale: float, window: Window) -> Plan:
    """Where images and blocks leave threads idle, cut the images into strips too.

    A strip is taller than the offsets let a window be, so no two of one turn share a pixel.
    """
    images, _, height, width = offset.shape
    owners = torch.get_num_threads() // plan.split.shares
    if owners < 2 * images or height * width < 4 * _STRIP_PIXELS:
        return plan
    shift = max(abs(each.item()) for each in offset.aminmax())
    reach = abs(scale) * ((window.kernel_h - 1) * window.dilation_h + 2 * shift) + 3
    if not reach < height * window.stride_h / 4:
        return plan
    least = max(ceil(reach / window.stride_h), ceil_div(_STRIP_PIXELS, width))
    rows = max(ceil_div(images * height, 2 * owners), least)
    grid = plan.grid._replace(tasks=ceil_div(images * height, 2 * rows) * plan.split.shares)
    return plan._replace(grid=grid, split=plan.split._replace(pixels=rows * width, turns=2))


def _group_blocks(mixer: Mixer, offset_shape: Sequence[int]) -> int:
    return mixer.planes.blocks * 2 * mixer.matrices.taps // offset_shape[1]


def _plan(
    mixer: Mixer,
    offset_shape: Sequence[int],
    run: int,
    tile: int,
    share: int,
    pieces: int,
    shares: int,
    panels: int,
) -> Plan:
    pixels = offset_shape[0] * offset_shape[2] * offset_shape[3]
    pitch = odd_lines(panels * mixer.matrices.panel)
    grid = Grid(
        tasks=ceil_div(pixels, run) * shares,
        scratch=TABLE_SIZE + pitch + PIXELS * pitch + mixer.scratch,
        work=pixels * mixer.planes.blocks * mixer.work,
    )
    split = Split(run, tile, share, pieces, shares, _group_blocks(mixer, offset_shape), pitch)
    return Plan(mixer.kernel, grid, mixer.planes, mixer.matrices, split, mixer.packing)


def _pack(plan: Plan, operands: Operands) -> tuple[Tensor, Tensor | None]:
    assert operands.input is not None
    weight = operands.weight
    packed = None if weight is None else pack_weight(weight, plan.planes, plan.packing)
    return pack(operands.input, plan.planes), packed


def run_forward(
    plan: Plan,
    output: Tensor,
    operands: Operands,
    bias: Tensor | None,
    scale: float,
    window: Window,
) -> None:
    """Fill `output`."""
    unpacked = None
    if operands.weight is not None and plan.packs_late:
        unpacked = flat_weight(operands.weight, plan.planes, plan.packing)
        operands = operands._replace(weight=None)
    input, weight = _pack(plan, operands)
    bias = None if bias is None else bias.view(1, -1, 1, 1)
    tensors = output, input, operands.offset, operands.mask, weight, unpacked, bias
    plan.kernel(plan.grid, *tensors, scale, window, plan.planes, plan.matrices, plan.split)


def run_backward(
    plan: Plan,
    gradients: Operands,
    grad_output: Tensor,
    operands: Operands,
    scale: float,
    window: Window,
) -> None:
    """Fill the gradients that are not None."""
    assert operands.offset is not None
    plan = _in_strips(plan, operands.offset, scale, window)
    input, weight = _pack(plan, operands)
    grad_input = None if gradients.input is None else with_huge_pages(torch.empty_like(input))
    if grad_input is not None and plan.split.turns > 1:
        grad_input.zero_()
    runs, pieces = plan.grid.tasks // plan.split.shares, plan.split.pieces
    grad_weight = None
    if gradients.weight is not None and weight is not None:
        grad_weight = with_huge_pages(weight.new_empty((runs, weight.numel()))).zero_()
    grad_offset, grad_mask = (
        each
        if each is None or pieces == 1
        else each.new_empty((pieces * len(each), *each.shape[1:]))
        for each in (gradients.offset, gradients.mask)
    )
    for turn in range(plan.split.turns):
        plan.kernel(
            plan.grid,
            *(grad_input, grad_offset, grad_mask, grad_weight, grad_output),
            *(input, operands.offset, operands.mask, weight),
            grad_input is not None,
            0 if grad_weight is None else grad_weight.shape[1],
            *(turn, scale, window, plan.planes, plan.matrices, plan.split),
        )
    if gradients.input is not None and grad_input is not None:
        unpack(gradients.input, grad_input, plan.planes)
    if gradients.weight is not None and grad_weight is not None:
        summed = grad_weight if runs == 1 else grad_weight.sum(0)
        unpack_weight(gradients.weight, summed, plan.planes, plan.packing)
    for gradient, parts in ((gradients.offset, grad_offset), (gradients.mask, grad_mask)):
        if gradient is not None and parts is not None and pieces > 1:
            gradient.copy_(parts.unflatten(0, (pieces, -1)).sum(0))
