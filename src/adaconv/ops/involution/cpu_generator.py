"""Generating a band's kernels in the cache, as a 1x1 convolution of features."""

from typing import Any

from adaconv.ops.involution.cpu_patch import Band
from adaconv.ops.involution.cpu_plan import generator_tile
from adaconv.runtime.cpu.blocks import clear, read
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import View
from adaconv.runtime.cpu.pointers import Pointer
from adaconv.runtime.cpu.product import product
from adaconv.runtime.cpu.tiles import TileType, load, store, zeros


@inline
def pack_generator(
    matrix: Pointer, pitch: int, weight: View, bias: View, first: int, count: int
) -> None:
    """Copy `count` outputs of the convolution: a row for each feature, then one of biases."""
    depth = weight.shape[1]
    clear(matrix, (depth + 1) * pitch)
    flat = View(weight.data, weight.shape, (0, weight.strides[0], weight.strides[1], 0))
    read(matrix, (1, pitch, 0), flat, (0, first, 0, 0), (count, depth, 1))
    if bias.shape[0] > 0:
        read(matrix + depth * pitch, (1, 0, 0), bias, (0, first, 0, 0), (count, 1, 1))


def generator(dtype: Any) -> Any:
    """Specialise on the dtype."""
    rows, lanes = generator_tile(dtype.bitwidth // 8)
    Sums, Bias = TileType(dtype, rows, lanes), TileType(dtype, 1, lanes)
    multiply_add = product(dtype, rows, lanes)

    @inline
    def generate(kernels: Band, features: View, matrix: Pointer) -> None:
        """Fill `kernels`. The memory after the packed `matrix` takes the band's features."""
        (image, _, top, left), (count, height, width) = kernels.corner, kernels.size
        depth, pitch, positions = features.shape[1], kernels.strides[2], height * width
        inputs, size = matrix + (depth + 1) * pitch, (depth, height, width)
        read(inputs, (1, width * depth, depth), features, (image, 0, top, left), size)
        # Leftovers in the last tile's spare rows could be slow denormals.
        clear(inputs + positions * depth, -positions % rows * depth)
        for lane in range(0, count, lanes):
            for position in range(0, positions, rows):
                sums = zeros(Sums) + load(Bias, matrix + (depth * pitch + lane), 0)
                values = inputs + position * depth
                sums = multiply_add(sums, values, (depth, 1), matrix + lane, pitch, depth)
                store(kernels.data + (position * pitch + lane), pitch, sums)

    return generate
