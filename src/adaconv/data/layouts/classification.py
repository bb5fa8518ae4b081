"""A folder for each class."""

from pathlib import Path

from adaconv.data.catalog import SPLIT_NAMES, UNSPLIT, Catalog, Sample
from adaconv.data.files import DataError, find_files, tidy, visible


def class_folders(root: Path) -> Catalog:
    """`{train,val}/<class>/*`, or just `<class>/*`."""
    for other in ("JPEGImages", "leftImg8bit", "masks", "annotations", "label40", "label13"):
        if (root / other).is_dir():
            raise DataError(f"a classifier needs a folder for each class, but {root} has {other}/")
    folders = {path.name.lower(): path for path in visible(root) if path.is_dir()}
    # "train" beside "truck" is a class: only a split has folders of its own.
    split_folders = {
        name: folders[name]
        for name in SPLIT_NAMES
        if name in folders and any(path.is_dir() for path in visible(folders[name]))
    }
    splits = {
        name: [
            Sample(image, label=tidy(class_folder.name))
            for class_folder in visible(folder)
            for image in find_files(class_folder)
        ]
        for name, folder in (split_folders or {UNSPLIT: root}).items()
    }
    classes = sorted({str(sample.label) for samples in splits.values() for sample in samples})
    if not classes:
        raise DataError(f"found no images in {root}/train/<class>/ or {root}/<class>/")
    if "train" in splits:
        classes = sorted({str(sample.label) for sample in splits["train"]})
    return Catalog(root, classes, splits)
