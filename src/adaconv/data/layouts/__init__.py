"""One reader for each way of laying out a data set."""

from collections.abc import Sequence
from pathlib import Path

from adaconv.data.catalog import Catalog
from adaconv.data.files import DataError
from adaconv.data.layouts import classification, detection, segmentation


def read_catalog(
    root: Path, task: str, geometry: Sequence[str] = (), class_count: int | None = None
) -> Catalog:
    """List the samples under `root`.

    Args:
        task: "classification", "segmentation" or "detection".
        geometry: the maps wanted beside each image: "hha", "depth".
        class_count: chooses between NYUDv2's 40 and 13 classes.
    """
    if not root.is_dir():
        raise DataError(f"{root} is not a folder")
    if task == "classification":
        return classification.class_folders(root)
    if task == "detection":
        return detection.voc(root) if (root / "JPEGImages").is_dir() else detection.coco(root)
    if (root / "leftImg8bit").is_dir():
        return segmentation.cityscapes(root, geometry)
    if (root / "image").is_dir():
        return segmentation.nyudv2(root, geometry, class_count)
    return segmentation.mask_folders(root, geometry)
