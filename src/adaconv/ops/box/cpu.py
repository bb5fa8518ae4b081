"""Box convolution on CPUs: a sliding sum along the rows, then one down the columns.

Both sums run down a strip of lanes, so the one along the rows works on transposed strips.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from adaconv.ops.box.cpu_window import LANES, Lines, Window, shifted_dot, slide, window
from adaconv.runtime.cpu.blocks import at, clear, copy, read, write
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import Grid, View, kernel
from adaconv.runtime.cpu.planning import cached_plan, ceil_div, even_size, odd_lines, round_up
from adaconv.runtime.cpu.pointers import Pointer
from adaconv.runtime.cpu.relayout import relayout
from adaconv.runtime.tensors import is_channels_last


class Plan(NamedTuple):
    stride_h: int
    stride_w: int
    normalize: int
    exact: int
    filters: int
    # Output channels a task computes, and how many of them it moves to or from memory at once.
    share: int
    batch: int
    # Scratch memory: the row pitch and size of a plane, and the size of a transposed strip.
    pitch: int
    plane: int
    strip: int


@inline
def _windows(
    boxes: Pointer, box: int, input: View, plan: Plan, mirrored: bool
) -> tuple[Window, Window]:
    """A box's windows over the rows and over the columns. Mirrored ones carry gradients back."""
    top, bottom, left, right = (
        np.float64(boxes[4 * box]),
        np.float64(boxes[4 * box + 1]),
        np.float64(boxes[4 * box + 2]),
        np.float64(boxes[4 * box + 3]),
    )
    if mirrored:
        top, bottom, left, right = -bottom, -top, -right, -left
    return (
        window(top, bottom, input.shape[2], plan.normalize, plan.exact),
        window(left, right, input.shape[3], plan.normalize, plan.exact),
    )


@inline
def _slide_down(
    target: Lines, source: Lines, width: int, rows: Window, partial: Pointer, keep: bool
) -> None:
    """`slide` every strip of columns of a plane."""
    for column in range(0, width, LANES):
        into = Lines(target.data + column, target.pitch, target.count)
        slide(
            into,
            Lines(source.data + column, source.pitch, source.count),
            rows,
            partial,
            keep,
            partial,
        )


