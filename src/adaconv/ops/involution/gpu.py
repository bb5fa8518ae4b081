"""Involution in Triton.

A tile's columns are channels of one group. Each row is a run of a few consecutive positions,
whose windows overlap, so a loaded pixel serves several of them. Below, runs go down a column;
where the kernel's taps are adjacent in memory, the two axes swap roles.
"""

# Unrolled loops grow tuples, Triton's only sequence.
# mypy: disable-error-code="assignment"

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from adaconv.runtime.gpu.launch import ceil_div, common_power_of_two, launch, power_of_two
from adaconv.runtime.gpu.layout import copy, dense, staging, tile
from adaconv.runtime.gpu.precision import compute_type, load, store
from adaconv.runtime.tensors import is_channels_last

_Window = tuple[int, int, int, int]  # size, stride, padding and dilation along one axis


class _Sizes(NamedTuple):
    """The maps that the positions lie on, then the maps that their windows read."""

    height: int
    width: int
    source_h: int
    source_w: int


class _Config(NamedTuple):
    channels: int
    depth: int  # channels in a group
    planar: bool
    swapped: bool
    transposed: bool  # windows gather from the output's gradient
    down: _Window
    across: _Window
    # For each source row of a run: its offset, then each position's tap on it, or -1.
    rows: tuple[tuple[int, ...], ...]
    run: int
    runs: int  # in a tile
    chunks: int  # of `block_c` channels, in a group
    bundle: int  # chunks in a tile
    block_c: int
    slots: int  # a column's taps, padded
    warps: int = 4


def forward(output: Tensor, input: Tensor, kernel: Tensor, *window: Sequence[int]) -> None:
    channels_last = is_channels_last(input)
    _run(_filter, output, dense(input, channels_last), kernel, channels_last, False, window)


def backward(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    kernel: Tensor,
    *window: Sequence[int],
) -> None:
    grad_input, grad_kernel = gradients
    channels_last = is_channels_last(input)
    grad_output = dense(grad_output, channels_last)
    if grad_input is not None:
        result = staging(grad_input, channels_last)
        _run(_filter, result, grad_output, kernel, channels_last, True, window)
        copy(grad_input, result)
    if grad_kernel is not None:
        input = dense(input, channels_last)
        _run(_correlate, grad_output, input, grad_kernel, channels_last, False, window)


