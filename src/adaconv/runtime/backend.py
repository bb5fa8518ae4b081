"""Which implementation runs a call."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

from torch import Tensor

BACKENDS = ("reference", "numba", "triton")


class _Request(threading.local):
    # Thread-local, not a ContextVar: torch.compile can guard on an attribute.
    def __init__(self) -> None:
        self.name = "auto"


request = _Request()


@contextmanager
def backend(name: str) -> Iterator[None]:
    """Run this thread's calls inside the block, and their backward passes, on one backend.

    Args:
        name: `"reference"` (plain PyTorch), `"numba"` (CPU) or `"triton"` (GPU).
            Outside such a block the tensor's device decides.
    """
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {BACKENDS}; got {name!r}")
    previous, request.name = request.name, name
    try:
        yield
    finally:
        request.name = previous


def resolve(name: str, input: Tensor) -> str:
    """Return the backend that serves a request for `input`, or say why none can."""
    if name == "auto":
        if input.is_cpu:
            return "numba"
        return "triton" if input.is_cuda and _has_triton() else "reference"
    if name == "numba" and not input.is_cpu:
        raise RuntimeError(f"the numba backend needs CPU tensors; input is on {input.device}")
    if name == "triton":
        if not _has_triton():
            raise RuntimeError("the triton backend needs Triton: pip install triton")
        if not input.is_cuda and not _triton_interprets():
            raise RuntimeError(
                "the triton backend needs CUDA or ROCm tensors, or TRITON_INTERPRET=1; "
                f"input is on {input.device}"
            )
    return name


@cache
def _has_triton() -> bool:
    return find_spec("triton") is not None


def _triton_interprets() -> bool:
    from triton import knobs

    return bool(knobs.runtime.interpret)
