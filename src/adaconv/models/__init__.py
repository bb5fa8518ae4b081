"""The papers' networks, composed from torchvision's and timm's parts."""

try:
    from adaconv.models.checkpoint import load_checkpoint, load_model, save_checkpoint
    from adaconv.models.registry import ModelInfo, create_model, list_models, model_info
except ModuleNotFoundError as error:
    if (error.name or "").partition(".")[0] not in ("safetensors", "timm", "torchvision"):
        raise
    raise ModuleNotFoundError(
        f"adaconv's models need {error.name}: in a clone, pip install '.[models]'", name=error.name
    ) from error

__all__ = [
    "ModelInfo",
    "create_model",
    "list_models",
    "load_checkpoint",
    "load_model",
    "model_info",
    "save_checkpoint",
]
