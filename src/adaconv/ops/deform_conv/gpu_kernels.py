"""Triton kernels of deformable convolution: matrix products whose samples are never stored.

Maps are dense and channels-last, and weights `(O, Kh, Kw, C / groups)`. A tile of samples is
`(positions, units, channels)`, where a unit's channels share a tap and an offset.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from adaconv.ops.sampling.gpu import Sizes, add_sample, locate, sample_gradients, scatter_sample
from adaconv.runtime.gpu.layout import tile
from adaconv.runtime.gpu.precision import INTERPRETING, compute_type, dot, load, narrow, store


class Config(NamedTuple):
    channels: int
    outputs: int
    depth: int  # channels in a weight group
    offset_depth: int  # channels in an offset group
    kernel_size: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    element_size: int
    precision: str
    planar: bool = False  # the output's layout
    segment: int = 0  # channels that share both groups
    block_p: int = 0
    block_o: int = 0
    units: int = 0
    block_c: int = 0
    warps: int = 0


@triton.jit
def _positions(first: tl.tensor, count: tl.tensor, sizes: Sizes, config: tl.constexpr) -> tl.tuple:
    """Image, row and column of a block of the output's positions, and which of them exist."""
    area = sizes.out_h * sizes.out_w
    step = tl.arange(0, config.block_p)[:, None, None]
    pixel = (first % area).to(tl.int32) + step
    image, pixel = first // area + pixel // area, pixel % area
    return image, pixel // sizes.out_w, pixel % sizes.out_w, first + step < count


@triton.jit
def _entry(place: tl.tuple, channel: tl.tensor, strides: tl.tuple) -> tl.tensor:
    """Where a channel of an offset or mask tensor lies."""
    start = place[0] * strides[0] + place[1].to(tl.int64) * strides[2]
    return start + place[2].to(tl.int64) * strides[3] + channel.to(tl.int64) * strides[1]


@triton.jit
def _tap(
    operands: tl.tuple,
    place: tl.tuple,
    tap: tl.tensor,
    entry: tl.tensor,
    live: tl.tuple,
    real: tl.constexpr,
    config: tl.constexpr,
) -> tl.tuple:
    """The cell and mask value of a tap. `entry` counts the taps of all offset groups."""
    offset_strides, mask_strides, sizes = operands[2:]
    pair = operands[0] + _entry(place, 2 * entry, offset_strides)
    dy, dx = load(pair, live[0], real), load(pair + offset_strides[1], live[0], real)
    if operands[1] is None:
        factor = tl.full((), 1, real)
    else:
        factor = load(operands[1] + _entry(place, entry, mask_strides), live[0], real)
    i, j = tap // config.kernel_size[1], tap % config.kernel_size[1]
    row = place[1] * config.stride[0] - config.padding[0] + i * config.dilation[0]
    column = place[2] * config.stride[1] - config.padding[1] + j * config.dilation[1]
    return locate(row, column, dy, dx, live[1], sizes), factor


