"""From stored pixels to a model's input, with augmentation for training."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import box_area
from torchvision.transforms import v2

GEOMETRY = {3: (), 4: ("depth",), 6: ("hha",), 7: ("hha", "depth")}
"""What follows RGB in an input of so many channels."""


@dataclass(frozen=True)
class Preprocessing:
    """Resize, cut a central `crop`, and normalise the stored values."""

    mean: Sequence[float]
    std: Sequence[float]
    size: int | Sequence[int] | None = None  # The short side, or the height and width.
    crop: int | None = None

    @property
    def geometry(self) -> tuple[str, ...]:
        return GEOMETRY[len(self.mean)]

    def frame(self, image: Tensor) -> Tensor:
        """The part of the image that the model sees, at the size it sees it."""
        if self.size:
            image = v2.functional.resize(image, self.size)
        return v2.functional.center_crop(image, [self.crop]) if self.crop else image

    def normalize(self, image: Tensor) -> Tensor:
        return v2.functional.normalize_image(image.float(), list(self.mean), list(self.std))

    def __call__(self, image: Tensor) -> Tensor:
        return self.normalize(self.frame(image)).as_subclass(Tensor)


@dataclass(frozen=True)
class ForScoring:
    """Preprocess the input. The target stays at the stored size, where it is scored."""

    preprocessing: Preprocessing

    def __call__(self, image: Tensor, target: Any) -> tuple[Tensor, Any]:
        return self.preprocessing(image), target


@dataclass(frozen=True)
class ForTraining:
    """Augment the input and its target together, then normalise."""

    preprocessing: Preprocessing
    steps: list[v2.Transform]

    def __call__(self, image: Tensor, target: Any) -> tuple[Tensor, Any]:
        for step in self.steps:
            image, target = step(tv_tensors.Image(image), target)
        return self.preprocessing.normalize(image.as_subclass(torch.Tensor)), target


class CropAtObject(v2.Transform):
    """A random square around one of an image's boxes, with each of its classes equally likely.

    A box that keeps less than half its area is marked `iscrowd`, and so is not learned.
    """

    def __init__(self, side: int) -> None:
        super().__init__()
        self.side = side

    def forward(self, *sample: Any) -> tuple[Tensor, dict[str, Tensor]]:
        image, target = sample
        boxes, labels = target["boxes"], target["labels"]
        size = torch.tensor([image.shape[2], image.shape[1]])
        crop = size.clamp(max=self.side)
        first, last = torch.zeros(2), size - crop
        if len(labels):
            box = boxes[(1 / labels.bincount()[labels]).multinomial(1).item()]
            first, last = (box[2:] - crop).clamp(first, last), box[:2].clamp(first, last)
        left, top = (first + torch.rand(2) * (last - first)).round().int().tolist()
        window = top, left, *crop.tolist()[::-1]
        cut = v2.functional.crop(boxes, *window)
        crowd = target["iscrowd"] | (2 * box_area(cut) < box_area(boxes))
        return v2.functional.crop(image, *window), target | {"boxes": cut, "iscrowd": crowd}


def longest_side(shape: tuple[int, int], size: int) -> int:
    """The most that a detector lets an image's long side grow to."""
    return max(2 * size, *scaled_shape(shape, size))


def scaled_shape(shape: tuple[int, int], size: int) -> tuple[int, int]:
    """`shape` with its short side resized to `size`."""
    return shape[0] * size // min(shape), shape[1] * size // min(shape)
