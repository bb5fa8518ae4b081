"""Both RoI pooling operators on CPUs. Vectors run along the channels that share a bin's place."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adaconv.ops.roi.cpu_axis import BINS, Axis, axis_geometry, axis_size, entry
from adaconv.ops.sampling.cpu_planes import (
    Planes,
    block_channels,
    empty_planes,
    pack,
    plan_planes,
    unpack,
)
from adaconv.runtime.cpu.blocks import at, clear, read, write
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import Grid, View, kernel
from adaconv.runtime.cpu.planning import (
    TASKS_PER_THREAD,
    cached_plan,
    ceil_div,
    even_size,
    odd_lines,
    round_up,
)
from adaconv.runtime.cpu.pointers import Pointer, as_indices
from adaconv.runtime.cpu.shuffles import total
from adaconv.runtime.cpu.tiles import TileType, load, store, zeros


class Plan(NamedTuple):
    samples: int
    group_size: int
    images: int
    # A task's RoIs, blocks of one class, and rows of score maps.
    rois: int
    blocks: int
    map_rows: int
    # Scratch memory: where the columns' entries and the bins start, and a bin's pitch.
    columns_at: int
    numbers_at: int
    bins_at: int
    pitch: int


@kernel
def _pool(dtype: Any, lanes: int, backward: bool) -> Callable[..., None]:
    Block, (side, list_pixels) = TileType(dtype, 1, lanes), axis_geometry(dtype)

    Bins = TileType(dtype, 1, BINS)

    @inline
    def average(
        value: Pointer, plane: Pointer, rows: Axis, columns: Axis, bin_: int, share: float
    ) -> None:
        sums = zeros(Block)
        for i in range(rows.length):
            row, weight_y, _ = entry(rows, i, bin_)
            for j in range(columns.length):
                column, weight_x, _ = entry(columns, j, bin_)
                sums += load(Block, plane + (row + column) * lanes, 0) * (weight_y * weight_x)
        store(value, 0, sums * share)

    @inline
    def spread(
        value: Pointer,
        planes: tuple[Pointer, Pointer],
        rows: Axis,
        columns: Axis,
        bin_: int,
        share: float,
        wants: tuple[bool, bool],
    ) -> tuple[float, float]:
        """Add to the input's gradient, and return that of the bin's y and x."""
        gradient = load(Block, value, 0) * share
        along_y, along_x = zeros(Block), zeros(Block)
        for i in range(rows.length):
            row, weight_y, slope_y = entry(rows, i, bin_)
            for j in range(columns.length):
                column, weight_x, slope_x = entry(columns, j, bin_)
                place = (row + column) * lanes
                if wants[0]:
                    added = gradient * (weight_y * weight_x)
                    store(planes[1] + place, 0, load(Block, planes[1] + place, 0) + added)
                if wants[1]:
                    pixel = load(Block, planes[0] + place, 0)
                    along_y += pixel * (slope_y * weight_x)
                    along_x += pixel * (weight_y * slope_x)
        return total(along_y * gradient), total(along_x * gradient)

    def task(
        index: int,
        scratch: Pointer,
        output: View,
        grad_input: Pointer,
        grad_shifts: View,
        input: Pointer,
        rois: Pointer,
        offset: View,
        wants_input: int,
        spatial_scale: float,
        offset_scale: float,
        planes: Planes,
        plan: Plan,
    ) -> None:
        roi_count, _, bins_h, bins_w = output.shape
        sensitive, maps = plan.group_size > 0, max(plan.group_size, 1)
        pieces = -(-planes.blocks_per_run // plan.blocks)
        index, map_part = divmod(index, -(-maps // plan.map_rows))
        index, piece = divmod(index, pieces)
        # Forward, `run` is a run of RoIs. Backward it is also an image, and has its own planes.
        run, class_ = divmod(index, planes.blocks // planes.blocks_per_run)
        first_block = class_ * planes.blocks_per_run + piece * plan.blocks
        blocks = min(plan.blocks, planes.blocks_per_run - piece * plan.blocks)
        channel = block_channels(planes, first_block)[0]
        channels = min(blocks * lanes, (class_ + 1) * planes.run - channel)
        first_map, end_map = map_part * plan.map_rows, min((map_part + 1) * plan.map_rows, maps)
        top, bottom = -(-first_map * bins_h // maps), -(-end_map * bins_h // maps)
        block_size = planes.score_maps * planes.size
        rows, columns, bins = scratch, scratch + plan.columns_at, scratch + plan.bins_at
        size, strides = (channels, bottom - top, bins_w), (1, bins_w * plan.pitch, plan.pitch)
        wants = wants_input > 0, grad_shifts.shape[0] > 0
        # For each bin: its row and column, its shifts, and where its offsets and score map are.
        bin_count, padded = size[1] * bins_w, -(-size[1] * bins_w // BINS) * BINS
        numbers, shifts = scratch + plan.numbers_at, scratch + (plan.numbers_at + 2 * padded)
        parts, score_maps = as_indices(shifts + 2 * padded), as_indices(shifts + 3 * padded)
        shares = shifts + 4 * padded
        clear(numbers, 4 * padded)
        for bin_ in range(bin_count):
            y, x = top + bin_ // bins_w, bin_ % bins_w
            numbers[bin_], numbers[padded + bin_] = x, y
            parts[bin_] = (
                y * offset.shape[2] // bins_h * offset.shape[3] + x * offset.shape[3] // bins_w
            )
            score_maps[bin_] = y * maps // bins_h * maps + x * maps // bins_w

        first_roi = (run // plan.images if backward else run) * plan.rois
        if backward:
            clear(bins, size[1] * strides[1])
            for block in range(blocks if wants_input else 0):
                owned = (run * planes.blocks + first_block + block) * block_size
                start, end = first_map * maps * planes.size, end_map * maps * planes.size
                clear(grad_input + (owned + start), end - start)

        for roi in range(first_roi, min(first_roi + plan.rois, roi_count)):
            box = rois + 5 * roi
            image = int(box[0])
            if backward:
                if image != run % plan.images:
                    continue
                read(bins, strides, output, (roi, channel, top, 0), size)
            side_x = side(box + 1, bins_w, planes.width, spatial_scale, plan.samples, sensitive)
            side_y = side(box + 2, bins_h, planes.height, spatial_scale, plan.samples, sensitive)
            pairs = at(offset, (roi, 2 * class_, 0, 0))
            for bin_ in range(bin_count if offset.shape[0] > 0 else 0):
                shifts[bin_] = pairs[parts[bin_]] * dtype(offset_scale)
                shifts[padded + bin_] = pairs[offset.strides[1] + parts[bin_]] * dtype(offset_scale)
            grad_pairs = at(grad_shifts, (piece * roi_count + roi, 2 * class_, top, 0))
            first_pixel = (2 * planes.width + 3) * lanes
            origin = (image * planes.blocks + first_block) * block_size + first_pixel
            grad_planes = grad_input + (run - image) * planes.blocks * block_size
            for first in range(0, bin_count, BINS):
                shift, number = load(Bins, shifts + first, 0), load(Bins, numbers + first, 0)
                along_x, share_x = list_pixels(
                    columns, side_x, shift, number, planes.width, 1, sensitive
                )
                shift = load(Bins, shifts + (padded + first), 0)
                number = load(Bins, numbers + (padded + first), 0)
                along_y, share_y = list_pixels(
                    rows, side_y, shift, number, planes.height, planes.width + 1, sensitive
                )
                store(shares, 0, share_x * share_y)
                for lane in range(min(BINS, bin_count - first)):
                    bin_, share = first + lane, shares[lane]
                    plane, value = origin + score_maps[bin_] * planes.size, bins + bin_ * plan.pitch
                    grad_y, grad_x = 0.0, 0.0
                    for _ in range(blocks):
                        if backward:
                            both = input + plane, grad_planes + plane
                            slopes = spread(value, both, along_y, along_x, lane, share, wants)
                            grad_y, grad_x = grad_y + slopes[0], grad_x + slopes[1]
                        else:
                            average(value, input + plane, along_y, along_x, lane, share)
                        plane += block_size
                        value += lanes
                    if backward and wants[1]:
                        grad_pairs[bin_] = grad_x * side_x.length * offset_scale
                        grad_pairs[grad_shifts.strides[1] + bin_] = (
                            grad_y * side_y.length * offset_scale
                        )
            if not backward:
                write(output, (roi, channel, top, 0), size, bins, strides)

    return task


@cached_plan
def _plan(
    backward: bool,
    dtype: torch.dtype,
    input_shape: Sequence[int],
    output_shape: Sequence[int],
    classes: int,
    samples: int,
    group_size: int,
    threads: int,
) -> tuple[Grid, Planes, Plan]:
    images, _, height, width = input_shape
    rois, channels, bins_h, bins_w = output_shape
    maps, most_lanes = max(group_size, 1), (128 if backward else 256) // dtype.itemsize
    planes = plan_planes(channels, height, width, channels // classes, most_lanes, maps**2)
    blocks, map_rows = even_size(planes.blocks_per_run, 256 // planes.lanes), maps
    if backward:
        parts = ceil_div(threads, images * classes)
        map_rows = ceil_div(maps, parts)
        parts = ceil_div(parts, ceil_div(maps, map_rows))
        blocks = min(blocks, ceil_div(planes.blocks_per_run, parts))
    shares = classes * ceil_div(planes.blocks_per_run, blocks) * ceil_div(maps, map_rows)
    if backward:  # Each run needs a copy of the input's gradient: in all, about the output's size.
        runs = min(threads // (images * shares), prod(output_shape) // prod(input_shape) + 1)
    else:
        runs = ceil_div(2 * TASKS_PER_THREAD * threads, classes)
    run = ceil_div(rois, max(runs, 1))
    pitch, columns_at = odd_lines(blocks * planes.lanes), axis_size(height, samples)
    numbers_at = columns_at + axis_size(width, samples)
    bins_at = round_up(numbers_at + 7 * round_up(bins_h * bins_w, BINS), 16)
    grid = Grid(
        tasks=ceil_div(rois, run) * shares * (images if backward else 1),
        scratch=bins_at + bins_h * bins_w * pitch,
        work=rois * bins_h * bins_w * (1000 * classes + 32 * channels),
    )
    sizes = images, run, blocks, map_rows
    return grid, planes, Plan(samples, group_size, *sizes, columns_at, numbers_at, bins_at, pitch)


def _prepare(
    backward: bool, output: Tensor, input: Tensor, offset: Tensor | None, options: Sequence[Any]
) -> tuple[Grid, tuple[float, float, Planes, Plan]]:
    _, spatial_scale, samples, offset_scale, group_size = options
    classes = 1 if offset is None else offset.shape[1] // 2
    shapes, threads = (input.shape, output.shape), torch.get_num_threads()
    grid, planes, plan = _plan(
        backward, input.dtype, *shapes, classes, samples, group_size, threads
    )
    return grid, (spatial_scale, offset_scale, planes, plan)


def _dense(rois: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return rois.contiguous(), None if offset is None else offset.contiguous()


def forward(
    output: Tensor, input: Tensor, rois: Tensor, offset: Tensor | None, *options: Any
) -> None:
    """Fill `output`."""
    grid, settings = _prepare(False, output, input, offset, options)
    planes = settings[2]
    tensors = output, None, None, pack(input, planes), *_dense(rois, offset)
    _pool(input.dtype, planes.lanes, False)(grid, *tensors, False, *settings)


def backward(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    *options: Any,
) -> None:
    """Fill the gradients of the input and the offsets."""
    grad_input, _, grad_offset = gradients
    grid, settings = _prepare(True, grad_output, input, offset, options)
    planes, plan = settings[2:]
    runs = ceil_div(len(rois), plan.rois)
    grad_planes = None if grad_input is None else empty_planes(input, planes, runs)
    packed = grad_shifts = None
    if grad_offset is not None:
        # A gradient for each bin, from each piece of a class's channels.
        pieces = ceil_div(planes.blocks_per_run, plan.blocks)
        shape = pieces * len(rois), grad_offset.shape[1], *grad_output.shape[2:]
        packed, grad_shifts = pack(input, planes), input.new_empty(shape)
    tensors = grad_output, grad_planes, grad_shifts, packed, *_dense(rois, offset)
    _pool(input.dtype, planes.lanes, True)(grid, *tensors, grad_input is not None, *settings)
    if grad_input is not None and grad_planes is not None:
        unpack(grad_input, grad_planes if runs == 1 else grad_planes.sum(0), planes)
    if grad_offset is not None and grad_shifts is not None:
        grad_offset.copy_(
            _sum_into_parts(grad_shifts.unflatten(0, (pieces, -1)).sum(0), grad_offset.shape)
        )


def _sum_into_parts(per_bin: Tensor, shape: Sequence[int]) -> Tensor:
    for axis in (2, 3):
        bins, parts = per_bin.shape[axis], shape[axis]
        if bins != parts:
            summed = per_bin.new_zeros((*shape[: axis + 1], *per_bin.shape[axis + 1 :]))
            per_bin = summed.index_add_(
                axis, torch.arange(bins, device="cpu") * parts // bins, per_bin
            )
    return per_bin
