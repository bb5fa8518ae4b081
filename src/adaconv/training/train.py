"""From a folder of labelled images to a trained model."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn
from torchvision.transforms import v2

from adaconv.data.catalog import Catalog
from adaconv.data.dataset import LabelledImages
from adaconv.data.files import DataError
from adaconv.data.layouts import read_catalog
from adaconv.data.survey import Survey, survey
from adaconv.data.transforms import (
    ForScoring,
    ForTraining,
    Preprocessing,
    longest_side,
    scaled_shape,
)
from adaconv.models import create_model, model_info
from adaconv.training.card import Card, task_of
from adaconv.training.learner import Learner, is_first_process, make_trainer
from adaconv.training.recipes import RECIPES, Recipe
from adaconv.training.run import Run
from adaconv.training.tasks import TASKS, Task

INPUTS = {"rgb": (), "rgbd": ("depth",), "rgb-hha": ("hha",)}


@dataclass(frozen=True)
class Settings:
    """What decides a run's result. None takes the recipe's value, or follows the data."""

    epochs: int | None = None
    size: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    flip: bool = True
    pretrained: bool = False
    weights: str | None = None
    plain: bool = False
    inputs: str | None = None
    nyu_classes: int | None = None
    seed: int = 0
    options: dict[str, Any] = field(default_factory=dict)


def train(
    model_name: str,
    data: str | Path,
    out: str | Path,
    *,
    resume: bool = False,
    device: str = "auto",
    precision: str = "auto",
    workers: int | None = None,
    **given: Any,
) -> dict[str, float]:
    """Train, write `out/best.safetensors`, and return the best epoch's loss and scores.

    Args:
        resume: continue the run in `out`, if there is one, with the settings saved there.
        given: fields of `Settings`, which are `adaconv train`'s options.
    """
    run, task_name = Run(Path(out)), task_of(model_name)
    if is_first_process():
        run.check_free(resume)
    saved = run.saved_settings() if resume else {}
    given = {name: value for name, value in given.items() if value is not None}
    settings = Settings(**saved.get("settings", {}) | given)
    inputs = settings.inputs or ("rgbd" if model_info(model_name).task == "rgbd" else "rgb")
    if INPUTS[inputs] and task_name != "segmentation":
        raise ValueError(f"only a segmenter takes --inputs {inputs}")
    catalog = read_catalog(Path(data), task_name, INPUTS[inputs], settings.nyu_classes)
    found = check_data(catalog, task_name)

    recipe = RECIPES[task_name, bool(settings.pretrained or settings.weights)]
    recipe = replace(recipe, size=max(min(recipe.size, *found.shape), recipe.least_size))
    tunable = ("epochs", "size", "batch_size", "lr", "flip")
    recipe = replace(recipe, **{n: v for n in tunable if (v := getattr(settings, n)) is not None})
    settings = replace(settings, inputs=inputs, **{n: getattr(recipe, n) for n in tunable})
    record = {"model": model_name, "data": catalog.fingerprint(), "settings": asdict(settings)}
    resuming = resume and run.last.exists()
    if resuming:
        _check_same_run(run, saved, record)

    task, training, validation = prepare(catalog, task_name, found, recipe)
    torch.manual_seed(settings.seed)
    model = _build(model_name, settings, task.card, found, recipe.size)
    task.adapt(model, found, recipe)
    learner = Learner(model, task, training, validation, recipe, settings.seed, run, workers)
    with (
        make_trainer(device, precision, max_epochs=recipe.epochs) as trainer,
        run.claim(record, resume) if is_first_process() else nullcontext(),
    ):
        trainer.fit(learner, ckpt_path=run.last if resuming else None, weights_only=True)
        if trainer.is_global_zero:
            run.write_history(learner.history)  # In case a kill came just before the last write.
    return learner.best()


def check_data(catalog: Catalog, task_name: str) -> Survey:
    """Decode both splits, and return what was found in the training split."""
    first = int(task_name == "detection")
    labels = {name: first + index for index, name in enumerate(catalog.classes)}
    found = survey(LabelledImages(catalog, catalog.split("train"), labels))
    survey(LabelledImages(catalog, catalog.split("val"), labels))
    present = [name for name, label in labels.items() if found.label_counts[label]]
    if len(present) + first < 2:
        hint = " (in a mask, 255 means unlabelled)" if task_name == "segmentation" else ""
        raise DataError(f"too few classes to train on: {catalog.root} labels only {present}{hint}")
    return found


def prepare(
    catalog: Catalog, task_name: str, found: Survey, recipe: Recipe
) -> tuple[Task, LabelledImages, LabelledImages]:
    """The task, with its training and validation sets."""
    if task_name == "detection":  # A detector resizes and normalises for itself.
        preprocessing = Preprocessing([0] * 3, [255] * 3)
    else:
        preprocessing = Preprocessing(
            [*_to_bytes(IMAGENET_DEFAULT_MEAN), *found.geometry_mean],
            [*_to_bytes(IMAGENET_DEFAULT_STD), *found.geometry_std],
            recipe.size,
            crop=recipe.size if task_name == "classification" else None,
        )
    reserved = int(task_name == "detection")
    card = Card(
        task_name, catalog.classes, preprocessing, reserved, catalog.fingerprint(), found.shape
    )
    task = TASKS[task_name](card)
    steps = [*task.augmentation(found, recipe.size), v2.RandomHorizontalFlip(0.5 * recipe.flip)]
    augment = ForTraining(preprocessing, steps)
    samples = [*catalog.split("train")] * task.views(found, recipe.size)
    training = LabelledImages(catalog, samples, card.labels, augment)
    validation = LabelledImages(
        catalog, catalog.split("val"), card.labels, ForScoring(preprocessing)
    )
    return task, training, validation


def _to_bytes(fractions: Sequence[float]) -> list[float]:
    return [255 * value for value in fractions]


def _build(name: str, settings: Settings, card: Card, found: Survey, size: int) -> nn.Module:
    options = _detector_options(found, size) if card.task == "detection" else {}
    if model_info(name).task == "rgbd":
        options["aligned"] = True
    try:
        return create_model(
            name,
            card.outputs,
            len(card.preprocessing.mean),
            scaled_shape(found.shape, size),
            plain=settings.plain,
            pretrained=settings.weights or settings.pretrained,
            **options | settings.options,
        )
    except TypeError as error:
        raise ValueError(f"--option: {error}") from error


def _detector_options(found: Survey, size: int) -> dict[str, Any]:
    sides = found.box_sides * size
    small, large = sides.quantile(torch.tensor([0.02, 0.98])).log2().tolist()
    return {
        "min_size": size,
        "max_size": longest_side(found.shape, size),
        "anchor_sizes": torch.logspace(small, large, 5, base=2).ceil().int().tolist(),
        "rpn_pre_nms_top_n_train": 2000,
        "rpn_pre_nms_top_n_test": 2000,
        "box_nms_thresh": 0.5,
        "box_positive_fraction": 0.5,
    }


def _check_same_run(run: Run, saved: dict[str, Any], record: dict[str, Any]) -> None:
    before, now = ({**each["settings"], "model": each["model"]} for each in (saved, record))
    if saved["data"] != record["data"]:
        raise ValueError(f"the run in {run.folder} was trained on other images or classes")
    for name, value in now.items():
        if value != before[name] and not (name == "epochs" and value > before[name]):
            raise ValueError(f"the run in {run.folder} has {name} {before[name]}, not {value}")
