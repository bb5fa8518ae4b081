"""The picture that each paper draws of its layer."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from matplotlib import colormaps
from matplotlib.figure import Figure, FigureBase
from matplotlib.patches import Rectangle
from torch import Tensor

from adaconv import nn
from adaconv.plots import deformable
from adaconv.plots.trace import POINTS, Call, Point, Trace, evaluating


def plot_model(
    model: torch.nn.Module,
    input: Tensor,
    image: Tensor | None = None,
    points: Sequence[Point] = POINTS,
) -> dict[str, Figure]:
    """Run `model` once, and return a figure for each kind of adaptive layer that it calls.

    Args:
        input: one preprocessed image, `(C, H, W)`.
        image: the same view in its true colours, to draw on.
        points: the units whose samples are traced, as `(x, y)` fractions of the image.

    Returns:
        Those that apply of "boxes", "involution_kernels", "sampling_points", "roi_bins" and
        "shape_responses".
    """
    trace = Trace(model, input, image, points)
    trace.calls = [call for call in trace.calls if not _is_rigid(call)]
    figures = {}
    for name, kinds, draw in (
        ("boxes", (nn.BoxConv2d,), draw_boxes),
        ("involution_kernels", (nn.Involution2d,), draw_involution_kernels),
        ("sampling_points", deformable.CONVOLUTIONS, deformable.draw_sampling_points),
        ("roi_bins", deformable.POOLS, deformable.draw_roi_bins),
        ("shape_responses", (nn.ShapeConv2d,), draw_shape_responses),
    ):
        if trace.of(*kinds):
            figure = figures[name] = Figure(layout="constrained")
            with evaluating(model):
                draw(trace, figure)
            rows, columns = figure.axes[0].get_subplotspec().get_geometry()[:2]  # type: ignore[union-attr]
            aspect = min(max(trace.size[0] / trace.size[1], 0.4), 1.5)
            figure.set_size_inches(12, rows * (12 / max(columns, 3) * aspect + 0.3) + 0.4)
    return figures


def draw_boxes(trace: Trace, figure: FigureBase) -> None:
    figure.suptitle("Learned boxes, in cells; darker is more important")
    calls = _spread(trace.of(nn.BoxConv2d), 8)
    grid = figure.add_gridspec(-(-len(calls) // 4), min(len(calls), 4))
    for index, call in enumerate(calls):
        axes = figure.add_subplot(grid[index])
        boxes, importance = call.layer.boxes().flatten(0, 1), box_importance(trace, call)
        chosen = importance.argsort()[-24:]
        for rank, (top, bottom, left, right) in enumerate(boxes[chosen].tolist(), start=1):
            colour = colormaps["Blues"](0.15 + 0.85 * (rank / len(chosen)) ** 2)
            sides = right - left + 1, bottom - top + 1
            axes.add_patch(Rectangle((left - 0.5, top - 0.5), *sides, fill=False, edgecolor=colour))
        axes.plot(0, 0, "r+")
        axes.set_aspect("equal")
        axes.invert_yaxis()
        axes.set_title(call.name, fontsize=9, parse_math=False)


def box_importance(trace: Trace, call: Call) -> Tensor:
    """The largest magnitude of the weights that the next layer gives each box's channel."""
    count = call.layer.in_planes * call.layer.num_filters
    later = trace.calls[trace.calls.index(call) + 1 :]
    layer = next((c.layer for c in later if getattr(c.layer, "weight", None) is not None), None)
    if isinstance(layer, torch.nn.Conv2d) and layer.weight.shape[1] == count:
        return layer.weight.abs().amax((0, 2, 3))
    if layer is not None and layer.weight.shape == (count,):
        return layer.weight.abs()
    return torch.ones(count)


def draw_involution_kernels(trace: Trace, figure: FigureBase) -> None:
    figure.suptitle("Involution kernels, and each group's sum over taps")
    calls = trace.of(nn.Involution2d)
    calls = _spread([call for call in calls if min(call.input.shape[2:]) >= 8] or calls[:1], 3)
    groups = min(max(call.layer.groups for call in calls), 4)
    for row, call in zip(
        figure.subplots(len(calls), groups + 2, squeeze=False), calls, strict=True
    ):
        kernels = call.layer.generate_kernel(call.input)[0]
        trace.show(row[0], title=call.name)
        for group, axes in enumerate(row[1:-1]):
            axes.set_axis_off()
            if group < len(kernels):
                trace.show(axes, kernels[group].sum((0, 1)), f"group {group}", cmap="magma")
        step = -(-max(kernels.shape[3:]) // 6)
        tiles = kernels[0, :, :, step // 2 :: step, step // 2 :: step].permute(2, 3, 0, 1)
        limit = tiles.abs().quantile(0.99).item()
        mosaic = (
            F.pad(tiles, (0, 1, 0, 1), value=torch.nan).transpose(1, 2).flatten(2).flatten(0, 1)
        )
        title = "group 0's kernels"
        trace.show(row[-1], mosaic, title, cmap="coolwarm", vmin=-limit, vmax=limit)


def draw_shape_responses(trace: Trace, figure: FigureBase) -> None:
    figure.suptitle("ShapeConv: the strength of the response to a patch's mean and to its shape")
    calls = trace.of(nn.ShapeConv2d)[:2]
    for row, call in zip(figure.subplots(len(calls), 4, squeeze=False), calls, strict=True):
        layer, weight = call.layer, call.layer.effective_weight()
        base = (layer.Base * layer.weight.mean((2, 3), keepdim=True)).expand_as(weight)
        trace.show(row[0], title=call.name)
        trace.show(row[1], call.input[0, -1], "last input channel", cmap="viridis")
        for axes, name, part in ((row[2], "base", base), (row[3], "shape", weight - base)):
            strength = layer._conv_forward(call.input, part, None)[0].norm(dim=0)
            trace.show(axes, strength, name, cmap="magma", vmax=strength.quantile(0.98).item())


def _is_rigid(call: Call) -> bool:
    if isinstance(call.layer, deformable.POOLS):
        return not hasattr(call.layer, "predict") and call.arguments.get("offset") is None
    return isinstance(call.layer, nn.ShapeConv2d) and call.layer.Shape is None


def _spread(calls: list[Call], most: int) -> list[Call]:
    """At most `most` calls, evenly spaced from the first to the last."""
    picks = torch.linspace(0, len(calls) - 1, min(most, len(calls))).round()
    return [calls[int(index)] for index in picks]
