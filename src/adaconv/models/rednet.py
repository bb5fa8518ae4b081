"""RedNet: a ResNet with involutions in place of its 3x3 convolutions."""

from collections import OrderedDict
from typing import Any

from timm.layers import ClassifierHead
from timm.models import build_model_with_cfg, register_model
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck, ResNet

from adaconv.models.parts import conv_bn_relu, dilate
from adaconv.models.recomputed import Recomputed
from adaconv.nn import Involution2d

BLOCKS = {
    "rednet26": (1, 2, 4, 1),
    "rednet38": (2, 3, 5, 2),
    "rednet50": (3, 4, 6, 3),
    "rednet101": (3, 4, 23, 3),
    "rednet152": (3, 8, 36, 3),
}
STAGE_CHANNELS = {"layer1": 256, "layer2": 512, "layer3": 1024, "layer4": 2048}
_DILATIONS = {32: {}, 16: {"layer4": 2}, 8: {"layer3": 2, "layer4": 4}}


class RedNetBackbone(nn.Sequential):
    """The stem and the four stages."""

    def __init__(
        self,
        name: str,
        in_chans: int = 3,
        plain: bool = False,
        stem_kernel_size: int = 3,
        output_stride: int = 32,
    ) -> None:
        if output_stride not in _DILATIONS:
            raise ValueError(f"output_stride must be 8, 16 or 32; got {output_stride!r}")
        resnet = ResNet(Bottleneck, BLOCKS[name], num_classes=1, zero_init_residual=True)
        stem = Recomputed(
            conv_bn_relu(in_chans, 32, 3, stride=2),
            conv_bn_relu(32, 32, 3)[0] if plain else Involution2d(32, stem_kernel_size),
            nn.BatchNorm2d(32),
            nn.ReLU(inplace=True),
            conv_bn_relu(32, 64, 3),
        )
        for conv in stem.modules():
            if isinstance(conv, nn.Conv2d):
                nn.init.kaiming_normal_(conv.weight, mode="fan_out")
        stages = {stage: getattr(resnet, stage) for stage in STAGE_CHANNELS}
        for stage, dilation in _DILATIONS[output_stride].items():
            dilate(stages[stage], [dilation])
        for block in resnet.modules():
            if isinstance(block, Bottleneck) and not plain:
                conv = block.conv2
                block.conv2 = Involution2d(
                    conv.in_channels, 7, conv.stride[0], dilation=conv.dilation[0]
                )
        super().__init__(OrderedDict(stem=stem, maxpool=resnet.maxpool, **stages))
        self.feature_info = [
            {"module": module, "num_chs": channels, "reduction": min(2 << level, output_stride)}
            for level, (module, channels) in enumerate({"stem": 64, **STAGE_CHANNELS}.items())
        ]


class RedNet(nn.Module):
    """The classifier, with timm's methods. `num_classes=0` returns the pooled features."""

    def __init__(
        self,
        name: str,
        num_classes: int = 1000,
        in_chans: int = 3,
        plain: bool = False,
        stem_kernel_size: int = 3,
        output_stride: int = 32,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.num_features = self.head_hidden_size = STAGE_CHANNELS["layer4"]
        self.backbone = RedNetBackbone(name, in_chans, plain, stem_kernel_size, output_stride)
        self.head = ClassifierHead(self.num_features, num_classes, global_pool, drop_rate)
        if num_classes:
            nn.init.normal_(self.head.fc.weight, std=0.01)
            nn.init.zeros_(self.head.fc.bias)

    def get_classifier(self) -> nn.Module:
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        self.num_classes = num_classes
        self.head.reset(num_classes, global_pool)

    def forward_features(self, images: Tensor) -> Tensor:
        return self.backbone(images)

    def forward_head(self, features: Tensor, pre_logits: bool = False) -> Tensor:
        return self.head(features, pre_logits=pre_logits)

    def forward(self, images: Tensor) -> Tensor:
        return self.forward_head(self.forward_features(images))


def _register_with_timm(name: str) -> None:
    def build(pretrained: bool = False, **options: Any) -> nn.Module:
        network = RedNetBackbone if options.get("features_only") else RedNet
        unused: Any = ("num_classes", "global_pool") if network is RedNetBackbone else None
        return build_model_with_cfg(
            network, name, pretrained, kwargs_filter=unused, name=name, **options
        )

    build.__name__ = name
    register_model(build)


# timm looks for this name; the values are the authors' evaluation settings.
default_cfgs = {name: {"interpolation": "bilinear", "classifier": "head.fc"} for name in BLOCKS}

for _name in BLOCKS:
    _register_with_timm(_name)
