"""Deformable Faster R-CNN and R-FCN: one map at stride 16, pooled in bins that move."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import RPNHead

from adaconv.models.deformable import dilated_backbone, new_layer
from adaconv.models.detector import ASPECT_RATIOS, BINS, Detector, Pooler
from adaconv.nn import DeformPSRoIPool, DeformPSRoIPoolPack

_STRIDE = 16
_RECIPE: dict[str, Any] = {
    "min_size": 600,
    "max_size": 1000,
    "size_divisible": _STRIDE,
    "rpn_pre_nms_top_n_train": 2000,
    "rpn_pre_nms_top_n_test": 2000,
    "rpn_post_nms_top_n_train": 300,
    "rpn_post_nms_top_n_test": 300,
    "box_batch_size_per_image": 128,
    "box_nms_thresh": 0.3,
}


def _pool(plain: bool, output_dim: int, group_size: int, **offsets: Any) -> DeformPSRoIPool:
    geometry = 1 / _STRIDE, output_dim, group_size, BINS
    if plain:
        return DeformPSRoIPool(*geometry, sample_per_part=4)
    return DeformPSRoIPoolPack(*geometry, sample_per_part=4, **offsets)


class _Backbone(nn.Module):
    """Gives the RPN the third stage, and the RoI head the fourth, narrowed."""

    def __init__(self, body: nn.Module, channels: int, out_channels: int) -> None:
        super().__init__()
        self.body = body
        self.out_channels = out_channels
        self.narrow = nn.Sequential(
            new_layer(nn.Conv2d(channels, out_channels, 1)), nn.ReLU(inplace=True)
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        stages = self.body(images)
        return OrderedDict(rpn=stages["layer3"], roi=self.narrow(stages["layer4"]))


def _keep_rpn_map(rpn: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    images, features, targets = arguments
    return images, {"rpn": features["rpn"]}, targets


class _Pooler(Pooler):
    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head

    def pool(self, features: dict[str, Tensor], rois: Tensor) -> Any:
        # torchvision's far corners are exclusive, this pooling's inclusive.
        return self.head(features["roi"], rois - rois.new_tensor([0, 0, 0, 1, 1]))


class _Vote(nn.Module):
    """Averages a RoI's bins, each read from its own score map."""

    def __init__(self, channels: int, outputs: int, offset_classes: int, plain: bool) -> None:
        super().__init__()
        self.scores = new_layer(nn.Conv2d(channels, outputs * BINS**2, 1))
        self.pool = _pool(
            plain, outputs, BINS, offset_classes=offset_classes, feature_channels=channels
        )

    def forward(self, maps: Tensor, rois: Tensor) -> Tensor:
        features = [maps] if isinstance(self.pool, DeformPSRoIPoolPack) else []
        return self.pool(self.scores(maps), rois, *features).mean((2, 3))


class _RFCNHead(nn.Module):
    def __init__(self, channels: int, num_classes: int, plain: bool) -> None:
        super().__init__()
        self.classes = _Vote(channels, num_classes, num_classes, plain)
        self.boxes = _Vote(channels, 8, 1, plain)

    def forward(self, maps: Tensor, rois: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.classes(maps, rois)
        background, box = self.boxes(maps, rois).chunk(2, dim=1)
        # All classes share one box, where torchvision expects one each.
        return logits, torch.cat([background, box.repeat(1, logits.shape[1] - 1)], dim=1)


def detector(
    head: str,
    name: str,
    num_classes: int = 81,
    in_chans: int = 3,
    plain: bool = False,
    deform_stages: Sequence[int] = (4,),
    offset_groups: int = 4,
    anchor_sizes: Sequence[int] | None = None,
    **options: Any,
) -> Detector:
    """`head` is "faster_rcnn" or "rfcn". On ResNet-18 it has half the paper's width."""
    body, channels = dilated_backbone(name, in_chans, () if plain else deform_stages, offset_groups)
    small = name == "resnet18"
    width = 512 if small else 1024
    anchor_sizes = anchor_sizes or ((32, 64, 128, 256, 512) if small else (64, 128, 256, 512))

    rpn_head = RPNHead(width // 2, len(anchor_sizes) * len(ASPECT_RATIOS))
    rpn_head.conv[0][0] = new_layer(nn.Conv2d(channels // 2, width // 2, 3, padding=1))
    if head == "rfcn":
        backbone = _Backbone(body, channels, width)
        pooler = _Pooler(_RFCNHead(width, num_classes, plain))
        box_head, box_predictor = nn.Identity(), nn.Identity()
    else:
        backbone = _Backbone(body, channels, width // 4)
        pooler = _Pooler(_pool(plain, width // 4, group_size=1))
        box_head = TwoMLPHead(width // 4 * BINS**2, width)
        box_predictor = FastRCNNPredictor(width, num_classes)
    options |= {"box_roi_pool": pooler, "box_head": box_head, "box_predictor": box_predictor}
    model = Detector(backbone, in_chans, [anchor_sizes], rpn_head=rpn_head, **_RECIPE | options)
    model.rpn.register_forward_pre_hook(_keep_rpn_map)
    return model
