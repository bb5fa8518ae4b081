"""Images with boxes: Pascal VOC and COCO."""

import json
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

from adaconv.data.catalog import SPLIT_NAMES, UNSPLIT, Box, Catalog, Sample, read_classes
from adaconv.data.files import DataError, Partners, find_named, read_lines, reading, tidy, visible


def voc(root: Path) -> Catalog:
    """`JPEGImages/`, `Annotations/*.xml` and, optionally, `ImageSets/Main/{train,val}.txt`."""
    images, annotations = Partners(root / "JPEGImages"), Partners(root / "Annotations", (".xml",))
    lists = {name: find_named(root / "ImageSets/Main", f"{name}.txt") for name in SPLIT_NAMES}
    if lists["val"]:  # A benchmark's test split is often listed without its labels.
        del lists["test"]
    listed = {
        name: {stem: images.find(stem, ids) for stem in read_lines(ids)}
        for name, ids in lists.items()
        if ids
    }
    splits = {
        name: [_voc_sample(image, annotations.find(stem, image)) for stem, image in paths.items()]
        for name, paths in (listed or {UNSPLIT: images.paths}).items()
    }
    named = splits.get("train") or [sample for samples in splits.values() for sample in samples]
    names = {box.name for sample in named for box in sample.boxes or ()}
    return Catalog(root, read_classes(root) or sorted(names), splits)


def _voc_sample(image: Path, annotation: Path) -> Sample:
    with reading(annotation):
        tree = ElementTree.parse(annotation).getroot()
        if tree.tag != "annotation":
            raise ValueError(f"expected a Pascal VOC <annotation>; got <{tree.tag}>")
        boxes = []
        for node in tree.findall("object"):
            edges = (f"bndbox/{edge}" for edge in ("xmin", "ymin", "xmax", "ymax"))
            x1, y1, x2, y2 = (float(_text(node, edge)) for edge in edges)
            difficult = node.findtext("difficult", "").strip().lower() in ("1", "true")
            boxes.append(Box(_text(node, "name"), (x1, y1, x2, y2), difficult))
        size = _size(tree.findtext("size/height"), tree.findtext("size/width"))
    return Sample(image, boxes=tuple(boxes), annotation=annotation, stated_size=size)


def _text(node: ElementTree.Element, tag: str) -> str:
    if text := tidy(node.findtext(tag, "")):
        return text
    raise KeyError(tag)


def _size(height: str | float | None, width: str | float | None) -> tuple[int, int] | None:
    size = int(float(height or 0)), int(float(width or 0))
    return size if all(size) else None  # Some labelling tools write 0.


def coco(root: Path) -> Catalog:
    """`annotations/*{train,val}*.json`, `{train,val}/*.json`, or one JSON file for everything."""
    folders = (root / "annotations", root, *(root / name for name in SPLIT_NAMES))
    files = [path for f in folders for path in visible(f) if path.suffix.lower() == ".json"]
    files = [path for path in files if path.name.startswith("instances")] or files
    if not files:
        raise DataError(
            f"a detector needs Pascal VOC's JPEGImages/ and Annotations/ in {root}, "
            "or COCO's annotations/*.json"
        )
    by_split: dict[str, Path] = {}
    for path in files:
        where = path.relative_to(root).as_posix().lower()
        name = next((name for name in ("train", "val", "test") if name in where), UNSPLIT)
        if by_split.setdefault(name, path) != path:
            raise DataError(f"{path} and {by_split[name]} both look like the {name} annotations")
    classes: list[str] = []
    splits = {}
    for name, path in by_split.items():
        with reading(path):
            categories, splits[name] = _coco_samples(root, path, name)
        classes += categories
    return Catalog(root, list(dict.fromkeys(classes)), splits)


def _coco_samples(root: Path, path: Path, split: str) -> tuple[list[str], list[Sample]]:
    content = json.loads(path.read_bytes())
    # Ids are compared as text, since tools differ on whether they quote them.
    categories = sorted(content["categories"], key=lambda category: int(category["id"]))
    names = {str(category["id"]): tidy(category["name"]) for category in categories}
    images = {str(image["id"]): image for image in content["images"]}
    if len(images) < len(content["images"]):
        raise ValueError("two images have the same id")
    boxes = defaultdict(list)
    for entry in content["annotations"]:
        for key, known in (("category_id", names), ("image_id", images)):
            if str(entry[key]) not in known:
                raise ValueError(f"annotation {entry.get('id')} has unknown {key} {entry[key]}")
        x, y, width, height = map(float, entry["bbox"])
        crowd = bool(int(entry.get("iscrowd") or 0))
        box = Box(names[str(entry["category_id"])], (x, y, x + width, y + height), crowd)
        boxes[str(entry["image_id"])].append(box)

    files = {key: image["file_name"].replace("\\", "/") for key, image in images.items()}
    subfolders = (path.stem.removeprefix("instances_"), split, "")
    folders = [path.parent, *(base / sub for sub in subfolders for base in (root, root / "images"))]
    folder = next((f for f in folders if any((f / n).exists() for n in files.values())), root)
    return list(names.values()), [
        Sample(
            folder / files[key],
            boxes=tuple(boxes[key]),
            annotation=path,
            stated_size=_size(image.get("height"), image.get("width")),
        )
        for key, image in images.items()
    ]
