"""Both RoI pooling operators in Triton.

A tile has a row for each RoI, part and class, which is one offset pair, and the class's channels
as columns. The input is repacked as `(N, score maps, H, W, channels)`, so that gathers coalesce.
"""

# Unrolled loops grow tuples, Triton's only sequence.
# mypy: disable-error-code="assignment"

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from adaconv.ops.roi import reference
from adaconv.runtime.gpu.launch import ceil_div, common_power_of_two, launch, power_of_two
from adaconv.runtime.gpu.layout import copy, dense, staging, tile
from adaconv.runtime.gpu.precision import compute_type, divide, float_bits, from_bits, load, store
from adaconv.runtime.gpu.scatter import scatter, scatter_passes

_MAX_COORDINATE = tl.constexpr(reference.MAX_COORDINATE)


class _Sizes(NamedTuple):
    height: int
    width: int


class _Config(NamedTuple):
    backward: bool
    channels: int  # of the output
    classes: int
    bins: tuple[int, ...]
    parts: tuple[int, ...]
    samples: int
    sensitive: bool
    side: int
    items: int  # in a tile
    block_c: int
    vector: int  # channels in a thread
    warps: int = 4


def forward(
    output: Tensor, input: Tensor, rois: Tensor, offset: Tensor | None, *rules: Any
) -> None:
    maps = dense(_stack_score_maps(input, output), True)
    _run(output, input.shape, maps, rois, offset, None, (None, None, 0), False, *rules)


