"""Pieces that several networks share."""

from collections import OrderedDict
from collections.abc import Sequence

import torch.nn.functional as F
import torchvision
from torch import Tensor, nn


def named(**modules: nn.Module) -> nn.Sequential:
    """Chain modules under the names that the authors' checkpoints give them."""
    return nn.Sequential(OrderedDict(modules))


def conv_bn_relu(
    in_channels: int, out_channels: int, kernel_size: int, stride: int = 1, dilation: int = 1
) -> nn.Sequential:
    padding = dilation * (kernel_size // 2)
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, dilation, bias=False)
    return named(conv=conv, bn=nn.BatchNorm2d(out_channels), relu=nn.ReLU(inplace=True))


def resize(maps: Tensor, like: Tensor, align_corners: bool = False) -> Tensor:
    return F.interpolate(maps, like.shape[-2:], mode="bilinear", align_corners=align_corners)


def resnet(name: str, in_chans: int, num_classes: int = 1) -> torchvision.models.ResNet:
    """Return torchvision's classifier, whose residual branches start switched off."""
    model = torchvision.models.get_model(name, num_classes=num_classes, zero_init_residual=True)
    model.conv1 = nn.Conv2d(in_chans, 64, 7, stride=2, padding=3, bias=False)
    nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out")
    return model


def dilate(stage: nn.Sequential, dilations: Sequence[int]) -> None:
    """Trade a ResNet stage's stride for one dilation a block; the last one repeats."""
    for index, block in enumerate(stage):
        dilation = dilations[min(index, len(dilations) - 1)]
        for conv in block.modules():
            if isinstance(conv, nn.Conv2d):
                conv.stride = (1, 1)
                if conv.kernel_size == (3, 3):
                    conv.dilation = conv.padding = (dilation, dilation)
