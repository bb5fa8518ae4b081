"""Reading weight files without running code from them."""

import argparse
import pickle
from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

Path = str | PathLike[str]


class _Skipped:
    """Stands in for NumPy's objects: real ones can be made to point anywhere in memory."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


_NUMPY_NAMES = [
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.dtypes.{name}" for name in np.dtypes.__all__),
    *(
        f"numpy.{core}.multiarray.{function}"
        for core in ("core", "_core")
        for function in ("scalar", "_reconstruct")
    ),
]
_ALLOWED: list[Any] = [argparse.Namespace, *((_Skipped, name) for name in _NUMPY_NAMES)]


def read_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a safetensors or `torch.save` file's state dict, and the former's text header."""
    with open(path, "rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        if is_safetensors:
            with safe_open(path, "pt") as tensors:
                state = {key: tensors.get_tensor(key) for key in tensors.keys()}  # noqa: SIM118
                header = tensors.metadata() or {}
        else:
            with open(path, "rb") as file, torch.serialization.safe_globals(_ALLOWED):
                state, header = torch.load(file, map_location="cpu", weights_only=True), {}
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is not a checkpoint, or holds objects whose loading could run code"
        ) from error
    except Exception as error:  # Damage surfaces as almost any exception of the two parsers.
        raise ValueError(f"{path} is damaged or is not a checkpoint: {error!r}") from error

    for wrapper in ("state_dict", "model"):
        if isinstance(state, Mapping) and isinstance(state.get(wrapper), Mapping):
            state = state[wrapper]
    if not isinstance(state, Mapping) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in state.items()
    ):
        raise ValueError(f"{path} holds no state dict, neither bare nor under 'state_dict'")
    return dict(state), header
