"""Involution against `unfold` and a sum of shifted products."""

from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv2d, pad, unfold

from adaconv import functional, nn
from adaconv.bench import draws
from adaconv.bench.case import Formula, Rival, Setting, WindowCase


def unfolded(input: Tensor, kernel: Tensor, stride: int, padding: int, dilation: int) -> Tensor:
    """The paper's formula."""
    batch, groups, kernel_h, kernel_w, *size = kernel.shape
    patches = unfold(input, (kernel_h, kernel_w), dilation, padding, stride)
    patches = patches.view(batch, groups, -1, kernel_h * kernel_w, *size)
    return (kernel.flatten(2, 3).unsqueeze(2) * patches).sum(3).flatten(1, 2)


def shifted(input: Tensor, kernel: Tensor, stride: int, padding: int, dilation: int) -> Tensor:
    """A product for each tap, which the compiler fuses into one loop."""
    _, groups, _, kernel_w, rows, columns = kernel.shape
    padded = pad(input, [padding] * 4).unflatten(1, (groups, -1))
    output = None
    # One `unbind` has a far cheaper backward pass than an index for each tap.
    for tap, weights in enumerate(kernel.flatten(2, 3).unsqueeze(2).unbind(3)):
        top, left = tap // kernel_w * dilation, tap % kernel_w * dilation
        bottom, right = top + (rows - 1) * stride + 1, left + (columns - 1) * stride + 1
        window = padded[..., top:bottom:stride, left:right:stride]
        output = window * weights if output is None else output.addcmul(window, weights)
    assert output is not None
    return output.flatten(1, 2)


def plain_layer(layer: Any, core: Formula, input: Tensor) -> Tensor:
    """Generate `layer`'s kernels in plain PyTorch, and apply them with `core`."""
    pooled = input if layer.stride == (1, 1) else avg_pool2d(input, layer.stride, ceil_mode=True)
    return core(input, layer.conv2(layer.conv1(pooled)).unflatten(1, (-1, *layer.kernel_size)))


@dataclass(frozen=True)
class Involution(WindowCase):
    group_width: int = 16

    operator = "involution"
    limit_name = "depthwise"
    rivals = (
        Rival("unfold", lambda case, _: partial(unfolded, **case.window), unfolds=True),
        Rival("shifted", lambda case, _: partial(shifted, **case.window)),
        Rival("shifted-compiled", lambda case, _: partial(shifted, **case.window), compiled=True),
    )

    @classmethod
    def draw(cls, random: Random, batch: int, channels: int, height: int, width: int) -> Self:
        groups, group_width = draws.grouping(random, channels)
        window = draws.window(random, odd=True)
        return cls(batch, groups * group_width, height, width, *window, group_width)

    def operands(self, setting: Setting) -> list[Tensor]:
        rows = self.channels // self.group_width * self.kernel**2
        generated = setting.activation(torch.randn(self.batch, rows, *self.output_size))
        kernel = generated.unflatten(1, (-1, self.kernel, self.kernel))
        return [*super().operands(setting), kernel]

    def function(self, setting: Setting) -> Formula:
        return partial(functional.involution2d, **self.window)

    def layer(self, setting: Setting) -> torch.nn.Module:
        return nn.Involution2d(
            self.channels,
            self.kernel,
            self.stride,
            dilation=self.dilation,
            group_channels=self.group_width,
            reduction=min(self.channels, 4),
        )

    def twin(self, layer: Any, core: Formula) -> Formula:
        return partial(plain_layer, layer, core)

    def limit(self, setting: Setting) -> Formula:
        weight = setting.parameter(torch.randn(self.channels, 1, self.kernel, self.kernel))
        return lambda input, _: conv2d(input, weight, groups=self.channels, **self.window)


USER_CASES = [
    # RedNet: the stem, then each stage's first block and the others.
    Involution(4, 32, 112, 112, kernel=3),
    Involution(8, 64, 56, 56, kernel=7),
    Involution(8, 128, 56, 56, kernel=7, stride=2),
    Involution(8, 128, 28, 28, kernel=7),
    Involution(8, 256, 28, 28, kernel=7, stride=2),
    Involution(8, 256, 14, 14, kernel=7),
    Involution(8, 512, 14, 14, kernel=7, stride=2),
    Involution(8, 512, 7, 7, kernel=7),
    # A detector's neck.
    Involution(1, 256, 200, 336, kernel=7),
]
