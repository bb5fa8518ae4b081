"""Optimiser groups for the layers that predict offsets."""

from collections import defaultdict
from typing import Any

from torch import nn

from adaconv.nn.base import Layer


def parameter_groups(
    model: nn.Module, lr: float, *, offset_multiplier: float | None = None
) -> list[dict[str, Any]]:
    """Split the trainable parameters into optimiser groups, the one at `lr` first.

    Offset predictors get `lr` times their layer's `offset_lr_multiplier`, which is the papers':
    0.1 in modulated convolutions, 0.01 in the RoI layers' linear predictors, and otherwise 1.

    Args:
        offset_multiplier: replaces the multiplier of every layer.
    """
    multipliers = {
        parameter: layer.offset_lr_multiplier if offset_multiplier is None else offset_multiplier
        for layer in model.modules()
        if isinstance(layer, Layer)
        for parameter in layer.offset_parameters()
    }
    groups = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            groups[multipliers.get(parameter, 1.0)].append(parameter)
    order = sorted(groups, key=lambda multiplier: (multiplier != 1, -multiplier))
    return [{"params": groups[multiplier], "lr": lr * multiplier} for multiplier in order]
