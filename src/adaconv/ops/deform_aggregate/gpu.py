"""The DCNv3 and DCNv4 core in Triton.

A tile has a row for each position and group, and the group's channels as columns. Its positions
form a patch rather than a line, so that their samples share the L1 cache.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from adaconv.ops.sampling.gpu import Sizes, add_sample, locate, sample_gradients, scatter_sample
from adaconv.runtime.gpu.launch import ceil_div, common_power_of_two, launch, power_of_two
from adaconv.runtime.gpu.precision import compute_type, float_bits, from_bits, load, store
from adaconv.runtime.gpu.scatter import scatter_passes

_PATCH_H = tl.constexpr(4)


class _Config(NamedTuple):
    channels: int
    groups: int
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    positions: int  # in a tile
    bundle: int  # groups in a tile
    block_c: int
    vector: int  # channels in a thread
    warps: int = 8


def forward(output: Tensor, input: Tensor, offset: Tensor, mask: Tensor, *options: Any) -> None:
    programs, integers, config = _plan(input, offset, mask, 16 // input.element_size(), *options)
    launch(_forward, programs, (output, input.contiguous(), offset, mask), integers, config)


def backward(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    *options: Any,
) -> None:
    grad_input, grad_offset, grad_mask = gradients
    vector = 16 // max(input.element_size(), 4)
    programs, integers, config = _plan(input, offset, mask, vector, *options)
    strides = [(0,) * 4 if each is None else each.stride() for each in (grad_offset, grad_mask)]
    operands = grad_output.contiguous(), input.contiguous(), offset, mask
    grad_maps = None if grad_input is None else grad_input.permute(0, 3, 1, 2)
    terms = mask.numel() // (mask.shape[0] * config.groups)
    for sums, peaks, unit in scatter_passes(grad_maps, terms):
        tensors = *operands, grad_offset, grad_mask, sums, peaks
        launch(_backward, programs, tensors, (unit, *strides, *integers), config)


def _plan(
    input: Tensor, offset: Tensor, mask: Tensor, vector: int, *options: Any
) -> tuple[int, tuple[Any, ...], _Config]:
    *window, offset_scale = options
    _, height, width, channels = input.shape
    batch, out_h, out_w, samples = mask.shape
    config = _configure(channels, samples, vector, *map(tuple, window))
    positions = ceil_div(batch * out_h, _PATCH_H.value) * _PATCH_H.value * out_w
    programs = ceil_div(positions, config.positions) * (config.groups // config.bundle)
    sizes = Sizes(height, width, out_h, out_w)
    return (
        programs,
        (batch, float_bits(offset_scale), offset.stride(), mask.stride(), sizes),
        config,
    )


@cache
def _configure(channels: int, samples: int, vector: int, *window: tuple[int, ...]) -> _Config:
    kernel_size, stride, padding, dilation = window
    groups = samples // (kernel_size[0] * kernel_size[1])
    block_c = power_of_two(channels // groups)
    vector = common_power_of_two(channels // groups, vector)
    bundle = common_power_of_two(groups, max(8 * vector // block_c, 1))
    positions = max(256 * vector // (block_c * bundle), 1)
    tiling = positions, bundle, block_c, vector
    return _Config(channels, groups, kernel_size, stride, padding, dilation, *tiling)


@triton.jit
def _items(batch: tl.tensor, sizes: Sizes, config: tl.constexpr) -> tl.tuple:
    """This program's `(image, y, x, group)`, channels, and which rows and elements exist."""
    slabs: tl.constexpr = config.groups // config.bundle
    depth: tl.constexpr = config.channels // config.groups
    program = tl.program_id(0)
    item = tl.arange(0, config.positions * config.bundle)[:, None]
    position = (program // slabs).to(tl.int64) * config.positions + item // config.bundle
    group = program % slabs * config.bundle + item % config.bundle
    row = position // _PATCH_H // sizes.out_w * _PATCH_H + position % _PATCH_H
    x = position // _PATCH_H % sizes.out_w
    image = row // sizes.out_h
    lane = tl.max_contiguous(tl.arange(0, config.block_c), (config.vector,))[None, :]
    live = image < batch
    return (image, row % sizes.out_h, x, group), group * depth + lane, live, live & (lane < depth)


@triton.jit
def _entry(item: tl.tuple, index: tl.tensor, count: tl.constexpr, strides: tl.tuple) -> tl.tensor:
    """Where a group's `index`-th value of `count` lies in an offset or mask tensor."""
    image, y, x, group = item
    start = image * strides[0] + y * strides[1] + x * strides[2]
    return start + group.to(tl.int64) * count * strides[3] + tl.cast(index, tl.int64) * strides[3]


@triton.jit
def _tap(
    operands: tl.tuple,
    item: tl.tuple,
    i: tl.tensor,
    j: tl.tensor,
    live: tl.tuple,
    sizes: Sizes,
    config: tl.constexpr,
) -> tl.tuple:
    """The cell and mask value of the tap in row `i` and column `j`."""
    offset, offset_strides, mask, mask_strides, scale = operands
    taps: tl.constexpr = config.kernel_size[0] * config.kernel_size[1]
    centre_y: tl.constexpr = config.dilation[0] * (config.kernel_size[0] - 1) // 2
    centre_x: tl.constexpr = config.dilation[1] * (config.kernel_size[1] - 1) // 2
    tap = j * config.kernel_size[0] + i
    pair = offset + _entry(item, 2 * tap, 2 * taps, offset_strides)
    dx = load(pair, live[0], scale.dtype) + (j * config.dilation[1] - centre_x)
    dy = load(pair + offset_strides[3], live[0], scale.dtype) + (i * config.dilation[0] - centre_y)
    row = item[1].to(tl.int32) * config.stride[0] + (centre_y - config.padding[0])
    column = item[2].to(tl.int32) * config.stride[1] + (centre_x - config.padding[1])
    factor = load(mask + _entry(item, tap, taps, mask_strides), live[0], scale.dtype)
    return locate(row, column, scale * dy, scale * dx, live[1], sizes), factor


@triton.jit
def _forward(
    output: tl.tensor,
    input: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    batch: tl.tensor,
    scale_bits: tl.tensor,
    offset_strides: tl.tuple,
    mask_strides: tl.tuple,
    sizes: Sizes,
    config: tl.constexpr,
) -> None:
    real: tl.constexpr = compute_type(input.dtype)
    item, channel, live, present = _items(batch, sizes, config)
    image, y, x, _ = item
    operands = offset, offset_strides, mask, mask_strides, from_bits(scale_bits, real)
    origin = input + image * sizes.height * sizes.width * config.channels + channel
    total = tl.zeros(channel.shape, real)
    for j in range(config.kernel_size[1]):
        for i in tl.static_range(config.kernel_size[0]):
            cell, factor = _tap(operands, item, i, j, (live, present), sizes, config)
            total = add_sample(total, origin, cell, factor, sizes, config.channels)
    position = (image * sizes.out_h + y) * sizes.out_w + x
    store(output + position * config.channels + channel, total, present)


@triton.jit
def _backward(
    grad_output: tl.tensor,
    input: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    grad_offset: tl.tensor,
    grad_mask: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    unit: tl.tensor,
    grad_offset_strides: tl.tuple,
    grad_mask_strides: tl.tuple,
    batch: tl.tensor,
    scale_bits: tl.tensor,
    offset_strides: tl.tuple,
    mask_strides: tl.tuple,
    sizes: Sizes,
    config: tl.constexpr,
) -> None:
    real: tl.constexpr = compute_type(input.dtype)
    taps: tl.constexpr = config.kernel_size[0] * config.kernel_size[1]
    item, channel, live, present = _items(batch, sizes, config)
    image, y, x, _ = item
    scale = from_bits(scale_bits, real)
    operands = offset, offset_strides, mask, mask_strides, scale
    origin = image * sizes.height * sizes.width * config.channels + channel
    position = (image * sizes.out_h + y) * sizes.out_w + x
    gradient = load(grad_output + position * config.channels + channel, present, real)
    for tap in range(taps):
        i, j = tap % config.kernel_size[0], tap // config.kernel_size[0]
        cell, factor = _tap(operands, item, i, j, (live, present), sizes, config)
        value, slope_y, slope_x = sample_gradients(
            input + origin, cell, gradient, sizes, config.channels
        )
        scatter_sample((sums, peaks, unit), origin, cell, factor, gradient, sizes, config.channels)
        if grad_offset is not None:
            pair = grad_offset + _entry(item, 2 * tap, 2 * taps, grad_offset_strides)
            store(pair, scale * factor * slope_x, live)
            store(pair + grad_offset_strides[3], scale * factor * slope_y, live)
        if grad_mask is not None:
            store(grad_mask + _entry(item, tap, taps, grad_mask_strides), value, live)
