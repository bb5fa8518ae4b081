"""The public function of the DCNv3 and DCNv4 core."""

from typing import Any

from torch import Tensor

from adaconv.ops.deform_aggregate import reference
from adaconv.runtime import checks
from adaconv.runtime.checks import Size
from adaconv.runtime.operator import Operator


def deform_aggregate2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: Size,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    groups: int = 1,
    offset_scale: float = 1.0,
) -> Tensor:
    """Sum `K = Kh * Kw` displaced samples for each position and group of channels.

    Args:
        input: `(N, H, W, C)`, sampled bilinearly and taken as 0 outside the image.
        offset: `(N, Ho, Wo, groups * K * 2)`: for each group and each tap in **column-major**
            order, **`dx` then `dy`**. Both orders are the opposite of `deform_conv2d`'s.
        mask: `(N, Ho, Wo, groups * K)`, the weight of each sample. No softmax is applied.
        kernel_size, stride, padding, dilation: as for `conv2d`.
        groups: the number of channel blocks that have their own offsets and mask.
        offset_scale: stretches the offsets, and the regular grid about its centre.

    Returns:
        `(N, Ho, Wo, C)`, in `input`'s dtype.
    """
    checks.check_input(input, "NHWC")
    checks.check_tensor("offset", offset, ("N", "Ho", "Wo", "groups*K*2"), input)
    checks.check_tensor("mask", mask, ("N", "Ho", "Wo", "groups*K"), input)
    kernel_size, stride = checks.pair("kernel_size", kernel_size), checks.pair("stride", stride)
    padding, dilation = checks.pair("padding", padding, 0), checks.pair("dilation", dilation)
    batch, height, width, channels = input.shape
    if channels % checks.integer("groups", groups):
        raise ValueError(f"groups must divide input's {channels} channels; got {groups}")
    size = checks.output_size((height, width), kernel_size, stride, padding, dilation)
    samples = groups * kernel_size[0] * kernel_size[1]
    checks.check_shape("offset", offset, (batch, *size, 2 * samples), "a pair per group and tap")
    checks.check_shape("mask", mask, (batch, *size, samples), "a value per group and tap")
    scale = float(offset_scale)
    return _operator(input, offset, mask, kernel_size, stride, padding, dilation, scale)


def _allocate(input: Tensor, offset: Tensor, *_: Any) -> Tensor:
    return input.new_empty((*offset.shape[:3], input.shape[3]))


def _validate(input: Tensor, offset: Tensor, *_: Any) -> None:
    checks.check_map_size("input", input.shape[1], input.shape[2])
    checks.check_map_size("offset", offset.shape[1], offset.shape[2])


_operator = Operator(
    "deform_aggregate2d",
    package="adaconv.ops.deform_aggregate",
    tensors=["Tensor input", "Tensor offset", "Tensor mask"],
    options=[
        "int[] kernel_size",
        "int[] stride",
        "int[] padding",
        "int[] dilation",
        "float offset_scale",
    ],
    reference=reference.deform_aggregate2d,
    allocate=_allocate,
    multiply_adds=lambda input, offset, mask, kernel_size, *_: 4 * kernel_size[0] * kernel_size[1],
    validate=_validate,
)
