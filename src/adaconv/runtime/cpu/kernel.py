"""Compiling, caching and launching CPU kernels.

A kernel is a function that specialises a task on constants, never on an image or batch size::

    @kernel
    def scale(dtype, lanes):
        def task(index: int, scratch: Pointer, maps: View, factor: float) -> None: ...
        return task

    scale(torch.float32, 16)(Grid(tasks, scratch_size, work), tensor, 2.0)

Threads take task indices from a shared counter, so a task must own what it writes.
"""

import ctypes
import hashlib
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from inspect import signature
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import numba
import torch
from llvmlite import ir
from numba import types
from torch import Tensor

from adaconv.runtime.cpu import host, threads
from adaconv.runtime.cpu.jit import OPTIONS, inline, intrinsic
from adaconv.runtime.cpu.memory import Scratch
from adaconv.runtime.cpu.pointers import CHECK_BOUNDS, TRAP_BYTES, Pointer, PointerType, limit
from adaconv.runtime.cpu.replay import Launch, recorder

# Below this many multiply-adds a thread, waking threads costs more than it saves.
_MIN_WORK = 50_000
_DTYPES = {torch.float32: types.float32, torch.float64: types.float64}
_NO_AXES = (0,) * 8
# A call's words: two counters, of the threads that have started and the tasks taken; the numbers
# of threads, tasks and scratch elements a thread; then the scratch memory and the other parameters.
_COUNTERS, _THREADS, _SCRATCH = 2, 2, 5
_compile_lock = threading.Lock()
_scratch = Scratch()


class View(NamedTuple):
    """A 4-D tensor inside a task. None arrives with a shape of zeros."""

    data: Pointer
    shape: tuple[int, int, int, int]
    strides: tuple[int, int, int, int]


class Grid(NamedTuple):
    """How many tasks to run, each thread's scratch elements, and the rough multiply-add count."""

    tasks: int
    scratch: int
    work: int


