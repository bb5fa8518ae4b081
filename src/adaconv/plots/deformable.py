"""Where deformable layers look."""

import torch
from matplotlib.figure import FigureBase
from matplotlib.patches import Rectangle
from torch import Tensor
from torchvision.ops import box_iou

from adaconv import nn
from adaconv.plots.trace import Call, Trace

CONVOLUTIONS = (nn.DeformConv2d, nn.DeformConv2dPack, nn.ModulatedDeformConv2dPack)
POOLS = (nn.DeformRoIPool, nn.DeformPSRoIPool)


def trace_samples(trace: Trace, point: tuple[float, float], deformed: bool = True) -> list[Tensor]:
    """Follow one unit down the last three deformable convolutions, by their first offset group.

    Returns the unit's own position and then each layer's samples, as `(y, x)` image pixels.
    """
    levels: list[Tensor] = []
    positions = torch.tensor([[point[1] * trace.size[0], point[0] * trace.size[1]]])
    for call in reversed(trace.of(*CONVOLUTIONS)[-3:]):
        layer, offset = call.layer, _offset(call)[0]
        stride, padding = torch.tensor(layer.stride), torch.tensor(layer.padding)
        scale = trace.stride(call.input)
        cells = (positions / scale / stride).round().long()
        cells = cells.clamp(min=0).minimum(torch.tensor(offset.shape[1:]) - 1)
        levels = levels or [cells * stride * scale]
        taps = torch.cartesian_prod(*map(torch.arange, layer.kernel_size))
        samples = (cells * stride - padding)[:, None] + taps * torch.tensor(layer.dilation)
        shifts = offset[: 2 * len(taps), cells[:, 0], cells[:, 1]].T.unflatten(1, (-1, 2))
        positions = (samples + shifts * deformed).flatten(0, 1) * scale
        levels.append(positions)
    return levels


def draw_sampling_points(trace: Trace, figure: FigureBase) -> None:
    layers = len(trace.of(*CONVOLUTIONS)[-3:])
    figure.suptitle(f"A unit's samples through {layers} layers (red), and if rigid (blue)")
    panels = figure.subplots(1, len(trace.points), squeeze=False)[0]
    for axes, point in zip(panels, trace.points, strict=True):
        trace.show(axes)
        axes.autoscale(False)
        unit, *_, samples = trace_samples(trace, point)
        rigid = trace_samples(trace, point, deformed=False)[-1]
        axes.scatter(rigid[:, 1], rigid[:, 0], 12, "deepskyblue", linewidths=0)
        axes.scatter(samples[:, 1], samples[:, 0], 9, "red", linewidths=0)
        axes.scatter(unit[:, 1], unit[:, 0], 50, "lime", edgecolors="black")


def draw_roi_bins(trace: Trace, figure: FigureBase) -> None:
    figure.suptitle("Regions of interest (yellow) and their shifted bins (red)")
    call = trace.of(*POOLS)[0]
    layer, rois, offsets = call.layer, call.arguments["rois"][:, 1:].cpu(), _offset(call)
    gamma = layer.gamma if isinstance(layer, nn.DeformRoIPool) else layer.trans_std
    chosen = _telling_rois(trace, rois)
    panels = figure.subplots(1, max(len(chosen), 1), squeeze=False)[0]
    for axes in panels:
        trace.show(axes)
        axes.autoscale(False)
    for axes, (index, label) in zip(panels, chosen, strict=False):
        corner, sides = rois[index, :2], rois[index, 2:] - rois[index, :2]
        per_class = offsets[index].unflatten(0, (-1, 2))
        shifts = per_class[min(label, len(per_class) - 1)].permute(2, 1, 0).flatten(0, 1)
        rows, columns = offsets.shape[2:]
        bin_sides = sides / torch.tensor([columns, rows])
        cells = torch.cartesian_prod(torch.arange(columns), torch.arange(rows))
        for origin in corner + cells * bin_sides + gamma * sides * shifts:
            axes.add_patch(_outline(origin, bin_sides, "red", 0.6))
        axes.add_patch(_outline(corner, sides, "yellow", 1.5))


def _telling_rois(trace: Trace, rois: Tensor) -> list[tuple[int, int]]:
    """The index and label of up to three RoIs: for a detector, those of its surest finds."""
    found = trace.output[0] if isinstance(trace.output, list) else None
    if not isinstance(found, dict) or not len(found["boxes"]):
        return [(index, 0) for index in range(min(len(rois), 3))]
    # A detector reports boxes at the size of its input, before its own resizing.
    boxes = found["boxes"][:3].cpu() * trace.size[0] / trace.calls[-1].input.shape[-2]
    return list(
        zip(box_iou(boxes, rois).argmax(1).tolist(), found["labels"].tolist(), strict=False)
    )


def _offset(call: Call) -> Tensor:
    if hasattr(call.layer, "predict"):
        return call.layer.predict(**call.arguments)[0].float().cpu()
    return call.arguments["offset"].float().cpu()


def _outline(corner: Tensor, sides: Tensor, colour: str, width: float) -> Rectangle:
    (x, y), (across, down) = corner.tolist(), sides.tolist()
    return Rectangle((x, y), across, down, fill=False, edgecolor=colour, linewidth=width)
