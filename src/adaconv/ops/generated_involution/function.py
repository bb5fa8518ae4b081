"""The operator of `Involution2d` on a CPU, where storing kernels costs more than making them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adaconv.ops.generated_involution import reference
from adaconv.runtime import backend, checks
from adaconv.runtime.operator import Operator
from adaconv.runtime.tensors import autocast_dtype, compute_dtype, empty_maps


def can_generate(input: Tensor) -> bool:
    """Whether there is a kernel for `input`. A saved graph may move to a device that has none."""
    saved = torch.compiler.is_exporting() or torch.jit.is_tracing()
    in_numba = input.is_cpu and backend.request.name in ("auto", "numba")
    return in_numba and not saved and autocast_dtype(input) == compute_dtype(input)


def _allocate(input: Tensor, features: Tensor, *_: Any) -> Tensor:
    return empty_maps(input, (input.shape[0], input.shape[1], features.shape[2], features.shape[3]))


def _validate(
    input: Tensor,
    features: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    kernel_size: Sequence[int],
    *window: Sequence[int],
) -> None:
    checks.check_tensor("the generator's features", features, "NCHW", input)
    checks.check_tensor("the generator's weight", weight, "OC11", input)
    batch, channels, height, width = input.shape
    checks.check_map_size("input", height, width)
    values, taps = weight.shape[0], kernel_size[0] * kernel_size[1]
    if values == 0 or values % taps or channels % (values // taps):
        raise ValueError(
            f"the generator needs {taps} outputs for each group, and groups that divide input's "
            f"{channels} channels; got {values}"
        )
    size = checks.output_size((height, width), kernel_size, *window)
    expected = batch, weight.shape[1], *size
    checks.check_shape("the generator's features", features, expected, "one for each position")
    if bias is not None:
        checks.check_tensor("the generator's bias", bias, "O", input)
        checks.check_shape("the generator's bias", bias, (values,), "one value per output")


def _multiply_adds(input: Any, features: Any, weight: Any, bias: Any, size: Any, *_: Any) -> float:
    return size[0] * size[1] + weight[0] * weight[1] / input[1]


generated_involution2d = Operator(
    "generated_involution2d",
    package="adaconv.ops.generated_involution",
    tensors=["Tensor input", "Tensor features", "Tensor weight", "Tensor? bias"],
    options=["int[] kernel_size", "int[] stride", "int[] padding", "int[] dilation"],
    reference=reference.involution2d,
    allocate=_allocate,
    multiply_adds=_multiply_adds,
    validate=_validate,
)
