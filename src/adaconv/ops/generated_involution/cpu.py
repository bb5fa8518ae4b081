"""Involution with generated kernels on CPUs, on involution's own kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adaconv.ops.involution.cpu import run_pass
from adaconv.ops.involution.cpu_plan import GRAD_INPUT, GRAD_KERNEL, OUTPUT, has_wide_groups
from adaconv.runtime.tensors import empty_maps

# Each task packs the generator's weight, which fewer positions would not repay.
_MIN_POSITIONS = 32


def _run(
    target: int,
    input: Tensor,
    output: Tensor,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel_size: Sequence[int],
    *window: Sequence[int],
) -> None:
    shape = _kernel_shape(features, weight, kernel_size)
    if has_wide_groups(input.shape[1] // shape[1]) and shape[4] * shape[5] >= _MIN_POSITIONS:
        bias = None if bias is None else bias.view(1, -1, 1, 1)
        run_pass(target, input, features, output, shape, window, weight, bias)
    else:
        with torch.autocast("cpu", enabled=False):
            kernels = torch.conv2d(features, weight, bias)
        run_pass(target, input, kernels, output, shape, window)


def _kernel_shape(features: Tensor, weight: Tensor, size: Sequence[int]) -> tuple[int, ...]:
    batch, _, height, width = features.shape
    return batch, weight.shape[0] // (size[0] * size[1]), *size, height, width


def forward(output: Tensor, input: Tensor, *arguments: Any) -> None:
    """Fill `output`."""
    _run(OUTPUT, input, output, *arguments)


def backward(
    gradients: Sequence[Tensor | None], grad_output: Tensor, input: Tensor, *arguments: Any
) -> None:
    """Fill the gradients of the input, the features, the weight and the bias."""
    grad_input, *generator_gradients = gradients
    if grad_input is not None:
        _run(GRAD_INPUT, grad_input, grad_output, *arguments)
    wanted = [each is not None for each in generator_gradients]
    if not any(wanted):
        return
    features, weight, _, kernel_size, *window = arguments
    shape = _kernel_shape(features, weight, kernel_size)
    grad_kernels = empty_maps(features, (shape[0], len(weight), *shape[4:]))
    run_pass(GRAD_KERNEL, input, grad_kernels, grad_output, shape, window)
    pointwise = [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    found = torch.ops.aten.convolution_backward(
        grad_kernels, features, weight, [len(weight)], *pointwise, wanted
    )
    for gradient, values in zip(generator_gradients, found, strict=True):
        if gradient is not None:
            gradient.copy_(values)
