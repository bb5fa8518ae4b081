"""The DCNv3 and DCNv4 core on CPUs, on the shared sampling loops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adaconv.ops.deform_aggregate.cpu_stream import stream
from adaconv.ops.sampling.cpu_depthwise import plan_depthwise
from adaconv.ops.sampling.cpu_launch import Operands, Plan, run_backward, run_forward
from adaconv.ops.sampling.cpu_table import Window


def _channels_first(tensor: Tensor) -> Tensor:
    return tensor.permute(0, 3, 1, 2)


def _window(*pairs: list[int]) -> Window:
    return Window._make((*pairs[0], *pairs[1], *pairs[2], *pairs[3], True))


def _prepare(
    backward: bool, input: Tensor, offset: Tensor, mask: Tensor, *options: Any
) -> tuple[Plan, Operands, float, Window]:
    kernel_size, stride, padding, dilation, scale = options
    input, offset, mask = map(_channels_first, (input, offset, mask))
    taps, threads = kernel_size[0] * kernel_size[1], torch.get_num_threads()
    plan = plan_depthwise(backward, input.dtype, input.shape, offset.shape, taps, False, threads)
    window = _window(kernel_size, stride, padding, dilation)
    return plan, Operands(input, offset, mask, None), scale, window


def forward(output: Tensor, *arguments: Any) -> None:
    """Fill `output`."""
    input, offset, mask, *pairs, scale = arguments
    if not stream(output, input, offset, mask, scale, _window(*pairs)):
        plan, operands, scale, window = _prepare(False, *arguments)
        run_forward(plan, _channels_first(output), operands, None, scale, window)


def backward(gradients: Sequence[Tensor | None], grad_output: Tensor, *arguments: Any) -> None:
    """Fill the gradients of the input, the offsets and the mask."""
    plan, operands, scale, window = _prepare(True, *arguments)
    views = [None if each is None else _channels_first(each) for each in (*gradients, None)]
    run_backward(plan, Operands(*views), _channels_first(grad_output), operands, scale, window)
