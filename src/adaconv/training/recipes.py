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
    box_step: float = 0.15
    """How many cells a box's edge moves in a step, at the peak rate."""


RECIPES = {
    # The task, and whether the backbone is pretrained.
    ("classification", False): Recipe(epochs=16, batch_size=64, lr=2e-3, size=224),
    ("classification", True): Recipe(epochs=10, batch_size=32, lr=5e-4, size=224),
    ("segmentation", False): Recipe(epochs=15, batch_size=4, lr=8e-3, size=512),
    ("segmentation", True): Recipe(epochs=5, batch_size=8, lr=1e-3, size=512),
    ("detection", False): Recipe(epochs=24, batch_size=2, lr=1e-3, size=320),
    ("detection", True): Recipe(epochs=5, batch_size=1, lr=3e-4, size=320),
}


@torch.no_grad()
def initialize(model: nn.Module) -> None:
    """Give the box networks and their twins a start that learns in a short run.

    The original's boxes are large and far from their pixel, and are added to it at full
    strength, which drowns the local detail that the first epochs learn from.
    """
    for layer in model.modules():
        if isinstance(layer, BoxConv2d):
            axes = (layer.x_min, layer.x_max), (layer.y_min, layer.y_max)
            reaches = layer.max_input_h, layer.max_input_w
            octaves = torch.rand_like(layer.x_min)
            for (low, high), reach, scale in zip(axes, reaches, layer.scale, strict=True):
                half = 0.5 * max(reach / 2, 1) ** octaves
                centre = half * torch.empty_like(half).uniform_(-1, 1)
                low.copy_((centre - half) / scale)
                high.copy_((centre + half) / scale)
        elif branch := getattr(layer, "main_branch", None):
            [norm for norm in branch if isinstance(norm, nn.BatchNorm2d)][-1].weight.fill_(0.1)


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
            groups[box_rates.get(parameter, group["lr"]), decays].append(parameter)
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
