"""What every detector adds to torchvision's Faster R-CNN."""

from collections.abc import Sequence
from inspect import signature
from typing import Any, Self

from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator

ASPECT_RATIOS = (0.5, 1.0, 2.0)
_OPTIONS = {*signature(FasterRCNN).parameters, "size_divisible", "fixed_size", "_skip_resize"}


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
