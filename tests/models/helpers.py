"""Small models, and the stand-in weights of the model vectors."""

import json
import math
import zlib

import numpy as np
import torch
from safetensors.torch import load_file

import adaconv
from adaconv.models import model_info
from tests.support import VECTORS

# One of each builder and head, on its lightest backbone.
FAMILIES = [
    "rednet26",
    "rednet50_faster_rcnn",
    "rednet50_semantic_fpn",
    "box_enet",
    "box_erfnet",
    "deform_resnet18",
    "deform_deeplab_resnet18",
    "deform_faster_rcnn_resnet18",
    "deform_rfcn_resnet18",
    "shapeconv_deeplabv3plus_resnet18",
]
_FEW_PROPOSALS = {
    "min_size": 64,
    "rpn_post_nms_top_n_train": 16,
    "rpn_post_nms_top_n_test": 8,
    "box_batch_size_per_image": 16,
}


def is_detector(name):
    return model_info(name).task == "detection"


def small(name, in_chans=3, **options):
    """A three-class model for images of about 64 pixels."""
    if is_detector(name):
        options = _FEW_PROPOSALS | options
    return adaconv.create_model(name, 3, in_chans, (64, 64), **options)


def shallow(model):
    """Keep the first block of each ResNet stage."""
    for name, stage in list(model.named_modules()):
        if name.endswith(("layer1", "layer2", "layer3", "layer4")):
            del stage[1:]
    return model


def disturb(model):
    """Switch on what starts at zero, such as offsets and residual branches."""
    with torch.no_grad():
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.02)
    return model


def fill(key, shape):
    """The vectors' rule for the tensor under a state-dict key, or under "input"."""
    if key.endswith("num_batches_tracked"):
        return torch.zeros(shape, dtype=torch.int64)
    values = np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)
    if key == "input":
        values = values * 2
    elif len(shape) > 1:
        values = values * math.sqrt(3 / math.prod(shape[1:]))
    elif key.endswith(("running_var", "weight")):
        values = 1 + values / 4
    else:
        values = values / 8
    return torch.as_tensor(values, dtype=torch.float32)


def original(name):
    """Return a vector's description, the original's state dict, and its output."""
    case = json.loads((VECTORS / "models" / f"{name}.json").read_text())
    stored = load_file(VECTORS / "models" / f"{name}.safetensors")
    state = {}
    for key, shape in case["keys"].items():
        scales = [scale for suffix, scale in case.get("scale", {}).items() if key.endswith(suffix)]
        state[key] = stored.get(f"state.{key}", fill(key, shape) * math.prod(scales))
    return case, state, stored["output"]
