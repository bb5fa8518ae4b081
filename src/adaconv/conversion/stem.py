"""Widening a pretrained RGB stem."""

from typing import Any

import torch
from torch import Tensor, nn

from adaconv.conversion import surgery
from adaconv.nn import DeformConv2dPack, ModulatedDeformConv2dPack, ShapeConv2d
from adaconv.runtime import checks

_PACKS = (DeformConv2dPack, ModulatedDeformConv2dPack)


def widen_stem(
    model: nn.Module, in_channels: int, *, fill: str = "repeat", name: str | None = None
) -> nn.Module:
    """Make `model` take further channels after RGB, in place, and return it.

    Args:
        in_channels: the new total: 4 for depth, 6 for HHA, 7 for both.
        fill: `"repeat"` gives the new channels the red, green and blue filters in turn, unscaled,
            as the ShapeConv paper does. `"zeros"` leaves the output unchanged at first.
        name: the stem's name; by default the first convolution of three channels.
    """
    checks.integer("in_channels", in_channels, minimum=3)
    if fill not in ("repeat", "zeros"):
        raise ValueError(f"fill must be 'repeat' or 'zeros'; got {fill!r}")
    stem = _find_stem(model, name)
    sources = [channel % 3 for channel in range(in_channels)]
    for layer in (stem, stem.conv_offset) if isinstance(stem, _PACKS) else (stem,):
        weight = layer.weight.detach()[:, sources]
        if fill == "zeros":
            weight[:, 3:] = 0
        layer.weight, layer.in_channels = _like(layer.weight, weight), in_channels
    if isinstance(stem, ShapeConv2d) and stem.Shape is not None:
        stem.Shape = _like(stem.Shape, stem.Shape.detach()[sources])
        stem.D_diag = stem.D_diag[sources]
    return model


def _find_stem(model: nn.Module, name: str | None) -> Any:
    for found, module in surgery.outer_modules(model):
        convolves_rgb = isinstance(module, (nn.Conv2d, *_PACKS)) and module.in_channels == 3
        if convolves_rgb and name in (None, found):
            if module.groups != 1 or getattr(module, "deform_groups", 1) != 1:
                raise ValueError(f"the stem {found!r} must have one group")
            if module._parameters.get("weight") is None:
                raise ValueError(f"the stem {found!r} computes its weight; widen it before that")
            return module
    named = "" if name is None else f" named {name!r}"
    raise ValueError(f"model has no convolution of 3 input channels{named}")


def _like(old: Tensor, values: Tensor) -> nn.Parameter:
    if old.dim() == 4 and not old.is_contiguous():
        return nn.Parameter(values.contiguous(memory_format=torch.channels_last), old.requires_grad)
    return nn.Parameter(values.contiguous(), old.requires_grad)