class Kernel:
    """A compiled task. Parameters are a `View`, `Pointer`, int, float or named tuple of ints."""

    def __init__(self, task: Callable[..., None], dtype: torch.dtype, name: str) -> None:
        self.dtype = dtype
        self.kinds = [each.annotation for each in signature(task).parameters.values()][2:]
        pointer = PointerType(_DTYPES[dtype])
        layouts = [_layout(kind, pointer) for kind in (int, int, int, Pointer, *self.kinds)]
        self.words = struct.Struct(f"{8 * _COUNTERS}x" + "".join(code for _, code in layouts))
        self.buffer = ctypes.c_int64 * (self.words.size // 8)
        kinds = [kind for kind, _ in layouts]
        call = types.Tuple([*kinds[:4], types.Tuple(kinds[4:])])
        self.compiled = _compile(task, call, name)
        self.worker = threads.Worker(self.compiled.address)

    def __call__(self, grid: Grid, *arguments: Any) -> None:
        count = max(1, min(torch.get_num_threads(), grid.tasks, grid.work // _MIN_WORK))
        share = -(-grid.scratch // 16) * 16
        trap = ctypes.create_string_buffer(TRAP_BYTES) if CHECK_BOUNDS else None
        bounds = () if trap is None else (0, 0, ctypes.addressof(trap))
        words: list[Any] = [count, grid.tasks, share, 0, *bounds]
        pointers = []
        for kind, value in zip(self.kinds, arguments, strict=True):
            if kind is View or kind is Pointer:
                if value is not None:
                    word = _COUNTERS + len(words)
                    pointers.append((word, value, 0))
                    if bounds:
                        pointers += (word + 1, value, 0), (word + 2, value, _extent(value))
                words += 0, *bounds
                if kind is View:
                    words += _NO_AXES if value is None else (*value.shape, *value.stride())
            elif kind is int or kind is float:
                words.append(value)
            else:
                words += value
        run = partial(self._run, self.words.pack(*words), count * share, trap)
        if recorder.launches is not None:
            recorder.launches.append(Launch(run, pointers))
        run([(word, tensor.data_ptr() + past) for word, tensor, past in pointers])

    def _run(self, packed: bytes, size: int, trap: Any, changes: Sequence[tuple[int, int]]) -> None:
        words, scratch = self.buffer.from_buffer_copy(packed), _scratch.take(size, self.dtype)
        words[_SCRATCH] = scratch.data_ptr()
        for word, value in changes:
            words[word] = value
        threads.run(self.worker, words, words[_THREADS])
        if trap is not None and trap[0] != b"\0":
            raise IndexError(f"{self.compiled.__qualname__} accessed memory out of bounds")


def kernel(specialise: Callable[..., Callable[..., None]]) -> Callable[..., Kernel]:
    """Compile `specialise(dtype, *constants)` on first use, or load it from the disk cache."""

    @cache
    @wraps(specialise)
    def compiled(dtype: torch.dtype, *constants: Any) -> Kernel:
        key = repr((specialise.__module__, dtype, constants, CHECK_BOUNDS, sorted(host.FEATURES)))
        with _compile_lock:
            digest = hashlib.sha256(key.encode() + _sources(specialise.__module__)).hexdigest()
            task = specialise(_DTYPES[dtype], *constants)
            return Kernel(task, dtype, f"{specialise.__name__}_{digest[:20]}")

    return compiled


@cache
def _sources(module: str) -> bytes:
    """All the code that a kernel may call. Numba's cache would miss edits to other files."""
    runtime, family = Path(__file__).parent, Path(str(sys.modules[module].__file__)).parent
    sampling = runtime.parents[1] / "ops" / "sampling"
    files = {*runtime.glob("*.py"), *family.glob("cpu*.py"), *sampling.glob("cpu*.py")}
    return b"".join(file.read_bytes() for file in sorted(files))


def _layout(kind: Any, pointer: PointerType) -> tuple[Any, str]:
    """A parameter's Numba type and its `struct` format. Every member takes eight bytes."""
    address = "qqqq" if CHECK_BOUNDS else "q"
    if kind is View:
        axes = types.UniTuple(types.int64, 4)
        return types.NamedTuple([pointer, axes, axes], View), address + "8q"
    scalars = {Pointer: (pointer, address), int: (types.int64, "q"), float: (types.float64, "d")}
    if kind in scalars:
        return scalars[kind]
    return types.NamedUniTuple(types.int64, len(kind._fields), kind), f"{len(kind._fields)}q"


def _extent(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def _compile(task: Callable[..., None], call: Any, name: str) -> Any:
    # Globals, unlike closure variables, stay out of Numba's cache key. A name for each kernel
    # gives it its own cache index, on which processes cannot race with other kernels.
    namespace = {**globals(), "_task": inline(task), "_Call": call}
    worker = FunctionType(_worker.__code__, namespace, name)
    worker.__qualname__ = name
    worker_type = types.void(types.CPointer(types.int64))
    try:
        return numba.cfunc(worker_type, cache=True, **OPTIONS)(worker)
    except (RuntimeError, OSError):  # No folder can hold the cache.
        return numba.cfunc(worker_type, **OPTIONS)(worker)


_task: Any = None
_Call: Any = None


def _worker(words: Any) -> None:
    thread_count, task_count, share, scratch, arguments = _unpack(_Call, words)
    thread = _take(words, 0)
    if thread < thread_count:
        scratch = limit(scratch + thread * share, share)
        index = _take(words, 1)
        while index < task_count:
            _task(index, scratch, *arguments)
            index = _take(words, 1)


@intrinsic
def _unpack(_: Any, kind: Any, words: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        call = context.get_value_type(kind.instance_type)
        start = builder.gep(values[1], [ir.IntType(64)(2)])
        return builder.load(builder.bitcast(start, call.as_pointer()), typ=call)

    return kind.instance_type(kind, words), emit


@intrinsic
def _take(_: Any, words: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = builder.gep(values[0], [values[1]])
        return builder.atomic_rmw("add", address, ir.IntType(64)(1), "monotonic")

    return types.int64(words, types.int64), emit
