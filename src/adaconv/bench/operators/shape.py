"""ShapeConv against the `nn.Conv2d` that it replaces."""

from dataclasses import dataclass
from random import Random
from typing import Any, Self

import torch

from adaconv import nn
from adaconv.bench import draws
from adaconv.bench.case import Formula, Rival, Setting, WindowCase


@dataclass(frozen=True)
class ShapeConv(WindowCase):
    outputs: int = 0
    groups: int = 1

    operator = "shape_conv"
    forms = ("layer",)
    rivals = (Rival("conv2d", lambda case, setting: case.build(torch.nn.Conv2d)),)

    @classmethod
    def draw(cls, random: Random, batch: int, channels: int, height: int, width: int) -> Self:
        window = draws.window(random)
        return cls(batch, channels, height, width, *window, *draws.weight_shape(random, channels))

    def work(self) -> int:
        return super().work() * (1 + self.outputs // self.groups // 256)

    def build(self, kind: type[torch.nn.Module]) -> torch.nn.Module:
        return kind(self.channels, self.outputs, self.kernel, groups=self.groups, **self.window)

    def layer(self, setting: Setting) -> torch.nn.Module:
        return self.build(nn.ShapeConv2d)

    def twin(self, layer: Any, core: Any) -> Formula:
        core.weight, core.bias = layer.weight, layer.bias
        return core


# DeepLabv3+ on RGB and HHA at 427x560: the stem, and a layer of three later stages.
USER_CASES = [
    ShapeConv(2, 6, 427, 560, kernel=7, stride=2, outputs=64),
    ShapeConv(2, 64, 107, 140, kernel=3, outputs=64),
    ShapeConv(2, 256, 27, 35, kernel=3, outputs=256),
    ShapeConv(2, 512, 27, 35, kernel=3, dilation=2, outputs=512),
]
