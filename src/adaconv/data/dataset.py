"""Samples as tensors, read from disk one at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision import tv_tensors
from torchvision.ops import clip_boxes_to_image

from adaconv.data.catalog import Catalog, Sample
from adaconv.data.files import DataError, read_depth, read_image, read_mask

IGNORED = -1
"""The label of a pixel that is neither learned nor scored."""
_UNKNOWN = -2


def read_input(sample: Sample) -> tv_tensors.Image:
    """RGB, then the sample's HHA and depth channels, with their stored values."""
    image = read_image(sample.image)
    for kind, path in sample.geometry.items():
        extra = read_depth(path) if kind == "depth" else read_image(path)
        _check_size(path, extra.shape[1:], sample, image)
        image = torch.cat([image, extra])
    return tv_tensors.Image(image)


class LabelledImages(torch.utils.data.Dataset):
    """Pairs of an input and its target: a label, a mask, or torchvision's dictionary of boxes.

    Args:
        labels: the model's output for each class name. Going by name makes a data set that lists
            its classes in another order, or lacks some, score correctly.
    """

    def __init__(
        self,
        catalog: Catalog,
        samples: Sequence[Sample],
        labels: dict[str, int],
        transform: Callable[[Any, Any], tuple[Any, Any]] | None = None,
    ) -> None:
        self.samples, self.labels, self.transform = samples, labels, transform
        self.borders, self.mask_values = catalog.borders, catalog.mask_values
        # One entry past the largest value stands for everything out of range.
        self.mask_labels = torch.full((max(self.mask_values, default=0) + 2,), _UNKNOWN)
        for value, name in self.mask_values.items():
            self.mask_labels[value] = IGNORED if name is None else labels.get(name, _UNKNOWN)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        sample = self.samples[index]
        image: Tensor = read_input(sample)
        target: Any
        if sample.mask is not None:
            image, target = self._with_mask(sample, image)
        elif sample.boxes is not None:
            target = self._boxes(sample, image)
        else:
            target = self._label(str(sample.label), sample.image)
        return self.transform(image, target) if self.transform else (image, target)

    def _label(self, name: str, source: object) -> int:
        if name not in self.labels:
            known = ", ".join(list(self.labels)[:20]) + (", ..." if len(self.labels) > 20 else "")
            raise DataError(f"{source}: class {name!r} is not one of the model's ({known})")
        return self.labels[name]

    def _with_mask(self, sample: Sample, image: Tensor) -> tuple[Tensor, Tensor]:
        assert sample.mask is not None
        values = read_mask(sample.mask)
        _check_size(sample.mask, values.shape, sample, image)
        mask = self.mask_labels[values.clamp(-1, len(self.mask_labels) - 1)]
        if (mask == _UNKNOWN).any():
            value = int(values[mask == _UNKNOWN][0])
            if name := self.mask_values.get(value):
                self._label(name, sample.mask)
            classes = [value for value, name in self.mask_values.items() if name]
            raise DataError(
                f"{sample.mask}: label {value} is out of range; "
                f"the classes run from {min(classes)} to {max(classes)}"
            )
        rows, columns = self.borders.get((len(mask), mask.shape[1]), (slice(None), slice(None)))
        return tv_tensors.Image(image[:, rows, columns]), tv_tensors.Mask(mask[rows, columns])

    def _boxes(self, sample: Sample, image: Tensor) -> dict[str, Tensor]:
        boxes, size = sample.boxes or (), (image.shape[1], image.shape[2])
        _check_size(sample.annotation, sample.stated_size or size, sample, image)
        for box in boxes:
            x1, y1, x2, y2 = box.corners
            if not (x1 <= x2 and y1 <= y2 and x1 <= size[1] and y1 <= size[0] and min(x2, y2) >= 0):
                raise DataError(
                    f"{sample.annotation}: box {box.corners} is inverted or outside {sample.image}"
                )
        corners = clip_boxes_to_image(torch.tensor([b.corners for b in boxes]).view(-1, 4), size)
        labels = [self._label(box.name, sample.annotation) for box in boxes]
        has_area = (corners[:, 2:] > corners[:, :2]).all(1)
        return {
            "boxes": tv_tensors.BoundingBoxes(corners[has_area], format="XYXY", canvas_size=size),
            "labels": torch.tensor(labels, dtype=torch.long)[has_area],
            "iscrowd": torch.tensor([box.ignored for box in boxes], dtype=torch.long)[has_area],
        }


def _check_size(path: object, size: Sequence[int], sample: Sample, image: Tensor) -> None:
    if tuple(size) != image.shape[1:]:
        raise DataError(
            f"size mismatch: {path} is for {size[1]}x{size[0]} pixels, "
            f"but {sample.image} has {image.shape[2]}x{image.shape[1]}"
        )
