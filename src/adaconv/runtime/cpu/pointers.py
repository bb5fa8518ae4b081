"""A typed pointer for kernels: `p + n`, `p[i]` and `p[i] = v`, with optional bounds checks.

Unlike a Numba array it has no reference count, and no wrap-around test for negative indices.
"""

import operator
import os
from collections.abc import Callable
from typing import Annotated, Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_model

from adaconv.runtime.cpu.jit import intrinsic

CHECK_BOUNDS = os.environ.get("ADACONV_CHECK_BOUNDS", "0") != "0"
# A stray access is sent to the second half of this many bytes, and sets the first.
TRAP_BYTES = 4096

Pointer = Annotated[Any, "pointer"]

_WORD = ir.IntType(64)


class PointerType(types.Type):
    """The address, the first and last-plus-one addresses it may reach, and the trap."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Pointer({dtype})")


@register_model(PointerType)
class _PointerModel(models.StructModel):
    def __init__(self, manager: Any, pointer: PointerType) -> None:
        members: list[Any] = [("address", types.CPointer(pointer.dtype))]
        if CHECK_BOUNDS:
            members += [(name, types.int64) for name in ("low", "high", "trap")]
        super().__init__(manager, pointer, members)


def address_of(builder: Any, pointer: Any, index: Any, element: Any, count: int = 1) -> Any:
    """Emit the address of `count` elements at `pointer + index`. Every access goes through here."""
    address = builder.gep(builder.extract_value(pointer, 0), [index], source_etype=element)
    if CHECK_BOUNDS:
        low, high, trap = (builder.extract_value(pointer, member) for member in (1, 2, 3))
        start = builder.ptrtoint(address, _WORD)
        end = builder.ptrtoint(builder.gep(address, [_WORD(count)], source_etype=element), _WORD)
        stray = builder.or_(
            builder.icmp_signed("<", start, low), builder.icmp_signed(">", end, high)
        )
        with builder.if_then(stray, likely=False):
            builder.store(_WORD(1), builder.inttoptr(trap, _WORD.as_pointer()))
        safe = builder.inttoptr(builder.add(trap, _WORD(TRAP_BYTES // 2)), address.type)
        address = builder.select(stray, safe, address)
    return address


def advance(builder: Any, pointer: Any, count: Any) -> Any:
    """Emit `pointer + count`."""
    return builder.insert_value(pointer, builder.gep(builder.extract_value(pointer, 0), [count]), 0)


def define_operator(function: Any, typer: Callable[..., Any]) -> None:
    """Type an operator directly: `overload` would compile a function for each use."""

    def generic(_: Any, arguments: Any, keywords: Any) -> Any:
        return typer(*arguments)

    infer_global(function)(type("Template", (AbstractTemplate,), {"generic": generic}))


def _indexes(pointer: Any, index: Any) -> bool:
    return isinstance(pointer, PointerType) and isinstance(index, types.Integer)


for _add in (operator.add, operator.iadd):
    define_operator(_add, lambda p, i: p(p, types.int64) if _indexes(p, i) else None)
define_operator(operator.getitem, lambda p, i: p.dtype(p, types.int64) if _indexes(p, i) else None)
define_operator(
    operator.setitem,
    lambda p, i, _: types.none(p, types.int64, p.dtype) if _indexes(p, i) else None,
)


@lower_builtin(operator.add, PointerType, types.int64)
@lower_builtin(operator.iadd, PointerType, types.int64)
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return advance(builder, *values)


@lower_builtin(operator.getitem, PointerType, types.int64)
def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    element = context.get_value_type(signature.return_type)
    return builder.load(address_of(builder, values[0], values[1], element), typ=element)


@lower_builtin(operator.setitem, PointerType, types.int64, types.Number)
def _set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    builder.store(values[2], address_of(builder, values[0], values[1], values[2].type))
    return context.get_dummy_value()


@intrinsic
def as_indices(_: Any, pointer: Any) -> Any:
    """The same memory as int32."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        members = cgutils.unpack_tuple(builder, values[0], len(values[0].type.elements))
        members[0] = builder.bitcast(members[0], ir.IntType(32).as_pointer())
        return cgutils.make_anonymous_struct(builder, members)

    return PointerType(types.int32)(pointer), emit


@intrinsic
def limit(_: Any, pointer: Any, count: Any) -> Any:
    """The same pointer, which bounds checks allow only `count` elements."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = values[0]
        if CHECK_BOUNDS:
            start = builder.extract_value(result, 0)
            for member, address in ((1, start), (2, builder.gep(start, [values[1]]))):
                result = builder.insert_value(result, builder.ptrtoint(address, _WORD), member)
        return result

    return pointer(pointer, types.int64), emit


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Start bringing a cache line in. This never faults, so any address will do."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.bitcast(builder.extract_value(values[0], 0), cgutils.voidptr_t)
        read, all_levels, data = (ir.IntType(32)(flag) for flag in (0, 3, 1))
        call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, read, all_levels, data])
        return context.get_dummy_value()

    return types.none(pointer), emit


def call(builder: Any, name: str, result: Any, values: list[Any]) -> Any:
    """Emit a call to an LLVM intrinsic."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)
