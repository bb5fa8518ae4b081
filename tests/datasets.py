"""Tiny data sets in each layout: coloured rectangles, whose colour is their class."""

import json
from xml.sax.saxutils import escape

import numpy as np
from PIL import Image

COLOURS = {"green": (30, 200, 30), "red": (220, 30, 30)}
COUNTS = {"train": 8, "val": 3}


def save(pixels, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def write(text, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")


def scenes():
    """Yield the split, stem, pixels, class name and box of images of mixed sizes."""
    random = np.random.default_rng(0)
    for split, count in COUNTS.items():
        for index in range(count):
            name = list(COLOURS)[index % 2]
            pixels = random.integers(90, 130, (32 + index % 3, 44 - index % 2, 3), np.uint8)
            x, y = random.integers(1, 10, 2).tolist()
            pixels[y : y + 20, x : x + 24] = COLOURS[name]
            yield split, f"{split}{index}", pixels, name, (x, y, x + 24, y + 20)


def class_folders(root):
    for split, stem, pixels, name, _ in scenes():
        save(pixels, root / split / name / f"{stem}.png")
    return root


def mask_folders(root):
    write("ground\ngreen\nred\n", root / "classes.txt")
    for split, stem, pixels, name, (x1, y1, x2, y2) in scenes():
        mask = np.zeros(pixels.shape[:2], np.uint8)
        mask[y1:y2, x1:x2], mask[-1] = 1 + list(COLOURS).index(name), 255
        depth = np.where(mask % 255, 1500, 4000).astype(np.uint16)
        for kind, values in {"images": pixels, "masks": mask, "depth": depth}.items():
            save(values, root / kind / split / f"{stem}.png")
    return root


def voc_xml(objects, size=(0, 0)):
    edges = ("xmin", "ymin", "xmax", "ymax")
    nodes = "".join(
        f"<object><name>{escape(name)}</name><bndbox>"
        + "".join(f"<{edge}>{value}</{edge}>" for edge, value in zip(edges, box, strict=True))
        + "</bndbox></object>"
        for name, box in objects
    )
    stated = f"<size><height>{size[0]}</height><width>{size[1]}</width></size>"
    return f"<annotation>{stated}{nodes}</annotation>"


def voc(root):
    for _, stem, pixels, name, box in scenes():
        save(pixels, root / "JPEGImages" / f"{stem}.png")
        objects = [] if stem == "train7" else [(name, box)]
        write(voc_xml(objects, pixels.shape), root / "Annotations" / f"{stem}.xml")
    for split, count in COUNTS.items():
        stems = "".join(f"{split}{index}\n" for index in range(count))
        write(stems, root / "ImageSets" / "Main" / f"{split}.txt")
    return root


def coco(root, images="{}2017", annotations="annotations/instances_{}2017.json"):
    """The same objects as `voc`, under ids with gaps and in another order."""
    ids = {"red": 3, "green": 7}
    categories = [{"id": number, "name": name} for name, number in ids.items()]
    files = {s: {"images": [], "annotations": [], "categories": categories} for s in COUNTS}
    for number, (split, stem, pixels, name, (x, y, _, _)) in enumerate(scenes()):
        save(pixels, root / images.format(split) / f"{stem}.png")
        size = {"height": pixels.shape[0], "width": pixels.shape[1]}
        files[split]["images"].append({"id": number, "file_name": f"{stem}.png", **size})
        if stem != "train7":
            box = {"bbox": [x, y, 24, 20], "category_id": ids[name], "image_id": number}
            files[split]["annotations"].append({"id": number, **box})
    for split, content in files.items():
        write(json.dumps(content), root / annotations.format(split))
    return root
