"""The box convolution layer."""

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from adaconv.nn.base import Device, FullPrecisionLayer, check_channels
from adaconv.nn.box_drawing import draw_boxes
from adaconv.ops.box.function import box_conv2d
from adaconv.runtime import checks
from adaconv.runtime.eager import is_plain_eager
from adaconv.runtime.tensors import cast, compute_dtype

_EDGES = ("x_min", "x_max", "y_min", "y_max")
_SCALE_KEY = "pixels_per_unit"

# The least `max - min`, by `exact`: a side is then just over one pixel, or two before rounding.
_LEAST_GAP = {True: 0.00110004673, False: 1.00109992752}


class BoxConv2d(FullPrecisionLayer):
    """Averages each channel over `num_filters` rectangles whose edges are learned.

    Maps `(N, C, H, W)` to `(N, C * num_filters, ceil(H / stride_h), ceil(W / stride_w))`.
    The parameters `x_min`, `x_max` (rows), `y_min` and `y_max` (columns) are `(C, num_filters)`,
    hold pixels divided by `scale`, and stay in float32 when the layer is cast to a half type.

    Args:
        in_planes: `C`.
        num_filters: boxes per channel.
        max_input_h, max_input_w: how far an edge may reach. Inputs may have any size.
        reparametrization_factor: `scale` is this times `max_input_h` and `max_input_w`.
            An Adam step moves an edge by about `lr * scale` pixels.
        stride_h, stride_w: the steps between output positions.
        normalize: divide each sum by the box's area.
        exact: if False, shrink each box to whole pixels.
    """

    settings = (
        "in_planes",
        "num_filters",
        "max_input_h",
        "max_input_w",
        "reparametrization_factor",
        "stride_h",
        "stride_w",
        "normalize",
        "exact",
    )

    def __init__(
        self,
        in_planes: int,
        num_filters: int,
        max_input_h: int,
        max_input_w: int,
        reparametrization_factor: float = 8,
        stride_h: int = 1,
        stride_w: int = 1,
        normalize: bool = True,
        *,
        exact: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 0 < reparametrization_factor < inf:
            raise ValueError(
                f"reparametrization_factor must be positive; got {reparametrization_factor}"
            )
        self.in_planes = checks.integer("in_planes", in_planes)
        self.num_filters = checks.integer("num_filters", num_filters)
        self.max_input_h = checks.integer("max_input_h", max_input_h, maximum=checks.MAX_PIXELS)
        self.max_input_w = checks.integer("max_input_w", max_input_w, maximum=checks.MAX_PIXELS)
        self.reparametrization_factor = float(reparametrization_factor)
        self.stride_h = checks.integer("stride_h", stride_h)
        self.stride_w = checks.integer("stride_w", stride_w)
        self.normalize = normalize
        self.exact = exact
        edge = torch.empty(in_planes, num_filters, device=device, dtype=dtype)
        self.x_min, self.x_max, self.y_min, self.y_max = (
            nn.Parameter(torch.empty_like(edge, dtype=compute_dtype(edge))) for _ in _EDGES
        )
        self.reset_parameters()

    @property
    def scale(self) -> tuple[float, float]:
        """Pixels per stored unit, along rows and along columns."""
        factor = self.reparametrization_factor
        return self.max_input_h * factor, self.max_input_w * factor

    def _edges(self) -> list[tuple[Tensor, float]]:
        rows, columns = self.scale
        return [
            (self.x_min, rows),
            (self.x_max, rows),
            (self.y_min, columns),
            (self.y_max, columns),
        ]

    def _pixels(self) -> Tensor:
        edges = [cast(edge, compute_dtype(edge)) * scale for edge, scale in self._edges()]
        return torch.stack(edges, -1)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        axes = (
            (self.x_min, self.x_max, self.max_input_h),
            (self.y_min, self.y_max, self.max_input_w),
        )
        for (low, high, size), scale in zip(axes, self.scale, strict=True):
            reach, least = size / 2.4 - 1, 1.0
            if reach <= least:
                reach, least = (size - 1) / 3, (size - 1) / 6
            centre = torch.empty_like(low).uniform_(least - reach, reach - least)
            half = least + torch.rand_like(low) * (reach - least - centre.abs())
            low.copy_((centre - half) * (1.5 / scale))
            high.copy_((centre + half) * (1.5 / scale))
        self.clip_boxes()

    def boxes(self) -> Tensor:
        """Return the valid boxes in use: `(C, num_filters, 4)` in pixels.

        Edges are clipped to the layer's reach and thin or inverted boxes are widened, with no
        write to the parameters. Those get the clipped box's gradient, so none is ever stuck.
        """
        pixels = self._pixels()
        fixed = pixels.detach()
        if fixed.is_cpu and is_plain_eager([fixed]) and self._are_valid(fixed.numpy()):
            return pixels
        return self._clip(fixed) + (pixels - fixed)

    def _are_valid(self, pixels: np.ndarray) -> bool:
        """A quick test, as clipping takes several times as long as a small convolution."""
        pairs = pixels.reshape(-1, 2, 2)
        reach = np.array([[self.max_input_h], [self.max_input_w]])
        gaps = pairs[..., 1] - pairs[..., 0]
        return (abs(pairs) < reach - 1).all() and gaps.min() > _LEAST_GAP[bool(self.exact)]

    @torch.no_grad()
    def clip_boxes(self) -> None:
        """Write `boxes()` into the parameters. A second call changes nothing.

        Called after each optimiser step, this is the paper's projected gradient descent.
        """
        pixels = self._pixels()
        clipped = self._clip(pixels)
        for index, (edge, scale) in enumerate(self._edges()):
            moved = clipped[..., index] != pixels[..., index]
            edge.copy_(torch.where(moved, clipped[..., index] / scale, edge))

    def _clip(self, pixels: Tensor) -> Tensor:
        gap = _LEAST_GAP[bool(self.exact)]
        pairs = pixels.unflatten(-1, (2, 2))
        rows, columns = pairs.unbind(-2)
        rows = rows.clamp(-self.max_input_h - 1, self.max_input_h - 1)
        columns = columns.clamp(-self.max_input_w - 1, self.max_input_w - 1)
        low, high = torch.stack((rows, columns), -2).unbind(-1)
        middle = (low + high) / 2
        clipped = torch.stack((low.minimum(middle - gap / 2), high.maximum(middle + gap / 2)), -1)
        # Widening can carry an edge up to half the gap past the limit: leave such a box alone.
        rounding = (middle.abs() + 2) * (4 * torch.finfo(pixels.dtype).eps)
        excess = (pairs[..., 1] - pairs[..., 0] - gap).abs().maximum(low - high + gap / 2)
        return torch.where((excess <= rounding).unsqueeze(-1), pairs, clipped).flatten(-2)

    def get_actual_parameters(self) -> tuple[Tensor, ...]:
        """Return `x_min, x_max, y_min, y_max` in pixels: detached, neither clipped nor rounded."""
        return self._pixels().detach().unbind(-1)

    def draw_boxes(
        self,
        channels: int | Sequence[int] | None = None,
        resolution: tuple[int, int] = (600, 600),
        weights: Tensor | np.ndarray | None = None,
    ) -> np.ndarray:
        """Return a `(rows, columns, 3)` uint8 picture of the boxes, spanning the layer's reach.

        Args:
            channels: which to draw; all by default. Each has a colour; a lone one's boxes do.
            resolution: `(rows, columns)`.
            weights: each box's brightness from 0 to 1, `(drawn channels, num_filters)`.
        """
        boxes = self.boxes().numpy(force=True)
        if channels is not None:
            boxes = boxes[np.atleast_1d(channels)]
        if isinstance(weights, Tensor):
            weights = weights.float().numpy(force=True)
        reach = self.max_input_h, self.max_input_w
        return draw_boxes(boxes, reach, checks.pair("resolution", resolution), weights)

    def forward(self, input: Tensor) -> Tensor:
        check_channels(input, self.in_planes)
        stride = self.stride_h, self.stride_w
        return box_conv2d(input, self.boxes(), stride, self.normalize, self.exact)

    def _save_to_state_dict(self, destination: dict, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + _SCALE_KEY] = self.x_min.new_tensor(self.scale)

    def _load_from_state_dict(self, state_dict: dict, prefix: str, *arguments: Any) -> None:
        """Keep the boxes' size in pixels; a state that names no scale is taken to have ours."""
        saved = state_dict.pop(prefix + _SCALE_KEY, None)
        if saved is not None and not saved.is_meta:
            # Ours is rounded as the saved one was, so that equal scales give a ratio of 1.
            ours = torch.tensor(self.scale, dtype=saved.dtype, device="cpu").tolist()
            for index, name in enumerate(_EDGES):
                ratio = saved[index // 2].item() / ours[index // 2]
                if ratio != 1 and prefix + name in state_dict:
                    state_dict[prefix + name] = state_dict[prefix + name] * ratio
        super()._load_from_state_dict(state_dict, prefix, *arguments)
