"""RedNet under a feature pyramid: Faster R-CNN and Semantic FPN."""

from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.ops import box_area

from adaconv.models.detector import BINS, Detector, Pooler
from adaconv.models.parts import conv_bn_relu, resize
from adaconv.models.rednet import STAGE_CHANNELS, RedNetBackbone
from adaconv.nn import Involution2d
from adaconv.ops.roi.function import deform_roi_pool

_WIDTH = 256


def _pyramid(
    name: str, in_chans: int, plain: bool, stem_kernel_size: int, involution_neck: bool
) -> BackboneWithFPN:
    pyramid = BackboneWithFPN(
        RedNetBackbone(name, in_chans, plain, stem_kernel_size),
        {stage: str(level) for level, stage in enumerate(STAGE_CHANNELS)},
        list(STAGE_CHANNELS.values()),
        _WIDTH,
    )
    if involution_neck and not plain:
        pyramid.fpn.layer_blocks = nn.ModuleList(Involution2d(_WIDTH, 7) for _ in STAGE_CHANNELS)
    for conv in pyramid.fpn.modules():
        if isinstance(conv, nn.Conv2d):
            nn.init.xavier_uniform_(conv.weight)
    return pyramid


class _PyramidPooler(Pooler):
    """Aligned RoI pooling from the level that suits a box's size. torchvision's cannot export."""

    def pool(self, features: dict[str, Tensor], rois: Tensor) -> Tensor:
        levels = (box_area(rois[:, 1:]).sqrt() / 56).log2().floor().clamp(0, 3)
        pooled = features["0"].new_zeros(rois.shape[0], _WIDTH, BINS, BINS)
        for level in range(4):
            chosen = torch.where(levels == level)[0]
            maps, scale = features[str(level)], 1 / (4 << level)
            bins = deform_roi_pool(maps, rois[chosen], None, BINS, scale, sampling_ratio=2)
            pooled[chosen] = bins.to(pooled.dtype)
        return pooled


def faster_rcnn(
    name: str,
    num_classes: int = 81,
    in_chans: int = 3,
    plain: bool = False,
    stem_kernel_size: int = 7,
    involution_neck: bool = False,
    anchor_sizes: tuple[int, ...] = (32, 64, 128, 256, 512),
    **options: Any,
) -> Detector:
    """`anchor_sizes` holds one side for each of the pyramid's five levels."""
    if len(anchor_sizes) != 5:
        raise ValueError(f"anchor_sizes needs one side for each of 5 levels; got {anchor_sizes}")
    backbone = _pyramid(name, in_chans, plain, stem_kernel_size, involution_neck)
    anchors = [[size] for size in anchor_sizes]
    options = {"box_roi_pool": _PyramidPooler(), **options}
    return Detector(backbone, in_chans, anchors, num_classes=num_classes, **options)


class SemanticFPN(nn.Module):
    """Brings every pyramid level to stride 4, an octave a convolution, and classifies the sum."""

    def __init__(
        self,
        name: str,
        num_classes: int = 19,
        in_chans: int = 3,
        plain: bool = False,
        stem_kernel_size: int = 7,
        involution_neck: bool = False,
    ) -> None:
        super().__init__()
        self.backbone = _pyramid(name, in_chans, plain, stem_kernel_size, involution_neck)
        self.backbone.fpn.extra_blocks = None
        self.finest = conv_bn_relu(_WIDTH, 128, 3)
        self.branches = nn.ModuleList(
            nn.Sequential(*[conv_bn_relu(128 if step else _WIDTH, 128, 3) for step in range(level)])
            for level in (1, 2, 3)
        )
        self.classifier = nn.Sequential(nn.Dropout2d(0.1), nn.Conv2d(128, num_classes, 1))

    def forward(self, images: Tensor) -> Tensor:
        levels = list(self.backbone(images).values())
        total = self.finest(levels[0])
        for level, branch in enumerate(self.branches, start=1):
            maps = levels[level]
            for step, finer in zip(branch.children(), reversed(levels[:level]), strict=True):
                maps = resize(step(maps), finer)
            total = total + maps
        return resize(self.classifier(total), images)
