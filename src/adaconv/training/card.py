"""What it takes to use a model besides its weights, and loading the two together."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from adaconv.data.transforms import GEOMETRY, Preprocessing
from adaconv.models import create_model, load_checkpoint, load_model, model_info
from adaconv.models.files import read_weights


@dataclass(frozen=True)
class Card:
    """Stored in a checkpoint's metadata."""

    task: str
    classes: list[str]
    preprocessing: Preprocessing
    reserved: int = 0
    """How many outputs come before the first class: a detector's background, or "void"."""
    trained_on: str | None = None
    """The training data's fingerprint. None for a model from elsewhere, with numbered classes."""
    shape: Sequence[int] = (480, 640)
    """The height and width of a typical training image."""

    @property
    def outputs(self) -> int:
        return self.reserved + len(self.classes)

    @property
    def labels(self) -> dict[str, int]:
        return {name: self.reserved + index for index, name in enumerate(self.classes)}


def task_of(model_name: str) -> str:
    task = model_info(model_name).task
    return "segmentation" if task == "rgbd" else task


def load(checkpoint: Path, model_name: str | None = None) -> tuple[nn.Module, Card]:
    """A model in eval mode. A file that does not name its model needs `model_name`."""
    state, header = read_weights(checkpoint)
    model: Any
    if "adaconv" in header and model_name is None:
        model, metadata = load_model(checkpoint)
    elif model_name is None:
        raise ValueError(f"{checkpoint} does not name its model: give the name with --model")
    elif "adaconv" in header and (saved := load(checkpoint))[0].recipe["name"] == model_name:  # type: ignore[index]
        return saved
    else:
        model = create_model(model_name, *_outputs_and_channels(model_name, state))
        metadata = load_checkpoint(model, checkpoint)
    if card := metadata.get("card"):
        preprocessing = Preprocessing(**card.pop("preprocessing"))
        return model.eval(), Card(**card, preprocessing=preprocessing)
    return model.eval(), _authors_card(model.recipe["name"], model.recipe["arguments"])


def _outputs_and_channels(name: str, state: dict[str, torch.Tensor]) -> Sequence[int | None]:
    """Find where two unusual sizes end up in a trial model, and read the file's sizes there."""
    outputs, channels = 1009, 5
    with torch.device("meta"):
        trial = create_model(name, outputs, channels, plain=True).state_dict()
    shapes = {key.removeprefix("module."): value.shape for key, value in state.items()}
    pairs = [(value.shape, shapes[key]) for key, value in trial.items() if key in shapes]
    return (
        next(
            (b[0] * outputs // a[0] for a, b in pairs if len(a) == 1 and not a[0] % outputs), None
        ),
        next((b[1] for a, b in pairs if len(a) == len(b) == 4 and a[1] == channels), None),
    )


def _authors_card(name: str, arguments: dict[str, Any]) -> Card:
    info, channels = model_info(name), arguments["in_chans"]
    if channels not in GEOMETRY:
        raise ValueError(f"the model takes {channels} channels, not RGB with depth or HHA")
    mean, std = [*info.mean, *[0] * (channels - 3)], [*info.std, *[1] * (channels - 3)]
    reserved = int(info.void_channel or info.task == "detection")
    classes = [str(index) for index in range(arguments["num_classes"] - reserved)]
    return Card(task_of(name), classes, Preprocessing(mean, std, info.resize, info.crop), reserved)
