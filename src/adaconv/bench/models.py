"""Whole networks against their plain counterparts."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch

import adaconv
from adaconv.bench.case import Case, Formula, Rival, Setting
from adaconv.bench.operators.involution import plain_layer, unfolded


def _prepare(model: torch.nn.Module, setting: Setting) -> torch.nn.Module:
    """Every entrant gets the same treatment: batch norms are folded for inference."""
    return setting.module(model if setting.trains else adaconv.fuse(model.eval()))


@dataclass(frozen=True)
class _Network(Case):
    forms = ("layer",)
    options: ClassVar[dict[str, Any]] = {}

    def layer(self, setting: Setting) -> torch.nn.Module:
        return _prepare(adaconv.create_model(self.operator, **self.options), setting)

    def plain(self, setting: Setting) -> torch.nn.Module:
        return _prepare(adaconv.create_model(self.operator, plain=True, **self.options), setting)

    def expected(self, ours: Formula) -> None:
        return None


def _resnet50(case: Case, setting: Setting) -> Formula:
    from torchvision.models import resnet50

    return _prepare(resnet50(), setting)


def _unfolding(case: Case, setting: Setting) -> Formula:
    model = case.layer(setting)
    for layer in model.modules():
        if isinstance(layer, adaconv.nn.Involution2d):
            core = partial(unfolded, stride=layer.stride[0], padding=layer.padding[0], dilation=1)
            layer.forward = partial(plain_layer, layer, core)  # type: ignore[method-assign]
    return model


class RedNet(_Network):
    operator = "rednet50"
    rivals = (Rival("resnet50", _resnet50), Rival("unfold", _unfolding))


class BoxENet(_Network):
    operator = "box_enet"
    rivals = (Rival("enet", _Network.plain),)


class DeformResNet(_Network):
    operator = "deform_resnet50"
    options: ClassVar[dict[str, Any]] = {"deform_stages": (2, 3, 4)}
    rivals = (Rival("resnet50", _Network.plain),)


MODEL_CASES = [
    RedNet(1, 3, 224, 224),
    RedNet(8, 3, 224, 224),
    BoxENet(1, 3, 512, 1024),
    BoxENet(8, 3, 256, 512),
    DeformResNet(1, 3, 224, 224),
    DeformResNet(8, 3, 224, 224),
]
