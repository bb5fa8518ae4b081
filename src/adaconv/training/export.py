"""A checkpoint as a fused ONNX model."""

import json
import logging
import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Any

import onnxruntime
import torch
from torch import Tensor, nn

from adaconv.conversion import fuse
from adaconv.training.card import load
from adaconv.training.run import replacing

TOLERANCE = 1e-3
"""Of an output's largest magnitude."""


class _OneImage(nn.Module):
    """A detector with tensors for its lists and dictionaries."""

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector
        # The best boxes whatever their scores, so that even noise gives the check some to compare.
        detector.roi_heads.score_thresh = 0

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        found = self.detector([images[0]])[0]
        return found["boxes"], found["labels"], found["scores"]


@torch.no_grad()
def export(
    checkpoint: str | Path,
    out: str | Path | None = None,
    *,
    model_name: str | None = None,
    shape: tuple[int, int] | None = None,
) -> tuple[Path, float]:
    """Write the model if ONNX Runtime agrees with PyTorch; return its path and the difference.

    The input is preprocessed images. The metadata entry "card" holds that preprocessing and the
    class names, as JSON.

    Args:
        shape: the height and width of a detector's one image; by default, those of its training
            images. The other models take any batch and size.
    """
    path = Path(out) if out else Path(checkpoint).with_suffix(".onnx")
    if path.suffix.lower() != ".onnx":
        raise ValueError(f"the exported model's name must end in .onnx; got {path}")
    model, card = load(Path(checkpoint), model_name)
    height, width = card.preprocessing.frame(torch.zeros(1, *(shape or card.shape))).shape[1:]
    channels = len(card.preprocessing.mean)
    options: dict[str, Any]
    if card.task == "detection":
        model = _OneImage(model).eval()
        options = {"output_names": ["boxes", "labels", "scores"]}
        shapes = [(1, channels, height, width)]
    else:
        axes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
        options = {"output_names": ["logits"], "dynamic_shapes": [axes]}
        # An export fixes any size that is 1 in its example, as the last maps of a small one are.
        shapes = [(2, channels, max(height, 65), max(width, 65)), (1, channels, height, width)]
    generator = torch.Generator().manual_seed(0)
    trials = [torch.rand(shape, generator=generator) for shape in shapes]

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            fuse(model), (trials[0],), input_names=["images"], verbose=False, **options
        )
    program.model.metadata_props["card"] = json.dumps(asdict(card))
    content = program.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    differences = []
    for images in trials:
        found = [torch.from_numpy(array) for array in session.run(None, {"images": images.numpy()})]
        compare = _box_difference if card.task == "detection" else _difference
        differences.append(compare(model(images), *found))
    difference = torch.stack(differences).max().item()
    if not difference <= TOLERANCE:
        raise ValueError(f"ONNX Runtime differs from PyTorch by {difference:.1e}: nothing written")
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        scratch.write_bytes(content)
    return path, difference


def _difference(expected: Tensor, found: Tensor) -> Tensor:
    return (found - expected).abs().max() / expected.abs().max().clamp(min=1e-6)


def _box_difference(expected: tuple[Tensor, ...], *found: Tensor) -> Tensor:
    """Rounding can swap near ties, in the order and in the choice of boxes.

    So each box is compared with its closest match, and the worst tenth is left out.
    """
    if not len(expected[0]) or not len(found[0]):
        return torch.tensor(torch.inf)
    scale = torch.column_stack(expected).abs().amax(0)
    ours, theirs = (torch.column_stack(columns) / scale for columns in (expected, found))
    return torch.cdist(ours, theirs, torch.inf).amin(1).quantile(0.9)
