"""Running a compiled worker on torch's own threads.

Between two torch operators its OpenMP threads are still spinning, so any other pool would compete
with them for the cores.
"""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import torch

Worker = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


def _find_openmp() -> Any:
    """`GOMP_parallel` of the OpenMP runtime that torch is linked to, if it has one."""
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if start is not None:
        start.argtypes = [Worker, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        start.restype = None
    return start


_openmp = _find_openmp()


def _leave_openmp() -> None:
    # After a fork OpenMP would wait for ever for its parent's threads.
    global _openmp
    _openmp = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_openmp)


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    # A forked child has none of its parent's threads, hence a pool for each process.
    return ThreadPoolExecutor(os.cpu_count(), "adaconv")


def run(worker: Any, argument: Any, threads: int) -> None:
    """Call `worker(argument)` on up to `threads` threads at once, without the GIL."""
    if threads == 1:
        worker(argument)
    elif _openmp is not None:
        # Always the whole team: OpenMP ends the threads that a smaller one leaves out.
        _openmp(worker, argument, torch.get_num_threads(), 0)
    else:
        others = [_pool(os.getpid()).submit(worker, argument) for _ in range(threads - 1)]
        try:
            worker(argument)
        finally:
            for other in others:
                other.result()
