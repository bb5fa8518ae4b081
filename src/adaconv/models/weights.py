"""Putting a file's weights into a model: all of them, or none."""

from collections.abc import Iterable
from typing import Any

import torch
from timm.models import adapt_input_conv, load_state_dict_from_hf
from torch import Tensor, nn

from adaconv.models.files import Path, read_weights
from adaconv.nn import Involution2d
from adaconv.nn.deform_conv import respell_offset_keys

State = dict[str, Tensor]

_BOX_SCALE = "pixels_per_unit"
_ABSENT_FROM_ORIGINALS = ("num_batches_tracked", _BOX_SCALE)
_ABSENT_FROM_IMAGENET = (".conv_offset.weight", ".conv_offset.bias", ".Shape", ".Base", ".D_diag")
_CLASSIFIERS = ("fc.", "head.fc.")
_STEM_KERNEL = "stem.1.conv2.conv.weight"
_STEM_SIZES: dict[tuple[int, ...], int] = {(18, 8, 1, 1): 3, (98, 8, 1, 1): 7}


def load_weights(model: nn.Module, state: State, source: Path) -> None:
    """Load `state`, or raise an error that lists every misfit and leave the model unchanged."""
    own = model.state_dict()
    state = respell_offset_keys(model, _match_prefixes(state, own))
    stem = _stem_for(model, state)
    if stem is not None:
        own |= stem[1].state_dict(prefix=f"{stem[0]}.")
    state = {key: own[key] for key in own if key.endswith(_ABSENT_FROM_ORIGINALS)} | state

    shared = [key for key in own if key in state]
    misfits = {
        "missing": [key for key in own if key not in state],
        "extra": [key for key in state if key not in own],
        "misshapen": [
            f"{key} is {tuple(state[key].shape)}, not {tuple(own[key].shape)}"
            for key in shared
            if state[key].shape != own[key].shape
        ],
    }
    if any(misfits.values()):
        lines = (f"\n  {kind}: {'; '.join(keys)}" for kind, keys in misfits.items() if keys)
        raise ValueError(f"the weights in {source} do not fit the model{''.join(lines)}")
    for key in shared:
        if key.endswith(_BOX_SCALE) and not torch.allclose(state[key].to(own[key]), own[key]):
            raise ValueError(
                f"the boxes in {source} were made for another input_size: {key} is "
                f"{state[key].tolist()}, not {own[key].tolist()}. load_model builds the right model"
            )

    if stem is not None:
        model.set_submodule(*stem)
        if hasattr(model, "recipe"):
            recipe: Any = model.recipe
            recipe["arguments"]["stem_kernel_size"] = stem[1].kernel_size[0]
    model.load_state_dict(state)


def load_backbone(model: nn.Module, source: Path | bool, hub_name: str | None) -> None:
    """Load a classifier's weights, from the hub if `source` is True, into the model's backbone.

    Layers that it lacks keep their initial values, as does a classifier for other classes.
    """
    prefix = next((key for key, each in model.named_modules() if hasattr(each, "layer4")), None)
    if prefix is None:
        raise ValueError("this model has no ImageNet backbone; use load_checkpoint")
    if isinstance(source, bool):
        source = f"timm/{hub_name}"
        try:
            state = load_state_dict_from_hf(source)
        except Exception as error:  # The hub's client has many exceptions, and no common base.
            raise OSError(
                f"could not fetch {source} from the Hugging Face hub; "
                f"pretrained also takes a local file's path. {error}"
            ) from error
    else:
        state = read_weights(source)[0]

    own = model.state_dict()
    backbone = model.get_submodule(prefix).state_dict()
    prefix = f"{prefix}." if prefix else ""
    state = _strip(state, "module.")
    loaded = {
        key: value
        for key, value in own.items()
        if key.endswith(_ABSENT_FROM_IMAGENET)
        or key.startswith(_CLASSIFIERS)
        or not key.startswith(prefix)
    }
    for key, value in state.items():
        if key.startswith(_CLASSIFIERS) and key in own and own[key].shape == value.shape:
            loaded[key] = value
    for key, value in _match_prefixes(state, backbone).items():
        if key in ("conv1.weight", "stem.0.conv.weight") and key in backbone:
            value = _adapt_channels(value, backbone[key].shape[1])
        if not key.startswith(_CLASSIFIERS):
            loaded[prefix + key] = value
    load_weights(model, loaded, source)


def _adapt_channels(weight: Tensor, channels: int) -> Tensor:
    """HHA and depth repeat the colour filters unscaled, as in ShapeConv's paper."""
    if channels < weight.shape[1]:
        return adapt_input_conv(channels, weight)
    return weight[:, torch.arange(channels) % weight.shape[1]]


def _has(keys: Iterable[str], prefix: str) -> bool:
    return any(key.startswith(prefix) for key in keys)


def _strip(state: State, prefix: str) -> State:
    return {key.removeprefix(prefix): value for key, value in state.items()}


def _match_prefixes(state: State, own: State) -> State:
    """Add or remove `module.` and `backbone.`. A bare backbone takes only a network's backbone."""
    if not _has(own, "module."):
        state = _strip(state, "module.")
    if _has(state, "backbone.") and _has(own, "layer1."):
        return _strip(
            {key: state[key] for key in state if key.startswith("backbone.")}, "backbone."
        )
    if _has(own, "backbone.") and not _has(state, "backbone."):
        return {f"backbone.{key}" if f"backbone.{key}" in own else key: state[key] for key in state}
    return state


def _stem_for(model: nn.Module, state: State) -> tuple[str, Involution2d] | None:
    """RedNet's files have a 3x3 or a 7x7 stem: return a new one where the model's differs."""
    for name, layer in model.named_modules():
        key = f"{name}.conv2.conv.weight"
        if isinstance(layer, Involution2d) and key.endswith(_STEM_KERNEL) and key in state:
            size = _STEM_SIZES.get(state[key].shape)
            if size is not None and size != layer.kernel_size[0]:
                weight = next(layer.parameters())
                stem = Involution2d(layer.channels, size, device=weight.device, dtype=weight.dtype)
                return name, stem.train(layer.training).requires_grad_(weight.requires_grad)
    return None
