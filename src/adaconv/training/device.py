"""The `--device` option, apart from Lightning, which `predict` need not wait for."""

import torch


def choose_device(name: str) -> str:
    if name == "cuda" and not torch.cuda.is_available():
        raise ValueError("--device cuda: PyTorch finds no GPU")
    return name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"
