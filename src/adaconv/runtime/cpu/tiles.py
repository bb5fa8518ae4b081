"""Register tiles for kernels: a few rows of SIMD lanes, with arithmetic that broadcasts.

A row is one LLVM vector of any length, which LLVM splits into the host's registers. `a * b + c`
becomes a fused multiply-add. Scalars, single rows and single lanes broadcast as in NumPy.
"""

import operator
from collections.abc import Callable
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model

from adaconv.runtime.cpu.jit import intrinsic
from adaconv.runtime.cpu.pointers import address_of, advance, call, define_operator

Tile = Any

_INT = ir.IntType(32)


class TileType(types.Type):
    """The shape of a tile. Kernels pass it to `zeros` and `load`."""

    def __init__(self, dtype: Any, rows: int, lanes: int) -> None:
        self.dtype, self.rows, self.lanes = dtype, rows, lanes
        super().__init__(f"Tile({dtype}, {rows}, {lanes})")


def _piece_lanes(lanes: int) -> list[int]:
    # LLVM carries a vector round a loop as scalars unless its length is a power of two.
    return [1 << bit for bit in reversed(range(lanes.bit_length())) if lanes >> bit & 1]


@register_model(TileType)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: TileType) -> None:
        element = manager.lookup(tile.dtype).get_value_type()
        row = ir.LiteralStructType([ir.VectorType(element, n) for n in _piece_lanes(tile.lanes)])
        super().__init__(manager, tile, ir.ArrayType(row, tile.rows))


def rows_of(builder: Any, tile: Any) -> list[Any]:
    """Emit a tile's rows, each as one vector."""

    def join(left: Any, right: Any) -> Any:
        count, extra = left.type.count, right.type.count
        widened = shuffle(
            builder, right, right.type(ir.Undefined), (min(lane, extra) for lane in range(count))
        )
        return shuffle(builder, left, widened, range(count + extra))

    rows = cgutils.unpack_tuple(builder, tile)
    return [reduce(join, cgutils.unpack_tuple(builder, row)) for row in rows]


def tile_of(builder: Any, rows: list[Any]) -> Any:
    """Emit the tile with these rows."""
    ends = [0, *accumulate(_piece_lanes(rows[0].type.count))]
    pieces = [[shuffle(builder, row, row, range(*span)) for span in pairwise(ends)] for row in rows]
    return cgutils.pack_array(builder, [cgutils.pack_struct(builder, row) for row in pieces])


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    """Emit the chosen lanes of two vectors laid end to end."""
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.VectorType(_INT, len(lanes))(lanes))


def _broadcast(context: Any, builder: Any, value: Any, kind: Any, shape: TileType) -> list[Any]:
    if isinstance(kind, TileType):
        rows = rows_of(builder, value)
    else:
        scalar = context.cast(builder, value, kind, shape.dtype)
        rows = [builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, _INT(0))]
    if rows[0].type.count != shape.lanes:
        rows = [shuffle(builder, row, row, [0] * shape.lanes) for row in rows]
    return rows * (shape.rows // len(rows))


def _common_shape(*kinds: Any) -> TileType | None:
    tiles = [kind for kind in kinds if isinstance(kind, TileType)]
    if not tiles or not all(isinstance(kind, (TileType, types.Number)) for kind in kinds):
        return None
    rows, lanes = max(tile.rows for tile in tiles), max(tile.lanes for tile in tiles)
    return TileType(tiles[-1].dtype, rows, lanes)


def _elementwise(emit_row: Callable[..., Any]) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shape = _common_shape(*signature.args)
        assert shape is not None
        operands = [
            _broadcast(context, builder, value, kind, shape)
            for value, kind in zip(values, signature.args, strict=True)
        ]
        rows = [emit_row(builder, *row) for row in zip(*operands, strict=True)]
        return tile_of(builder, rows)

    return emit


def _define_binary(function: Any, emit_row: Callable[..., Any], dtype: Any = None) -> None:
    def typer(left: Any, right: Any) -> Any:
        shape = _common_shape(left, right)
        if shape is None:
            return None
        result = TileType(dtype or shape.dtype, shape.rows, shape.lanes)
        return result(types.unliteral(left), types.unliteral(right))

    define_operator(function, typer)
    for kinds in ((TileType, TileType), (TileType, types.Number), (types.Number, TileType)):
        lower_builtin(function, *kinds)(_elementwise(emit_row))


def _is_integer(row: Any) -> bool:
    return isinstance(row.type.element, ir.IntType)


def _arithmetic(name: str) -> Callable[..., Any]:
    def emit_row(builder: Any, left: Any, right: Any) -> Any:
        if _is_integer(left):
            return getattr(builder, name)(left, right)
        return getattr(builder, f"f{name}")(left, right, flags=["contract"])

    return emit_row


def _comparison(symbol: str) -> Callable[..., Any]:
    def emit_row(builder: Any, left: Any, right: Any) -> Any:
        compare = builder.icmp_signed if _is_integer(left) else builder.fcmp_ordered
        return compare(symbol, left, right)

    return emit_row


add = _arithmetic("add")
for _name in ("add", "sub", "mul"):
    _define_binary(getattr(operator, _name), _arithmetic(_name))
    _define_binary(getattr(operator, f"i{_name}"), _arithmetic(_name))
for _name, _symbol in {"eq": "==", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _define_binary(getattr(operator, _name), _comparison(_symbol), types.boolean)
_define_binary(operator.truediv, _arithmetic("div"))
_define_binary(operator.and_, lambda builder, left, right: builder.and_(left, right))


@intrinsic
def where(_: Any, condition: Any, chosen: Any, other: Any) -> Any:
    """`chosen` in the lanes where `condition` holds, else `other`. One of the two is a tile."""
    shape: Any = _common_shape(condition, chosen, other)
    return shape(condition, chosen, other), _elementwise(lambda builder, *row: builder.select(*row))


def _unary(function: str, tile: TileType) -> Callable[..., Any]:
    name = f"llvm.{function}.v{tile.lanes}f{tile.dtype.bitwidth}"
    return _elementwise(lambda builder, row: call(builder, name, row.type, [row]))


@intrinsic
def floor(_: Any, tile: Any) -> Any:
    """Round down."""
    return tile(tile), _unary("floor", tile)


define_operator(abs, lambda tile: tile(tile) if isinstance(tile, TileType) else None)


@lower_builtin(abs, TileType)
def _abs(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return _unary("fabs", signature.return_type)(context, builder, signature, values)


@intrinsic
def to_indices(_: Any, tile: Any) -> Any:
    """Convert to int32. The values must fit."""
    indices = ir.VectorType(_INT, tile.lanes)
    result = TileType(types.int32, tile.rows, tile.lanes)
    return result(tile), _elementwise(lambda builder, row: builder.fptosi(row, indices))


@intrinsic
def zeros(_: Any, shape: Any) -> Any:
    """A tile of zeros."""
    tile = shape.instance_type
    return tile(shape), lambda context, *_: context.get_constant_null(tile)


def _row_addresses(builder: Any, pointer: Any, stride: Any, row: Any, rows: int) -> list[Any]:
    addresses = []
    for index in range(rows):
        # Moving the base every few rows needs fewer registers than an offset for each row.
        if index and index % 4 == 0:
            pointer = advance(builder, pointer, builder.mul(stride, stride.type(4)))
        start = builder.mul(stride, stride.type(index % 4))
        addresses.append(address_of(builder, pointer, start, row.element, row.count))
    return [builder.bitcast(address, row.as_pointer()) for address in addresses]


@intrinsic
def load(_: Any, shape: Any, pointer: Any, stride: Any) -> Any:
    """Read a tile whose rows start `stride` elements apart."""
    tile = shape.instance_type
    assert tile.dtype == pointer.dtype

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        row = ir.VectorType(context.get_value_type(tile.dtype), tile.lanes)
        addresses = _row_addresses(builder, values[1], values[2], row, tile.rows)
        align = tile.dtype.bitwidth // 8
        rows = [builder.load(address, align=align, typ=row) for address in addresses]
        return tile_of(builder, rows)

    return tile(shape, pointer, types.int64), emit


@intrinsic
def store(_: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    """Write a tile with its rows `stride` elements apart."""
    assert tile.dtype == pointer.dtype

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = rows_of(builder, values[2])
        addresses = _row_addresses(builder, values[0], values[1], rows[0].type, tile.rows)
        for row, address in zip(rows, addresses, strict=True):
            builder.store(row, address, align=tile.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.none(pointer, types.int64, tile), emit


@intrinsic(prefer_literal=True)
def shape_for(_: Any, pointer: Any, rows: Any, lanes: Any) -> Any:
    """The shape of a tile of `pointer`'s elements, for helpers that serve every dtype."""
    if not (isinstance(rows, types.IntegerLiteral) and isinstance(lanes, types.IntegerLiteral)):
        return None
    shape = types.TypeRef(TileType(pointer.dtype, rows.literal_value, lanes.literal_value))
    return shape(pointer, rows, lanes), lambda context, *_: context.get_dummy_value()
