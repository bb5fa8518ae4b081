"""DeepLabv3+ for RGB-D, with ShapeConv in place of every spatial convolution."""

import torch
from torch import Tensor, nn
from torchvision.models._utils import IntermediateLayerGetter

from adaconv.conversion import convert
from adaconv.models.parts import conv_bn_relu, dilate, named, resize, resnet


class ASPP(nn.Module):
    """Context from three dilations and the whole image. torchvision's has other keys."""

    def __init__(self, in_channels: int, width: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(
            [
                conv_bn_relu(in_channels, width, 1),
                *[conv_bn_relu(in_channels, width, 3, dilation=rate) for rate in (6, 12, 18)],
                nn.Sequential(nn.AdaptiveAvgPool2d(1), conv_bn_relu(in_channels, width, 1)),
            ]
        )
        self.project = conv_bn_relu(5 * width, width, 1)
        self.dropout = nn.Dropout(0.1)

    def forward(self, maps: Tensor) -> Tensor:
        *local, pooled = (conv(maps) for conv in self.convs)
        # An expanded view would turn the concatenation from channels-last to NCHW.
        pooled = torch.zeros_like(local[0]) + pooled
        return self.dropout(self.project(torch.cat([*local, pooled], dim=1)))


class DeepLabV3Plus(nn.ModuleList):
    """Encoder, decoder and head, nested as in the authors' checkpoints."""

    def __init__(
        self, name: str, num_classes: int, in_chans: int, output_stride: int, aligned: bool
    ) -> None:
        model = resnet(name, in_chans)
        small = name == "resnet18"
        if output_stride == 16:
            dilate(model.layer4, [2] if small else [2, 4, 8])
        elif output_stride == 8:
            dilate(model.layer3, [2])
            dilate(model.layer4, [4])
        else:
            raise ValueError(f"output_stride must be 8 or 16; got {output_stride!r}")
        channels, width = model.fc.in_features, 128 if small else 256
        backbone = IntermediateLayerGetter(model, {"layer1": "detail", "layer4": "context"})
        lateral = named(lateral_block=conv_bn_relu(channels // 8, 48, 1))
        mix = nn.Sequential(conv_bn_relu(width + 48, width, 3), conv_bn_relu(width, width, 3))
        head = nn.Sequential(named(block=mix), named(conv=nn.Conv2d(width, num_classes, 1)))
        encoder = nn.ModuleList([backbone, ASPP(channels, width)])
        super().__init__([encoder, named(neck=nn.Sequential(lateral)), named(block=head)])
        self.output_stride, self.aligned = output_stride, aligned

    @property
    def backbone(self) -> nn.Module:
        return self.get_submodule("0.0")

    def forward(self, images: Tensor) -> Tensor:
        encoder, lateral, head = self
        backbone, aspp = encoder.children()
        stages = backbone(images)
        context = self._enlarge(aspp(stages["context"]), stages["detail"], self.output_stride // 4)
        logits = head(torch.cat([context, lateral(stages["detail"])], dim=1))
        return self._enlarge(logits, images, 4)

    def _enlarge(self, maps: Tensor, like: Tensor, stride: int) -> Tensor:
        if not self.aligned:
            return resize(maps, like, align_corners=True)
        # Cell `i` was computed about pixel `i * stride`, and the last may be short of the edge.
        size = [side * stride + 1 for side in maps.shape[2:]]
        maps = nn.functional.pad(maps, (0, 1, 0, 1), "replicate")
        maps = nn.functional.interpolate(maps, size, mode="bilinear", align_corners=True)
        return maps.narrow(2, 0, like.shape[2]).narrow(3, 0, like.shape[3])


def deeplabv3plus(
    name: str,
    num_classes: int = 40,
    in_chans: int = 6,
    plain: bool = False,
    output_stride: int = 16,
    aligned: bool = False,
) -> nn.Module:
    """Channels are RGB, then HHA (`in_chans=6`) or depth (4), or both in that order (7).

    The authors stretch coarse maps from corner to corner, which shifts them by up to 15 pixels
    unless the image's sides are `16 * n + 1`. With `aligned` they stay in place at any size.
    """
    model = DeepLabV3Plus(name, num_classes, in_chans, output_stride, aligned)
    return model if plain else convert(model, "shape")
