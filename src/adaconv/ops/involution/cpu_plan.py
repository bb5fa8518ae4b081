"""Dividing involution into patches that fit a core's cache."""

from collections.abc import Sequence
from typing import NamedTuple

from adaconv.runtime.cpu import host
from adaconv.runtime.cpu.kernel import Grid
from adaconv.runtime.cpu.planning import (
    TASKS_PER_THREAD,
    cached_plan,
    ceil_div,
    even_size,
    round_up,
    widest_divisor,
)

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


@cached_plan
def plan_pass(
    target: int,
    input_shape: Sequence[int],
    kernel_shape: Sequence[int],
    interleaved: bool,
    window: Sequence[int],
    threads: int,
) -> tuple[int, Grid, Plan]:
    """Return the lanes of a vector and the division into tasks.

    `window` is the stride, padding and dilation; `interleaved` says the kernels are channels-last.
    """
    batch, all_channels, height, width = input_shape
    _, groups, kernel_h, kernel_w, out_h, out_w = kernel_shape
    stride_h, stride_w, _, _, dilation_h, dilation_w = window
    reach_h, reach_w = (kernel_h - 1) * dilation_h, (kernel_w - 1) * dilation_w
    group_width, taps = all_channels // groups, kernel_h * kernel_w
    lanes = widest_divisor(group_width)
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
    return lanes, grid, Plan._make((kernel_h, *window, *sizes))