@kernel
def _forward(dtype: Any) -> Callable[..., None]:
    def task(
        index: int, scratch: Pointer, output: View, input: View, boxes: Pointer, plan: Plan
    ) -> None:
        height, width = input.shape[2:]
        image, chunk = divmod(index, -(-output.shape[1] // plan.share))
        first, end = chunk * plan.share, min(chunk * plan.share + plan.share, output.shape[1])
        strips = -(-height // LANES)
        across = Lines(scratch, plan.pitch, height)
        turned = scratch + plan.plane
        summed = Lines(turned + strips * plan.strip, LANES, width)
        results = summed.data + plan.strip
        partial = results + plan.batch * plan.plane
        clear(scratch, plan.plane + strips * plan.strip)
        direct = (
            output.strides[3] == 1 and width % LANES == 0 and plan.stride_h * plan.stride_w == 1
        )

        for box in range(first, end):
            rows, columns = _windows(boxes, box, input, plan, False)
            slot = (box - first) % plan.batch
            result = Lines(results + slot * plan.plane, plan.pitch, height)
            if direct:
                result = Lines(at(output, (image, box, 0, 0)), output.strides[2], height)
            for strip in range(strips):
                top, source = strip * LANES, Lines(turned + strip * plan.strip, LANES, width)
                size = 1, min(LANES, height - top), width
                if box == first or box % plan.filters == 0:
                    corner = image, box // plan.filters, top, 0
                    read(source.data, (0, 1, LANES), input, corner, size)
                slide(summed, source, columns, partial, False, result.data + top * result.pitch)
                copy(
                    across.data + top * plan.pitch,
                    (0, plan.pitch, 1),
                    summed.data,
                    (0, 1, LANES),
                    size,
                )
            _slide_down(result, across, width, rows, partial, False)
            if not direct and (slot == plan.batch - 1 or box == end - 1):
                strides = plan.plane, plan.pitch * plan.stride_h, plan.stride_w
                size = slot + 1, output.shape[2], output.shape[3]
                write(output, (image, box - slot, 0, 0), size, results, strides)

    return task


@kernel
def _backward(dtype: Any) -> Callable[..., None]:
    def task(
        index: int,
        scratch: Pointer,
        grad_input: View,
        grad_boxes: View,
        grad_output: View,
        input: View,
        boxes: Pointer,
        plan: Plan,
    ) -> None:
        height, width = input.shape[2:]
        image, chunk = divmod(index, -(-grad_output.shape[1] // plan.share))
        first, end = chunk * plan.share, min(chunk * plan.share + plan.share, grad_output.shape[1])
        pixels = Lines(scratch, plan.pitch, height)
        grad_pixels = Lines(scratch + plan.plane, plan.pitch, height)
        # The input summed down the columns, and the gradient carried back along the rows.
        down = Lines(scratch + 2 * plan.plane, plan.pitch, height)
        back = Lines(scratch + 3 * plan.plane, plan.pitch, height)
        upstream = scratch + 4 * plan.plane
        grad_strip = Lines(upstream + plan.batch * plan.plane, LANES, width)
        down_strip = Lines(grad_strip.data + plan.strip, LANES, width)
        back_strip = Lines(down_strip.data + plan.strip, LANES, width)
        partial = back_strip.data + plan.strip
        clear(scratch, (4 + plan.batch) * plan.plane + 3 * plan.strip)
        flat, turned, whole = (0, plan.pitch, 1), (0, 1, LANES), (1, height, width)
        direct = plan.batch * plan.stride_h * plan.stride_w == 1
        wants_input, wants_boxes = grad_input.shape[0] > 0, grad_boxes.shape[0] > 0

        for box in range(first, end):
            channel, filter_ = divmod(box, plan.filters)
            rows, columns = _windows(boxes, box, input, plan, False)
            rows_back, columns_back = _windows(boxes, box, input, plan, True)
            slot = (box - first) % plan.batch
            grad, grad_strides = upstream + slot * plan.plane, flat
            if direct:
                grad, grad_strides = at(grad_output, (image, box, 0, 0)), grad_output.strides[1:]
            elif slot == 0:
                strides = plan.plane, plan.pitch * plan.stride_h, plan.stride_w
                size = min(plan.batch, end - box), grad_output.shape[2], grad_output.shape[3]
                read(upstream, strides, grad_output, (image, box, 0, 0), size)
            if wants_boxes:
                if filter_ == 0:
                    read(pixels.data, flat, input, (image, channel, 0, 0), whole)
                _slide_down(down, pixels, width, rows, partial, False)

            left, right, value = 0.0, 0.0, 0.0
            for top in range(0, height, LANES):
                size = 1, min(LANES, height - top), width
                if size[1] < LANES:
                    clear(grad_strip.data, 2 * plan.strip)
                copy(grad_strip.data, turned, grad + top * grad_strides[1], grad_strides, size)
                slide(
                    back_strip,
                    grad_strip,
                    columns_back,
                    partial,
                    False,
                    grad + (top + LANES) * grad_strides[1],
                )
                copy(back.data + top * plan.pitch, flat, back_strip.data, turned, size)
                if wants_boxes:
                    copy(down_strip.data, turned, down.data + top * plan.pitch, flat, size)
                    left += shifted_dot(grad_strip, down_strip, columns.before)
                    right += shifted_dot(grad_strip, down_strip, columns.after)
                    value += shifted_dot(back_strip, down_strip, 0)

            if wants_boxes:
                edges = at(grad_boxes, (image, channel, filter_, 0))
                edges[0] = (
                    value * rows.dilution - shifted_dot(back, pixels, rows.before) * rows.scale
                )
                edges[1] = (
                    shifted_dot(back, pixels, rows.after) * rows.scale - value * rows.dilution
                )
                edges[2] = value * columns.dilution - left * columns.scale
                edges[3] = right * columns.scale - value * columns.dilution
            if wants_input:
                _slide_down(grad_pixels, back, width, rows_back, partial, filter_ > 0)
                if filter_ == plan.filters - 1:
                    write(grad_input, (image, channel, 0, 0), whole, grad_pixels.data, flat)

    return task


@cached_plan
def _plan(
    backward: bool,
    shape: Sequence[int],
    filters: int,
    interleaved: bool,
    options: Sequence[int],
    threads: int,
) -> tuple[Grid, Plan]:
    images, channels, height, width = shape
    boxes = channels * filters
    # Channels-last outputs move in whole cache lines, and small maps share a task's set-up.
    batch = min(LANES, boxes) if interleaved else 1
    share = min(max(batch, filters, 8192 // (height * width)), ceil_div(images * boxes, threads))
    if backward:  # One task adds up all the gradients of an input channel.
        share = round_up(share, filters)
    share = round_up(share, batch) if share > batch and not backward else share
    batch = even_size(share, batch)
    pitch = odd_lines(width)
    plane, strip = odd_lines((height + 1) * pitch), (width + 1) * LANES
    partial = (2 * max(height, width) + 3) * LANES
    planes, strips = (4, 3) if backward else (1, ceil_div(height, LANES) + 1)
    grid = Grid(
        tasks=images * ceil_div(boxes, share),
        scratch=(planes + batch) * plane + strips * strip + partial,
        work=32 * images * boxes * height * pitch,
    )
    return grid, Plan._make((*options, filters, share, batch, pitch, plane, strip))


def _prepare(
    backward: bool, output: Tensor, input: Tensor, boxes: Tensor, stride: list[int], *flags: bool
) -> tuple[Grid, Tensor, Tensor, Plan]:
    options, threads = (*stride, *flags), torch.get_num_threads()
    grid, plan = _plan(
        backward, input.shape, boxes.shape[1], is_channels_last(output), options, threads
    )
    if is_channels_last(input):
        input = relayout(input.new_empty(input.shape), input)
    return grid, input, boxes.contiguous(), plan


def forward(output: Tensor, input: Tensor, boxes: Tensor, *options: Any) -> None:
    """Fill `output`."""
    grid, *arguments = _prepare(False, output, input, boxes, *options)
    _forward(input.dtype)(grid, output, *arguments)


def backward(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    boxes: Tensor,
    *options: Any,
) -> None:
    """Fill the gradients of the input and the boxes."""
    grad_input, grad_boxes = gradients
    grid, *arguments = _prepare(True, grad_output, input, boxes, *options)
    planar = grad_input
    if grad_input is not None and is_channels_last(grad_input):
        planar = input.new_empty(input.shape)
    per_image = None if grad_boxes is None else input.new_empty((input.shape[0], *boxes.shape))
    _backward(input.dtype)(grid, planar, per_image, grad_output, *arguments)
    if grad_input is not None and planar is not None and planar is not grad_input:
        relayout(grad_input, planar)
    if per_image is not None:
        torch.sum(per_image, 0, out=grad_boxes)
