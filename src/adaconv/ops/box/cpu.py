"""Box convolution on CPUs.

Each channel has its own boxes, so the kernels work map by map. Channels-last tensors go through a
planar copy, a few images at a time.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from adaconv.ops.box.cpu_kernels import Plan, filter_gradients, filter_maps
from adaconv.ops.box.cpu_window import LANES
from adaconv.runtime.cpu.kernel import Grid
from adaconv.runtime.cpu.memory import Scratch
from adaconv.runtime.cpu.planning import cached_plan, ceil_div, even_size, odd_lines, round_up
from adaconv.runtime.cpu.relayout import relayout
from adaconv.runtime.tensors import is_channels_last

_STAGED_BYTES = 4 * 2**20
_staging = Scratch()


def forward(output: Tensor, input: Tensor, boxes: Tensor, *options: Any) -> None:
    """Fill `output`."""
    boxes = boxes.contiguous()
    for _, (result,), (maps,) in _planar([output], [input]):
        grid, plan = _plan(False, maps.shape, boxes.shape[1], *_settings(*options))
        filter_maps(input.dtype)(grid, result, maps, boxes, plan)


def backward(
    gradients: Sequence[Tensor | None],
    grad_output: Tensor,
    input: Tensor,
    boxes: Tensor,
    *options: Any,
) -> None:
    """Fill the gradients of the input and the boxes."""
    (grad_input, grad_boxes), boxes = gradients, boxes.contiguous()
    per_image = None if grad_boxes is None else input.new_empty((input.shape[0], *boxes.shape))
    for images, (result,), (upstream, maps) in _planar([grad_input], [grad_output, input]):
        grid, plan = _plan(True, maps.shape, boxes.shape[1], *_settings(*options))
        edges = None if per_image is None else per_image[images]
        filter_gradients(input.dtype)(grid, result, edges, upstream, maps, boxes, plan)
    if per_image is not None:
        torch.sum(per_image, 0, out=grad_boxes)


def _planar(
    written: Sequence[Tensor | None], read: Sequence[Tensor]
) -> Iterator[tuple[slice, Sequence[Any], Sequence[Tensor]]]:
    """Yield runs of images, with planar stand-ins for the tensors that are channels-last."""
    tensors: list[Any] = [*written, *read]
    staged = [i for i, each in enumerate(tensors) if each is not None and is_channels_last(each)]
    if not staged:
        yield slice(None), written, read
        return
    batch, dtype = read[0].shape[0], read[0].dtype
    # Padding keeps the maps, which a transposition reads side by side, in different cache sets.
    planes = {index: odd_lines(prod(tensors[index].shape[2:])) for index in staged}
    image_size = sum(tensors[index].shape[1] * planes[index] for index in staged)
    run = even_size(batch, _STAGED_BYTES // (image_size * dtype.itemsize))
    memory = _staging.take(run * image_size, dtype).view(dtype)
    for first in range(0, batch, run):
        images, start = slice(first, first + run), 0
        theirs = [each if each is None or run == batch else each[images] for each in tensors]
        ours = list(theirs)
        for index in staged:
            count, channels, _, width = shape = theirs[index].shape
            strides = channels * planes[index], planes[index], width, 1
            ours[index] = memory.as_strided(shape, strides, start)
            start += count * strides[0]
            if index >= len(written):
                relayout(ours[index], theirs[index])
        yield images, ours[: len(written)], ours[len(written) :]
        for index in staged:
            if index < len(written):
                relayout(theirs[index], ours[index])


def _settings(stride: list[int], normalize: bool, exact: bool) -> tuple[tuple[int, ...], int]:
    return (*stride, normalize, exact), torch.get_num_threads()


@cached_plan
def _plan(
    backward: bool, shape: Sequence[int], filters: int, options: Sequence[int], threads: int
) -> tuple[Grid, Plan]:
    images, channels, height, width = shape
    boxes = channels * filters
    # A channel's boxes share its transposed strips, and small maps share a task's set-up.
    share = min(max(filters, 8192 // (height * width)), ceil_div(images * boxes, threads))
    if backward:  # One task adds up all the gradients of an input channel.
        share = round_up(share, filters)
    pitch = odd_lines(width)
    plane, strip = odd_lines((height + 1) * pitch), (width + 1) * LANES
    planes, strips = (5, 3) if backward else (2, ceil_div(height, LANES) + 1)
    grid = Grid(
        tasks=images * ceil_div(boxes, share),
        scratch=planes * plane + strips * strip + (2 * max(height, width) + 3) * LANES,
        work=32 * images * boxes * height * pitch,
    )
    return grid, Plan._make((*options, filters, share, pitch, plane, strip))
