"""Tile operations that move values between rows, lanes and scattered addresses."""

from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types

from adaconv.runtime.cpu.jit import intrinsic
from adaconv.runtime.cpu.pointers import address_of
from adaconv.runtime.cpu.tiles import TileType, add, rows_of, shuffle, tile_of

# Shuffles work on eight lanes, in patterns that are one instruction on AVX and two on NEON.
SIDE = 8
_EVENS, _ODDS = (0, 2, 8, 10, 4, 6, 12, 14), (1, 3, 9, 11, 5, 7, 13, 15)
_LOW_HALVES, _HIGH_HALVES = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)
_INT = ir.IntType(32)


def _transpose_stages(side: int) -> list[tuple[int, list[int], list[int]]]:
    """How far apart two rows are, and the lanes that each takes from both.

    Runs of four lanes move first, and then the lanes within each run.
    """
    runs = [lane for lane in range(2 * side) if lane % 8 < 4]
    lanes = [run + lane for run in range(0, side, 4) for lane in (0, 2, side, side + 2)]
    return [
        *((apart, runs, [lane + 4 for lane in runs]) for apart in (4, 8) if apart < side),
        *((apart, lanes, [lane + 1 for lane in lanes]) for apart in (1, 2)),
    ]


@intrinsic
def transpose(_: Any, tile: Any) -> Any:
    """Transpose a square tile whose side is 4, 8 or 16."""
    assert tile.rows == tile.lanes

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = rows_of(builder, values[0])
        for distance, low, high in _transpose_stages(tile.rows):
            for index in (index for index in range(tile.rows) if not index & distance):
                pair = rows[index], rows[index + distance]
                rows[index] = shuffle(builder, *pair, low)
                rows[index + distance] = shuffle(builder, *pair, high)
        return tile_of(builder, rows)

    return tile(tile), emit


@intrinsic
def stack(_: Any, upper: Any, lower: Any) -> Any:
    """One tile's rows, then another's."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return tile_of(builder, [row for v in values for row in rows_of(builder, v)])

    return TileType(upper.dtype, upper.rows + lower.rows, upper.lanes)(upper, lower), emit


@intrinsic
def two_rows(_: Any, tile: Any) -> Any:
    """The two rows of a tile."""
    result = types.UniTuple(TileType(tile.dtype, 1, tile.lanes), 2)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = rows_of(builder, values[0])
        return context.make_tuple(builder, result, [tile_of(builder, [row]) for row in rows])

    return result(tile), emit


@intrinsic
def deinterleave(_: Any, tile: Any) -> Any:
    """A row's even lanes, then its odd ones, as two rows."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (row,) = rows_of(builder, values[0])
        return tile_of(
            builder, [shuffle(builder, row, row, range(i, tile.lanes, 2)) for i in (0, 1)]
        )

    return TileType(tile.dtype, 2, tile.lanes // 2)(tile), emit


@intrinsic
def sum_rows(_: Any, tile: Any) -> Any:
    """Add the rows together, giving one row."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        total = reduce(partial(add, builder), rows_of(builder, values[0]))
        return tile_of(builder, [total])

    return TileType(tile.dtype, 1, tile.lanes)(tile), emit


@intrinsic
def sum_lanes(_: Any, tile: Any) -> Any:
    """Add up each row, giving one row with a lane for each."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = rows_of(builder, values[0])
        result = ir.VectorType(rows[0].type.element, len(rows))(None)
        for first in range(0, len(rows), SIDE):
            some = rows[first : first + SIDE]
            sums = _sum_each(builder, some) if tile.lanes > 1 else None
            for lane, row in enumerate(some):
                value = builder.extract_element(*((sums, _INT(lane)) if sums else (row, _INT(0))))
                result = builder.insert_element(result, value, _INT(first + lane))
        return tile_of(builder, [result])

    return TileType(tile.dtype, 1, tile.rows)(tile), emit


@intrinsic
def total(_: Any, tile: Any) -> Any:
    """Add up a whole tile, giving a scalar."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        row = reduce(partial(add, builder), rows_of(builder, values[0]))
        return builder.extract_element(
            _sum_each(builder, [row]) if tile.lanes > 1 else row, _INT(0)
        )

    return tile.dtype(tile), emit


@intrinsic
def gather(_: Any, pointer: Any, indices: Any) -> Any:
    """The row of `pointer[index]` for each lane of `indices`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = context.get_value_type(pointer.dtype)
        row = ir.VectorType(element, indices.lanes)(None)
        for lane, address in enumerate(_addresses(builder, values[0], values[1], element)):
            row = builder.insert_element(row, builder.load(address, typ=element), _INT(lane))
        return tile_of(builder, [row])

    return TileType(pointer.dtype, 1, indices.lanes)(pointer, indices), emit


@intrinsic
def scatter_add(_: Any, pointer: Any, indices: Any, tile: Any) -> Any:
    """Add each lane of a row to `pointer[index]`, in turn: indices may repeat."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (row,), element = rows_of(builder, values[2]), context.get_value_type(pointer.dtype)
        for lane, address in enumerate(_addresses(builder, values[0], values[1], element)):
            term = builder.extract_element(row, _INT(lane))
            builder.store(builder.fadd(builder.load(address, typ=element), term), address)
        return context.get_dummy_value()

    return types.none(pointer, indices, tile), emit


def _addresses(builder: Any, pointer: Any, indices: Any, element: Any) -> list[Any]:
    (row,) = rows_of(builder, indices)
    lanes = (builder.extract_element(row, _INT(lane)) for lane in range(row.type.count))
    return [address_of(builder, pointer, builder.zext(i, ir.IntType(64)), element) for i in lanes]


def _sum_each(builder: Any, rows: list[Any]) -> Any:
    """Emit a vector whose first lanes are the sums of up to `SIDE` rows."""
    rows = [_fold(builder, row) for row in rows]
    for low, high in ((_EVENS, _ODDS), (_EVENS, _ODDS), (_LOW_HALVES, _HIGH_HALVES)):
        pairs = zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)
        rows = [add(builder, shuffle(builder, *p, low), shuffle(builder, *p, high)) for p in pairs]
    return rows[0]


def _fold(builder: Any, row: Any) -> Any:
    """Emit `SIDE` lanes with the same sum as `row`."""
    count, zero = row.type.count, row.type(None)
    pieces = [
        shuffle(builder, row, zero, (min(lane, count) for lane in range(first, first + SIDE)))
        for first in range(0, count, SIDE)
    ]
    return reduce(partial(add, builder), pieces)
