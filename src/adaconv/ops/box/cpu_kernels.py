"""Box convolution of one map: a sliding sum along the rows, then one down the columns.

Both sums run down a strip of lanes, so the one along the rows works on transposed strips.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from adaconv.ops.box.cpu_window import LANES, WIDE_LANES, Lines, Window, shifted_dot, slide, window
from adaconv.runtime.cpu.blocks import at, clear, copy, read, write
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import View, kernel
from adaconv.runtime.cpu.pointers import Pointer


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
    column = 0
    while column < width:
        into = Lines(target.data + column, target.pitch, target.length)
        out_of = Lines(source.data + column, source.pitch, source.length)
        if column + WIDE_LANES <= width:
            slide(WIDE_LANES, into, out_of, rows, partial, keep, partial)
            column += WIDE_LANES
        else:
            slide(LANES, into, out_of, rows, partial, keep, partial)
            column += LANES


@kernel
def filter_maps(dtype: Any) -> Callable[..., None]:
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
                ahead = result.data + top * result.pitch
                slide(LANES, summed, source, columns, partial, False, ahead)
                # Only the columns that the stride keeps go on.
                into, kept = across.data + top * plan.pitch, (1, size[1], output.shape[3])
                copy(into, (0, plan.pitch, 1), summed.data, (0, 1, LANES * plan.stride_w), kept)
            _slide_down(result, across, output.shape[3], rows, partial, False)
            if not direct and (slot == plan.batch - 1 or box == end - 1):
                strides = plan.plane, plan.pitch * plan.stride_h, 1
                size = slot + 1, output.shape[2], output.shape[3]
                write(output, (image, box - slot, 0, 0), size, results, strides)

    return task


@kernel
def filter_gradients(dtype: Any) -> Callable[..., None]:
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
                ahead = grad + (top + LANES) * grad_strides[1]
                slide(LANES, back_strip, grad_strip, columns_back, partial, False, ahead)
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
