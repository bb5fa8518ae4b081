"""The default ways to train."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from math import log2, sqrt

import torch
from torch import Tensor, nn

from adaconv.conversion import parameter_groups
from adaconv.nn import BoxConv2d, ShapeConv2d


@dataclass(frozen=True)
class Recipe:
    """AdamW under one cycle: a linear rise to `lr`, then a linear fall to zero."""

    epochs: int
    batch_size: int
    lr: float
    size: int
    """The short side that larger images are reduced to."""
    least_size: int = 1
    """The one that smaller images are enlarged to: ImageNet's features expect large objects."""
    flip: bool = True
    weight_decay: float = 0.05
    warmup: float = 0.15
    norm_rate: float = 1
    """The factor on `lr` for biases and norms' gains, which are far larger than weights."""
    backbone_step: float = 0
    """If set, a backbone's tensor has about this fraction of its root mean square as its rate.

    Adam's steps ignore a weight's size, and some ImageNet weights are ten times as large as others.
    """
    dice: float = 0
    """The weight of the Dice loss beside a segmenter's cross-entropy."""
    box_step: float = 0.15
    """How many cells a box's edge moves in a step, at the peak rate."""


RECIPES = {
    # The task, and whether the backbone is pretrained.
    ("classification", False): Recipe(epochs=16, batch_size=64, lr=2e-3, size=224),
    ("classification", True): Recipe(epochs=10, batch_size=32, lr=5e-4, size=224),
    ("segmentation", False): Recipe(epochs=12, batch_size=4, lr=5e-3, size=512, norm_rate=4),
    ("segmentation", True): Recipe(
        epochs=7,
        batch_size=6,
        lr=3e-3,
        size=512,
        least_size=168,
        norm_rate=4,
        backbone_step=4e-3,
        dice=3,
    ),
    ("detection", False): Recipe(epochs=12, batch_size=2, lr=1e-3, size=480),
    ("detection", True): Recipe(epochs=3, batch_size=1, lr=3e-4, size=480, backbone_step=4e-3),
}


# One entry of a ShapeConv's matrix moves all the filters of a channel.
_MIXING_RATE = 0.1


def rate_factors(model: nn.Module, recipe: Recipe) -> dict[Tensor, float]:
    """Each parameter's factor on `lr`. A backbone's are powers of two, so that groups are few."""
    factors: dict[Tensor, float] = {
        each: recipe.norm_rate if each.ndim == 1 else 1 for each in model.parameters()
    }
    for module in model.modules():
        if recipe.backbone_step and recipe.lr and hasattr(module, "layer4"):
            for each in module.parameters():
                if size := each.detach().square().mean().sqrt().item():
                    factors[each] = 2 ** round(log2(recipe.backbone_step * size / recipe.lr))
        if isinstance(module, ShapeConv2d) and module.Shape is not None:
            factors |= dict.fromkeys((module.Shape, module.Base), _MIXING_RATE)
    return factors


def make_optimizer(
    model: nn.Module, recipe: Recipe, processes: int, factors: Mapping[Tensor, float]
) -> torch.optim.Optimizer:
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
            lr = group["lr"] * factors[parameter]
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
