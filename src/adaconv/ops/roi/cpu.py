"""Both RoI pooling operators on CPUs.

Packing the input lets vectors run along the channels that share a bin's place. Where those are few,
or the RoIs read little of the input, it is read in place and vectors run along the bins.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from numba import types
from torch import Tensor

from adaconv.ops.roi.cpu_axis import BINS, axis_geometry, axis_size
from adaconv.ops.roi.cpu_sums import Maps, along_bins, along_channels
from adaconv.ops.sampling.cpu_planes import (
    Planes,
    block_channels,
    compile_packing,
    empty_planes,
    pack,
    plan_planes,
    unpack,
)
from adaconv.runtime.cpu.blocks import at, clear, read, write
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
from adaconv.runtime.cpu.shuffles import stack
from adaconv.runtime.cpu.tiles import TileType, load, store

# A packed copy of more elements than this comes as fresh pages, which doubles its cost.
_FRESH_PAGES = 2**23


class Plan(NamedTuple):
    samples: int
    group_size: int
    images: int
    in_place: int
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
    Bins, Places = TileType(dtype, 1, BINS), TileType(types.int32, 1, BINS)
    side, list_pixels = axis_geometry(dtype)
    pool_packed, pool_in_place = along_channels(dtype, lanes, backward), along_bins(dtype, backward)

    def task(
        index: int,
        scratch: Pointer,
        output: View,
        grad_input: Pointer,
        grad_shifts: View,
        input: View,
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
        first_roi = (run // plan.images if backward else run) * plan.rois
        end_roi = min(first_roi + plan.rois, roi_count)
        while backward and first_roi < end_roi and rois[5 * first_roi] != run % plan.images:
            first_roi += 1
        if plan.in_place and first_roi == end_roi:
            return
        first_block = class_ * planes.blocks_per_run + piece * plan.blocks
        blocks = min(plan.blocks, planes.blocks_per_run - piece * plan.blocks)
        channel = block_channels(planes, first_block)[0]
        channels = min(blocks * lanes, (class_ + 1) * planes.run - channel)
        first_map, end_map = map_part * plan.map_rows, min((map_part + 1) * plan.map_rows, maps)
        top, bottom = -(-first_map * bins_h // maps), -(-end_map * bins_h // maps)
        block_size = planes.score_maps * planes.size
        rows, columns, bins = scratch, scratch + plan.columns_at, scratch + plan.bins_at
        size = channels, bottom - top, bins_w
        bin_count, padded = size[1] * bins_w, -(-size[1] * bins_w // BINS) * BINS
        strides, steps = (1, bins_w * plan.pitch, plan.pitch), (planes.width + 1, 1)
        if plan.in_place:  # An axis of one pixel may have any stride.
            strides = padded, bins_w, 1
            steps = (
                input.strides[2] if planes.height > 1 else 1,
                input.strides[3] if planes.width > 1 else 1,
            )
        wants = wants_input > 0, grad_shifts.shape[0] > 0
        # For each bin: its row and column, its shifts, and where its offsets and score map are.
        numbers, shifts = scratch + plan.numbers_at, scratch + (plan.numbers_at + 2 * padded)
        parts, score_maps = as_indices(shifts + 2 * padded), as_indices(shifts + 3 * padded)
        shares = shifts + 4 * padded
        grad_ys, grad_xs = shares + BINS, shares + 2 * BINS
        clear(shifts, 2 * padded)
        for bin_ in range(padded):
            y, x = divmod(top * bins_w + min(bin_, bin_count - 1), bins_w)
            numbers[bin_], numbers[padded + bin_] = x, y
            parts[bin_] = (
                y * offset.shape[2] // bins_h * offset.shape[3] + x * offset.shape[3] // bins_w
            )
            score_map = y * maps // bins_h * maps + x * maps // bins_w
            score_maps[bin_] = score_map * input.strides[1] if plan.in_place else score_map

        if backward:
            clear(bins, padded * plan.pitch)
            for block in range(blocks if wants_input and not plan.in_place else 0):
                owned = (run * planes.blocks + first_block + block) * block_size
                start, end = first_map * maps * planes.size, end_map * maps * planes.size
                clear(grad_input + (owned + start), end - start)

        for roi in range(first_roi, end_roi):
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
            if plan.in_place:
                origin = image * input.strides[0] + channel * planes.score_maps * input.strides[1]
                step = planes.score_maps * input.strides[1]
                source = Maps(input.data + origin, grad_input + origin, step, channels)
            else:
                origin = first_block * block_size + (2 * planes.width + 3) * lanes
                pixels = input.data + (origin + image * planes.blocks * block_size)
                gradients = grad_input + (origin + run * planes.blocks * block_size)
                source = Maps(pixels, gradients, block_size, blocks)
            for first in range(0, bin_count, BINS):
                shift, number = load(Bins, shifts + first, 0), load(Bins, numbers + first, 0)
                along_x, share_x = list_pixels(
                    columns, side_x, shift, number, planes.width, steps[1], sensitive
                )
                shift = load(Bins, shifts + (padded + first), 0)
                number = load(Bins, numbers + (padded + first), 0)
                along_y, share_y = list_pixels(
                    rows, side_y, shift, number, planes.height, steps[0], sensitive
                )
                share, count = share_x * share_y, min(BINS, bin_count - first)
                if plan.in_place:
                    values, starts = (bins + first, padded), load(Places, score_maps + first, 0)
                    slopes = pool_in_place(values, source, starts, along_y, along_x, share, wants)
                    store(grad_ys, BINS, stack(slopes[0], slopes[1]))
                else:
                    store(shares, 0, share)
                    for lane in range(count):
                        start = score_maps[first + lane] * planes.size
                        own = Maps(source[0] + start, source[1] + start, source.step, source.length)
                        value = bins + (first + lane) * plan.pitch
                        grad_ys[lane], grad_xs[lane] = pool_packed(
                            value, own, along_y, along_x, lane, shares[lane], wants
                        )
                for lane in range(count if backward and wants[1] else 0):
                    pair = grad_pairs + (first + lane)
                    pair[0] = grad_xs[lane] * side_x.length * offset_scale
                    pair[grad_shifts.strides[1]] = grad_ys[lane] * side_y.length * offset_scale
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
    dense: bool,
    threads: int,
) -> tuple[Grid, Planes, Plan]:
    images, _, height, width = input_shape
    rois, channels, bins_h, bins_w = output_shape
    maps, most_lanes = max(group_size, 1), (128 if backward else 256) // dtype.itemsize
    planes = plan_planes(channels, height, width, channels // classes, most_lanes, maps**2)
    compile_packing(dtype)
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
    # A pixel takes about as long to pack as to read in place, and far less time to read packed.
    padded = round_up(bins_h * bins_w, BINS)
    pixels = 4 * samples**2 or 16 + height * width // (4 * bins_h * bins_w)
    reads = rois * channels * padded * pixels
    packing = prod(input_shape) * (2 if prod(input_shape) > _FRESH_PAGES else 1)
    in_place = dense and reads * (planes.lanes - 2) < planes.lanes * packing
    in_place &= prod(input_shape[1:]) < 2**31 and not (backward and run < rois)
    pitch, columns_at = odd_lines(blocks * planes.lanes), axis_size(height, samples)
    numbers_at = columns_at + axis_size(width, samples)
    bins_at = round_up(numbers_at + 6 * padded + 3 * BINS, 16)
    grid = Grid(
        tasks=ceil_div(rois, run) * shares * (images if backward else 1),
        scratch=bins_at + padded * pitch,
        work=rois * bins_h * bins_w * (1000 * classes + 32 * channels),
    )
    sizes = images, in_place, run, blocks, map_rows
    return grid, planes, Plan(samples, group_size, *sizes, columns_at, numbers_at, bins_at, pitch)


def _prepare(
    backward: bool, output: Tensor, input: Tensor, offset: Tensor | None, options: Sequence[Any]
) -> tuple[Grid, tuple[float, float, Planes, Plan]]:
    _, spatial_scale, samples, offset_scale, group_size = options
    classes = 1 if offset is None else offset.shape[1] // 2
    dense = input.is_contiguous() or input.is_contiguous(memory_format=torch.channels_last)
    sizes = input.shape, output.shape, classes, samples, group_size
    grid, planes, plan = _plan(backward, input.dtype, *sizes, dense, torch.get_num_threads())
    return grid, (spatial_scale, offset_scale, planes, plan)


def _pixels(input: Tensor, planes: Planes, plan: Plan) -> Tensor:
    return input if plan.in_place else pack(input, planes).view(1, 1, 1, -1)


def _dense(rois: Tensor, offset: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return rois.contiguous(), None if offset is None else offset.contiguous()


def forward(
    output: Tensor, input: Tensor, rois: Tensor, offset: Tensor | None, *options: Any
) -> None:
    """Fill `output`."""
    grid, settings = _prepare(False, output, input, offset, options)
    planes, plan = settings[2:]
    tensors = output, None, None, _pixels(input, planes, plan), *_dense(rois, offset)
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
    runs, grad_pixels = ceil_div(len(rois), plan.rois), None
    if grad_input is not None:
        grad_pixels = grad_input.zero_() if plan.in_place else empty_planes(input, planes, runs)
    # The offsets get a gradient for each bin, from each piece of a class's channels.
    pieces, grad_shifts = ceil_div(planes.blocks_per_run, plan.blocks), grad_offset
    if grad_offset is not None:
        shape = pieces * len(rois), grad_offset.shape[1], *grad_output.shape[2:]
        if shape != grad_offset.shape or not grad_offset.is_contiguous():
            grad_shifts = input.new_empty(shape)
    pixels = input if grad_offset is None else _pixels(input, planes, plan)
    tensors = grad_output, grad_pixels, grad_shifts, pixels, *_dense(rois, offset)
    _pool(input.dtype, planes.lanes, True)(grid, *tensors, grad_input is not None, *settings)
    if grad_input is not None and grad_pixels is not None and not plan.in_place:
        unpack(grad_input, grad_pixels if runs == 1 else grad_pixels.sum(0), planes)
    if grad_offset is not None and grad_shifts is not None and grad_shifts is not grad_offset:
        per_bin = grad_shifts.unflatten(0, (pieces, -1)).sum(0)
        grad_offset.copy_(_sum_into_parts(per_bin, grad_offset.shape))


def _sum_into_parts(per_bin: Tensor, shape: Sequence[int]) -> Tensor:
    for axis in (2, 3):
        bins, parts = per_bin.shape[axis], shape[axis]
        if bins != parts:
            summed = per_bin.new_zeros((*shape[: axis + 1], *per_bin.shape[axis + 1 :]))
            per_bin = summed.index_add_(
                axis, torch.arange(bins, device="cpu") * parts // bins, per_bin
            )
    return per_bin
