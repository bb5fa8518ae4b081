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
    odd_lines,
    round_up,
    widest_divisor,
)
from adaconv.runtime.cpu.product import product_shape

# What a pass computes, from the other two.
OUTPUT, GRAD_KERNEL, GRAD_INPUT = range(3)
# Groups with no vector of channels this wide take vectors of this many columns.
COLUMNS = 8


class Plan(NamedTuple):
    kernel_h: int
    kernel_w: int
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
    # Output rows whose kernels are in scratch memory at once, and the pitch of one position's.
    band: int
    kernel_pitch: int
    # Where each buffer starts in scratch memory, after the input patch.
    outputs_at: int
    kernels_at: int
    generator_at: int


def has_wide_groups(group_width: int) -> bool:
    """Whether vectors run along a group's channels."""
    return widest_divisor(group_width) >= COLUMNS


def generator_tile(element_size: int) -> tuple[int, int]:
    """The positions and kernel values that one step of generating kernels gives."""
    if host.VECTOR_BYTES == 64:  # Two such vectors would leave many lanes past a kernel's end.
        return 14, 64 // element_size
    return product_shape(32, element_size)


@cached_plan
def plan_pass(
    target: int,
    input_shape: Sequence[int],
    kernel_shape: Sequence[int],
    interleaved: bool,
    depth: int,
    window: Sequence[int],
    element_size: int,
    threads: int,
) -> tuple[tuple[int, int, int], Grid, Plan]:
    """Return the constants to compile for, and the division into tasks.

    Args:
        interleaved: the kernels are channels-last.
        depth: the features that each kernel is generated from; 0 for given kernels.
        window: the stride, padding and dilation.
    """
    batch, all_channels, height, width = input_shape
    _, groups, kernel_h, kernel_w, out_h, out_w = kernel_shape
    stride_h, stride_w, _, _, dilation_h, dilation_w = window
    reach_h, reach_w = (kernel_h - 1) * dilation_h, (kernel_w - 1) * dilation_w
    group_width, taps = all_channels // groups, kernel_h * kernel_w
    wide, lanes = has_wide_groups(group_width), widest_divisor(group_width)
    extent_h, extent_w = (height, width) if target == GRAD_INPUT else (out_h, out_w)
    step_h, step_w = (1, 1) if target == GRAD_INPUT else (stride_h, stride_w)

    # Long runs of memory are fast: across groups if the kernels are channels-last, else along rows.
    if wide:
        enough = batch * ceil_div(out_h, kernel_h) * ceil_div(all_channels, 64) >= threads
        wanted = 64 if (interleaved or depth) and enough else 16
    else:
        wanted = 16 if interleaved else ceil_div(512, height * width)
    channels = group_width * even_size(groups, wanted // group_width)
    weights = channels // group_width * taps
    pixels = host.CACHE_BYTES // (4 * channels)
    columns = max(pixels // (16 * step_w), 2 * reach_w // step_w, 8)
    columns = even_size(extent_w, columns)
    columns = columns if wide else round_up(columns, COLUMNS)
    rows = max(pixels // (columns * step_w * step_h), 2 * reach_h // step_h, 1)
    others = batch * ceil_div(all_channels, channels) * ceil_div(extent_w, columns)
    if threads > 1:
        strips = ceil_div(TASKS_PER_THREAD * threads, others)
        rows = min(rows, max(ceil_div(extent_h, strips), kernel_h))
    rows = even_size(extent_h, rows)

    out_columns = (columns + reach_w) // stride_w + 1 if target == GRAD_INPUT else columns
    out_columns = min(out_w, out_columns)
    patch_w = columns * step_w + 2 * reach_w + stride_w
    if not wide:
        out_columns, patch_w = round_up(out_columns, COLUMNS), patch_w + (COLUMNS + 1) * stride_w
    tile_rows, tile_lanes = generator_tile(element_size)
    kernel_pitch = odd_lines(round_up(weights, tile_lanes)) if depth else weights
    # A taller band reads planar kernels in longer runs.
    band_size = host.CACHE_BYTES // (16 if interleaved or depth else 4)
    band = even_size(out_h, band_size // (out_columns * (weights + channels)))
    positions, cell = band * out_columns + (tile_rows if wide else 32), group_width if wide else 1
    plane = odd_lines(min(height, (rows - 1) * step_h + reach_h + 1) * patch_w * cell)
    outputs_at = channels // cell * plane
    kernels_at = outputs_at + round_up(positions * channels, 16)
    generator_at = kernels_at + round_up(positions * kernel_pitch, 16)
    grid = Grid(
        tasks=others * ceil_div(extent_h, rows),
        scratch=generator_at + (depth and (depth + 1) * kernel_pitch + positions * depth),
        work=batch * out_h * out_w * (all_channels * (taps + 8) + groups * taps * depth),
    )
    sizes = group_width, channels, rows, columns, band, kernel_pitch
    plan = Plan._make((kernel_h, kernel_w, *window, *sizes, outputs_at, kernels_at, generator_at))
    return (kernel_w, lanes, group_width // lanes) if wide else (0, 1, 1), grid, plan
