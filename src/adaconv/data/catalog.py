"""What a data folder holds, whatever its layout. Labels are names, and pixels stay on disk."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from adaconv.data.files import DataError, find_named, read_lines

VALIDATION_NAMES = ("val", "valid", "validation", "test")
SPLIT_NAMES = ("train", *VALIDATION_NAMES)
UNSPLIT = "all"


class Box(NamedTuple):
    name: str
    corners: tuple[float, float, float, float]  # x1, y1, x2, y2
    ignored: bool  # A crowd, or "difficult": neither learned nor scored.


@dataclass(frozen=True, slots=True)
class Sample:
    image: Path
    geometry: dict[str, Path] = field(default_factory=dict)  # By kind: "hha", "depth".
    label: str | None = None
    mask: Path | None = None
    boxes: tuple[Box, ...] | None = None
    annotation: Path | None = None  # Where the boxes came from.
    stated_size: tuple[int, int] | None = None  # Height and width according to the annotation.


@dataclass(frozen=True)
class Catalog:
    root: Path
    classes: list[str]
    splits: dict[str, list[Sample]]
    mask_values: dict[int, str | None] = field(default_factory=dict)  # None is unlabelled.
    borders: dict[tuple[int, int], tuple[slice, slice]] = field(default_factory=dict)
    """For images of a given size, the rows and columns that the benchmark keeps."""

    def split(self, name: str) -> list[Sample]:
        """The samples of "train", "val" or any other split.

        Where there is no validation split, every fifth sample is held out as one.
        """
        present = [split for split, samples in self.splits.items() if samples]
        validation = next((split for split in VALIDATION_NAMES if split in present), None)
        if validation is None and name in ("train", "val"):
            pool = self.splits.get("train") or self.splits.get(UNSPLIT, [])
            samples = [s for i, s in enumerate(pool) if (i % 5 == 4) == (name == "val")]
        else:
            samples = self.splits.get(validation if validation and name == "val" else name, [])
        if not samples:
            counts = ", ".join(f"{len(self.splits[split])} in {split}" for split in present)
            raise DataError(f"{self.root} has no {name} images (found: {counts or 'none'})")
        return samples

    def fingerprint(self) -> str:
        """Equal for two folders with the same classes and image names."""
        names = {split: [s.image.name for s in samples] for split, samples in self.splits.items()}
        return hashlib.sha256(ascii((self.classes, names)).encode()).hexdigest()[:16]


def read_classes(root: Path) -> list[str] | None:
    """The names in `classes.txt`, if there is one."""
    path = find_named(root, "classes.txt")
    if path is None:
        return None
    names = read_lines(path)
    if not names:
        raise DataError(f"{path} is empty")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise DataError(f"{path} lists {name!r} {count} times")
    return names
