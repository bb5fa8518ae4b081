"""Making fresh memory cheap to touch."""

import ctypes
import mmap
from functools import cache
from typing import Any

from torch import Tensor

_LARGE_BYTES = 4 * 2**20


@cache
def _madvise() -> Any:
    advise = ctypes.CDLL(None).madvise
    advise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return advise


def with_huge_pages(tensor: Tensor) -> Tensor:
    """Ask Linux for huge pages behind a new, dense tensor, as NumPy does for its large arrays.

    Faulting in small pages would take longer than most kernels take to fill them.
    """
    if tensor.nbytes >= _LARGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        _madvise()(tensor.data_ptr() + skipped, tensor.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return tensor
