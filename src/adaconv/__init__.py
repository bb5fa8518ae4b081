"""Convolutions that adapt their shape, for PyTorch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from adaconv import functional, nn
from adaconv._imports import when_imported
from adaconv.conversion import convert, fuse, parameter_groups, patch_torchvision, widen_stem
from adaconv.runtime.backend import backend

if TYPE_CHECKING:
    from adaconv.models import create_model as create_model
    from adaconv.models import list_models as list_models
    from adaconv.models import load_checkpoint as load_checkpoint
    from adaconv.models import load_model as load_model
    from adaconv.models import save_checkpoint as save_checkpoint

__all__ = [
    "backend",
    "convert",
    "functional",
    "fuse",
    "nn",
    "parameter_groups",
    "patch_torchvision",
    "widen_stem",
]

# Not in `__all__`: a star import must work without the extra that these need.
_FROM_MODELS = ("create_model", "list_models", "load_checkpoint", "load_model", "save_checkpoint")


def __getattr__(name: str) -> Any:
    if name != "models" and name not in _FROM_MODELS:
        raise AttributeError(f"module 'adaconv' has no attribute {name!r}")
    models = import_module("adaconv.models")
    return models if name == "models" else getattr(models, name)


# Lets `timm.create_model` find the RedNets, whichever library is imported first.
when_imported("timm", lambda timm: import_module("adaconv.models"))