def backward(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    *rules: Any,
) -> None:
    grad_input, grad_rois, grad_offset = gradients
    if grad_rois is not None:
        grad_rois.zero_()
    grad_output = grad_output.contiguous()
    maps = grad_shifts = result = grad_maps = None
    if grad_offset is not None:
        maps = dense(_stack_score_maps(input, grad_output), True)
        grad_shifts = staging(grad_offset, False)
    if grad_input is not None:
        # Several score maps stack without a copy only in NCHW.
        single = input.shape[1] == grad_output.shape[1]
        result = grad_input if single else staging(grad_input, False)
        grad_maps = _stack_score_maps(result, grad_output)
    # Adaptive samples are over half a pixel apart, so at most 7 a side reach one pixel.
    terms = 4 * (grad_output.numel() // grad_output.shape[1]) * (rules[2] or 7) ** 2
    for target in scatter_passes(grad_maps, terms):
        _run(grad_output, input.shape, maps, rois, offset, grad_shifts, target, True, *rules)
    for gradient, staged in ((grad_input, result), (grad_offset, grad_shifts)):
        if gradient is not None and staged is not None:
            copy(gradient, staged)


def _stack_score_maps(input: Tensor, pooled: Tensor) -> Tensor:
    """`(N, D * G * G, H, W)` as `(N, D, G * G * H, W)`."""
    return input.reshape(input.shape[0], pooled.shape[1], -1, input.shape[3])


def _run(
    pooled: Tensor,
    input_shape: Sequence[int],
    maps: Tensor | None,
    rois: Tensor,
    offset: Tensor | None,
    grad_offset: Tensor | None,
    target: tuple[Tensor | None, Tensor | None, int],
    backward: bool,
    output_size: Sequence[int],
    spatial_scale: float,
    samples: int,
    offset_scale: float,
    group_size: int,
) -> None:
    batch, _, height, width = input_shape
    channels, bins = pooled.shape[1], tuple(output_size)
    shifts = (2, *bins) if offset is None else tuple(offset.shape[1:])
    config = _configure(
        backward, pooled.element_size(), channels, bins, shifts, samples, group_size
    )
    items = rois.shape[0] * config.classes * config.parts[0] * config.parts[1]
    offset = None if offset is None else offset.contiguous()
    tensors = pooled, maps, rois.contiguous(), offset, grad_offset, *target[:2]
    scales = float_bits(spatial_scale), float_bits(offset_scale)
    integers = target[2], items, batch, *scales, _Sizes(height, width)
    # A sample on the keep limit must round as it does in the reference.
    launch(_pool, ceil_div(items, config.items), tensors, integers, config, enable_fp_fusion=False)


@cache
def _configure(
    backward: bool,
    element_size: int,
    channels: int,
    bins: tuple[int, ...],
    shifts: tuple[int, ...],
    samples: int,
    group_size: int,
) -> _Config:
    classes = shifts[0] // 2
    block_c = min(power_of_two(channels // classes), 64)
    vector = common_power_of_two(channels // classes, 16 // max(element_size, 4))
    rules = bins, shifts[1:], samples, group_size > 0, max(group_size, 1)
    tiling = min((128 if backward else 256) * vector // block_c, 128), block_c, vector
    return _Config(backward, channels, classes, *rules, *tiling)


@triton.jit
def _bounded(values: tl.tensor) -> tl.tensor:
    values = tl.where(values > _MAX_COORDINATE, _MAX_COORDINATE, values)
    return tl.where(values < -_MAX_COORDINATE, -_MAX_COORDINATE, values)


@triton.jit
def _extent(
    corner: tl.tensor, live: tl.tensor, shift: tl.tensor, scale: tl.tensor, config: tl.constexpr
) -> tl.tuple:
    """The shifted start and the length of the RoIs along one axis."""
    low = _bounded(load(corner, live, scale.dtype))
    high = _bounded(load(corner + 2, live, scale.dtype))
    if config.sensitive:
        low = tl.where(low < 0, -1.0, 1.0) * tl.floor(tl.abs(low) + 0.5)
        high = tl.where(high < 0, -1.0, 1.0) * tl.floor(tl.abs(high) + 0.5) + 1
    start = low * scale - 0.5
    length = high * scale - 0.5 - start
    if config.sensitive:
        shortest = tl.full((), 0.1, scale.dtype)
        length = tl.where(length < shortest, shortest, length)
    return start + shift * length, length


@triton.jit
def _axis(
    extent: tl.tuple,
    bin: tl.tensor,
    bins: tl.constexpr,
    size: tl.tensor,
    live: tl.tensor,
    config: tl.constexpr,
) -> tl.tuple:
    """A bin's samples along one axis, how many steps visit them, and the weight of each."""
    start, length = extent
    length = divide(length, bins)
    start += bin * length
    skipped = tl.zeros(start.shape, start.dtype)
    if config.samples:
        count = skipped + config.samples
        step = divide(length, count)
        samples = start, step, skipped, tl.where(live, count, 0.0), size
        visits = config.samples
    else:
        count = tl.ceil(length)
        step = divide(length, tl.maximum(count, 1.0))
        # Steps exceed half a pixel, so however large the bin, few samples can be on the map.
        before = tl.floor(divide(-1 - start, step) - 1)
        skipped = tl.where((count > 1) & (before > 0), before, 0.0)
        samples = start, step, skipped, tl.where(live, count, 0.0), size
        reaches = live & (start + (skipped + 0.5) * step <= size) & (count > skipped)
        needed = tl.minimum(count - skipped, 2.0 * size + 6)
        visits = tl.max(tl.where(reaches, needed, 0.0).to(tl.int32))
    if config.sensitive:
        count = tl.zeros(start.shape, start.dtype)
        for index in range(config.samples):
            count += _sample(samples, index, config)[2].to(count.dtype)
    return samples, visits, 1 / tl.where(count > 1, count, 1.0)


@triton.jit
def _sample(samples: tl.tuple, visit: tl.tensor, config: tl.constexpr) -> tl.tuple:
    """A sample's two pixels, their weights, whether it counts, and whether it has a slope."""
    start, step, skipped, count, size = samples
    margin: tl.constexpr = 0.5 if config.sensitive else 1.0
    position = start + (skipped + visit + (margin - 0.5)) * step
    last = (size - 1).to(start.dtype)
    kept = (skipped + visit < count) & (position >= -margin) & (position <= last + margin)
    sloped = kept & (position >= 0) & (position < last)
    position = tl.where(kept & (position >= 0), tl.minimum(position, last), 0.0)
    pixel = tl.minimum(position.to(tl.int32), size - 1)
    fraction = position - tl.floor(position)
    return (pixel, tl.minimum(pixel + 1, size - 1)), (1 - fraction, fraction), kept, sloped


@triton.jit
def _visit(
    maps: tl.tensor,
    target: tl.tuple,
    origin: tl.tensor,
    present: tl.tensor,
    rows: tl.tuple,
    columns: tl.tuple,
    gradient: tl.tensor,
    width: tl.tensor,
    config: tl.constexpr,
) -> tl.tuple:
    """Sum a bin's samples, or their slopes in y and x while scattering `gradient`."""
    total = tl.zeros(origin.shape, gradient.dtype)
    slope_y, slope_x = total, total
    for row in range(rows[1]):
        ys, weights_y, kept_y, sloped_y = _sample(rows[0], row, config)
        for column in range(columns[1]):
            xs, weights_x, kept_x, sloped_x = _sample(columns[0], column, config)
            corners = ()
            for corner in tl.static_range(4):
                pixel = ys[corner // 2] * width + xs[corner % 2]
                index = origin + pixel.to(tl.int64) * config.channels
                weight = weights_y[corner // 2] * weights_x[corner % 2]
                # A pixel of no weight must not bring in a NaN.
                counts = present & kept_y & kept_x & (weight != 0)
                if config.backward:
                    scatter(target, index, weight * gradient, counts)
                    if maps is not None:
                        values = load(maps + index, present & kept_y & kept_x, total.dtype)
                        corners += (tl.where((weight != 0) | (values - values == 0), values, 0.0),)
                else:
                    values = load(maps + index, counts, total.dtype)
                    total = tl.fma(tl.broadcast_to(weight, total.shape), values, total)
            if len(corners) > 0:
                rise = weights_x[0] * (corners[2] - corners[0]) + weights_x[1] * (
                    corners[3] - corners[1]
                )
                slope_y += tl.where(sloped_y, rise, 0.0)
                rise = weights_y[0] * (corners[1] - corners[0]) + weights_y[1] * (
                    corners[3] - corners[2]
                )
                slope_x += tl.where(sloped_x, rise, 0.0)
    return total, slope_y, slope_x


@triton.jit
def _pool(
    pooled: tl.tensor,
    maps: tl.tensor,
    rois: tl.tensor,
    offset: tl.tensor,
    grad_offset: tl.tensor,
    sums: tl.tensor,
    peaks: tl.tensor,
    unit: tl.tensor,
    items: tl.tensor,
    batch: tl.tensor,
    scale_bits: tl.tensor,
    offset_scale_bits: tl.tensor,
    sizes: _Sizes,
    config: tl.constexpr,
) -> None:
    """Write `pooled`, or in the backward pass read the output's gradient from it."""
    real: tl.constexpr = compute_type(pooled.dtype)
    depth: tl.constexpr = config.channels // config.classes
    parts: tl.constexpr = config.parts[0] * config.parts[1]
    item = tl.program_id(0).to(tl.int64) * config.items + tl.arange(0, config.items)[:, None]
    exists = item < items
    roi, kind = item // (parts * config.classes), (item % config.classes).to(tl.int32)
    part = (item // config.classes % parts).to(tl.int32)
    pair = (roi * config.classes + kind) * (2 * parts) + part
    scale, offset_scale = from_bits(scale_bits, real), from_bits(offset_scale_bits, real)
    shift_x = tl.zeros(item.shape, real)
    shift_y = shift_x
    if offset is not None:
        shift_x = offset_scale * _bounded(load(offset + pair, exists, real))
        shift_y = offset_scale * _bounded(load(offset + pair + parts, exists, real))
    across = _extent(rois + roi * 5 + 1, exists, shift_x, scale, config)
    down = _extent(rois + roi * 5 + 2, exists, shift_y, scale, config)
    image = load(rois + roi * 5, exists, real)
    sound = (image >= 0) & (image < batch) & (image == tl.floor(image))
    sound &= (across[0] == across[0]) & (down[0] == down[0])
    image = tl.where(sound, image, 0.0).to(tl.int64)

    grad_y = tl.zeros((config.items, config.block_c), real)
    grad_x = grad_y
    span_y: tl.constexpr = (config.bins[0] + config.parts[0] - 1) // config.parts[0]
    span_x: tl.constexpr = (config.bins[1] + config.parts[1] - 1) // config.parts[1]
    for member in range(span_y * span_x):
        bin_y, has_y = _bin(
            part // config.parts[1], member // span_x, config.parts[0], config.bins[0]
        )
        bin_x, has_x = _bin(
            part % config.parts[1], member % span_x, config.parts[1], config.bins[1]
        )
        live = exists & has_y & has_x
        rows = _axis(down, bin_y, config.bins[0], sizes.height, live & sound, config)
        columns = _axis(across, bin_x, config.bins[1], sizes.width, live & sound, config)
        share = tl.where(sound, rows[2] * columns[2], float("nan"))
        plane = image * config.side + bin_y * config.side // config.bins[0]
        plane = plane * config.side + bin_x * config.side // config.bins[1]
        for start in range(0, depth, config.block_c):
            lane = tl.max_contiguous(start + tl.arange(0, config.block_c), (config.vector,))[
                None, :
            ]
            channel, present = kind * depth + lane, live & (lane < depth)
            origin = plane * (sizes.height * sizes.width) * config.channels + channel
            index = ((roi * config.channels + channel) * config.bins[0] + bin_y) * config.bins[
                1
            ] + bin_x
            cells = tile(pooled, index, 0)
            gradient = share * load(cells, present, real) if config.backward else share
            total, slope_y, slope_x = _visit(
                maps,
                (sums, peaks, unit),
                origin,
                present,
                rows,
                columns,
                gradient,
                sizes.width,
                config,
            )
            if config.backward:
                grad_y += gradient * slope_y
                grad_x += gradient * slope_x
            else:
                store(cells, share * total, present)
    if grad_offset is not None:
        store(
            grad_offset + pair, offset_scale * across[1] * tl.sum(grad_x, 1, keep_dims=True), exists
        )
        store(
            grad_offset + pair + parts,
            offset_scale * down[1] * tl.sum(grad_y, 1, keep_dims=True),
            exists,
        )


@triton.jit
def _bin(part: tl.tensor, member: tl.tensor, parts: tl.constexpr, bins: tl.constexpr) -> tl.tuple:
    """A part's `member`-th bin along one axis, and whether it has so many."""
    bin = (part * bins + parts - 1) // parts + member
    return bin, bin * parts // bins == part
