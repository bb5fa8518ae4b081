"""Repeating a forward pass's launches without the Python that planned them.

Planning takes longer than a small kernel runs, and depends only on shapes, strides and options.
A pass is replayed if it gave its kernels nothing but its arguments, its output and `temporary`
tensors. Such a pass must leave all its work to those kernels.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adaconv.runtime.cpu.memory import with_huge_pages

_MAX_REPLAYS = 256


class Launch(NamedTuple):
    """One call of a kernel."""

    # Runs the kernel on a copy of its parameters, with `(word, value)` pairs changed.
    run: Callable[[list[tuple[int, int]]], None]
    # The words that point into tensors: each one's index, the tensor, and the bytes past its start.
    pointers: list[tuple[int, Any, int]]


class _Recorder(threading.local):
    def __init__(self) -> None:
        self.launches: list[Launch] | None = None
        self.temporaries: list[Tensor] = []


recorder = _Recorder()


def temporary(like: Tensor, shape: int | Sequence[int]) -> Tensor:
    """Uninitialised memory that one kernel fills for another."""
    tensor = with_huge_pages(like.new_empty(shape))
    if recorder.launches is not None:
        recorder.temporaries.append(tensor)
    return tensor


class Replay(NamedTuple):
    """A pass, with each tensor as its place among the arguments, the output and the temporaries."""

    layouts: list[tuple[Sequence[int], Sequence[int]]]
    launches: list[Launch]

    def __call__(self, tensors: Sequence[Any]) -> Tensor:
        made = [with_huge_pages(tensors[0].new_empty_strided(*each)) for each in self.layouts]
        starts = [0 if each is None else each.data_ptr() for each in (*tensors, *made)]
        for run, pointers in self.launches:
            run([(word, starts[place] + past) for word, place, past in pointers])
        return made[0]


class Replays:
    """An operator's recent passes. None marks one that cannot be replayed."""

    def __init__(self) -> None:
        self.known: dict[Any, Replay | None] = {}

    def key(self, tensors: Sequence[Any], options: Sequence[Any]) -> tuple[Any, ...]:
        """All that a pass's plan may depend on."""
        layouts = [None if t is None else (t.shape, t.stride(), t.dtype) for t in tensors]
        return torch.get_num_threads(), options, *layouts

    def record(self, key: Any, tensors: Sequence[Any], forward: Callable[[], Tensor]) -> Tensor:
        """Return `forward()`, and keep its launches under `key`."""
        launches: list[Launch] = []
        recorder.launches = launches
        try:
            made = [forward(), *recorder.temporaries]
        finally:
            recorder.launches, recorder.temporaries = None, []
        if len(self.known) >= _MAX_REPLAYS:
            self.known.clear()
        self.known[key] = _replay_of(launches, tensors, made)
        return made[0]


def _replay_of(launches: list[Launch], given: Sequence[Any], made: list[Tensor]) -> Replay | None:
    starts = [(t.data_ptr(), i) for i, t in enumerate((*given, *made)) if t is not None]
    places = dict(starts)
    used = {tensor.data_ptr() for launch in launches for _, tensor, _ in launch.pointers}
    # Arguments that start at one address cannot be told apart, and may not do so next time.
    if len(places) < len(starts) or made[0].data_ptr() not in used or not used <= places.keys():
        return None
    if any(each.dtype != given[0].dtype for each in made):
        return None
    placed = [
        Launch(run, [(word, places[tensor.data_ptr()], past) for word, tensor, past in pointers])
        for run, pointers in launches
    ]
    return Replay([(each.shape, each.stride()) for each in made], placed)
