"""Box convolution in Triton: one axis at a time, with no subtraction.

A pass filters `(planes, size, lanes)` along `size` and writes `(planes, lanes, size)`, so two
passes restore the layout and both read coalesced. A thread makes 16 consecutive outputs, whose
windows hold `16 q + r` whole pixels between two fractional ones. The first `16 q` are a suffix
of one block of 16, the totals of `q - 1` blocks and a prefix of the next. The other `r` are a
sum of runs of 1, 2, 4 and 8. No pixel outside a window enters its sum, so float32 suffices and
a NaN or an outlier stays local.
"""

# Unrolled loops grow tuples, Triton's only sequence.
# mypy: disable-error-code="assignment"

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from adaconv.ops.box import reference
from adaconv.runtime.gpu.launch import INTERPRETED, ceil_div, launch, power_of_two
from adaconv.runtime.gpu.layout import copy, dense, staging, sum_into, tile
from adaconv.runtime.gpu.precision import compute_type, divide, load, store
from adaconv.runtime.tensors import compute_dtype

_LEVELS = tl.constexpr(4)
_BLOCK = tl.constexpr(2**_LEVELS.value)
_MAX_EDGE = tl.constexpr(reference.MAX_EDGE)
# Farther than any map reaches, yet twice this fits in 32 bits.
_MAX_REACH = tl.constexpr(2.0**29)


class _Pass(NamedTuple):
    size: int  # along the filtered axis, before the stride
    lanes: int
    boxes: int
    source_fan: int  # planes that share one of the source
    partner_fan: int
    # Not sizes, but as constants they would multiply the time spent compiling.
    axis: int
    transposed: int
    normalize: int
    exact: int


class _Config(NamedTuple):
    source_step: int
    target_step: int
    lines: int  # in a program
    teams: int = 4  # threads on a line
    warps: int = 4


def forward(
    output: Tensor, input: Tensor, boxes: Tensor, stride: Sequence[int], *rules: bool
) -> None:
    options = boxes.contiguous(), stride, rules
    halfway = _pass(dense(input, False), input.shape[2], 0, False, *options)
    result = staging(output, False)
    _pass(halfway, input.shape[3], 1, False, *options, target=result)
    del halfway
    copy(output, result)


def backward(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    boxes: Tensor,
    stride: Sequence[int],
    *rules: bool,
) -> None:
    grad_input, grad_boxes = gradients
    batch, channels, height, width = input.shape
    options = boxes.contiguous(), stride, rules
    rows = columns = None
    if grad_boxes is not None:
        # An edge's gradient pairs each pass with the input, filtered along the other axis.
        turned = input.transpose(2, 3).contiguous()
        rows = _pass(turned, width, 1, False, *options), grad_boxes[..., :2]
        columns = turned, grad_boxes[..., 2:]
    halfway = _pass(dense(grad_output, False), height, 0, True, *options, edges=rows)
    del rows
    planes = _pass(halfway, width, 1, True, *options, edges=columns)
    if grad_input is not None:
        sum_into(grad_input, planes.view(batch, channels, -1, height, width), 2)


