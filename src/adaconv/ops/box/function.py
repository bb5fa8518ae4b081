"""The public box convolution function."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from adaconv.ops.box import reference
from adaconv.runtime import checks
from adaconv.runtime.checks import Size
from adaconv.runtime.operator import Operator
from adaconv.runtime.tensors import empty_maps


def box_conv2d(
    input: Tensor, boxes: Tensor, stride: Size = 1, normalize: bool = True, exact: bool = True
) -> Tensor:
    """Average each channel over rectangles, at a cost that does not depend on their size.

    Args:
        input: `(N, C, H, W)`, taken as 0 outside the image.
        boxes: `(C, F, 4)` holding `x_min, x_max, y_min, y_max` in pixels from the output position.
            **x is the row axis.** Both ends are included: `(-1, 1, -1, 1)` is a centred 3x3 window.
            A box of no area gives 0, and a box with a NaN edge gives NaN.
        stride: keeps `[::stride_h, ::stride_w]` of the stride-1 output.
        normalize: divide by the whole box's area, even where it leaves the image.
        exact: if False, first shrink each box to whole pixels.

    Returns:
        `(N, C * F, ceil(H / stride_h), ceil(W / stride_w))`, in `input`'s dtype and layout.
        Box `f` of channel `c` gives channel `c * F + f`.
    """
    checks.check_input(input)
    checks.check_tensor("boxes", boxes, ("C", "F", "4"), input)
    expected = (input.shape[1], boxes.shape[1], 4)
    checks.check_shape("boxes", boxes, expected, "four edges for each box of each input channel")
    return _operator(input, boxes, checks.pair("stride", stride), bool(normalize), bool(exact))


def _allocate(input: Tensor, boxes: Tensor, stride: Sequence[int], *_: Any) -> Tensor:
    batch, channels, height, width = input.shape
    size = (height + stride[0] - 1) // stride[0], (width + stride[1] - 1) // stride[1]
    return empty_maps(input, (batch, channels * boxes.shape[1], *size))


_operator = Operator(
    "box_conv2d",
    package="adaconv.ops.box",
    tensors=["Tensor input", "Tensor boxes"],
    options=["int[] stride", "bool normalize", "bool exact"],
    reference=reference.box_conv2d,
    allocate=_allocate,
    # Along each axis: two running sums and two fractional edges.
    multiply_adds=lambda *_: 8,
    validate=lambda input, *_: checks.check_map_size("input", input.shape[2], input.shape[3]),
)
