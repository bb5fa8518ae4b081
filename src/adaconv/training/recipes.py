"""The default ways to train."""

from collections import defaultdict
from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor, nn

from adaconv.conversion import parameter_groups
from adaconv.nn import BoxConv2d


@dataclass(frozen=True)
class Recipe:
    """AdamW under one cycle: a linear rise to `lr`, then a linear fall to zero."""

    epochs: int
    batch_size: int
    lr: float
    size: int
    """The short side that images are resized to. By default they are never enlarged."""
    flip: bool = True
    weight_decay: float = 0.05
    warmup: float = 0.15
    norm_rate: float = 1
    """The factor on `lr` for biases and norms' gains, which are far larger than weights."""
    box_step: float = 0.15
    """How many cells a box's edge moves in a step, at the peak rate."""


RECIPES = {
    # The task, and whether the backbone is pretrained.
    ("classification", False): Recipe(epochs=16, batch_size=64, lr=2e-3, size=224),
    ("classification", True): Recipe(epochs=10, batch_size=32, lr=5e-4, size=224),
    ("segmentation", False): Recipe(epochs=12, batch_size=4, lr=5e-3, size=512, norm_rate=4),
    ("segmentation", True): Recipe(epochs=6, batch_size=8, lr=1e-3, size=512),
    ("detection", False): Recipe(epochs=24, batch_size=2, lr=1e-3, size=320),
    ("detection", True): Recipe(epochs=5, batch_size=1, lr=3e-4, size=320),
}


def make_optimizer(model: nn.Module, recipe: Recipe, processes: int) -> torch.optim.Optimizer:
    """More processes make a larger batch, which takes a larger step."""
    box_rates: dict[Tensor, float] = {}
    for layer in model.modules():
        if isinstance(layer, BoxConv2d):
            rows, columns = (recipe.box_step / scale for scale in layer.scale)
            box_rates |= {layer.x_min: rows, layer.x_max: rows}
            box_rates |= {layer.y_min: columns, layer.y_max: columns}
    groups = defaultdict(list)
    for group in parameter_groups(model, recipe.lr * sqrt(processes)):
        for parameter in group["params"]:
            decays = parameter.ndim > 1 and parameter not in box_rates
            lr = group["lr"] * (recipe.norm_rate if parameter.ndim == 1 else 1)
            groups[box_rates.get(parameter, lr), decays].append(parameter)
    return torch.optim.AdamW(
        [
            {"params": parameters, "lr": lr, "weight_decay": recipe.weight_decay * decays}
            for (lr, decays), parameters in groups.items()
        ],
        fused=True,
    )


def one_cycle(step: int, steps: int, warmup: float) -> float:
    """The fraction of the peak rate at `step`."""
    progress = (step + 0.5) / steps
    return max(min(progress / warmup, (1 - progress) / (1 - warmup)), 0)
