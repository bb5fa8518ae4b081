"""The public involution function."""

from typing import Any

from torch import Tensor

from adaconv.ops.involution import reference
from adaconv.runtime import checks
from adaconv.runtime.checks import Size
from adaconv.runtime.operator import Operator
from adaconv.runtime.tensors import autocast_dtype, cast, empty_maps


def involution2d(
    input: Tensor, kernel: Tensor, stride: Size = 1, padding: Size = 0, dilation: Size = 1
) -> Tensor:
    """Filter each position with its own kernel, shared by a group of channels.

    Args:
        input: `(N, C, H, W)`, taken as 0 outside the image.
        kernel: `(N, G, Kh, Kw, Ho, Wo)`, with any strides. Group `g` filters the `g`-th block of
            `C / G` channels. `Ho` and `Wo` are those of `conv2d`.
        stride, padding, dilation: as for `conv2d`.

    Returns:
        `(N, C, Ho, Wo)`, in `input`'s layout.
    """
    checks.check_input(input)
    checks.check_tensor("kernel", kernel, ("N", "G", "Kh", "Kw", "Ho", "Wo"), input)
    checks.check_precision("kernel", kernel, input)
    stride, dilation = checks.pair("stride", stride), checks.pair("dilation", dilation)
    padding = checks.pair("padding", padding, minimum=0)
    batch, channels, height, width = input.shape
    _, groups, kernel_h, kernel_w, _, _ = kernel.shape
    if groups == 0 or channels % groups:
        raise ValueError(f"kernel's groups must divide input's {channels} channels; got {groups}")
    size = checks.output_size((height, width), (kernel_h, kernel_w), stride, padding, dilation)
    expected = (batch, groups, kernel_h, kernel_w, *size)
    checks.check_shape("kernel", kernel, expected, "one kernel for each output position")
    return _operator(cast(input, autocast_dtype(input)), kernel, stride, padding, dilation)


def _allocate(input: Tensor, kernel: Tensor, *_: Any) -> Tensor:
    return empty_maps(input, (input.shape[0], input.shape[1], kernel.shape[4], kernel.shape[5]))


def _validate(input: Tensor, kernel: Tensor, *_: Any) -> None:
    checks.check_map_size("input", input.shape[2], input.shape[3])
    checks.check_map_size("kernel", kernel.shape[4], kernel.shape[5])


_operator = Operator(
    "involution2d",
    package="adaconv.ops.involution",
    tensors=["Tensor input", "Tensor kernel"],
    options=["int[] stride", "int[] padding", "int[] dilation"],
    reference=reference.involution2d,
    allocate=_allocate,
    multiply_adds=lambda input, kernel, *_: kernel[2] * kernel[3],
    validate=_validate,
)
