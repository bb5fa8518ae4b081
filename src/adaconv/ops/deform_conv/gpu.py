"""Deformable convolution in Triton: how the kernels of `gpu_kernels` are tiled and launched."""

from collections.abc import Sequence
from functools import cache
from math import gcd
from typing import Any

import torch
from torch import Tensor

from adaconv.ops.deform_conv import gpu_kernels
from adaconv.ops.deform_conv.gpu_kernels import Config
from adaconv.ops.sampling.gpu import Sizes
from adaconv.runtime.gpu.launch import (
    ceil_div,
    common_power_of_two,
    generation,
    launch,
    power_of_two,
)
from adaconv.runtime.gpu.layout import copy, dense, sum_into
from adaconv.runtime.gpu.precision import dot_precision
from adaconv.runtime.gpu.scatter import scatter_passes
from adaconv.runtime.tensors import compute_dtype

# Two programs for each multiprocessor of a large card. Smaller grids split their sums.
_FULL_GRID = 256
_SHORTEST_SPLIT = 4


def forward(
    output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *window: Sequence[int],
) -> None:
    layer, positions, integers = _describe(input, offset, weight, mask, window)
    config = _forward_config(layer, not output.is_contiguous(memory_format=torch.channels_last))
    tiles = ceil_div(positions, config.block_p) * _output_blocks(config)
    steps = ceil_div(weight.numel() // config.outputs, config.units * config.block_c)
    splits, steps = _split(steps, tiles)
    shape = (splits if splits > 1 else 0, output.numel())
    parts = output.new_empty(shape, dtype=compute_dtype(input))
    bias = None if bias is None else bias.contiguous()
    operands = dense(input, True), offset, mask, dense(weight, True, input.dtype), bias
    tensors = output, parts, *operands
    launch(gpu_kernels.convolve, tiles * splits, tensors, (splits, steps, *integers), config)
    if splits > 1:
        sum_into(output.as_strided(shape[1:], (1,)), parts, 0)


def backward(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    *window: Sequence[int],
) -> None:
    grad_input, grad_offset, grad_weight, grad_bias, grad_mask = gradients
    layer, positions, integers = _describe(input, offset, weight, mask, window)
    real = compute_dtype(input)
    if grad_bias is not None:
        grad_bias.copy_(grad_output.sum((0, 2, 3), dtype=real))
    operands = dense(grad_output, True), dense(input, True), offset, mask
    outputs, depth, kernel_h, kernel_w = weight.shape

    if grad_weight is not None:
        config = _weight_config(layer)
        tiles = ceil_div(depth * kernel_h * kernel_w, config.units * config.block_c)
        tiles *= _output_blocks(config)
        splits, steps = _split(ceil_div(positions, config.block_p), tiles)
        parts = input.new_empty((splits, outputs, kernel_h, kernel_w, depth), dtype=real)
        kernel = gpu_kernels.weight_gradient
        launch(kernel, tiles * splits, (parts, *operands), (steps, *integers), config)
        copy(grad_weight, parts.sum(0).permute(0, 3, 1, 2))
        del parts

    if grad_input is not None or grad_offset is not None or grad_mask is not None:
        config = _data_config(layer, generation(input) >= 9)
        programs = ceil_div(positions, config.block_p) * offset.shape[1] // (2 * config.units)
        tensors = *operands, dense(weight, True, input.dtype), grad_offset, grad_mask
        integers = _strides(grad_offset), _strides(grad_mask), *integers
        terms = kernel_h * kernel_w * offset.shape[2] * offset.shape[3]
        kernel = gpu_kernels.data_gradients
        for sums, peaks, unit in scatter_passes(grad_input, terms):
            launch(kernel, programs, (*tensors, sums, peaks), (unit, *integers), config)


def _describe(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    window: Sequence[Sequence[int]],
) -> tuple[Config, int, tuple[Any, ...]]:
    """The layer's constants, the output's positions, and every kernel's integer arguments."""
    batch, channels, height, width = input.shape
    outputs, depth, kernel_h, kernel_w = weight.shape
    _, entries, out_h, out_w = offset.shape
    stride, padding, dilation = map(tuple, window)
    layer = Config(
        channels=channels,
        outputs=outputs,
        depth=depth,
        offset_depth=channels * 2 * kernel_h * kernel_w // entries,
        kernel_size=(kernel_h, kernel_w),
        stride=stride,
        padding=padding,
        dilation=dilation,
        element_size=input.element_size(),
        precision=dot_precision(input),
    )
    positions = batch * out_h * out_w
    sizes = Sizes(height, width, out_h, out_w)
    return layer, positions, (positions, offset.stride(), _strides(mask), sizes)


def _strides(tensor: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0, 0) if tensor is None else tensor.stride()


def _split(steps: int, tiles: int) -> tuple[int, int]:
    """Share a sum of `steps` among enough programs to fill the card: how many, and steps each."""
    each = max(ceil_div(steps, max(_FULL_GRID // tiles, 1)), _SHORTEST_SPLIT)
    return ceil_div(steps, each), each


def _output_blocks(config: Config) -> int:
    groups = config.channels // config.depth
    return groups * ceil_div(config.outputs // groups, config.block_o)


def _tiled(layer: Config, block_p: int, block_k: int, most_outputs: int, warps: int) -> Config:
    """Tile the samples in units: channels that share both a weight group and an offset group."""
    block_c = common_power_of_two(gcd(layer.depth, layer.offset_depth), block_k)
    block_o = power_of_two(layer.outputs * layer.depth // layer.channels)
    if block_c * layer.element_size < 16:  # Narrow units need registers for more positions.
        block_k = 16
    return layer._replace(
        block_p=block_p,
        block_o=min(max(block_o, 16), most_outputs),
        units=block_k // block_c,
        block_c=block_c,
        warps=warps,
    )


def _is_costly(layer: Config) -> bool:
    """Whether products take more registers than those that tensor cores make in one step."""
    return layer.element_size > 2 and layer.precision != "tf32"


@cache
def _forward_config(layer: Config, planar: bool) -> Config:
    if _is_costly(layer):
        return _tiled(layer, 64, 16, 256 // layer.element_size, 4)._replace(planar=planar)
    return _tiled(layer, 64, 128 // layer.element_size, 128, 4)._replace(planar=planar)


@cache
def _weight_config(layer: Config) -> Config:
    if _is_costly(layer):
        return _tiled(layer, 16, 32, 64, 4)
    return _tiled(layer, 128 // layer.element_size, 64, 128, 8)


@cache
def _data_config(layer: Config, wide_atomics: bool) -> Config:
    """Here a unit is a whole offset group, so that one program has its offsets' gradients."""
    # Before Hopper each channel's atomic needs its own address, and so its own registers.
    block_p = 64 if wide_atomics else 16
    block_k = 128 // layer.element_size if _is_costly(layer) else 64
    segment = gcd(layer.depth, layer.offset_depth)
    block_c = min(power_of_two(segment), block_k)
    units = 1
    if segment == layer.offset_depth:
        most = min(block_k // block_c, 8)
        units = common_power_of_two(layer.depth // segment, most)
    block_c = max(block_c, 16 // units)
    # A thread needs two channels or more for a wide load.
    warps = min(block_p * block_k // 64, 8)
    config = _tiled(layer, block_p, block_k, 16 if _is_costly(layer) else 64, warps)
    return config._replace(units=units, block_c=block_c, segment=segment)
