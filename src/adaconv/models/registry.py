"""Every network by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from inspect import signature
from os import PathLike
from typing import Any, Literal

from torch import nn

from adaconv.models import deformable, deformable_detectors, rednet, rednet_fpn
from adaconv.models.enet import enet
from adaconv.models.erfnet import erfnet
from adaconv.models.shapeconv import deeplabv3plus
from adaconv.models.weights import load_backbone
from adaconv.runtime import checks
from adaconv.runtime.checks import Size


@dataclass(frozen=True)
class ModelInfo:
    """A network's task, and the input that its authors' checkpoints expect.

    Attributes:
        mean, std: the input is `(pixels - mean) / std` for RGB pixels from 0 to 255. Depth and
            HHA are used as stored. Detectors normalise for themselves, and take 0 to 1.
        resize: the short side, or `(height, width)`, that evaluation images are resized to.
        crop: the side of the centre crop that follows.
        void_channel: whether output channel 0 is "void", so that class `i` is channel `i + 1`.
        imagenet: the timm weights that `pretrained=True` starts the backbone from.
    """

    task: Literal["classification", "segmentation", "rgbd", "detection"]
    mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    std: tuple[float, ...] = (58.395, 57.12, 57.375)
    resize: int | tuple[int, int] | None = None
    crop: int | None = None
    void_channel: bool = False
    imagenet: str | None = None


_CLASSIFIER = ModelInfo("classification", resize=256, crop=224)
_SEGMENTER = ModelInfo("segmentation")
_DETECTOR = ModelInfo("detection", mean=(0.0,) * 3, std=(255.0,) * 3)
_RGBD = ModelInfo("rgbd", mean=(0.0,) * 3, std=(1.0,) * 3)
_CITYSCAPES = ModelInfo(
    "segmentation",
    mean=tuple(255 * value for value in (0.2847, 0.3258, 0.2877)),
    std=tuple(255 * value for value in (0.1867, 0.1899, 0.1867)),
    resize=(512, 1024),
    void_channel=True,
)

_IMAGENET = {
    "resnet18": "resnet18.a1_in1k",
    "resnet50": "resnet50.a1_in1k",
    "resnet101": "resnet101.a1_in1k",
    "resnext50_32x4d": "resnext50_32x4d.a1_in1k",
    "resnext101_32x8d": "resnext101_32x8d.tv2_in1k",
}
_RESNETS = ("resnet18", "resnet50", "resnet101")

# Each family: the pattern of its names, its builder, the variants that builder takes, its input.
_FAMILIES: list[tuple[str, Callable[..., nn.Module], tuple[str, ...], ModelInfo]] = [
    ("{}", rednet.RedNet, tuple(rednet.BLOCKS), _CLASSIFIER),
    ("{}_faster_rcnn", rednet_fpn.faster_rcnn, ("rednet50",), _DETECTOR),
    ("{}_semantic_fpn", rednet_fpn.SemanticFPN, ("rednet50",), _SEGMENTER),
    ("{}", enet, ("enet", "box_enet", "box_only_enet"), _CITYSCAPES),
    ("{}", erfnet, ("erfnet", "box_erfnet"), _CITYSCAPES),
    ("deform_{}", deformable.classifier, _RESNETS, _CLASSIFIER),
    ("deform_deeplab_{}", deformable.DeformDeepLab, _RESNETS, _SEGMENTER),
    (
        "deform_faster_rcnn_{}",
        partial(deformable_detectors.detector, "faster_rcnn"),
        _RESNETS,
        _DETECTOR,
    ),
    ("deform_rfcn_{}", partial(deformable_detectors.detector, "rfcn"), _RESNETS, _DETECTOR),
    ("shapeconv_deeplabv3plus_{}", deeplabv3plus, tuple(_IMAGENET), _RGBD),
]
_MODELS = {
    pattern.format(variant): (
        partial(build, variant),
        replace(info, imagenet=_IMAGENET.get(variant)),
    )
    for pattern, build, variants, info in _FAMILIES
    for variant in variants
}


def list_models(pattern: str = "*") -> list[str]:
    """Return the names that `create_model` takes, or those matching a wildcard like "box_*"."""
    return [name for name in _MODELS if fnmatchcase(name, pattern)]


def model_info(name: str) -> ModelInfo:
    """Return a network's task and its authors' preprocessing."""
    if name not in _MODELS:
        close = get_close_matches(str(name), _MODELS)
        hint = f"Did you mean {' or '.join(close)}?" if close else f"Choose from {list_models()}"
        raise ValueError(f"there is no model named {name!r}. {hint}")
    return _MODELS[name][1]


def create_model(
    name: str,
    num_classes: int | None = None,
    in_chans: int | None = None,
    input_size: Size | None = None,
    *,
    plain: bool = False,
    pretrained: bool | str | PathLike[str] = False,
    **options: Any,
) -> nn.Module:
    """Build a network. Arguments left as None take the paper's values.

    Args:
        name: one of `list_models()`.
        num_classes: output channels. A detector's include the background, class 0.
        in_chans: input channels.
        input_size: the image size that sets the boxes' reach and units in the box networks.
            The other networks ignore it, and all accept images of any size.
        plain: build the twin with ordinary convolutions and pooling.
        pretrained: start the backbone from ImageNet weights: True for timm's on the Hugging Face
            hub, or the path of a classifier's or backbone's file.
        options: the family's own; see docs/models.md.

    Returns:
        The model. Its attribute `recipe` records the name and arguments for `save_checkpoint`.
    """
    info = model_info(name)
    build = _MODELS[name][0]
    parameters = signature(build).parameters
    arguments = {
        key: parameter.default
        for key, parameter in parameters.items()
        if parameter.default is not parameter.empty
    }
    if info.task == "detection":
        arguments["freeze"] = bool(pretrained)
    elif unknown := sorted(options.keys() - parameters.keys()):
        raise TypeError(f"{name} has no option {', '.join(unknown)}; it takes {list(parameters)}")
    arguments |= options | {"plain": bool(plain)}
    if num_classes is not None:
        least = 2 if info.task == "detection" else 1
        arguments["num_classes"] = checks.integer("num_classes", num_classes, least, 2**24)
    if in_chans is not None:
        arguments["in_chans"] = checks.integer("in_chans", in_chans)
    if input_size is not None and "input_size" in parameters:
        arguments["input_size"] = checks.pair("input_size", input_size)
    if pretrained is True and info.imagenet is None:
        raise ValueError(
            f"the Hugging Face hub has no weights for {name}; load a file with load_checkpoint, "
            "or give pretrained a RedNet classifier's path"
        )

    model: Any = build(**arguments)
    model.recipe = {"name": name, "arguments": arguments}
    if pretrained:
        load_backbone(model, pretrained, info.imagenet)
    return model
