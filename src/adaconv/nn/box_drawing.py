"""A picture of a box layer's rectangles."""

from colorsys import hsv_to_rgb

import numpy as np

from adaconv.runtime.checks import Pair

_AXIS_GREY = 70
_GOLDEN_TURN = 0.618034


def draw_boxes(
    boxes: np.ndarray, reach: Pair, resolution: Pair, weights: np.ndarray | None
) -> np.ndarray:
    """Outline `(C, F, 4)` boxes on a canvas that spans `-reach` to `reach` along each axis."""
    channels, filters, _ = boxes.shape
    weights = np.ones(channels * filters) if weights is None else np.ravel(weights)
    if weights.size != channels * filters:
        raise ValueError(
            f"weights needs {channels} x {filters} values, one per box drawn; got {weights.size}"
        )
    canvas = np.zeros((*resolution, 3), np.uint8)
    canvas[resolution[0] // 2] = canvas[:, resolution[1] // 2] = _AXIS_GREY

    sides = np.repeat(resolution, 2)
    edges = boxes.reshape(-1, 4) + np.array([0, 1, 0, 1])
    corners = np.clip((edges / np.repeat(reach, 2) + 1) / 2 * sides, 0, sides - 1).astype(int)
    for index in np.argsort(weights, kind="stable"):
        hue = (index if channels == 1 else index // filters) * _GOLDEN_TURN % 1
        colour = hsv_to_rgb(hue, 0.8, 255 * np.clip(weights[index], 0.01, 1))
        top, bottom, left, right = corners[index]
        canvas[[top, bottom], left : right + 1] = canvas[top : bottom + 1, [left, right]] = colour
    return canvas
