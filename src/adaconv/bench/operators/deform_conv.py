"""Deformable convolution (v2) against torchvision, `grid_sample` and two inference engines."""

from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from adaconv import functional, nn
from adaconv.bench import draws
from adaconv.bench.case import Formula, Rival, Setting, WindowCase
from adaconv.bench.operators import engines
from adaconv.bench.operators.sampling import sampler
from adaconv.runtime.tensors import cast


def _with_mask_last(function: Formula, case: "DeformConv") -> Formula:
    function = partial(function, **case.window)
    return lambda input, offset, mask, *parameters: function(input, offset, *parameters, mask=mask)


def _torchvision(case: "DeformConv", setting: Setting) -> Formula:
    from torchvision.ops import deform_conv2d

    # Its kernels have no bfloat16.
    function, dtype = _with_mask_last(deform_conv2d, case), setting.parameter_dtype
    return lambda *operands: function(*(cast(each, dtype) for each in operands))


def _grid_sample(case: "DeformConv", setting: Setting) -> Formula:
    sample = sampler(case, setting, column_major=False)
    maps, taps, size = case.batch * case.offset_groups, case.kernel**2, case.output_size

    def forward(
        input: Tensor, offset: Tensor, mask: Tensor, weight: Tensor, bias: Tensor
    ) -> Tensor:
        dy, dx = offset.reshape(maps, taps, 2, -1).unbind(2)
        samples = sample(input.reshape(maps, -1, *input.shape[2:]), torch.stack([dx, dy], 3))
        columns = (samples * mask.reshape(maps, 1, taps, -1)).view(len(input), -1, *size)
        return conv2d(columns, weight.flatten(1)[..., None, None], bias, groups=case.groups)

    return forward


@dataclass(frozen=True)
class DeformConv(WindowCase):
    outputs: int = 0
    offset_groups: int = 1
    groups: int = 1

    operator = "deform_conv"
    limit_name = "conv2d"
    rivals = (
        Rival("torchvision", _torchvision, ("torchvision",), unfolds=True),
        Rival("grid_sample", _grid_sample, unfolds=True),
        Rival("onnxruntime", engines.onnxruntime, ("onnx", "onnxruntime"), engine=True),
        Rival("openvino", engines.openvino, ("onnx", "openvino"), engine=True),
    )

    @classmethod
    def draw(cls, random: Random, batch: int, channels: int, height: int, width: int) -> Self:
        window, (offset_groups, group_width) = (
            draws.window(random),
            draws.grouping(random, channels),
        )
        channels = offset_groups * group_width
        offset_groups = random.choice((1, offset_groups))
        outputs, groups = draws.weight_shape(random, channels)
        return cls(batch, channels, height, width, *window, outputs, offset_groups, groups)

    def work(self) -> int:
        # The matrix products, with the layer's offset convolution, weigh in when they are wide.
        outputs = self.outputs // self.groups + 3 * self.offset_groups * self.kernel**2
        return super().work() * (2 + outputs // 256)

    def operands(self, setting: Setting) -> list[Tensor]:
        pairs = self.offset_groups * self.kernel**2
        weight = torch.randn(self.outputs, self.channels // self.groups, self.kernel, self.kernel)
        return [
            *super().operands(setting),
            setting.activation(2 * torch.randn(self.batch, 2 * pairs, *self.output_size)),
            setting.activation(torch.rand(self.batch, pairs, *self.output_size)),
            setting.parameter(weight / weight[0].numel() ** 0.5),
            setting.parameter(torch.randn(self.outputs)),
        ]

    def function(self, setting: Setting) -> Formula:
        return _with_mask_last(functional.deform_conv2d, self)

    def layer(self, setting: Setting) -> torch.nn.Module:
        layer = nn.ModulatedDeformConv2dPack(
            self.channels,
            self.outputs,
            self.kernel,
            groups=self.groups,
            deform_groups=self.offset_groups,
            **self.window,
        )
        torch.nn.init.kaiming_normal_(layer.conv_offset.weight)
        return layer

    def twin(self, layer: Any, core: Formula) -> Formula:
        def forward(input: Tensor) -> Tensor:
            offset, mask = layer.conv_offset(input).split(
                2 * self.offset_groups * self.kernel**2, 1
            )
            return core(input, offset, mask.sigmoid(), layer.weight, layer.bias)

        return forward

    def limit(self, setting: Setting) -> Formula:
        plain = partial(conv2d, groups=self.groups, **self.window)
        return lambda input, offset, mask, weight, bias: plain(input, weight, bias)


USER_CASES = [
    # Deformable ResNet and CenterNet.
    DeformConv(2, 64, 64, 64, kernel=3, outputs=64),
    DeformConv(2, 128, 56, 56, kernel=3, stride=2, outputs=128),
    DeformConv(2, 256, 32, 32, kernel=3, outputs=256),
    DeformConv(2, 512, 16, 16, kernel=3, outputs=512),
    DeformConv(1, 512, 24, 32, kernel=3, dilation=2, outputs=512, offset_groups=4),
    # BiRefNet.
    DeformConv(1, 64, 256, 256, kernel=1, outputs=256),
    DeformConv(1, 64, 128, 128, kernel=3, outputs=256),
    DeformConv(1, 64, 64, 64, kernel=7, outputs=256),
    # BasicVSR++ and ProPainter.
    DeformConv(1, 128, 64, 64, kernel=3, outputs=64, offset_groups=16),
    DeformConv(1, 256, 30, 54, kernel=3, outputs=128, offset_groups=16),
]
