"""The public deformable convolution function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adaconv.ops.deform_conv import reference
from adaconv.runtime import checks
from adaconv.runtime.checks import Size
from adaconv.runtime.operator import Operator
from adaconv.runtime.tensors import autocast_dtype, cast, empty_maps


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    dilation: Size = 1,
    mask: Tensor | None = None,
) -> Tensor:
    """Convolve with each tap moved by its own offset: torchvision's signature and values.

    Args:
        input: `(N, C, H, W)`, sampled bilinearly and taken as 0 outside the image.
        offset: `(N, 2 * G * Kh * Kw, Ho, Wo)` in pixels: for each of `G` offset groups and each tap
            in row-major order, `dy` then `dx`.
        weight: `(O, C / groups, Kh, Kw)`.
        bias: `(O,)`.
        stride, padding, dilation: as for `conv2d`.
        mask: `(N, G * Kh * Kw, Ho, Wo)`, a factor on each sample (v2). No sigmoid is applied.

    Returns:
        `(N, O, Ho, Wo)`, in `input`'s layout.
    """
    checks.check_input(input)
    checks.check_tensor("offset", offset, ("N", "2*G*Kh*Kw", "Ho", "Wo"), input)
    _check_parameters(input, weight, bias)
    stride, dilation = checks.pair("stride", stride), checks.pair("dilation", dilation)
    padding = checks.pair("padding", padding, minimum=0)
    batch, channels, height, width = input.shape
    _, _, kernel_h, kernel_w = weight.shape
    size = checks.output_size((height, width), (kernel_h, kernel_w), stride, padding, dilation)
    taps = kernel_h * kernel_w
    groups = offset.shape[1] // (2 * taps)
    if groups == 0 or offset.shape[1] % (2 * taps) or channels % groups:
        raise ValueError(
            f"offset needs {2 * taps} channels per offset group for a {kernel_h}x{kernel_w} "
            f"kernel, and the groups must divide input's {channels} channels; got {offset.shape[1]}"
        )
    expected = (batch, 2 * groups * taps, *size)
    checks.check_shape("offset", offset, expected, "the batch and size of the output")
    if mask is not None:
        checks.check_tensor("mask", mask, ("N", "G*Kh*Kw", "Ho", "Wo"), input)
        checks.check_shape("mask", mask, (batch, groups * taps, *size), "one value per offset pair")
    input = cast(input, autocast_dtype(input))
    return _operator(input, offset, weight, bias, mask, stride, padding, dilation)


def _check_parameters(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    checks.check_tensor("weight", weight, ("O", "C/groups", "Kh", "Kw"), input)
    checks.check_precision("weight", weight, input)
    channels, (outputs, group_channels, _, _) = input.shape[1], weight.shape
    if group_channels == 0 or channels % group_channels or outputs % (channels // group_channels):
        raise ValueError(
            f"weight must have shape (O, {channels} / groups, Kh, Kw) for input's {channels} "
            f"channels, with groups dividing O; got {tuple(weight.shape)}"
        )
    if bias is not None:
        checks.check_tensor("bias", bias, "O", input)
        checks.check_precision("bias", bias, input)
        checks.check_shape("bias", bias, (outputs,), "one value per output channel")


def _allocate(input: Tensor, offset: Tensor, weight: Tensor, *_: Any) -> Tensor:
    return empty_maps(input, (input.shape[0], weight.shape[0], offset.shape[2], offset.shape[3]))


def _validate(input: Tensor, offset: Tensor, *_: Any) -> None:
    checks.check_map_size("input", input.shape[2], input.shape[3])
    checks.check_map_size("offset", offset.shape[2], offset.shape[3])


def _onnx(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    outputs, group_channels, kernel_h, kernel_w = map(int, weight.shape)
    return torch.onnx.ops.symbolic(
        "DeformConv",
        (input, weight, offset, bias, mask),
        {
            "strides": list(stride),
            "pads": [*padding, *padding],
            "dilations": list(dilation),
            "kernel_shape": [kernel_h, kernel_w],
            "group": int(input.shape[1]) // group_channels,
            "offset_group": int(offset.shape[1]) // (2 * kernel_h * kernel_w),
        },
        dtype=input.dtype,
        shape=(input.shape[0], outputs, *offset.shape[2:]),
    )


_operator = Operator(
    "deform_conv2d",
    package="adaconv.ops.deform_conv",
    tensors=["Tensor input", "Tensor offset", "Tensor weight", "Tensor? bias", "Tensor? mask"],
    options=["int[] stride", "int[] padding", "int[] dilation"],
    reference=reference.deform_conv2d,
    allocate=_allocate,
    multiply_adds=lambda input, offset, weight, *_: weight[1] * weight[2] * weight[3],
    validate=_validate,
    onnx=_onnx,
)
