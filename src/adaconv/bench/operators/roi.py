"""Both RoI pooling operators against torchvision's rigid ones, with the same samples per bin."""

from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Self

import torch
from torch import Tensor

from adaconv import functional, nn
from adaconv.bench import draws
from adaconv.bench.case import Case, Formula, Rival, Setting

_STEP = 16  # Image pixels per map pixel.
_OFFSET_SCALE = 0.1


@dataclass(frozen=True)
class _Pooling(Case):
    rois: int
    samples: int
    bins: int = 7

    def operands(self, setting: Setting) -> list[Tensor]:
        # Whole corners inside the image: there the rigid operators' border rules equal ours.
        ends = torch.rand(self.rois, 2, 2).sort(1).values
        image = torch.tensor([self.width, self.height]) * _STEP
        corners = (ends * (image - 4) + torch.tensor([[1], [2]])).floor().flatten(1)
        images = torch.randint(self.batch, (self.rois, 1)).sort(0).values
        offset = setting.activation(torch.randn(self.rois, 2, self.bins, self.bins)).contiguous()
        rois = setting.parameter(torch.cat([images, corners], 1))
        return [*super().operands(setting), rois, offset]

    def layer_inputs(self, operands: list[Tensor]) -> list[Tensor]:
        return operands


def _roi_align(case: "RoIPool", setting: Setting) -> Formula:
    from torchvision.ops import roi_align

    options = case.bins, 1 / _STEP, case.samples
    return lambda input, rois, _: roi_align(input, rois.detach(), *options, aligned=True)


@dataclass(frozen=True)
class RoIPool(_Pooling):
    operator = "roi_pool"
    rivals = (Rival("torchvision", _roi_align, ("torchvision",)),)

    @classmethod
    def draw(cls, random: Random, batch: int, channels: int, height: int, width: int) -> Self:
        rois, samples = draws.log_uniform(random, 1, 1000), random.choice((0, 1, 2, 2, 4))
        return cls(batch, channels, height, width, rois, samples, random.choice((1, 3, 7, 7, 14)))

    def work(self) -> int:
        samples = (self.samples * self.bins) ** 2 or self.bins**2 + self.height * self.width // 4
        return super().work() + self.rois * self.channels * samples

    def function(self, setting: Setting) -> Formula:
        return partial(
            functional.deform_roi_pool,
            output_size=self.bins,
            spatial_scale=1 / _STEP,
            sampling_ratio=self.samples,
            gamma=_OFFSET_SCALE,
        )

    def layer(self, setting: Setting) -> torch.nn.Module:
        return nn.DeformRoIPool(self.bins, 1 / _STEP, self.samples, _OFFSET_SCALE)

    def expected(self, ours: Formula) -> Formula:
        return lambda input, rois, _: ours(input, rois, None)


def _ps_roi_align(case: "PSRoIPool", setting: Setting) -> Formula:
    from torchvision.ops import ps_roi_align

    options = case.bins, 1 / _STEP, case.samples
    return lambda input, rois, _: ps_roi_align(input.to(rois.dtype), rois.detach(), *options)


@dataclass(frozen=True)
class PSRoIPool(_Pooling):
    operator = "psroi_pool"
    rivals = (Rival("torchvision", _ps_roi_align, ("torchvision",)),)

    @classmethod
    def draw(cls, random: Random, batch: int, channels: int, height: int, width: int) -> Self:
        rois, samples = draws.log_uniform(random, 1, 1000), random.choice((1, 2, 4))
        bins = random.choice((1, 3, 7, 7))
        return cls(batch, max(channels // bins**2, 1) * bins**2, height, width, rois, samples, bins)

    def work(self) -> int:
        return super().work() + self.rois * self.channels * self.samples**2

    @property
    def options(self) -> dict[str, int | float]:
        return {
            "spatial_scale": 1 / _STEP,
            "output_dim": self.channels // self.bins**2,
            "group_size": self.bins,
            "pooled_size": self.bins,
            "sample_per_part": self.samples,
            "trans_std": _OFFSET_SCALE,
        }

    def function(self, setting: Setting) -> Formula:
        return partial(functional.deform_psroi_pool, **self.options)  # type: ignore[arg-type]

    def layer(self, setting: Setting) -> torch.nn.Module:
        return nn.DeformPSRoIPool(**self.options)  # type: ignore[arg-type]

    def expected(self, ours: Formula) -> Formula:
        def rigid(input: Tensor, rois: Tensor, offset: Tensor) -> Tensor:
            # torchvision's far corners are exclusive, and its samples lie half a step further.
            half_step = 0.5 / (self.samples * self.bins * _OFFSET_SCALE)
            inclusive = rois - rois.new_tensor([0, 0, 0, 1, 1])
            return ours(input, inclusive, rois.new_full(offset.shape, half_step))

        return rigid


USER_CASES = [
    # Faster R-CNN on one map and on a pyramid level, then R-FCN on VOC.
    RoIPool(1, 256, 38, 50, rois=300, samples=0),
    RoIPool(2, 256, 50, 84, rois=1000, samples=2),
    PSRoIPool(1, 49 * 21, 38, 50, rois=300, samples=4),
    PSRoIPool(2, 49 * 21, 38, 50, rois=1000, samples=2),
]
