"""Box convolution on CPUs.

Each channel has its own boxes, so the kernels work map by map. A task interleaves its own maps
into a channels-last output: a separate pass is twice as slow where cores share no cache.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adaconv.ops.box.cpu_kernels import Plan, filter_gradients, filter_maps
from adaconv.ops.box.cpu_window import LANES, WIDE_LANES
from adaconv.runtime.cpu.kernel import Grid
from adaconv.runtime.cpu.planning import cached_plan, ceil_div, even_size, odd_lines, round_up
from adaconv.runtime.cpu.relayout import relayout
from adaconv.runtime.cpu.replay import temporary
from adaconv.runtime.tensors import is_channels_last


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
    partial = max((2 * width + 3) * LANES, (2 * height + 3) * min(WIDE_LANES, pitch))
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
        input = relayout(temporary(input, input.shape), input)
    return grid, input, boxes.contiguous(), plan


def forward(output: Tensor, input: Tensor, boxes: Tensor, *options: Any) -> None:
    """Fill `output`."""
    grid, *arguments = _prepare(False, output, input, boxes, *options)
    filter_maps(input.dtype)(grid, output, *arguments)


def backward(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    boxes: Tensor,
    *options: Any,
) -> None:
    """Fill the gradients of the input and the boxes."""
    grad_input, grad_boxes = gradients
    if boxes.shape[1] > 1 and input.shape[0] * input.shape[1] < torch.get_num_threads():
        return _backward_by_box(gradients, grad_output, input, boxes, *options)
    grid, *arguments = _prepare(True, grad_output, input, boxes, *options)
    planar = grad_input
    if grad_input is not None and is_channels_last(grad_input):
        planar = input.new_empty(input.shape)
    per_image = None if grad_boxes is None else input.new_empty((input.shape[0], *boxes.shape))
    filter_gradients(input.dtype)(grid, planar, per_image, grad_output, *arguments)
    if grad_input is not None and planar is not None and planar is not grad_input:
        relayout(grad_input, planar)
    if per_image is not None:
        torch.sum(per_image, 0, out=grad_boxes)


def _backward_by_box(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    boxes: Tensor,
    *options: Any,
) -> None:
    """With fewer maps than threads, give each box a map of its own."""
    (grad_input, grad_boxes), (channels, filters, _) = gradients, boxes.shape
    tensors = input.repeat_interleave(filters, 1), boxes.reshape(-1, 1, 4)
    parts = [
        None if gradient is None else torch.empty_like(tensor)
        for gradient, tensor in zip(gradients, tensors, strict=True)
    ]
    backward(parts, grad_output, *tensors, *options)
    if grad_input is not None and parts[0] is not None:
        grad_input.copy_(parts[0].unflatten(1, (channels, filters)).sum(2))
    if grad_boxes is not None and parts[1] is not None:
        grad_boxes.copy_(parts[1].view(boxes.shape))