def _run(
    function: triton.JITFunction,
    maps: Tensor,
    source: Tensor,
    kernel: Tensor,
    channels_last: bool,
    transposed: bool,
    window: Sequence[Sequence[int]],
) -> None:
    batch, channels, height, width = maps.shape
    _, _, source_h, source_w = source.shape
    _, groups, *kernel_size, _, _ = kernel.shape
    down, across = zip(kernel_size, *window, strict=True)
    strides = kernel.stride()
    swapped = channels_last and strides[3] < strides[5]
    if swapped:
        down, across, height, width = across, down, width, height
        source_h, source_w = source_w, source_h
        strides = strides[0], strides[1], strides[3], strides[2], strides[5], strides[4]
    roles = not channels_last, swapped, transposed, function is _correlate
    config = _configure(channels, channels // groups, maps.element_size(), down, across, *roles)
    blocks = ceil_div(batch * ceil_div(height, config.run) * width, config.runs)
    integers = batch, strides, _Sizes(height, width, source_h, source_w)
    programs = blocks * (groups * config.chunks // config.bundle)
    launch(function, programs, (maps, source, kernel), integers, config)


@cache
def _configure(
    channels: int,
    depth: int,
    element_size: int,
    down: _Window,
    across: _Window,
    planar: bool,
    swapped: bool,
    transposed: bool,
    whole_groups: bool,
) -> _Config:
    size, stride, padding, dilation = down
    block_c = power_of_two(depth)
    if not whole_groups:
        block_c = min(block_c, 32 // max(element_size, 4) if planar else 32)
    chunks = ceil_div(depth, block_c)
    # A thread takes all of a planar tile's channels, and one vector of an interleaved one's.
    per_thread = min(block_c, 16) if planar else common_power_of_two(depth, 16 // element_size)
    items = max(128 * per_thread // block_c, 1)
    bundle = 1
    if not planar:
        line = max(128 // (block_c * element_size), 1)
        bundle = common_power_of_two(channels // depth * chunks, min(line, items))
    run = min(128 // (per_thread * max(element_size, 4)), 4) if size <= 9 else 1
    rows: dict[int, list[int]] = {}
    for position in range(run):
        for tap in range(size):
            reach = tap * dilation - padding
            offset = position - reach if transposed else position * stride + reach
            if not (transposed and run % stride == 0 and offset % stride):
                rows.setdefault(offset, [-1] * run)[position] = tap
    schedule = tuple((offset, *taps) for offset, taps in sorted(rows.items()))
    tiling = run, items // bundle, chunks, bundle, block_c, power_of_two(size)
    return _Config(channels, depth, planar, swapped, transposed, down, across, schedule, *tiling)


@triton.jit
def _items(batch: tl.tensor, sizes: _Sizes, config: tl.constexpr) -> tl.tuple:
    """This program's images, groups, runs' first positions and channels, and which exist."""
    slabs: tl.constexpr = config.channels // config.depth * config.chunks // config.bundle
    program = tl.program_id(0)
    item = tl.arange(0, config.runs * config.bundle)[:, None]
    run = (program // slabs).to(tl.int64) * config.runs + item // config.bundle
    chunk = program % slabs * config.bundle + item % config.bundle
    bands = (sizes.height + config.run - 1) // config.run
    image = run // sizes.width // bands
    y = (run // sizes.width % bands).to(tl.int32) * config.run
    x = (run % sizes.width).to(tl.int32)
    group = (chunk // config.chunks).to(tl.int64)
    lane = chunk % config.chunks * config.block_c + tl.arange(0, config.block_c)[None, :]
    return image, group, y, x, group * config.depth + lane, image < batch, lane < config.depth


@triton.jit
def _origin(
    maps: tl.tensor,
    image: tl.tensor,
    channel: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    config: tl.constexpr,
) -> tl.tuple:
    """Pointers to each channel's first pixel, and the size of the maps."""
    if config.planar:
        first = (image * config.channels + channel) * (height * width)
    else:
        first = image * (height * width) * config.channels + channel
    return maps + first, height, width


@triton.jit
def _pixels(origin: tl.tuple, y: tl.tensor, x: tl.tensor, config: tl.constexpr) -> tl.tensor:
    first, height, width = origin
    pixel = x * height + y if config.swapped else y * width + x
    if not config.planar:
        pixel = pixel.to(tl.int64) * config.channels
    return tile(first, pixel, 0 if config.planar else None)


@triton.jit
def _source(
    position: tl.tensor,
    offset: tl.tensor,
    stride: tl.constexpr,
    size: tl.tensor,
    config: tl.constexpr,
) -> tl.tuple:
    """The source pixel at an offset from a position's window, and whether there is one."""
    if config.transposed:
        index = (position + offset).to(tl.uint32)
        pixel = index // stride
        exists = (index % stride == 0) & (pixel < size.to(tl.uint32))
    else:
        pixel = (position * stride + offset).to(tl.uint32)
        exists = pixel < size.to(tl.uint32)
    return pixel.to(tl.int32), exists


@triton.jit
def _source_column(x: tl.tensor, tap: tl.tensor, sizes: _Sizes, config: tl.constexpr) -> tl.tuple:
    reach = tap * config.across[3] - config.across[2]
    offset = -reach if config.transposed else reach
    return _source(x, offset, config.across[1], sizes.source_w, config)


@triton.jit
def _filter(
    target: tl.tensor,
    source: tl.tensor,
    kernel: tl.tensor,
    batch: tl.tensor,
    strides: tl.tuple,
    sizes: _Sizes,
    config: tl.constexpr,
) -> None:
    """The output, or if transposed the input's gradient, which needs no atomics this way."""
    real: tl.constexpr = compute_type(source.dtype)
    image, group, y, x, channel, live, present = _items(batch, sizes, config)
    origin = _origin(source, image, channel, sizes.source_h, sizes.source_w, config)
    kernel += image * strides[0] + group * strides[1]
    totals = (tl.zeros(channel.shape, real),) * config.run
    for tap in range(config.across[0]):
        column, has_column = _source_column(x, tap, sizes, config)
        owner = column if config.transposed else x
        taps = kernel + owner.to(tl.int64) * strides[5] + tl.cast(tap, tl.int64) * strides[3]
        for line in tl.static_range(len(config.rows)):
            row, has_row = _source(y, config.rows[line][0], config.down[1], sizes.source_h, config)
            inside = live & has_row & has_column
            values = load(_pixels(origin, row, column, config), inside & present, real)
            updated = ()
            for step in tl.static_range(config.run):
                total = totals[step]
                if config.rows[line][step + 1] >= 0:
                    owner = row if config.transposed else y + step
                    owned = inside if config.transposed else live & (owner < sizes.height)
                    weight = taps + owner.to(tl.int64) * strides[4]
                    weight += strides[2].to(tl.int64) * config.rows[line][step + 1]
                    total += load(weight, owned, real) * values
                updated += (total,)
            totals = updated
    origin = _origin(target, image, channel, sizes.height, sizes.width, config)
    for step in tl.static_range(config.run):
        wanted = live & (y + step < sizes.height) & present
        store(_pixels(origin, y + step, x, config), totals[step], wanted)


@triton.jit
def _correlate(
    grad_output: tl.tensor,
    input: tl.tensor,
    grad_kernel: tl.tensor,
    batch: tl.tensor,
    strides: tl.tuple,
    sizes: _Sizes,
    config: tl.constexpr,
) -> None:
    """The kernel's gradient: each tap's pixel times the output's gradient, summed over a group."""
    real: tl.constexpr = compute_type(input.dtype)
    image, group, y, x, channel, live, present = _items(batch, sizes, config)
    origin = _origin(grad_output, image, channel, sizes.height, sizes.width, config)
    gradients = ()
    for step in tl.static_range(config.run):
        wanted = live & (y + step < sizes.height) & present
        gradients += (load(_pixels(origin, y + step, x, config), wanted, real),)
    origin = _origin(input, image, channel, sizes.source_h, sizes.source_w, config)
    grad_kernel += image * strides[0] + group * strides[1]
    grad_kernel += y.to(tl.int64) * strides[4] + x.to(tl.int64) * strides[5]
    # A position's taps of one column are stored together: a store each would cost barriers.
    slot = tl.arange(0, config.slots)[None, :]
    for tap in range(config.across[0]):
        column, has_column = _source_column(x, tap, sizes, config)
        totals = (tl.zeros((y.shape[0], config.slots), real),) * config.run
        for line in tl.static_range(len(config.rows)):
            row, has_row = _source(y, config.rows[line][0], config.down[1], sizes.source_h, config)
            inside = live & has_row & has_column & present
            values = load(_pixels(origin, row, column, config), inside, real)
            updated = ()
            for step in tl.static_range(config.run):
                total = totals[step]
                if config.rows[line][step + 1] >= 0:
                    product = tl.sum(gradients[step] * values, 1, keep_dims=True)
                    total = tl.where(slot == config.rows[line][step + 1], product, total)
                updated += (total,)
            totals = updated
        for step in tl.static_range(config.run):
            starts = grad_kernel + strides[4].to(tl.int64) * step
            weights = tile(starts, slot.to(tl.int64) * strides[2], 1 if config.swapped else 0)
            store(weights, totals[step], live & (y + step < sizes.height) & (slot < config.down[0]))
        grad_kernel += strides[3]
