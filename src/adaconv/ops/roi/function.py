"""The public RoI pooling functions, which share one operator."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from adaconv.ops.roi import reference
from adaconv.runtime import checks
from adaconv.runtime.checks import Size
from adaconv.runtime.operator import Operator

MAX_SAMPLES = 1024


def deform_roi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Size,
    spatial_scale: float = 1.0,
    sampling_ratio: int = 0,
    gamma: float = 0.1,
) -> Tensor:
    """Average each RoI's bins, each moved by its own offset: mmcv's signature and values.

    Args:
        input: `(N, C, H, W)`.
        rois: `(R, 5)` holding `batch index, x1, y1, x2, y2` in image pixels. They get no gradient.
        offset: `(R, 2, Ph, Pw)`, **x then y**, in units of `gamma` times the RoI's size.
            None gives torchvision's `roi_align(aligned=True)`.
        output_size: `(Ph, Pw)`.
        spatial_scale: input pixels per image pixel.
        sampling_ratio: samples along each side of a bin; 0 or less takes about one per pixel.
        gamma: scales the offsets.

    Returns:
        `(R, C, Ph, Pw)`, in `input`'s dtype.
    """
    _check_rois(input, rois)
    size = checks.pair("output_size", output_size)
    samples = max(checks.integer("sampling_ratio", sampling_ratio, -1, MAX_SAMPLES), 0)
    if offset is not None:
        checks.check_tensor("offset", offset, ("R", "2", "Ph", "Pw"), input)
        checks.check_shape("offset", offset, (rois.shape[0], 2, *size), "a pair per RoI and bin")
    scale = float(spatial_scale)
    return _operator(input, rois.detach(), offset, size, scale, samples, float(gamma), 0)


def deform_psroi_pool(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    spatial_scale: float,
    output_dim: int,
    group_size: int,
    pooled_size: int,
    part_size: int = 0,
    sample_per_part: int = 1,
    trans_std: float = 0.1,
) -> Tensor:
    """Average each RoI's shifted bins, each from its own score map, as R-FCN does.

    Args:
        input: `(N, output_dim * group_size**2, H, W)`.
        rois: `(R, 5)` holding `batch index, x1, y1, x2, y2`: inclusive corners, rounded to whole
            image pixels. They get no gradient.
        offset: `(R, 2 * M, part_size, part_size)`, **x then y** for each of `M` classes, in units
            of `trans_std` times the RoI's size. `M` divides `output_dim`. None moves no bin.
        spatial_scale: input pixels per image pixel.
        output_dim: output channels.
        group_size: score maps along each side of a RoI.
        pooled_size: bins along each side of a RoI.
        part_size: offsets along each side of a RoI; 0 means `pooled_size`.
        sample_per_part: samples along each side of a bin. Those off the map leave the mean.
        trans_std: scales the offsets.

    Returns:
        `(R, output_dim, pooled_size, pooled_size)`, in `input`'s dtype.
    """
    _check_rois(input, rois)
    output_dim = checks.integer("output_dim", output_dim)
    group_size = checks.integer("group_size", group_size)
    bins = checks.integer("pooled_size", pooled_size)
    parts = checks.integer("part_size", part_size, minimum=0) or bins
    samples = checks.integer("sample_per_part", sample_per_part, maximum=MAX_SAMPLES)
    if input.shape[1] != output_dim * group_size**2:
        raise ValueError(
            f"input needs output_dim * group_size**2 = {output_dim * group_size**2} channels; "
            f"got {input.shape[1]}"
        )
    if offset is not None:
        checks.check_tensor("offset", offset, ("R", "2*M", "part_size", "part_size"), input)
        classes = offset.shape[1] // 2
        if classes == 0 or output_dim % classes:
            raise ValueError(
                f"offset needs 2 * M channels, where M divides output_dim = {output_dim}; "
                f"got {offset.shape[1]}"
            )
        expected = (rois.shape[0], 2 * classes, parts, parts)
        checks.check_shape("offset", offset, expected, "a pair per RoI, class and part")
    options = (bins, bins), float(spatial_scale), samples, float(trans_std), group_size
    return _operator(input, rois.detach(), offset, *options)


def _check_rois(input: Tensor, rois: Tensor) -> None:
    checks.check_input(input)
    checks.check_tensor("rois", rois, ("R", "5"), input)
    checks.check_shape("rois", rois, (rois.shape[0], 5), "rows of batch index, x1, y1, x2, y2")


def _allocate(
    input: Tensor, rois: Tensor, offset: Tensor | None, output_size: Sequence[int], *options: Any
) -> Tensor:
    score_maps = max(options[-1], 1) ** 2
    return input.new_empty((rois.shape[0], input.shape[1] // score_maps, *output_size))


def _check_indices(input: Tensor, rois: Tensor, *_: Any) -> None:
    # A CUDA graph cannot read values back; there the kernels give NaN for a bad index.
    if rois.shape[0] == 0 or (rois.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    indices, images = rois.select(1, 0).tolist(), input.shape[0]
    if wrong := set(indices).difference(range(images)):
        row = next(row for row, index in enumerate(indices) if index in wrong)
        raise ValueError(
            f"rois[{row}] has batch index {indices[row]:g}; "
            f"expected a whole number in [0, {images})"
        )


_operator = Operator(
    "deform_roi_bins",
    package="adaconv.ops.roi",
    tensors=["Tensor input", "Tensor rois", "Tensor? offset"],
    options=[
        "int[] output_size",
        "float spatial_scale",
        "int samples",
        "float offset_scale",
        "int group_size",
    ],
    reference=reference.deform_roi_bins,
    allocate=_allocate,
    # The adaptive count depends on the RoIs' values; it is taken as two a side.
    multiply_adds=lambda input, rois, offset, size, scale, samples, *_: 4 * (samples or 2) ** 2,
    validate=lambda input, *_: checks.check_map_size("input", input.shape[2], input.shape[3]),
    validate_values=_check_indices,
)