@triton.jit
def _samples(
    input: tl.tensor,
    operands: tl.tuple,
    place: tl.tuple,
    group: tl.tensor,
    first: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """A `(positions, columns)` block of a weight group's samples, from column `first`."""
    real: tl.constexpr = compute_type(input.dtype)
    taps: tl.constexpr = config.kernel_size[0] * config.kernel_size[1]
    sizes = operands[4]
    column = first + tl.arange(0, config.units)[None, :, None] * config.block_c
    tap, channel = column // config.depth, group * config.depth + column % config.depth
    live = place[3] & (tap < taps)
    entry = channel // config.offset_depth * taps + tap
    cell, factor = _tap(operands, place, tap, entry, (live, live), real, config)
    channel = channel // config.block_c * config.block_c  # Tells Triton that units are aligned.
    origin = input + place[0] * (sizes.height * sizes.width) * config.channels + channel
    origin += tl.arange(0, config.block_c)[None, None, :]
    samples = add_sample(tl.zeros(origin.shape, real), origin, cell, factor, sizes, config.channels)
    samples = narrow(samples, input.dtype.element_ty)
    return tl.reshape(_pinned(samples), (config.block_p, config.units * config.block_c))


@triton.jit
def _pinned(values: tl.tensor) -> tl.tensor:
    """An opaque copy, or Triton would move all four corners to the product's layout, unblended."""
    if not INTERPRETING and is_cuda():
        bits: tl.constexpr = values.dtype.primitive_bitwidth
        if bits <= 32:
            values = tl.inline_asm_elementwise(
                "mov.b32 $0, $1;", "=r,r", [values], values.dtype, is_pure=False, pack=32 // bits
            )
    return values


@triton.jit
def _outputs(program: tl.tensor, config: tl.constexpr) -> tl.tuple:
    """Peel a block of output channels off a program's index: the rest, group, channels, mask."""
    groups: tl.constexpr = config.channels // config.depth
    width: tl.constexpr = config.outputs // groups
    blocks: tl.constexpr = (width + config.block_o - 1) // config.block_o
    group = program // blocks % groups
    lane = program % blocks * config.block_o + tl.arange(0, config.block_o)
    return program // (blocks * groups), group, (group * width + lane).to(tl.int64), lane < width


@triton.jit
def convolve(
    output: tl.tensor,
    parts: tl.tensor,
    input: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    splits: tl.tensor,
    steps: tl.tensor,
    positions: tl.tensor,
    offset_strides: tl.tuple,
    mask_strides: tl.tuple,
    sizes: Sizes,
    config: tl.constexpr,
) -> None:
    """Write the output or, if the sum is split, each split's share of it to `parts`."""
    real: tl.constexpr = compute_type(input.dtype)
    columns: tl.constexpr = config.kernel_size[0] * config.kernel_size[1] * config.depth
    block_k: tl.constexpr = config.units * config.block_c
    program, group, channel, has_channel = _outputs(tl.program_id(0), config)
    split = program % splits.to(tl.int32)
    first = (program // splits.to(tl.int32)).to(tl.int64) * config.block_p
    place = _positions(first, positions, sizes, config)
    total = tl.zeros((config.block_p, config.block_o), real)
    start = split * steps.to(tl.int32)
    for step in range(start, tl.minimum(start + steps.to(tl.int32), tl.cdiv(columns, block_k))):
        column = step * block_k + tl.arange(0, block_k)[:, None]
        wanted = (column < columns) & has_channel[None, :]
        weights = tl.load(weight + channel[None, :] * columns + column, wanted, 0.0)
        samples = _samples(
            input,
            (offset, mask, offset_strides, mask_strides, sizes),
            place,
            group,
            step * block_k,
            config,
        )
        total = dot(samples, weights, total, config.precision)
    if bias is not None:
        total += load(bias + channel, has_channel & (split == 0), real)[None, :]
    position = first + tl.arange(0, config.block_p)[:, None]
    wanted = (position < positions) & has_channel[None, :]
    if splits == 1:
        store(_output_tile(output, position, channel, sizes, config), total, wanted)
    else:
        share = parts + split.to(tl.int64) * positions * config.outputs
        store(_output_tile(share, position, channel, sizes, config), total, wanted)


@triton.jit
def _output_tile(
    output: tl.tensor, position: tl.tensor, channel: tl.tensor, sizes: Sizes, config: tl.constexpr
) -> tl.tensor:
    if config.planar:
        area = tl.cast(sizes.out_h * sizes.out_w, tl.int64)
        starts = output + (position + position // area * (config.outputs - 1) * area)
        pointers = tile(starts, channel[None, :] * area, 0)
    else:
        pointers = output + position * config.outputs + channel[None, :]
    return pointers


@triton.jit
def weight_gradient(
    parts: tl.tensor,
    grad_output: tl.tensor,
    input: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    steps: tl.tensor,
    positions: tl.tensor,
    offset_strides: tl.tuple,
    mask_strides: tl.tuple,
    sizes: Sizes,
    config: tl.constexpr,
) -> None:
    """Write to `parts` the gradient from each split's `steps` blocks of positions."""
    columns: tl.constexpr = config.kernel_size[0] * config.kernel_size[1] * config.depth
    block_k: tl.constexpr = config.units * config.block_c
    blocks: tl.constexpr = (columns + block_k - 1) // block_k
    program, group, channel, has_channel = _outputs(tl.program_id(0), config)
    split, first = (program // blocks).to(tl.int64), program % blocks * block_k
    total = tl.zeros((config.block_o, block_k), compute_type(input.dtype))
    span = steps.to(tl.int64) * config.block_p
    for step in range(tl.cdiv(tl.minimum(span, positions - split * span), config.block_p)):
        start = split * span + step * config.block_p
        position = start + tl.arange(0, config.block_p)[None, :]
        wanted = (position < positions) & has_channel[:, None]
        gradient = tl.load(grad_output + position * config.outputs + channel[:, None], wanted, 0.0)
        place = _positions(start, positions, sizes, config)
        samples = _samples(
            input, (offset, mask, offset_strides, mask_strides, sizes), place, group, first, config
        )
        total = dot(gradient, samples, total, config.precision)
    column = first + tl.arange(0, block_k)[None, :]
    index = (split * config.outputs + channel[:, None]) * columns + column
    tl.store(parts + index, total, (column < columns) & has_channel[:, None])


@triton.jit
def _sample_gradient(
    grad_output: tl.tensor,
    weight: tl.tensor,
    position: tl.tensor,
    live: tl.tensor,
    tap: tl.tensor,
    channel: tl.tensor,
    remaining: tl.tensor,
    config: tl.constexpr,
) -> tl.tensor:
    """The gradient of a tap's samples: `remaining` channels of each unit, from `channel`."""
    columns: tl.constexpr = config.kernel_size[0] * config.kernel_size[1] * config.depth
    width: tl.constexpr = config.outputs * config.depth // config.channels
    lane = tl.arange(0, config.units * config.block_c)[None, :]
    group = channel // config.depth
    column = (tap - group) * config.depth + channel
    column += lane // config.block_c * config.offset_depth + lane % config.block_c
    total = tl.zeros((config.block_p, config.units * config.block_c), compute_type(weight.dtype))
    for start in range(0, width, config.block_o):
        member = start + tl.arange(0, config.block_o)
        output = (group * width + member).to(tl.int64)
        wanted = live & (member < width)[None, :]
        gradient = tl.load(grad_output + position * config.outputs + output[None, :], wanted, 0.0)
        wanted = (lane % config.block_c < remaining) & (member < width)[:, None]
        weights = tl.load(weight + output[:, None] * columns + column, wanted, 0.0)
        total = dot(gradient, weights, total, config.precision)
    return tl.reshape(total, (config.block_p, config.units, config.block_c))


@triton.jit
def data_gradients(
    grad_output: tl.tensor,
    input: tl.tensor,
    offset: tl.tensor,
    mask: tl.tensor,
    weight: tl.tensor,
    grad_offset: tl.tensor,
    grad_mask: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    unit: tl.tensor,
    grad_offset_strides: tl.tuple,
    grad_mask_strides: tl.tuple,
    positions: tl.tensor,
    offset_strides: tl.tuple,
    mask_strides: tl.tuple,
    sizes: Sizes,
    config: tl.constexpr,
) -> None:
    """The gradients of input, offset and mask, for one tap of `units` offset groups."""
    real: tl.constexpr = compute_type(input.dtype)
    taps: tl.constexpr = config.kernel_size[0] * config.kernel_size[1]
    slabs: tl.constexpr = config.channels // (config.offset_depth * config.units)
    chunks: tl.constexpr = (config.segment + config.block_c - 1) // config.block_c
    program = tl.program_id(0)
    tap, first_group = program % taps, program // taps % slabs * config.units
    first = (program // (taps * slabs)).to(tl.int64) * config.block_p
    position = first + tl.arange(0, config.block_p)[:, None]
    place = _positions(first, positions, sizes, config)
    live = place[3]
    member = tl.arange(0, config.units)[None, :, None]
    entry = (first_group + member) * taps + tap
    # Atomics take four channels at a time; wider loads would need another layout.
    lane = tl.max_contiguous(tl.arange(0, config.block_c), (min(config.block_c, 4),))[None, None, :]
    image = place[0] * (sizes.height * sizes.width) * config.channels
    value = tl.zeros((config.block_p, config.units, 1), real)
    slope_y, slope_x = value, value
    for step in range(config.offset_depth // config.segment * chunks):
        skipped = step % chunks * config.block_c
        channel = first_group * config.offset_depth + step // chunks * config.segment + skipped
        remaining = config.segment - skipped
        gradient = _sample_gradient(
            grad_output, weight, position, position < positions, tap, channel, remaining, config
        )
        cell, factor = _tap(
            (offset, mask, offset_strides, mask_strides, sizes),
            place,
            tap,
            entry,
            (live, live & (lane < remaining)),
            real,
            config,
        )
        origin = image + (channel + member * config.offset_depth + lane)
        terms = sample_gradients(input + origin, cell, gradient, sizes, config.channels)
        scatter_sample((sums, peaks, unit), origin, cell, factor, gradient, sizes, config.channels)
        value += terms[0]
        slope_y += factor * terms[1]
        slope_x += factor * terms[2]
    if grad_offset is not None:
        pair = grad_offset + _entry(place, 2 * entry, grad_offset_strides)
        store(pair, slope_y, live)
        store(pair + grad_offset_strides[1], slope_x, live)
    if grad_mask is not None:
        store(grad_mask + _entry(place, entry, grad_mask_strides), value, live)
