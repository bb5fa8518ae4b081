"""Tile operations that move values between rows, lanes and scattered addresses."""

from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types

from adaconv.runtime.cpu import host
from adaconv.runtime.cpu.jit import intrinsic
from adaconv.runtime.cpu.pointers import address_of
from adaconv.runtime.cpu.tiles import TileType, add, rows_of, shuffle, tile_of

_INT = ir.IntType(32)
_SUMS = 8  # The rows that one tree of shuffles adds up.

# The lanes that two shuffles take from a pair of rows. Each is one instruction on AVX.
Split = tuple[list[int], list[int]]


def _split_quads(width: int) -> Split:
    """The even runs of four lanes, and the odd ones."""
    evens = [lane for lane in range(2 * width) if lane % 8 < 4]
    return evens, [lane + 4 for lane in evens]


def _split_lanes(width: int) -> Split:
    """Within each run of four, both rows' even lanes, and their odd ones."""
    evens = [quad + lane for quad in range(0, width, 4) for lane in (0, 2, width, width + 2)]
    return evens, [lane + 1 for lane in evens]


@intrinsic
def transpose(_: Any, tile: Any) -> Any:
    """Transpose a square tile whose side is 4, 8 or 16."""
    assert tile.rows == tile.lanes

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = rows_of(builder, values[0])
        for distance in (each for each in (4, 8, 1, 2) if each < tile.rows):
            low, high = (_split_quads if distance >= 4 else _split_lanes)(tile.rows)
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
        for first in range(0, len(rows), _SUMS):
            some = rows[first : first + _SUMS]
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
    """Emit a vector whose first lanes are the sums of up to `_SUMS` rows."""
    wide = host.LANES if rows[0].type.count >= host.LANES else _SUMS
    for width, split in ((wide, _split_lanes), (wide, _split_lanes), (_SUMS, _split_quads)):
        rows, (low, high) = [_fold(builder, row, width) for row in rows], split(width)
        pairs = zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)
        rows = [add(builder, shuffle(builder, *p, low), shuffle(builder, *p, high)) for p in pairs]
    return rows[0]


def _fold(builder: Any, row: Any, width: int) -> Any:
    """Emit the sum of a row's pieces of `width` lanes."""
    count, zero = row.type.count, row.type(None)
    pieces = [
        shuffle(builder, row, zero, (min(lane, count) for lane in range(first, first + width)))
        for first in range(0, count, width)
    ]
    return reduce(partial(add, builder), pieces)
