"""A checkpoint's scores on labelled data."""

from dataclasses import replace
from pathlib import Path

from adaconv.data.catalog import UNSPLIT
from adaconv.data.dataset import LabelledImages
from adaconv.data.layouts import read_catalog
from adaconv.data.survey import survey
from adaconv.data.transforms import ForScoring
from adaconv.training.card import load
from adaconv.training.learner import Scorer, make_trainer
from adaconv.training.tasks import TASKS, Scores, Segmentation


def evaluate(
    checkpoint: str | Path,
    data: str | Path,
    *,
    model_name: str | None = None,
    split: str | None = None,
    multi_scale: bool = False,
    device: str = "auto",
    progress: bool = False,
) -> Scores:
    """Return the task's scores as fractions, and the number of `images` behind them.

    Args:
        model_name: needed for the authors' checkpoints.
        split: by default the validation split. A folder with no splits is scored whole, unless
            the model was trained on it: then on the images that training held out.
        multi_scale: average a segmenter over six scales and their mirror images.
    """
    model, card = load(Path(checkpoint), model_name)
    if multi_scale and card.task != "segmentation":
        raise ValueError(f"--multi-scale is for segmentation; this model does {card.task}")
    catalog = read_catalog(Path(data), card.task, card.preprocessing.geometry, len(card.classes))
    if card.trained_on is None:
        if len(catalog.classes) not in (len(card.classes), card.outputs):
            raise ValueError(
                f"{checkpoint} has {len(card.classes)} unnamed classes, "
                f"but {data} has {len(catalog.classes)}"
            )
        card = replace(card, classes=catalog.classes, reserved=card.outputs - len(catalog.classes))
    whole = UNSPLIT in catalog.splits and catalog.fingerprint() != card.trained_on
    samples = catalog.split(split or (UNSPLIT if whole else "val"))
    if not survey(LabelledImages(catalog, samples, card.labels)).label_counts.any():
        raise ValueError(f"{data} has no labels to score against")
    images = LabelledImages(catalog, samples, card.labels, ForScoring(card.preprocessing))
    task = Segmentation(card, multi_scale=True) if multi_scale else TASKS[card.task](card)
    scorer = Scorer(model, task, images)
    with make_trainer(device, progress=progress) as trainer:
        trainer.validate(scorer, verbose=False)
    return {**scorer.scores, "images": len(images)}
