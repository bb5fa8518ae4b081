"""Checkpoints: safetensors files whose header is enough to rebuild the model."""

import json
import os
import pathlib
from collections.abc import Mapping
from typing import Any
from uuid import uuid4

import torch
from safetensors.torch import save
from torch import nn

from adaconv.models.files import Path, read_weights
from adaconv.models.registry import create_model
from adaconv.models.weights import load_weights

FORMAT_VERSION = 1
_HEADER_KEY = "adaconv"


def save_checkpoint(
    model: nn.Module, path: Path, metadata: Mapping[str, Any] | None = None
) -> None:
    """Write the weights, with the name and arguments that `create_model` was given.

    An interrupted call leaves the previous file whole.

    Args:
        metadata: anything that JSON can hold, such as class names.
    """
    model = _unwrap(model)
    recipe = getattr(model, "recipe", None)
    try:
        json.dumps(recipe)
    except TypeError:  # An option such as a custom RPN head must not cost the trained weights.
        recipe = None
    header = {"format_version": FORMAT_VERSION, "model": recipe, "metadata": dict(metadata or {})}
    # Copies, because safetensors takes neither channels-last nor shared tensors.
    state = {
        key: value.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, value in model.state_dict().items()
    }
    content = save(state, {"format": "pt", _HEADER_KEY: json.dumps(header)})
    path = pathlib.Path(path)
    partial = path.with_name(f".{path.name}.{uuid4().hex}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_checkpoint(model: nn.Module, path: Path) -> dict[str, Any]:
    """Load one of our files or the authors' into `model`, and return the metadata in ours.

    Nothing in the file is executed. Missing, extra or misshapen weights raise a `ValueError`
    that lists them, and leave the model as it was.
    """
    state, text = read_weights(path)
    header = _parse(text, path)
    load_weights(_unwrap(model), state, path)
    return header.get("metadata", {})


def load_model(path: Path) -> tuple[nn.Module, dict[str, Any]]:
    """Rebuild the model in a file from `save_checkpoint`, in eval mode, with its metadata."""
    state, text = read_weights(path)
    header = _parse(text, path)
    recipe = header.get("model")
    if recipe is None:
        raise ValueError(
            f"{path} does not name its model: build that with create_model, "
            "then call load_checkpoint"
        )
    model = create_model(recipe["name"], **recipe["arguments"] | {"pretrained": False})
    load_weights(model, state, path)
    return model.eval(), header["metadata"]


def _parse(text: dict[str, str], path: Path) -> dict[str, Any]:
    header = json.loads(text.get(_HEADER_KEY, "{}"))
    if header and header.get("format_version") != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {header.get('format_version')!r}, and this adaconv reads "
            f"version {FORMAT_VERSION}: install a newer adaconv"
        )
    return header


def _unwrap(model: nn.Module) -> nn.Module:
    """Look through `torch.compile` and data parallelism, which prefix every key."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrap(model.module)
    return _unwrap(model.get_submodule("_orig_mod")) if hasattr(model, "_orig_mod") else model
