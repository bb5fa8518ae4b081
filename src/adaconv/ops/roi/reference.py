"""Both RoI pooling operators in plain PyTorch."""

from collections.abc import Sequence

import torch
from torch import Tensor

# Coordinates are clamped to this: farther than any map reaches, and finite when multiplied.
MAX_COORDINATE = 1e15


def deform_roi_bins(
    input: Tensor,
    rois: Tensor,
    offset: Tensor | None,
    output_size: Sequence[int],
    spatial_scale: float,
    samples: int,
    offset_scale: float,
    group_size: int,
) -> Tensor:
    """Average a grid of edge-clamped samples in each shifted bin.

    `group_size` 0 selects mmcv's RoI-aligned rules, and any other value the original
    position-sensitive ones. Tensors below have the axes `(R, classes, Ph, Pw, ...)`.
    """
    sensitive = group_size > 0
    _, channels, height, width = input.shape
    bin_y = torch.arange(output_size[0], device=input.device).unsqueeze(1)
    bin_x = torch.arange(output_size[1], device=input.device)
    if offset is None:
        offset = input.new_zeros(1, 2, 1, 1)
    part_y = bin_y * offset.shape[2] // output_size[0]
    part_x = bin_x * offset.shape[3] // output_size[1]
    shift = offset_scale * _bounded(offset)[:, :, part_y, part_x]
    corners = _bounded(rois[:, 1:, None, None, None])
    if sensitive:
        corners = corners.sign() * (corners.abs() + 0.5).floor()
    x1, y1, x2, y2 = corners.unbind(1)
    rules = (spatial_scale, samples, sensitive)
    rows, weight_y = _axis(y1, y2, shift[:, 1::2], bin_y, output_size[0], height, *rules)
    columns, weight_x = _axis(x1, x2, shift[:, 0::2], bin_x, output_size[1], width, *rules)

    # One row of `pixels` for each image, class, score map and position.
    side, classes = max(group_size, 1), shift.shape[1] // 2
    pixels = input.unflatten(1, (classes, channels // (classes * side**2), side**2))
    pixels = pixels.movedim(2, -1).flatten(0, -2)
    class_index = torch.arange(classes, device=input.device)[:, None, None]
    plane = rois[:, 0, None, None, None].long() * classes + class_index
    plane = (plane * side + bin_y * side // output_size[0]) * side + bin_x * side // output_size[1]
    rows = (plane.unsqueeze(4) * height + rows) * width

    # A row of samples at a time bounds the memory; a traced count cannot be looped over.
    steps = rows.shape[4] if isinstance(rows.shape[4], int) else 0
    output = input.new_zeros(())
    for some in [slice(step, step + 1) for step in range(steps)] or [slice(None)]:
        values = pixels[rows[..., some, None] + columns.unsqueeze(4)]
        weights = (weight_y[..., some, None] * weight_x.unsqueeze(4)).unsqueeze(6)
        # A sample that does not count must not bring in a NaN pixel.
        values = values.masked_fill((weights == 0) & ~values.isfinite(), 0)
        output = output + (weights * values).sum((4, 5))
    return output.movedim(4, 2).flatten(1, 2)


def _bounded(values: Tensor) -> Tensor:
    values = values.masked_fill(values > MAX_COORDINATE, MAX_COORDINATE)
    return values.masked_fill(values < -MAX_COORDINATE, -MAX_COORDINATE)


def _axis(
    low: Tensor,
    high: Tensor,
    shift: Tensor,
    bin_index: Tensor,
    bins: int,
    size: int,
    scale: float,
    samples: int,
    sensitive: bool,
) -> tuple[Tensor, Tensor]:
    """The pixels that each bin reads along one axis, and their weights."""
    start = low * scale - 0.5
    if sensitive:
        length = (high + 1) * scale - 0.5 - start
        length, phase, margin = length.masked_fill(length < 0.1, 0.1), 0.0, 0.5
    else:
        length, phase, margin = high * scale - 0.5 - start, 0.5, 1.0
    bin_length = (length / bins).unsqueeze(4)
    start = (start + shift * length).unsqueeze(4) + bin_index.unsqueeze(-1) * bin_length
    count = torch.full_like(bin_length, samples) if samples else bin_length.ceil()
    step = bin_length / count.clamp(min=1)
    if samples:
        index = torch.arange(samples, dtype=low.dtype, device=low.device)
    else:
        # Steps exceed half a pixel, so however large the bin, few samples can be on the map.
        most = torch.cat([count.nan_to_num(0).flatten(), count.new_ones(1)]).max()
        most = torch.func.debug_unwrap(most).max()  # Under vmap, the most of any example.
        visited = most.clamp(max=2 * size + 6).long().item()
        torch._check(visited >= 1)
        skipped = ((-margin - start.detach()) / step - 1).floor().nan_to_num(0).clamp(min=0)
        index = skipped.where(count > 1, 0) + torch.arange(visited, device=low.device)
    position = start + (index + phase) * step
    kept = (index < count) & (position >= -margin) & (position <= size - 1 + margin)
    divisor = kept.sum(4, keepdim=True) if sensitive else count
    share = kept.to(low.dtype) / divisor.clamp(min=1)
    share = share.masked_fill(start.isnan(), torch.nan)
    position = position.where(kept & (position >= 0), 0)
    position = position.masked_fill(position >= size - 1, size - 1)
    pixel = position.detach().floor()
    fraction = position - pixel
    pixels = torch.cat([pixel, (pixel + 1).clamp(max=size - 1)], 4).long()
    return pixels, torch.cat([share * (1 - fraction), share * fraction], 4)
