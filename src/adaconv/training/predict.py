"""A checkpoint applied to unlabelled images: its predictions, and pictures of its layers."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor

from adaconv.data.catalog import Sample
from adaconv.data.dataset import read_input
from adaconv.data.files import DataError, Partners, find_files, read_lines, tidy
from adaconv.plots import overlays, plot_model
from adaconv.plots.trace import POINTS, Point
from adaconv.training.card import Card, load
from adaconv.training.device import choose_device
from adaconv.training.run import replacing
from adaconv.training.tasks import TASKS


@torch.no_grad()
def predict(
    checkpoint: str | Path,
    images: Sequence[str | Path],
    out: str | Path,
    *,
    model_name: str | None = None,
    classes: str | Path | None = None,
    depth: Path | None = None,
    hha: Path | None = None,
    threshold: float = 0.5,
    device: str = "auto",
) -> list[dict[str, Any]]:
    """Write `predictions.json`, `overlays/` and a segmenter's `masks/`; return the first's rows.

    Args:
        images: files, and folders to search.
        classes: a text file of class names, for a checkpoint that has none.
        depth, hha: a file or folder. By default, the image's path with that word for `images`.
        threshold: the least score of a box that is kept.
    """
    model, card = load(Path(checkpoint), model_name)
    if classes is not None:
        names = read_lines(Path(classes))
        if len(names) != len(card.classes):
            raise DataError(f"{classes} has {len(names)} names for {len(card.classes)} classes")
        card = replace(card, classes=names)
    out = Path(out)
    index = out / "predictions.json"
    if not index.exists() and any((out / name).exists() for name in ("masks", "overlays")):
        raise FileExistsError(f"{out} holds masks or overlays that are not predictions")
    paths = _name_images([Path(path) for path in images], out)
    samples = _samples(list(paths.values()), card, {"depth": depth, "hha": hha})
    for sample in samples:  # A bad file is reported before anything is written.
        read_input(sample)

    _new_file(index).write_text("[]\n")
    device = choose_device(device)
    model, task = model.to(device, memory_format=torch.channels_last), TASKS[card.task](card)  # type: ignore[call-overload]
    rows = []
    for name, sample in zip(paths, samples, strict=True):
        image = read_input(sample)
        result = task.predict(model, card.preprocessing(image).to(device), image.shape[1:])
        row, figure = _DESCRIBE[card.task](
            result, image, card, threshold, out / "masks" / f"{name}.png"
        )
        figure.savefig(_new_file(out / "overlays" / f"{name}.jpg"))
        rows.append({"image": str(sample.image), **row})
    with replacing(index) as path:
        path.write_text(json.dumps(rows, indent=1) + "\n")
    return rows


def inspect(
    checkpoint: str | Path,
    image: str | Path,
    out: str | Path,
    *,
    model_name: str | None = None,
    depth: Path | None = None,
    hha: Path | None = None,
    points: Sequence[Point] = POINTS,
) -> list[Path]:
    """Save `plot_model`'s figures in the folder `out`, and return their paths."""
    model, card = load(Path(checkpoint), model_name)
    pixels = read_input(_samples([Path(image)], card, {"depth": depth, "hha": hha})[0])
    figures = plot_model(
        model, card.preprocessing(pixels), card.preprocessing.frame(pixels), points
    )
    if not figures:
        raise ValueError(f"{checkpoint} is a plain network, with no adaptive layer to draw")
    paths = [Path(out) / f"{name}.png" for name in figures]
    for path, figure in zip(paths, figures.values(), strict=True):
        figure.savefig(_new_file(path))
    return paths


def _name_images(sources: list[Path], out: Path) -> dict[str, Path]:
    """Each image under its outputs' name: its path within its folder, numbered if that is taken."""
    named, uses = {}, Counter[str]()
    ours = (out.resolve() / "masks", out.resolve() / "overlays")
    for source in sources:
        folder, found = (
            (source, find_files(source)) if source.is_dir() else (source.parent, [source])
        )
        for path in found:
            if not any(map(path.resolve().is_relative_to, ours)):
                name = path.relative_to(folder).with_suffix("").as_posix()
                while uses[name.casefold()]:
                    uses[name.casefold()] += 1
                    name = f"{name}-{uses[name.casefold()]}"
                uses[name.casefold()] += 1
                named[name] = path
    if not named:
        raise DataError(f"found no images in {', '.join(map(str, sources))}")
    return named


def _samples(images: list[Path], card: Card, given: dict[str, Path | None]) -> list[Sample]:
    folders: dict[Path, Partners] = {}

    def partner(image: Path, kind: str) -> Path:
        place = given[kind] or _beside(image, kind)
        if not place.is_dir() and given[kind]:
            if len(images) > 1:
                raise DataError(f"--{kind} must be a folder for several images; got {place}")
            return place
        if place not in folders:
            folders[place] = Partners(place)
        # A given folder may repeat any number of the image's parent folders.
        parts = Path(tidy(str(image.absolute()))).with_suffix("").parts
        stems = ("/".join(parts[start:]) for start in range(len(parts)))
        return folders[place].find(next(filter(folders[place].paths.get, stems), image.stem), image)

    geometry = card.preprocessing.geometry
    return [Sample(image, {kind: partner(image, kind) for kind in geometry}) for image in images]


def _beside(image: Path, kind: str) -> Path:
    image = image.absolute()
    for parent in image.parents:
        if parent.name in ("image", "images"):
            return parent.with_name(kind) / image.parent.relative_to(parent)
    raise DataError(f"this model also needs the {kind} map of {image}: give it with --{kind}")


def _label(scores: Tensor, image: Tensor, card: Card, *_: Any) -> tuple[dict, Figure]:
    label, score = card.classes[int(scores.argmax())], round(scores.max().item(), 4)
    return {"label": label, "score": score}, overlays.overlay_label(image, label, score)


def _mask(labels: Tensor, image: Tensor, card: Card, _: float, path: Path) -> tuple[dict, Figure]:
    dtype = np.uint8 if len(card.classes) <= 255 else np.uint16
    mask = (labels - card.reserved).cpu().numpy().astype(dtype)  # "Void" wraps round to 255.
    picture = Image.fromarray(mask)
    if dtype is np.uint8:
        picture.putpalette(
            (overlays.colours(range(255)) * 255).astype(np.uint8).tobytes() + bytes(3)
        )
    picture.save(_new_file(path))
    return {"mask": str(path)}, overlays.overlay_mask(image, mask, card.classes)


def _boxes(
    found: dict, image: Tensor, card: Card, threshold: float, _: Path
) -> tuple[dict, Figure]:
    columns = (found[key].tolist() for key in ("labels", "scores", "boxes"))
    objects = [
        {
            "label": card.classes[label - card.reserved],
            "score": round(score, 4),
            "box": [round(edge, 1) for edge in box],
        }
        for label, score, box in zip(*columns, strict=True)
        if score >= threshold
    ]
    return {"objects": objects}, overlays.overlay_boxes(image, objects, card.classes)


_DESCRIBE: dict[str, Any] = {"classification": _label, "segmentation": _mask, "detection": _boxes}


def _new_file(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
