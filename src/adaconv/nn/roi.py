"""The deformable RoI pooling layers."""

from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from adaconv.nn.base import Device, Layer, check_channels, check_divides, factory, zero_parameters
from adaconv.ops.roi.function import deform_psroi_pool, deform_roi_pool
from adaconv.runtime import checks
from adaconv.runtime.checks import Size


class DeformRoIPool(Layer):
    """`adaconv.functional.deform_roi_pool` as a layer: the caller passes the offsets."""

    settings = ("output_size", "spatial_scale", "sampling_ratio", "gamma")

    def __init__(
        self,
        output_size: Size,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
    ) -> None:
        super().__init__()
        self.output_size = checks.pair("output_size", output_size)
        self.spatial_scale = spatial_scale
        self.sampling_ratio = sampling_ratio
        self.gamma = gamma

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None = None) -> Tensor:
        options = self.output_size, self.spatial_scale, self.sampling_ratio, self.gamma
        return deform_roi_pool(input, rois, offset, *options)


class DeformRoIPoolPack(DeformRoIPool):
    """mmcv's layer: pools rigidly, predicts each bin's offset from the result, and pools again.

    The arguments are `DeformRoIPool`'s, with `output_channels`, the input's channel count, and
    `deform_fc_channels`, the predictor's hidden width.
    """

    offset_lr_multiplier = 0.01

    def __init__(
        self,
        output_size: Size,
        output_channels: int,
        deform_fc_channels: int = 1024,
        spatial_scale: float = 1.0,
        sampling_ratio: int = 0,
        gamma: float = 0.1,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(output_size, spatial_scale, sampling_ratio, gamma)
        self.output_channels = checks.integer("output_channels", output_channels)
        self.deform_fc_channels = checks.integer("deform_fc_channels", deform_fc_channels)
        self._build_predictors(self.output_size[0] * self.output_size[1], factory(device, dtype))
        self.reset_parameters()

    def _build_predictors(self, bins: int, place: dict) -> None:
        hidden = self.deform_fc_channels
        self.offset_fc = _perceptron([self.output_channels * bins, hidden, hidden, 2 * bins], place)

    def reset_parameters(self) -> None:
        for predictor in self.children():
            *hidden, last = (each for each in predictor.children() if isinstance(each, nn.Linear))
            for linear in hidden:
                linear.reset_parameters()
            zero_parameters(last)

    def offset_parameters(self) -> list[nn.Parameter]:
        return list(self.parameters())

    def predict(self, input: Tensor, rois: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the `(R, 2, Ph, Pw)` offsets, and the `(R, 1, Ph, Pw)` mask if there is one."""
        check_channels(input, self.output_channels)
        features = super().forward(input, rois).flatten(1)
        return self.offset_fc(features).unflatten(1, (2, *self.output_size)), self._mask(features)

    def _mask(self, features: Tensor) -> Tensor | None:
        return None

    def forward(self, input: Tensor, rois: Tensor) -> Tensor:  # type: ignore[override]
        offset, mask = self.predict(input, rois)
        pooled = super().forward(input, rois, offset)
        return pooled if mask is None else pooled * mask


class ModulatedDeformRoIPoolPack(DeformRoIPoolPack):
    """`DeformRoIPoolPack` that also predicts a factor on each bin, 0.5 in a new layer."""

    def _build_predictors(self, bins: int, place: dict) -> None:
        super()._build_predictors(bins, place)
        widths = [self.output_channels * bins, self.deform_fc_channels, bins]
        self.mask_fc = _perceptron(widths, place).append(nn.Sigmoid())

    def _mask(self, features: Tensor) -> Tensor:
        return self.mask_fc(features).unflatten(1, (1, *self.output_size))


class DeformPSRoIPool(Layer):
    """`adaconv.functional.deform_psroi_pool` as a layer: the caller passes the offsets."""

    settings: ClassVar[tuple[str, ...]] = (
        "spatial_scale",
        "output_dim",
        "group_size",
        "pooled_size",
        "part_size",
        "sample_per_part",
        "trans_std",
    )

    def __init__(
        self,
        spatial_scale: float,
        output_dim: int,
        group_size: int,
        pooled_size: int,
        part_size: int = 0,
        sample_per_part: int = 1,
        trans_std: float = 0.1,
    ) -> None:
        super().__init__()
        self.spatial_scale = spatial_scale
        self.output_dim = checks.integer("output_dim", output_dim)
        self.group_size = checks.integer("group_size", group_size)
        self.pooled_size = checks.integer("pooled_size", pooled_size)
        self.part_size = checks.integer("part_size", part_size, minimum=0) or self.pooled_size
        self.sample_per_part = checks.integer("sample_per_part", sample_per_part)
        self.trans_std = trans_std

    def forward(self, input: Tensor, rois: Tensor, offset: Tensor | None = None) -> Tensor:
        sizes = self.output_dim, self.group_size, self.pooled_size, self.part_size
        return deform_psroi_pool(
            input, rois, offset, self.spatial_scale, *sizes, self.sample_per_part, self.trans_std
        )


class DeformPSRoIPoolPack(DeformPSRoIPool):
    """`DeformPSRoIPool` that predicts its own offsets, in either of the paper's two ways.

    Args:
        offset_classes: how many blocks of the `output_dim` channels have offsets of their own:
            1 is class-agnostic, `output_dim` class-specific.
        feature_channels: if None, one linear layer, `offset_fc`, reads the rigidly pooled input,
            as in Deformable Faster R-CNN. Otherwise a 1x1 convolution, `conv_offset`, turns
            `features` of this many channels into offset maps that are pooled rigidly, as in R-FCN.
    """

    settings = (*DeformPSRoIPool.settings, "offset_classes")

    def __init__(
        self,
        spatial_scale: float,
        output_dim: int,
        group_size: int,
        pooled_size: int,
        part_size: int = 0,
        sample_per_part: int = 1,
        trans_std: float = 0.1,
        *,
        offset_classes: int = 1,
        feature_channels: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        sizes = output_dim, group_size, pooled_size, part_size
        super().__init__(spatial_scale, *sizes, sample_per_part, trans_std)
        classes = check_divides("offset_classes", offset_classes, "output_dim", output_dim)
        self.offset_classes, self.feature_channels = classes, feature_channels
        place = factory(device, dtype)
        if feature_channels is None:
            values = 2 * classes * self.part_size**2
            self.offset_fc = nn.Linear(output_dim * pooled_size**2, values, **place)
            self.offset_lr_multiplier = DeformRoIPoolPack.offset_lr_multiplier
        else:
            self.conv_offset = nn.Conv2d(feature_channels, 2 * classes * group_size**2, 1, **place)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        zero_parameters(self)

    def offset_parameters(self) -> list[nn.Parameter]:
        return list(self.parameters())

    def predict(
        self, input: Tensor, rois: Tensor, features: Tensor | None = None
    ) -> tuple[Tensor, None]:
        """Return the `(R, 2 * offset_classes, part_size, part_size)` offsets, and no mask."""
        channels, parts = 2 * self.offset_classes, self.part_size
        if self.feature_channels is None:
            if features is not None:
                raise ValueError("features needs a layer built with feature_channels")
            offset = self.offset_fc(super().forward(input, rois).flatten(1))
            return offset.unflatten(1, (channels, parts, parts)), None
        features = input if features is None else features
        check_channels(features, self.feature_channels)
        options = self.spatial_scale, channels, self.group_size, parts, 0, self.sample_per_part
        return deform_psroi_pool(self.conv_offset(features), rois, None, *options), None

    def forward(self, input: Tensor, rois: Tensor, features: Tensor | None = None) -> Tensor:
        """Pool the score maps `input`. `features`, if the layer reads any, default to `input`."""
        return super().forward(input, rois, self.predict(input, rois, features)[0])


def _perceptron(widths: list[int], place: dict) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += nn.Linear(inputs, outputs, **place), nn.ReLU(inplace=True)
    return nn.Sequential(*layers[:-1])
