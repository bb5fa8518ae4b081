"""The innermost loops of a matrix product and a correlation, on register tiles."""

from typing import Any

from llvmlite import ir
from numba import types

from adaconv.runtime.cpu import host
from adaconv.runtime.cpu.jit import inline, intrinsic
from adaconv.runtime.cpu.planning import round_up
from adaconv.runtime.cpu.pointers import Pointer, address_of
from adaconv.runtime.cpu.tiles import Tile, TileType, add, load, rows_of, shuffle, tile_of


def product_shape(width: int, element_size: int) -> tuple[int, int]:
    """The rows and lanes of the fastest register tile for a result `width` wide."""
    vector = host.VECTOR_BYTES // element_size

    def tile(vectors: int) -> tuple[int, int]:
        # The sums share the registers with a row of the right matrix and a value of the left.
        fitting = (rows for rows in (12, 8, 6, 4, 2) if (rows + 1) * vectors < host.REGISTERS)
        return next(fitting), vectors * vector

    def cost(shape: tuple[int, int]) -> float:
        rows, vectors = shape[0], shape[1] // vector
        loads, multiplies = (rows + vectors) / (rows * vectors), 1.0
        return round_up(width, shape[1]) * (max(loads, multiplies) + loads / 8)

    return min(map(tile, (2, 3, 4, 1)), key=cost)


def product(dtype: Any, rows: int, lanes: int) -> Any:
    """Specialise `sums + left @ right` on the shape of `sums`."""
    Column, Row = TileType(dtype, rows, 1), TileType(dtype, 1, lanes)

    @inline
    def multiply_add(
        sums: Tile,
        left: Pointer,
        left_strides: tuple[int, int],
        right: Pointer,
        right_pitch: int,
        depth: int,
    ) -> Tile:
        while depth > 0:
            sums += load(Column, left, left_strides[0]) * load(Row, right, 0)
            left += left_strides[1]
            right += right_pitch
            depth -= 1
        return sums

    return multiply_add


def correlation(taps: int, stride: int, cell: int, transposed: bool) -> Any:
    """Specialise `sums[i] + sum over t of weights[i * pitch + t] * pixels[i * stride + t]`.

    Pixels are vectors `cell` elements apart. Each is loaded once for all the windows that hold it,
    an order that LLVM does not find for a loop. If `transposed`, the pixels gain the products of
    the weights and `sums` instead.
    """

    @intrinsic
    def correlate(_: Any, sums: Any, pixels: Any, weights: Any, pitch: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            rows, word = rows_of(builder, values[0]), values[3].type

            align = sums.dtype.bitwidth // 8

            def read(pointer: Any, index: Any, lanes: int) -> tuple[Any, Any]:
                vector = ir.VectorType(rows[0].type.element, lanes)
                address = address_of(builder, pointer, index, vector.element, lanes)
                address = builder.bitcast(address, vector.as_pointer())
                return builder.load(address, align=align, typ=vector), address

            def multiply_add(left: Any, right: Any, total: Any) -> Any:
                return add(builder, total, builder.fmul(left, right, flags=["contract"]))

            for column in range((sums.rows - 1) * stride + taps):
                pixel, address = read(values[1], word(column * cell), sums.lanes)
                for row in range(sums.rows):
                    if 0 <= (tap := column - row * stride) < taps:
                        index = builder.add(builder.mul(values[3], word(row)), word(tap))
                        weight, _ = read(values[2], index, 1)
                        weight = shuffle(builder, weight, weight, [0] * sums.lanes)
                        if transposed:
                            pixel = multiply_add(weight, rows[row], pixel)
                        else:
                            rows[row] = multiply_add(weight, pixel, rows[row])
                if transposed:
                    builder.store(pixel, address, align=align)
            return tile_of(builder, rows)

        return sums(sums, pixels, weights, types.int64), emit

    return correlate
