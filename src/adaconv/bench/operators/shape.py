"""ShapeConv against its formula in plain PyTorch, with the `conv2d` it replaces as the limit."""

from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, Self

import torch
from torch import Tensor

from adaconv import nn
from adaconv.bench import draws
from adaconv.bench.case import Formula, Rival, Setting, WindowCase


def _by_formula(layer: Any, input: Tensor) -> Tensor:
    """Weight each filter's mean and its variation separately, as the paper writes it."""
    weight = layer.weight
    if layer.Shape is not None:
        filters = weight.reshape(-1, *layer.Shape.shape[:2])
        mean = filters.mean(2, keepdim=True)
        varied = torch.einsum("cms,rcs->rcm", layer.Shape + layer.D_diag, filters - mean)
        weight = (varied + layer.Base * mean).reshape(weight.shape)
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    return torch.conv2d(input, weight, layer.bias, *geometry)


@dataclass(frozen=True)
class ShapeConv(WindowCase):
    outputs: int = 0
    groups: int = 1

    operator = "shape_conv"
    forms = ("layer",)
    limit_name = "conv2d"
    rivals = (Rival("einsum", lambda case, setting: _by_formula),)

    @classmethod
    def draw(cls, random: Random, batch: int, channels: int, height: int, width: int) -> Self:
        window = draws.window(random)
        return cls(batch, channels, height, width, *window, *draws.weight_shape(random, channels))

    def work(self) -> int:
        return super().work() * (1 + self.outputs // self.groups // 256)

    def operands(self, setting: Setting) -> list[Tensor]:
        weight = torch.randn(self.outputs, self.channels // self.groups, self.kernel, self.kernel)
        parameters = weight, torch.randn(self.outputs)
        return [*super().operands(setting), *map(setting.parameter, parameters)]

    def layer(self, setting: Setting) -> torch.nn.Module:
        sizes = self.channels, self.outputs, self.kernel
        return nn.ShapeConv2d(*sizes, groups=self.groups, **self.window)

    def twin(self, layer: Any, core: Formula) -> Formula:
        return partial(core, layer)

    def limit(self, setting: Setting) -> Formula:
        return partial(torch.conv2d, groups=self.groups, **self.window)


# DeepLabv3+ on RGB and HHA at 427x560: the stem, and a layer of three later stages.
USER_CASES = [
    ShapeConv(2, 6, 427, 560, kernel=7, stride=2, outputs=64),
    ShapeConv(2, 64, 107, 140, kernel=3, outputs=64),
    ShapeConv(2, 256, 27, 35, kernel=3, outputs=256),
    ShapeConv(2, 512, 27, 35, kernel=3, dilation=2, outputs=512),
]
