"""Wide deformable convolution on CPUs that multiply bfloat16 in hardware.

A chunk of pixels at a time, samples are blended in float32 and rounded into a matrix of columns,
which oneDNN multiplies. A pixel's row of that matrix has the axes `(block, tap, lane)`.
"""

from collections.abc import Callable, Iterator
from math import prod
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor, bfloat16, float32

from adaconv.ops.sampling.cpu_launch import Operands
from adaconv.ops.sampling.cpu_planes import Planes, pack, plan_planes, unpack
from adaconv.ops.sampling.cpu_table import (
    PIXELS,
    TABLE_SIZE,
    TAPS,
    Window,
    bilinear,
    clear_slopes,
    finish,
    locate,
    plane_of,
    start_tile,
)
from adaconv.runtime.cpu import host
from adaconv.runtime.cpu.blocks import at, clear, read, write
from adaconv.runtime.cpu.jit import inline, intrinsic
from adaconv.runtime.cpu.kernel import Grid, View, kernel
from adaconv.runtime.cpu.memory import Scratch, with_huge_pages
from adaconv.runtime.cpu.planning import ceil_div, even_size, round_up
from adaconv.runtime.cpu.pointers import Pointer, PointerType, prefetch
from adaconv.runtime.cpu.tiles import TileType, load, rows_of, store, tile_of
from adaconv.runtime.tensors import cast

# Below these, sampling and converting outweigh what the faster product saves.
_MIN_OUTPUTS, _MIN_DEPTH, _MIN_PIXELS = 128, 256, 256
# A chunk takes this many bytes, or else this many pixels: each product rereads the whole weight.
_CHUNK_BYTES, _CHUNK_PIXELS = 6 * 2**20, 512
# Entries of the first axis that one task converts.
_RUN = 8
_HALF, _WORD = ir.IntType(16), ir.IntType(32)
_scratch = Scratch()


