"""A small network for each of the four layers, trained, timed and drawn."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from rich import get_console
from sklearn.datasets import load_digits
from torch.nn import BatchNorm2d, Conv2d, Flatten, Linear, MaxPool2d, Module, ReLU, Sequential

from adaconv import nn
from adaconv.bench import Case, Setting, measure
from adaconv.bench.operators import box, deform_conv, involution, shape
from adaconv.data.layouts import read_catalog
from adaconv.plots import deformable, layers
from adaconv.plots.trace import Trace
from adaconv.training.learner import Learner, make_trainer
from adaconv.training.recipes import Recipe
from adaconv.training.train import check_data, prepare

SIZE, WIDTH = 16, 32


@dataclass(frozen=True)
class Entry:
    name: str
    layer: Callable[[], Module]
    case: Case
    rival: str


@dataclass(frozen=True)
class Result:
    layer: str
    accuracy: float
    timed_on: str
    seconds: float
    rival: str
    plain_seconds: float


def _boxes() -> Module:
    return Sequential(
        Conv2d(WIDTH, WIDTH // 4, 1), nn.BoxConv2d(WIDTH // 4, 4, SIZE // 2, SIZE // 2)
    )


ENTRIES = (
    Entry("Box", _boxes, box.Box(4, 32, 64, 128, boxes=4), "cumsum"),
    Entry(
        "Deformable",
        lambda: nn.ModulatedDeformConv2dPack(WIDTH, WIDTH, 3, padding=1),
        deform_conv.DeformConv(2, 64, 64, 64, kernel=3, outputs=64),
        "grid_sample",
    ),
    Entry(
        "Involution",
        lambda: nn.Involution2d(WIDTH, 5),
        involution.Involution(2, 64, 56, 56, kernel=7),
        "unfold",
    ),
    Entry(
        "ShapeConv",
        lambda: nn.ShapeConv2d(WIDTH, WIDTH, 3, padding=1),
        shape.ShapeConv(2, 64, 107, 140, kernel=3, outputs=64),
        "einsum",
    ),
)


def run_demo(data: Path | None, out: Path, epochs: int | None = None) -> list[Result]:
    """Train on the class folders in `data`, or on scikit-learn's digits, and draw into `out`.

    The accuracy is the last epoch's, on held-out images. Times are of a forward and backward pass.
    """
    figure = Figure(figsize=(12, 5), dpi=75, layout="constrained")
    if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise ValueError(f"the picture's name must end in a suffix such as .png; got {out}")
    out.parent.mkdir(parents=True, exist_ok=True)
    recipe = Recipe(epochs or 6, batch_size=32, lr=1e-2, size=SIZE, flip=False, box_step=0.05)
    results, traces = [], {}
    with TemporaryDirectory() as scratch:
        catalog = read_catalog(data or _write_digits(Path(scratch)), "classification")
        found = check_data(catalog, "classification")
        for entry in ENTRIES:
            get_console().print(f"{entry.name}: training, then timing")
            task, training, validation = prepare(catalog, "classification", found, recipe)
            torch.manual_seed(0)
            model = _network(entry.layer, len(catalog.classes))
            learner = Learner(model, task, training, validation, recipe)
            with make_trainer("cpu", max_epochs=recipe.epochs) as trainer:
                trainer.fit(learner)
            traces[entry.name] = Trace(model.eval(), validation[len(validation) // 3][0])
            results.append(_time(entry, learner.scores["accuracy"]))

    grid = figure.add_gridspec(2, 2)
    boxes, points, kernels = map(figure.add_subfigure, (grid[0, 0], grid[1, 0], grid[:, 1]))
    with torch.no_grad():
        layers.draw_boxes(traces["Box"], boxes)
        deformable.draw_sampling_points(traces["Deformable"], points)
        layers.draw_involution_kernels(traces["Involution"], kernels)
    figure.savefig(out)
    return results


def _network(layer: Callable[[], Module], classes: int) -> Module:
    def block(first: Module) -> list[Module]:
        return [first, BatchNorm2d(WIDTH), ReLU()]

    return Sequential(
        *block(Conv2d(3, WIDTH, 3, padding=1)),
        *block(layer()),
        MaxPool2d(2),
        *block(layer()),
        MaxPool2d(2),
        Flatten(),
        Linear(WIDTH * (SIZE // 4) ** 2, classes),
    )


def _time(entry: Entry, accuracy: float) -> Result:
    setting = Setting("backward", "channels-last", form="layer", threads=torch.get_num_threads())
    row = measure(entry.case, setting, lambda name: name == entry.rival)
    timed_on = "x".join(map(str, entry.case.shape))
    return Result(entry.name, accuracy, timed_on, row.ours, entry.rival, row.rivals[entry.rival])


def _write_digits(folder: Path) -> Path:
    """As class folders, so that they take the same path as anyone's images."""
    digits = load_digits()
    for index, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(label)).mkdir(exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(folder / f"{label}/{index}.png")
    return folder
