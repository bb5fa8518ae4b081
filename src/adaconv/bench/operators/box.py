"""Box convolution against cumulative sums and gathers."""

from dataclasses import dataclass
from functools import partial
from math import ceil
from random import Random
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from adaconv import functional, nn
from adaconv.bench.case import Case, Formula, Rival, Setting


def cumsum_and_gather(input: Tensor, boxes: Tensor, stride: int) -> Tensor:
    """Read an integral image along one axis, then along the other.

    It subtracts sums in float32, so it loses accuracy on large maps, unlike ours.
    """
    top, bottom, left, right = boxes[..., None, None].unbind(2)
    integral = pad(input.to(boxes.dtype).cumsum(2).cumsum(3), (1, 0, 1, 0)).unsqueeze(2)
    integral = integral.expand(-1, -1, boxes.shape[1], -1, -1)
    strips = _read(integral, 3, bottom + 1, stride) - _read(integral, 3, top, stride)
    sums = _read(strips, 4, right + 1, stride) - _read(strips, 4, left, stride)
    area = (bottom - top + 1) * (right - left + 1)
    return (sums * area.reciprocal()).flatten(1, 2).to(input.dtype)


def _read(integral: Tensor, axis: int, edge: Tensor, stride: int) -> Tensor:
    size, whole = integral.shape[axis] - 1, edge.detach().floor()
    outputs = torch.arange(0, size, stride, device=edge.device)
    index = whole.long() + (outputs.unsqueeze(1) if axis == 3 else outputs)
    shape = [*integral.shape[:axis], len(outputs), *integral.shape[axis + 1 :]]
    below = integral.gather(axis, index.clamp(0, size).expand(shape))
    above = integral.gather(axis, (index + 1).clamp(0, size).expand(shape))
    return below.lerp(above, edge - whole)


def _formula(case: "Box", setting: Setting) -> Formula:
    return partial(cumsum_and_gather, stride=case.stride)


@dataclass(frozen=True)
class Box(Case):
    boxes: int
    stride: int = 1

    operator = "box"
    limit_name = "write"
    rivals = (Rival("cumsum", _formula), Rival("cumsum-compiled", _formula, compiled=True))

    @classmethod
    def draw(cls, random: Random, batch: int, channels: int, height: int, width: int) -> Self:
        boxes, stride = random.choice((1, 2, 3, 4, 4, 8)), random.choice((1, 1, 1, 2, 3))
        return cls(batch, channels, height, width, boxes, stride)

    def work(self) -> int:
        return 4 * self.boxes * super().work()

    def operands(self, setting: Setting) -> list[Tensor]:
        ends = (torch.rand(self.channels, self.boxes, 2, 2) - 0.5).sort().values
        boxes = (ends * torch.tensor([[self.height], [self.width]])).flatten(2)
        return [*super().operands(setting), setting.parameter(boxes)]

    def function(self, setting: Setting) -> Formula:
        return partial(functional.box_conv2d, stride=self.stride)

    def layer(self, setting: Setting) -> torch.nn.Module:
        sizes = self.channels, self.boxes, self.height, self.width
        return nn.BoxConv2d(*sizes, 1, self.stride, self.stride)

    def twin(self, layer: Any, core: Formula) -> Formula:
        def forward(input: Tensor) -> Tensor:
            rows = torch.stack([layer.x_min, layer.x_max], 2) * self.height
            columns = torch.stack([layer.y_min, layer.y_max], 2) * self.width
            return core(input, torch.cat([rows, columns], 2))

        return forward

    def limit(self, setting: Setting) -> Formula:
        size = ceil(self.height / self.stride), ceil(self.width / self.stride)
        shape = self.batch, self.channels * self.boxes, *size
        return lambda input, _: _Write.apply(input, shape)


class _Write(torch.autograd.Function):
    """Writes the output; backward, reads its gradient and writes the input's."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, shape: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(input)
        return input.new_ones(shape)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return torch.empty_like(*ctx.saved_tensors).fill_(grad_output.sum()), None


# BoxENet on 512x1024 images.
USER_CASES = [
    Box(4, 16, 128, 256, boxes=4),
    Box(1, 32, 128, 256, boxes=4),
    Box(1, 16, 64, 128, boxes=4),
    Box(4, 32, 64, 128, boxes=4),
]
