"""Predictions drawn over their images."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

_COLOURS = np.concatenate(
    [colormaps[name](np.arange(count))[:, :3] for name, count in [("tab10", 10), ("Set3", 12)]]
    + [colormaps["tab20b"](np.arange(20))[:, :3]]
)
_CAPTION: dict[str, Any] = {"color": "white", "parse_math": False, "va": "top", "clip_on": True}


def colours(labels: Any) -> np.ndarray:
    """RGB from 0 to 1 for each label."""
    return _COLOURS[np.asarray(labels) % len(_COLOURS)]


def overlay_label(image: Tensor, label: str, score: float) -> Figure:
    figure, axes = _canvas(image, least_side=320)
    axes.text(0, 0, f"{label} {score:.2f}", fontsize=14, backgroundcolor="black", **_CAPTION)
    return figure


def overlay_mask(image: Tensor, mask: np.ndarray, classes: Sequence[str]) -> Figure:
    """Colour each class of `mask`. Values past the last class stay clear."""
    figure, axes = _canvas(image)
    axes.imshow(np.dstack([colours(mask), 0.55 * (mask < len(classes))]), interpolation="nearest")
    present = [label for label in np.unique(mask) if label < len(classes)]
    legend = axes.legend(
        [Patch(color=tuple(colours(label))) for label in present],
        [classes[label] for label in present],
        loc="upper right",
        fontsize=7,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def overlay_boxes(image: Tensor, objects: Sequence[dict], classes: Sequence[str]) -> Figure:
    figure, axes = _canvas(image)
    for found in reversed(objects):
        (x1, y1, x2, y2), colour = found["box"], tuple(colours(classes.index(found["label"])))
        axes.add_patch(Rectangle((x1, y1), x2 - x1, y2 - y1, fill=False, color=colour, lw=1.5))
        caption, ground = f"{found['label']} {found['score']:.2f}", {"color": colour, "pad": 1}
        axes.text(x1, y1, caption, fontsize=7, bbox=ground, **_CAPTION)
    return figure


def _canvas(image: Tensor, least_side: int = 640) -> tuple[Figure, Axes]:
    height, width = image.shape[1:]
    inches = min(max(height, width, least_side), 1600) / max(height, width) / 100
    figure = Figure(figsize=(width * inches, height * inches), dpi=100)
    axes = figure.add_axes((0, 0, 1, 1))
    axes.imshow(image[:3].byte().permute(1, 2, 0).numpy())
    axes.autoscale(False)
    axes.set_axis_off()
    return figure, axes