def _pass(
    source: Tensor,
    size: int,
    axis: int,
    transposed: bool,
    boxes: Tensor,
    stride: Sequence[int],
    rules: Sequence[bool],
    target: Tensor | None = None,
    edges: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """Filter along dimension 2 with the boxes' `axis`, and swap the last two dimensions.

    A transposed pass is the adjoint. With `edges`, a partner for its result and a `(C, F, 2)`
    tensor, it also fills the latter with the gradients of that axis's edges.
    """
    batch, source_planes, _, lanes = source.shape
    planes, real = boxes.numel() // 4, compute_dtype(source)
    if target is None:
        length = size if transposed else ceil_div(size, stride[axis])
        target = source.new_empty((batch, planes, lanes, length), dtype=real)
    lines = batch * planes * lanes
    steps = (stride[axis], 1) if transposed else (1, stride[axis])
    config = _Config(*steps, _lines_per_program(lines))
    totals = source.new_empty((ceil_div(size, _BLOCK.value) + 1, lines), dtype=real)
    partner, slopes, partner_fan = None, None, 1
    if edges is not None:
        partner, partner_fan = edges[0], planes // edges[0].shape[1]
        slopes = totals.new_empty((batch, *boxes.shape[:2], lanes * config.teams, 2))
    flags = map(int, (axis, transposed, *rules))
    job = _Pass(size, lanes, planes, planes // source_planes, partner_fan, *flags)
    tensors = target, source, boxes, totals, partner, slopes
    launch(_filter, ceil_div(lines, config.lines), tensors, (lines, job), config)
    if edges is not None and slopes is not None:
        sum_into(edges[1], slopes, (0, 3))
    return target


def _lines_per_program(lines: int) -> int:
    # The interpreter takes as long for a small program as for a large one.
    return min(power_of_two(lines), 4096) if INTERPRETED else 32


@triton.jit
def _interval(edges: tl.tensor, live: tl.tensor, real: tl.constexpr, job: _Pass) -> tl.tuple:
    """One axis of the boxes: both edges and the length."""
    low, high = load(edges, live, real), load(edges + 1, live, real)
    low = tl.where(low < -_MAX_EDGE, -_MAX_EDGE, tl.where(low > _MAX_EDGE, _MAX_EDGE, low))
    high = tl.where(high < -_MAX_EDGE, -_MAX_EDGE, tl.where(high > _MAX_EDGE, _MAX_EDGE, high))
    if job.exact == 0:
        low, high = tl.ceil(low), tl.floor(high)
    return low, high, high - low + 1


@triton.jit
def _window(box: tl.tensor, live: tl.tensor, real: tl.constexpr, job: _Pass) -> tl.tuple:
    """The first whole pixel and their count, the weights of the two ends, a factor, and a mask."""
    low, high, length = _interval(box + 2 * job.axis, live, real, job)
    _, _, breadth = _interval(box + 2 - 2 * job.axis, live, real, job)
    live &= (length > 0) & (breadth > 0)
    one = 1 + 0 * (length + breadth)  # or NaN, if an edge is
    factor = divide(one, tl.where(live & (job.normalize != 0), length, 1.0))
    if job.transposed != 0:
        low, high = -high, -low
    low = tl.where(live, tl.minimum(tl.maximum(low, -_MAX_REACH), _MAX_REACH), 0.0)
    high = tl.where(live, tl.minimum(tl.maximum(high, -_MAX_REACH), _MAX_REACH), 0.0)
    first = tl.ceil(low).to(tl.int32)
    count = tl.floor(high).to(tl.int32) - first + 1
    # A count of -1 is a box within one pixel.
    head = tl.where(count < 0, length, tl.ceil(low) - low)
    tail = tl.where(count < 0, 0.0, high - tl.floor(high))
    return first, count, head, tail, factor, live


@triton.jit
def _read(
    line: tl.tuple, start: tl.tensor, count: tl.constexpr, spacing: tl.constexpr, real: tl.constexpr
) -> tl.tuple:
    """`count` consecutive values of a line that has a pixel every `spacing`, and else zeros."""
    origin, size, lanes = line
    pointer = origin + (start + tl.where(start > 0, spacing - 1, 0)) // spacing * lanes
    position, size = start.to(tl.uint32), size.to(tl.uint32)
    values = ()
    for step in tl.static_range(count):
        inside, advance = position + step < size, lanes
        if spacing > 1:
            hit = (start + step) % spacing == 0
            inside, advance = inside & hit, tl.where(hit, lanes, 0)
        values += (tl.load(pointer, inside, 0.0).to(real),)
        pointer += advance
    return values


@triton.jit
def _core(
    totals: tl.tensor, lines: tl.tensor, start: tl.tensor, stop: tl.tensor, real: tl.constexpr
) -> tl.tensor:
    """The sum of the totals of blocks `start` to `stop - 1`."""
    total = tl.zeros(start.shape, real)
    for done in range(0, tl.max(stop - start), 4):
        for step in tl.static_range(4):
            block = start + done + step
            total += tl.load(totals + block.to(tl.int64) * lines, block < stop, 0.0)
    return total


@triton.jit
def _remainders(pixels: tl.tuple, count: tl.tensor, tail: tl.tensor) -> tl.tuple:
    """From each of the first 16 of 31 pixels: `count % 16` of them, plus `tail` times the next."""
    sums = ()
    for start in tl.static_range(len(pixels)):
        sums += (tl.where(tail > 0, tail * pixels[start], 0.0),)
    runs = pixels
    for level in tl.static_range(_LEVELS):
        needed = count & (1 << level) != 0
        longer_sums, longer_runs = (), ()
        for start in tl.static_range(len(runs) - (1 << level)):
            longer_sums += (
                tl.where(needed, runs[start] + sums[start + (1 << level)], sums[start]),
            )
            longer_runs += (runs[start] + runs[start + (1 << level)],)
        sums, runs = longer_sums, longer_runs
    return sums


@triton.jit
def _stack(values: tl.tuple) -> tl.tensor:
    """Sixteen vectors as the columns of a matrix."""
    for _ in tl.static_range(_LEVELS):
        pairs = ()
        for index in tl.static_range(len(values) // 2):
            pairs += (tl.join(values[index], values[index + len(values) // 2]),)
        values = pairs
    return tl.reshape(values[0], (values[0].shape[0], _BLOCK))


@triton.jit
def _filter(
    target: tl.tensor,
    source: tl.tensor,
    boxes: tl.tensor,
    totals: tl.tensor,
    partner: tl.tensor,
    slopes: tl.tensor,
    lines: tl.tensor,
    job: _Pass,
    config: tl.constexpr,
) -> None:
    real: tl.constexpr = compute_type(source.dtype)
    source_step: tl.constexpr = config.source_step
    target_step: tl.constexpr = config.target_step
    thread = tl.arange(0, config.lines * config.teams)
    team = thread // config.lines
    start_line = tl.program_id(0).to(tl.int64) * config.lines
    index = start_line + thread % config.lines
    exists = thread % config.lines < tl.minimum(lines - start_line, config.lines).to(tl.int32)
    plane, lane = index // job.lanes, index % job.lanes
    box = boxes + plane % job.boxes * 4
    first, count, head, tail, factor, live = _window(box, exists, real, job)
    source += plane // job.source_fan * tl.cdiv(job.size, source_step) * job.lanes + lane
    line = source, tl.where(live, job.size, 0), tl.cast(job.lanes, tl.int64)
    inner = tl.maximum(count, 0)
    whole, blocks = inner >> _LEVELS, tl.cdiv(job.size, _BLOCK)

    # Blocks are aligned with the windows' first whole pixels; block 0 starts before the line.
    totals += index
    for done in range(0, blocks + 1, config.teams):
        wanted = (whole > 1) & (done + team <= blocks)
        start = (done + team - 1) * _BLOCK + (first & (_BLOCK - 1))
        pixels = _read(
            (source, tl.where(wanted, line[1], 0), line[2]), start, _BLOCK, source_step, real
        )
        total = pixels[0]
        for step in tl.static_range(1, _BLOCK):
            total += pixels[step]
        tl.store(totals + (done + team).to(tl.int64) * lines, total, wanted)
    tl.debug_barrier()  # Each total is read by the other threads of its line.

    slope_low, slope_high = tl.zeros(thread.shape, real), tl.zeros(thread.shape, real)
    for done in range(0, blocks, config.teams):
        corner = (done + team) * _BLOCK
        block = done + team + (first >> _LEVELS) + 1
        stop = tl.minimum(block + whole, blocks + 1)
        suffix = _core(totals, lines, tl.maximum(block + 1, 0), stop, real)
        near = _read(line, corner + first - 1, _BLOCK + 1, source_step, real)
        far = _read(line, corner + first + whole * _BLOCK, 2 * _BLOCK - 1, source_step, real)
        remainders = _remainders(far, inner, tail)
        suffixes = ()
        for step in tl.static_range(_BLOCK):
            suffix += near[_BLOCK - step]
            suffixes += (suffix,)
        prefix, results = tl.zeros(thread.shape, real), ()
        for step in tl.static_range(_BLOCK):
            result = remainders[step] + tl.where(head > 0, head * near[step], 0.0)
            result += tl.where(whole > 0, suffixes[_BLOCK - 1 - step] + prefix, 0.0)
            results += (factor * result + 0 * result,)  # An infinite pixel gives NaN.
            prefix += far[step]

        ahead = team[:, None] * _BLOCK + tl.arange(0, _BLOCK)[None, :]
        kept = exists[:, None] & (ahead < job.size - done * _BLOCK)
        row = target + index[:, None] * tl.cdiv(job.size, target_step)
        position = tl.cast(done, tl.int64) * _BLOCK + ahead
        if target_step > 1:
            kept &= position.to(tl.int32) % target_step == 0
            position = position.to(tl.int32) // target_step
        store(tile(row, position, 1), _stack(results), kept)

        if partner is not None:
            # The window is mirrored: its head lies on the box's high edge.
            origin = partner + plane // job.partner_fan * job.size * job.lanes + lane
            partners = _read((origin, line[1], line[2]), corner, _BLOCK, 1, real)
            ends = _read(line, corner + first + count, _BLOCK, source_step, real)
            for step in tl.static_range(_BLOCK):
                mean = results[step] * job.normalize
                slope_low += tl.where(
                    corner + step < line[1], partners[step] * (mean - ends[step]), 0.0
                )
                slope_high += tl.where(
                    corner + step < line[1], partners[step] * (near[step] - mean), 0.0
                )

    if partner is not None:
        pair = slopes + (index * config.teams + team) * 2
        tl.store(pair, factor * slope_low, exists)
        tl.store(pair + 1, factor * slope_high, exists)
