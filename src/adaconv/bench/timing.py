"""Interleaved timing, and peak memory."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import ceil, inf

import torch

_BLOCK_SECONDS = 0.002
_TURN_SECONDS = 0.025


@dataclass
class Entrant:
    """Something to time. `seconds` is its best time so far for one call."""

    name: str
    step: Callable[[], object]
    own_threads: bool = False
    seconds: float = inf


def clock(step: Callable[[], object], device: str, calls: int = 1) -> float:
    """The mean seconds of `calls` calls in a row."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    synchronize()
    return (time.perf_counter() - start) / calls


def race(steady: Sequence[Entrant], rivals: Sequence[Entrant], device: str, rounds: int) -> None:
    """Time the entrants in turns, so that a busy spell of the machine hits them alike.

    A slow rival that is far behind the leading one drops out.
    """
    previous = steady[0]
    for _ in range(rounds):
        for entrant in [*steady, *rivals]:
            leader = min((rival.seconds for rival in rivals), default=inf)
            if entrant not in steady and entrant.seconds > max(2 * leader, 0.1):
                continue
            if entrant.own_threads or previous.own_threads:
                _await_idle_threads()
            _take_turn(entrant, device)
            previous = entrant
    if previous.own_threads:
        _await_idle_threads()


def _take_turn(entrant: Entrant, device: str) -> None:
    spent = 0.0
    while spent < _TURN_SECONDS:
        calls = max(ceil(_BLOCK_SECONDS / entrant.seconds), 1)
        seconds = clock(entrant.step, device, calls)
        entrant.seconds = min(entrant.seconds, seconds)
        spent += seconds * calls


def _await_idle_threads() -> None:
    """A pool's threads spin for a while after their work, which would slow another pool."""
    for _ in range(30):
        start = time.process_time()
        time.sleep(0.01)
        if time.process_time() - start < 0.001:
            return


def peak_bytes(step: Callable[[], object], device: str) -> int:
    """The most that one call holds from PyTorch's allocator, with its results."""
    if device != "cpu":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Or it logs each start and stop.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        step()
    assert profile.kineto_results is not None
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in profile.kineto_results.events()
        if event.name() == "[memory]"
    )
    return max(accumulate((size for _, size in changes), initial=0))
