"""The DCNv3 and DCNv4 core against the `grid_sample` formula."""

from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, Self

import torch
from torch import Tensor

from adaconv import functional, nn
from adaconv.bench import draws
from adaconv.bench.case import Formula, Rival, Setting, WindowCase
from adaconv.bench.operators.sampling import sampler


def _grid_sample(case: "DeformAggregate", setting: Setting) -> Formula:
    sample = sampler(case, setting, column_major=True)
    maps, taps, size = case.batch * case.groups, case.kernel**2, case.output_size

    def by_group(tensor: Tensor, *shape: int) -> Tensor:
        return tensor.permute(0, 3, 1, 2).reshape(maps, *shape)

    def forward(input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        shifts = by_group(offset, taps, 2, -1).transpose(2, 3)
        samples = sample(by_group(input, -1, case.height, case.width), shifts)
        output = (samples * by_group(mask, 1, taps, -1)).sum(2).view(len(input), -1, *size)
        return output.permute(0, 2, 3, 1).contiguous().to(input.dtype)

    return forward


@dataclass(frozen=True)
class DeformAggregate(WindowCase):
    group_width: int = 16

    operator = "deform_aggregate"
    layouts = ("channels-last",)
    rivals = (
        Rival("grid_sample", _grid_sample, unfolds=True),
        Rival("grid_sample-compiled", _grid_sample, compiled=True, unfolds=True),
    )

    @classmethod
    def draw(cls, random: Random, batch: int, channels: int, height: int, width: int) -> Self:
        groups, group_width = draws.grouping(random, channels)
        window = draws.window(random, odd=True)
        return cls(batch, groups * group_width, height, width, *window, group_width)

    @property
    def groups(self) -> int:
        return self.channels // self.group_width

    def work(self) -> int:
        return super().work() * (1 + 3 // self.group_width + self.groups // 64)

    def operands(self, setting: Setting) -> list[Tensor]:
        samples = self.groups * self.kernel**2
        offset = setting.activation(2 * torch.randn(self.batch, 2 * samples, *self.output_size))
        mask = setting.activation(torch.rand(self.batch, samples, *self.output_size))
        return [maps.permute(0, 2, 3, 1) for maps in (*super().operands(setting), offset, mask)]

    def function(self, setting: Setting) -> Formula:
        core = functional.deform_aggregate2d
        return partial(core, kernel_size=self.kernel, groups=self.groups, **self.window)

    def layer(self, setting: Setting) -> torch.nn.Module:
        layer = nn.DCNv3(
            channels=self.channels,
            kernel_size=self.kernel,
            stride=self.stride,
            pad=self.padding,
            dilation=self.dilation,
            group=self.groups,
        )
        torch.nn.init.kaiming_normal_(layer.offset.weight)
        torch.nn.init.normal_(layer.offset.bias)
        return layer

    def twin(self, layer: Any, core: Formula) -> Formula:
        def forward(input: Tensor) -> Tensor:
            side = layer.dw_conv(input.permute(0, 3, 1, 2))
            mask = layer.mask(side).unflatten(3, (self.groups, -1)).softmax(4).flatten(3)
            return layer.output_proj(core(layer.input_proj(input), layer.offset(side), mask))

        return forward


# InternImage: the stages of the tiny model, and the last stage of the large one.
USER_CASES = [
    DeformAggregate(4, 64, 56, 56, kernel=3),
    DeformAggregate(4, 128, 28, 28, kernel=3),
    DeformAggregate(4, 256, 14, 14, kernel=3),
    DeformAggregate(4, 512, 7, 7, kernel=3),
    DeformAggregate(4, 1280, 12, 12, kernel=3),
]
