"""What every detector adds to torchvision's Faster R-CNN."""

from collections.abc import Sequence
from inspect import signature
from typing import Any, Self
from unittest.mock import patch

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign, nms
from torchvision.ops._utils import convert_boxes_to_roi_format

from adaconv.runtime.tensors import compute_dtype

ASPECT_RATIOS = (0.5, 1.0, 2.0)
BINS = 7
_OPTIONS = {*signature(FasterRCNN).parameters, "size_divisible", "fixed_size", "_skip_resize"}


class Pooler(MultiScaleRoIAlign):
    """Fills the place of torchvision's pooler, which has to be of this class."""

    def __init__(self) -> None:
        super().__init__([], BINS, sampling_ratio=0)

    def pool(self, features: dict[str, Tensor], rois: Tensor) -> Any:
        raise NotImplementedError

    def forward(self, features: dict[str, Tensor], boxes: list[Tensor], sizes: Any) -> Any:
        return self.pool(features, convert_boxes_to_roi_format(boxes))

    __repr__ = nn.Module.__repr__


class Detector(FasterRCNN):
    """Takes a list of images in [0, 1]; returns losses in training, and detections otherwise.

    Args:
        backbone: holds the ResNet or RedNet as `body`.
        anchor_sizes: the anchors' sides in pixels, for each map that the RPN reads.
        freeze: fix the stem, the first stage and the backbone's batch norms, as the papers do:
            detection batches are too small for batch statistics.
        options: those of torchvision's `FasterRCNN`.
    """

    def __init__(
        self,
        backbone: nn.Module,
        in_chans: int,
        anchor_sizes: Sequence[Sequence[int]],
        freeze: bool = False,
        **options: Any,
    ) -> None:
        # torchvision would ignore a misspelt option.
        if unknown := sorted(options.keys() - _OPTIONS):
            raise TypeError(f"detectors have no option {', '.join(unknown)}")
        sizes = tuple(tuple(level) for level in anchor_sizes)
        defaults = {
            "rpn_anchor_generator": AnchorGenerator(sizes, (ASPECT_RATIOS,) * len(sizes)),
            "image_mean": [IMAGENET_DEFAULT_MEAN[channel % 3] for channel in range(in_chans)],
            "image_std": [IMAGENET_DEFAULT_STD[channel % 3] for channel in range(in_chans)],
        }
        super().__init__(backbone, **defaults | options)
        # torchvision computes anchors and boxes in the features' dtype, and bfloat16 under
        # autocast would round coordinates beyond 512 to multiples of four pixels.
        self.rpn.anchor_generator.register_forward_pre_hook(_widen_anchor_maps)
        self.rpn.head.register_forward_hook(_widen_output)
        self.roi_heads.box_predictor.register_forward_hook(_widen_output)
        self.roi_heads.register_forward_pre_hook(_expect_proposals)
        self.frozen = freeze
        if freeze:
            for name, module in self.backbone.body.named_modules():
                early = name.split(".")[0] in ("conv1", "stem", "layer1")
                if early or isinstance(module, nn.BatchNorm2d):
                    module.requires_grad_(False)
            self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen:
            self.backbone.body.eval()
        return self

    def forward(self, images: Any, targets: Any = None) -> Any:
        if not torch.compiler.is_exporting():
            return super().forward(images, targets)
        # torchvision's version branches on the number of boxes, which an export cannot know.
        with patch("torchvision.ops.boxes.batched_nms", _batched_nms):
            return super().forward(images, targets)


def _batched_nms(boxes: Tensor, scores: Tensor, groups: Tensor, threshold: float) -> Tensor:
    spacing = torch.cat([boxes.flatten(), boxes.new_zeros(1)]).max() + 1
    return nms(boxes + spacing * groups[:, None], scores, threshold)


def _expect_proposals(heads: nn.Module, arguments: tuple[Any, ...]) -> None:
    if torch.compiler.is_exporting():
        for proposals in arguments[1]:
            torch._check(proposals.shape[0] > 0)


def _widen(tensor: Tensor) -> Tensor:
    autocast = not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)
    return tensor.to(compute_dtype(tensor)) if autocast else tensor


def _widen_anchor_maps(generator: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    images, levels = arguments
    return images, [_widen(maps[:, :1]) for maps in levels]


def _widen_output(module: nn.Module, arguments: Any, output: Any) -> Any:
    return tree_map_only(Tensor, _widen, output)
