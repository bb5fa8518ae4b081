"""Deformable ResNets, and DeepLab on them."""

from collections.abc import Sequence

from torch import Tensor, nn
from torchvision.models._utils import IntermediateLayerGetter

from adaconv.conversion import convert
from adaconv.models.parts import dilate, resize, resnet
from adaconv.nn import DeformConv2dPack
from adaconv.nn.base import check_divides


def _deform(model: nn.Module, stages: Sequence[int], offset_groups: int) -> None:
    if not set(stages) <= {1, 2, 3, 4}:
        raise ValueError(f"deform_stages must hold numbers from 1 to 4; got {stages!r}")
    check_divides("offset_groups", offset_groups, "the narrowest stage's width", 64)
    convert(model, "deform", [f"layer{n}.*.conv2" for n in stages], deform_groups=offset_groups)


def classifier(
    name: str,
    num_classes: int = 1000,
    in_chans: int = 3,
    plain: bool = False,
    deform_stages: Sequence[int] = (4,),
    offset_groups: int = 1,
) -> nn.Module:
    """torchvision's ResNet, with `conv2` deformable in each block of `layer<stage>`."""
    model = resnet(name, in_chans, num_classes)
    _deform(model, () if plain else deform_stages, offset_groups)
    return model


def dilated_backbone(
    name: str, in_chans: int, stages: Sequence[int], offset_groups: int
) -> tuple[nn.Module, int]:
    """Return a ResNet that gives its last two stages, both at stride 16, and the last's width."""
    model = resnet(name, in_chans)
    dilate(model.layer4, [2])
    _deform(model, stages, offset_groups)
    outputs = {"layer3": "layer3", "layer4": "layer4"}
    return IntermediateLayerGetter(model, outputs), model.fc.in_features


class DeformDeepLab(nn.Module):
    """The paper's DeepLab: two 1x1 convolutions on the last stage, with no ASPP and no CRF."""

    def __init__(
        self,
        name: str,
        num_classes: int = 19,
        in_chans: int = 3,
        plain: bool = False,
        deform_stages: Sequence[int] = (4,),
        offset_groups: int = 1,
    ) -> None:
        super().__init__()
        stages = () if plain else deform_stages
        self.backbone, channels = dilated_backbone(name, in_chans, stages, offset_groups)
        for layer in self.backbone.modules():
            if isinstance(layer, DeformConv2dPack):
                layer.conv_offset.dilation = layer.conv_offset.padding = (1, 1)
        self.head = nn.Sequential(
            new_layer(nn.Conv2d(channels, channels // 2, 1)),
            nn.ReLU(inplace=True),
            new_layer(nn.Conv2d(channels // 2, num_classes, 1)),
        )

    def forward(self, images: Tensor) -> Tensor:
        return resize(self.head(self.backbone(images)["layer4"]), images)


def new_layer(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    """Initialise a layer as the paper does those that ImageNet did not train."""
    nn.init.normal_(layer.weight, std=0.01)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer
