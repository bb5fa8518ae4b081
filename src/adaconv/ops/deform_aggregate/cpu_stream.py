"""The forward pass in one sweep over the tensors as they lie, with nothing packed or transposed.

Without a border of zeros, a sample near the edge reads the nearest 2x2 pixels inside the map and
gives the wrong ones no weight. That is exact unless one is infinite or NaN, which is reported.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numba import types
from torch import Tensor

from adaconv.ops.sampling.cpu_table import Window, split_shift, tap_place
from adaconv.runtime.cpu import host
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import Grid, Kernel, View, kernel
from adaconv.runtime.cpu.planning import cached_plan, ceil_div, even_size, odd_lines, widest_divisor
from adaconv.runtime.cpu.pointers import Pointer, as_indices, prefetch
from adaconv.runtime.cpu.shuffles import deinterleave, stack, sum_rows, total, two_rows
from adaconv.runtime.cpu.tiles import Tile, TileType, load, store, to_indices, where, zeros

_LEAST_POINTS = 8
# Samples are located this many at a time, or a pixel's worth if that is more.
_RUN = 320
# Where each row of the table starts, in units of its length. The first four do not change.
_LEAD_X, _LEAD_Y, _COLUMN, _CHANNEL, _PLACE, _WEIGHTS, _ROWS = 0, 1, 2, 3, 4, 5, 9


@inline
def _neighbours(shift: Tile, start: Tile, size: int) -> tuple[Tile, Tile]:
    """The first of two pixels on the map, and both their weights."""
    whole, fraction = split_shift(shift)
    pixel = start + whole
    first = where(pixel > 0, where(pixel < size - 2, pixel, max(size - 2, 0)), 0)
    past = pixel - first + fraction
    weights = 1 - abs(stack(past, past - (1 if size > 1 else np.inf)))
    return first, where(weights < 0, 0, weights)


@kernel
def _stream(dtype: Any, lanes: int, points: int) -> Callable[..., None]:
    """Vectors hold `lanes` channels of a group, or the places of `points` samples."""
    Values, Pairs = TileType(dtype, 1, points), TileType(dtype, 1, 2 * points)
    Block, Two, Weights = (
        TileType(dtype, 1, lanes),
        TileType(dtype, 2, lanes),
        TileType(dtype, 2, 1),
    )
    Indices = TileType(types.int32, 1, points)

    def task(
        index: int,
        scratch: Pointer,
        checks: Pointer,
        output: View,
        input: View,
        offset: Pointer,
        mask: Pointer,
        scale: float,
        window: Window,
        groups: int,
        task_rows: int,
        run: int,
        length: int,
    ) -> None:
        _, height, width, channels = input.shape
        images, out_h, out_w, _ = output.shape
        taps, group_width = window.kernel_h * window.kernel_w, channels // groups
        samples, down = groups * taps, width * channels
        channel_of, places = (
            as_indices(scratch + _CHANNEL * length),
            as_indices(scratch + _PLACE * length),
        )
        right, below = channels if width > 1 else 0, down if height > 1 else 0
        centre_y = 0
        for tap in range(taps):
            centre_y, centre_x, lead_y, lead_x = tap_place(window, tap)
            for pixel in range(run):
                for group in range(groups):
                    sample = (pixel * groups + group) * taps + tap
                    scratch[_LEAD_X * length + sample] = lead_x
                    scratch[_LEAD_Y * length + sample] = lead_y
                    scratch[_COLUMN * length + sample] = pixel * window.stride_w + centre_x
                    channel_of[sample] = group * group_width

        check = zeros(Block)
        for row in range(index * task_rows, min((index + 1) * task_rows, images * out_h)):
            image = input.data + row // out_h * height * down
            top = row % out_h * window.stride_h - window.padding_h + centre_y
            for first in range(0, out_w, run):
                pixels, left = min(run, out_w - first), first * window.stride_w - window.padding_w
                done = (row * out_w + first) * samples
                for step in range(0, pixels * samples, points):
                    sample = min(step, pixels * samples - points)
                    table = scratch + sample
                    dx, dy = two_rows(deinterleave(load(Pairs, offset + 2 * (done + sample), 0)))
                    dx = (dx + load(Values, table + _LEAD_X * length, 0)) * scale
                    dy = (dy + load(Values, table + _LEAD_Y * length, 0)) * scale
                    x, across = _neighbours(
                        dx, load(Values, table + _COLUMN * length, 0) + left, width
                    )
                    y, along = _neighbours(dy, zeros(Values) + top, height)
                    place = to_indices(y) * down + to_indices(x) * channels
                    store(places + sample, 0, place + load(Indices, channel_of + sample, 0))
                    upper, lower = two_rows(along * load(Values, mask + (done + sample), 0))
                    store(table + _WEIGHTS * length, length, stack(upper * across, lower * across))

                result, sample = output.data + (row * out_w + first) * channels, 0
                # Rows that the next outputs will sample; the hardware cannot foresee them.
                ahead = image + ((top + 5) * down + left * channels)
                for _ in range(pixels * groups):
                    for block in range(0, group_width, lanes):
                        upper_sums, lower_sums = zeros(Two), zeros(Two)
                        for tap in range(sample, sample + taps):
                            corner = image + (places[tap] + block)
                            weights = scratch + (_WEIGHTS * length + tap)
                            upper_sums += load(Two, corner, right) * load(Weights, weights, length)
                            lower_sums += load(Two, corner + below, right) * load(
                                Weights, weights + 2 * length, length
                            )
                        value = sum_rows(upper_sums + lower_sums)
                        store(result, 0, value)
                        check += value * 0
                        prefetch(ahead)
                        result += lanes
                        ahead += lanes
                    # The next run's offsets and mask.
                    coming = done + pixels * samples + sample
                    prefetch(offset + 2 * coming)
                    prefetch(offset + (2 * coming + taps))
                    prefetch(mask + coming)
                    sample += taps
        checks[index] = total(check)

    return task


@cached_plan
def _plan(
    dtype: torch.dtype,
    input_shape: Sequence[int],
    mask_shape: Sequence[int],
    taps: int,
    threads: int,
) -> tuple[Kernel, Grid, tuple[int, ...]] | None:
    images, height, width, channels = input_shape
    _, out_h, out_w, samples = mask_shape
    # Positions are floats, and places within an image int32.
    if samples < _LEAST_POINTS or max(height, width) >= 2**22 or height * width * channels >= 2**31:
        return None
    groups, rows, run = samples // taps, images * out_h, even_size(out_w, _RUN // samples)
    task_rows, length = even_size(rows, rows // (2 * threads)), odd_lines(run * samples)
    grid = Grid(ceil_div(rows, task_rows), _ROWS * length, 8 * rows * out_w * channels * taps)
    points = host.LANES if samples >= host.LANES else _LEAST_POINTS
    compiled = _stream(dtype, widest_divisor(channels // groups), points)
    return compiled, grid, (groups, task_rows, run, length)


def stream(
    output: Tensor, input: Tensor, offset: Tensor, mask: Tensor, scale: float, window: Window
) -> bool:
    """Try to fill `output`, and say whether that worked."""
    taps = window.kernel_h * window.kernel_w
    plan = _plan(input.dtype, input.shape, mask.shape, taps, torch.get_num_threads())
    if plan is None:
        return False
    compiled, grid, sizes = plan
    checks = input.new_empty(grid.tasks)
    tensors = checks, output, input.contiguous(), offset.contiguous(), mask.contiguous()
    compiled(grid, *tensors, scale, window, *sizes)
    return not any(checks.tolist())
