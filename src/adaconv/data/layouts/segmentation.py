"""Images with masks: plain folders, Cityscapes and NYUDv2."""

from collections.abc import Sequence
from pathlib import Path

from torchvision.datasets import Cityscapes

from adaconv.data.catalog import SPLIT_NAMES, UNSPLIT, Catalog, Sample, read_classes
from adaconv.data.files import DataError, Partners, find_named, read_lines

NYU_CLASSES = {
    40: "wall floor cabinet bed chair sofa table door window bookshelf picture counter blinds desk "
    "shelves curtain dresser pillow mirror floor_mat clothes ceiling books refrigerator television "
    "paper towel shower_curtain box whiteboard person night_stand toilet sink lamp bathtub bag "
    "otherstructure otherfurniture otherprop",
    13: "bed books ceiling chair floor furniture objects picture sofa table tv wall window",
}


def mask_folders(root: Path, geometry: Sequence[str]) -> Catalog:
    """`{images,masks,depth,hha}/{train,val}/<stem>.*` and `classes.txt`."""
    classes = read_classes(root)
    if classes is None or not (root / "images").is_dir():
        raise DataError(
            f"a segmenter needs images/, masks/ and classes.txt in {root}, "
            "or the Cityscapes or NYUDv2 layout"
        )
    splits = {}
    for name in [name for name in SPLIT_NAMES if (root / "images" / name).is_dir()] or [""]:
        images, masks = Partners(root / "images" / name), Partners(root / "masks" / name)
        if name == "test" and not masks.paths:
            continue
        for stem, mask in masks.paths.items():
            images.find(stem, mask)
        maps = {kind: Partners(root / kind / name) for kind in geometry}
        splits[name or UNSPLIT] = [
            _sample(image, stem, masks, maps) for stem, image in images.paths.items()
        ]
    return Catalog(root, classes, splits, {255: None, **dict(enumerate(classes))})


def cityscapes(root: Path, geometry: Sequence[str]) -> Catalog:
    """`leftImg8bit/` and `gtFine/`, scored on the benchmark's 19 classes."""
    if geometry:
        raise DataError(f"{root} is in the Cityscapes layout, which has no {geometry[0]} maps")
    splits = {}
    for name in ("train", "val"):
        masks = Partners(root / "gtFine" / name)
        splits[name] = [
            _sample(image, stem.removesuffix("_leftImg8bit") + "_gtFine_labelIds", masks, {})
            for stem, image in Partners(root / "leftImg8bit" / name).paths.items()
        ]
    values = {c.id: None if c.ignore_in_eval else c.name for c in Cityscapes.classes if c.id >= 0}
    return Catalog(root, [name for name in values.values() if name], splits, values)


def nyudv2(root: Path, geometry: Sequence[str], class_count: int | None) -> Catalog:
    """`{image,depth,hha,label40,label13}/<id>.png`, with the ids in `train.txt` and `test.txt`."""
    count = class_count or (40 if (root / "label40").is_dir() else 13)
    if count not in NYU_CLASSES:
        raise DataError(f"{root} is in the NYUDv2 layout, with 40 or 13 classes; got {count}")
    images, masks = Partners(root / "image"), Partners(root / f"label{count}")
    maps = {kind: Partners(root / kind) for kind in geometry}
    splits = {
        name: [_sample(images.find(stem, ids), stem, masks, maps) for stem in read_lines(ids)]
        for name in SPLIT_NAMES
        if (ids := find_named(root, f"{name}.txt"))
    }
    classes = NYU_CLASSES[count].split()
    values = {0: None, **dict(enumerate(classes, start=1))}
    return Catalog(root, classes, splits, values, {(480, 640): (slice(45, 472), slice(41, 602))})


def _sample(image: Path, stem: str, masks: Partners, maps: dict[str, Partners]) -> Sample:
    geometry = {kind: partners.find(stem, image) for kind, partners in maps.items()}
    return Sample(image, geometry, mask=masks.find(stem, image))
