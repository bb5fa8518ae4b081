"""Convolutions that adapt their shape, for PyTorch."""

from adaconv import functional, nn
from adaconv.runtime.backend import backend

__all__ = ["backend", "functional", "nn"]
