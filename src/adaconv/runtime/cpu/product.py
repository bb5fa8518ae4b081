"""The innermost loop of a matrix product, sized to the host's registers."""

from typing import Any

from adaconv.runtime.cpu import host
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.planning import round_up
from adaconv.runtime.cpu.pointers import Pointer
from adaconv.runtime.cpu.tiles import Tile, TileType, load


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
