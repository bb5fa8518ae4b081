"""Helpers that several test folders share."""

import json
from pathlib import Path

from safetensors import safe_open

VECTORS = Path(__file__).parent / "vectors"


def vector_names(family):
    """The cases in `vectors/<family>`."""
    names = sorted(path.stem for path in (VECTORS / family).glob("*.safetensors"))
    assert names, f"no vectors for {family}"
    return names


def load_vector(family, name, device="cpu"):
    """Return a case's tensors by key, and its `config`."""
    with safe_open(VECTORS / family / f"{name}.safetensors", "pt") as file:
        tensors = {key: file.get_tensor(key).to(device) for key in file.keys()}  # noqa: SIM118
        return tensors, json.loads(file.metadata()["config"])
