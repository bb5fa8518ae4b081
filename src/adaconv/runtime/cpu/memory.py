"""Memory that is cheap to touch: fresh pages cost more than most kernels take to fill them."""

import ctypes
import mmap
import threading
from functools import cache
from typing import Any

import torch
from torch import Tensor

LARGE_BYTES = 4 * 2**20
_KEPT_BYTES = 32 * 2**20


@cache
def _madvise() -> Any:
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return advise


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Ask Linux for huge pages behind a new, dense tensor, as NumPy does for its large arrays."""
    if tensor.nbytes >= LARGE_BYTES and tensor.is_cpu and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor


class Scratch(threading.local):
    """Each calling thread's scratch memory. Up to `_KEPT_BYTES` are kept between calls."""

    def __init__(self) -> None:
        self.kept = torch.empty(0, dtype=torch.uint8, device="cpu")

    def take(self, count: int, dtype: torch.dtype) -> Tensor:
        """Uninitialised bytes for at least `count` elements, to use until the next call."""
        size = -(-count * dtype.itemsize // 64) * 64
        if size <= self.kept.nbytes:
            return self.kept
        fresh = with_huge_pages(torch.empty(size, dtype=torch.uint8, device="cpu"))
        if size <= _KEPT_BYTES:
            self.kept = fresh
        return fresh