def _has_instructions() -> bool:
    # On Arm torch's own test is exact. On x86 it also accepts a slow emulation.
    return (
        not host.FEATURES.isdisjoint({"avx512bf16", "amx-bf16", "neon"})
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def suits(input: Tensor, offset: Tensor, weight: Tensor, *_: Any) -> bool:
    """Whether a call should multiply in bfloat16."""
    if input.dtype != bfloat16 or weight.dtype == torch.float16 or not _has_instructions():
        return False
    planes = _plan_planes(input, offset, weight)
    return (
        weight.shape[1] == input.shape[1] == planes.blocks * planes.lanes
        and planes.lanes >= 8
        and len(weight) >= _MIN_OUTPUTS
        and prod(weight.shape[1:]) >= _MIN_DEPTH
        and offset.numel() // offset.shape[1] >= _MIN_PIXELS
    )


def _plan_planes(input: Tensor, offset: Tensor, weight: Tensor) -> Planes:
    _, channels, height, width = input.shape
    run = channels * 2 * prod(weight.shape[2:]) // offset.shape[1]
    return plan_planes(channels, height, width, run, 32)


@intrinsic
def _as_halves(_: Any, pointer: Any) -> Any:
    """The same memory as the bits of bfloat16 values."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address, *bounds = cgutils.unpack_tuple(builder, values[0], len(values[0].type.elements))
        address = builder.bitcast(address, _HALF.as_pointer())
        return cgutils.make_anonymous_struct(builder, [address, *bounds])

    return PointerType(types.uint16)(pointer), emit


@intrinsic
def _narrow(_: Any, tile: Any) -> Any:
    """Round a row of float32 to the nearest bfloat16, ties away from 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (row,), words = rows_of(builder, values[0]), ir.VectorType(_WORD, tile.lanes)
        # Add half a unit in the last place, then truncate. Added as integers, NaN could become 0.
        power = builder.and_(builder.bitcast(row, words), words(-(2**23)))
        half = builder.fmul(builder.bitcast(power, row.type), row.type(2.0**-8), flags=["contract"])
        bits = builder.bitcast(builder.fadd(row, half, flags=["contract"]), words)
        halves = builder.trunc(builder.lshr(bits, words(16)), ir.VectorType(_HALF, tile.lanes))
        return tile_of(builder, [halves])

    return TileType(types.uint16, 1, tile.lanes)(tile), emit


@intrinsic
def _widen(_: Any, tile: Any) -> Any:
    """A row of bfloat16 as float32."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (row,), words = rows_of(builder, values[0]), ir.VectorType(_WORD, tile.lanes)
        bits = builder.shl(builder.zext(row, words), words(16))
        return tile_of(builder, [builder.bitcast(bits, ir.VectorType(ir.FloatType(), tile.lanes))])

    return TileType(types.float32, 1, tile.lanes)(tile), emit


@inline
def _same(value: Any) -> Any:
    return value


@kernel
def _converter(dtype: Any, to_half: bool, of_half: bool) -> Callable[..., None]:
    as_target, as_source = (_as_halves if half else _same for half in (to_half, of_half))
    change = _same if to_half == of_half else _narrow if to_half else _widen
    Row = TileType(types.uint16 if of_half else dtype, 1, 16)

    def task(index: int, scratch: Pointer, target: View, source: View, strip: int) -> None:
        into = View(as_target(target.data), target.shape, target.strides)
        out_of = View(as_source(source.data), source.shape, source.strides)
        run, top = divmod(index, -(-source.shape[2] // strip))
        size = source.shape[1], min(strip, source.shape[2] - top * strip), source.shape[3]
        dense, count = (size[1] * size[2], size[2], 1), size[0] * size[1] * size[2]
        before, after = as_source(scratch), as_target(scratch + (count + 16))
        for first in range(run * _RUN, min((run + 1) * _RUN, source.shape[0])):
            corner = first, 0, top * strip, 0
            read(before, dense, out_of, corner, size)
            ahead = at(out_of, corner) + source.strides[0]
            for element in range(0, count, 16):
                prefetch(ahead + element)
                store(after + element, 0, change(load(Row, before + element, 0)))
            write(into, corner, size, after, dense)

    return task


def _convert(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)` in float32 and bfloat16. Torch's is slow where layouts differ."""
    count, blocks, rows, lanes = source.shape
    strip = even_size(rows, 32)
    tasks = ceil_div(count, _RUN) * ceil_div(rows, strip)
    grid = Grid(tasks, 2 * (blocks * strip * lanes + 16), source.numel())
    halves = target.dtype == bfloat16, source.dtype == bfloat16
    _converter(float32, *halves)(grid, target, source, strip)


class _Split(NamedTuple):
    """A chunk's pixels. A task has those between multiples of `run`, and a `share` of blocks."""

    first: int
    end: int
    run: int
    share: int


@inline
def _prefetch_next(plane: Pointer, planes: Planes, near: int) -> None:
    """Bring in cells of the next block's plane, whose reads will be too scattered to predict."""
    for row in range(-1, 4, 2):
        cell = plane + (planes.size + near + row * (planes.width + 1) * planes.lanes)
        prefetch(cell)
        prefetch(cell + 16)


@kernel
def _sampler(dtype: Any, lanes: int, gathers: bool, *wants: bool) -> Callable[..., None]:
    """Carry the columns, as gradients, to what `wants` says. Then gather samples into them."""
    Halves, (gather, scatter) = TileType(types.uint16, 1, lanes), bilinear(dtype, lanes)
    scatters, slopes = any(wants), wants[1]

    def task(
        index: int,
        table: Pointer,
        columns: Pointer,
        input: Pointer,
        offset: View,
        mask: View,
        grad_input: Pointer,
        grad_offset: View,
        grad_mask: View,
        window: Window,
        planes: Planes,
        split: _Split,
    ) -> None:
        run, share = divmod(index, -(-planes.blocks // split.share))
        start = (split.first // split.run + run) * split.run
        end, all_taps = min(start + split.run, split.end), window.kernel_h * window.kernel_w
        low, high = share * split.share, min((share + 1) * split.share, planes.blocks)
        per_group, masked = planes.blocks_per_run, mask.shape[0] > 0
        image_pixels = offset.shape[2] * offset.shape[3]
        clear(table, TABLE_SIZE)
        for first in range(max(start, split.first), end, PIXELS):
            pixels = first, min(PIXELS, end - first)
            start_tile(table, offset, window, first, pixels[1])
            near = first % image_pixels * planes.size // image_pixels
            for group in range(low // per_group, -(-high // per_group)):
                for first_tap in range(0, all_taps, TAPS):
                    taps = group * all_taps + first_tap, min(TAPS, all_taps - first_tap)
                    locate(table, offset, mask, 1.0, window, planes, taps, pixels)
                    if slopes:
                        clear_slopes(table, pixels[1])
                    blocks = max(low, group * per_group), min(high, (group + 1) * per_group)
                    for block in range(blocks[0], blocks[1]):
                        for pixel in range(pixels[1]):
                            place = plane_of(table, planes, block, pixel)
                            plane, sums = input + place, grad_input + place
                            row = (first - split.first + pixel) * planes.blocks + block
                            entry = _as_halves(columns) + (row * all_taps + first_tap) * lanes
                            _prefetch_next(plane, planes, near + pixel * lanes)
                            for tap in range(taps[1]):
                                if scatters:
                                    gradient = _widen(load(Halves, entry, 0))
                                    scatter(table, plane, sums, planes, pixel, tap, gradient, wants)
                                if gathers:
                                    sample = gather(table, plane, planes, pixel, tap)
                                    store(entry, 0, _narrow(sample))
                                prefetch(entry + 2 * planes.blocks * all_taps * lanes)
                                entry += lanes
                    if slopes:
                        finish(table, grad_offset, grad_mask, masked, 1.0, window, taps, pixels)

    return task


class _Pass:
    """What both directions need: the planes, the weight as a matrix, and the chunks."""

    def __init__(self, operands: Operands, window: Window) -> None:
        input, offset, mask, weight = operands
        assert input is not None
        assert offset is not None
        assert weight is not None
        self.window, self.planes = window, _plan_planes(input, offset, weight)
        self.input = pack(input.float(), self.planes)
        self.offset, self.mask = offset.float(), None if mask is None else mask.float()
        self.image_pixels, depth = prod(offset.shape[2:]), prod(weight.shape[1:])
        self.pixels = len(input) * self.image_pixels
        self.chunk = even_size(self.pixels, max(_CHUNK_BYTES // (2 * depth), _CHUNK_PIXELS))
        sizes = [len(weight), len(weight), self.chunk]
        with torch.inference_mode(False):  # Later calls write to this memory too.
            memory = _scratch.take(sum(sizes) * depth, bfloat16).view(bfloat16)
        rows = memory[: sum(sizes) * depth].view(-1, depth)
        self.matrix, self.grad_matrix, self.columns = rows.split(sizes)
        source = self.in_column_order(weight)
        _convert(self.matrix.view(source.shape), source)

    def in_column_order(self, weight: Tensor) -> Tensor:
        """A weight as `(output, block, tap, lane)`."""
        return weight.reshape(len(weight), self.planes.blocks, self.planes.lanes, -1).mT

    def chunks(self) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk's range of pixels and its columns."""
        for first in range(0, self.pixels, self.chunk):
            end = min(first + self.chunk, self.pixels)
            yield slice(first, end), self.columns[: end - first]

    def sample(self, chunk: slice, gathers: bool, *gradients: Tensor | None) -> None:
        """Run `_sampler`, for the gradient of the input or for those of the offsets and mask."""
        wants = gradients[0] is not None, any(each is not None for each in gradients[1:])
        count, blocks = chunk.stop - chunk.start, self.planes.blocks
        threads = torch.get_num_threads()
        if wants[0]:  # A task must own planes, where otherwise it owns pixels.
            run = self.image_pixels
            share = ceil_div(blocks, ceil_div(threads, max(count // run, 1)))
        else:
            run, share = min(round_up(ceil_div(count, 4 * threads), 8), PIXELS), blocks
        runs = ceil_div(chunk.stop, run) - chunk.start // run
        grid = Grid(runs * ceil_div(blocks, share), TABLE_SIZE, 4 * self.columns.numel())
        tensors = self.columns, self.input, self.offset, self.mask, *gradients
        compiled = _sampler(float32, self.planes.lanes, gathers, *wants)
        split = _Split(chunk.start, chunk.stop, run, share)
        compiled(grid, *tensors, self.window, self.planes, split)


def _by_pixel(maps: Tensor) -> Tensor:
    """`(N, C, H, W)` maps as `(N, 1, H * W, C)`."""
    return maps.flatten(2).mT.unsqueeze(1)


def _dense(tensor: Tensor) -> Tensor:
    """The tensor if it is contiguous, or else an empty one that is."""
    return tensor if tensor.is_contiguous() else with_huge_pages(tensor.new_empty(tensor.shape))


def forward(output: Tensor, operands: Operands, bias: Tensor | None, window: Window) -> None:
    """Fill `output`."""
    work, target = _Pass(operands, window), _by_pixel(with_huge_pages(output))
    result = _dense(target)
    for chunk, columns in work.chunks():
        work.sample(chunk, True, None, None, None)
        rows = result.view(work.pixels, -1)[chunk]
        if bias is None:
            torch.mm(columns, work.matrix.T, out=rows)
        else:
            torch.addmm(cast(bias, bfloat16), columns, work.matrix.T, out=rows)
    if result is not target:
        _convert(target, result)


def backward(gradients: Operands, grad_output: Tensor, operands: Operands, window: Window) -> None:
    """Fill the gradients that are not None."""
    work, source = _Pass(operands, window), _by_pixel(cast(grad_output, bfloat16))
    upstream = _dense(source)
    if upstream is not source:
        _convert(upstream, source)
    grad_input, grad_offset, grad_mask = results = [
        None if each is None else with_huge_pages(torch.empty_like(each, dtype=float32))
        for each in gradients[:3]
    ]
    grad_planes = None
    if grad_input is not None:
        grad_planes = with_huge_pages(torch.empty_like(work.input)).zero_()
    gathers, total = gradients.weight is not None, work.grad_matrix
    for chunk, columns in work.chunks():
        rows = upstream.view(work.pixels, -1)[chunk]
        if any(each is not None for each in results):
            torch.mm(rows, work.matrix, out=columns)
        if grad_planes is not None:
            work.sample(chunk, False, grad_planes, None, None)
        if gathers or grad_offset is not None or grad_mask is not None:
            work.sample(chunk, gathers, None, grad_offset, grad_mask)
        if gathers:
            torch.mm(rows.T, columns, out=work.grad_matrix)
            if work.chunk < work.pixels:
                total = total.add_(work.grad_matrix) if chunk.start else total.float()
    if grad_input is not None and grad_planes is not None:
        unpack(grad_input, grad_planes, work.planes)
    for gradient, result in zip(gradients, results, strict=False):
        if gradient is not None and result is not None:
            gradient.copy_(result)
    if gradients.weight is not None:
        target = work.in_column_order(with_huge_pages(gradients.weight))
        _convert(target, total.view(target.shape))
        if target.data_ptr() != gradients.weight.data_ptr():  # Its taps had no single stride.
            gradients.weight.copy_(target.mT.reshape(gradients.weight.shape))
