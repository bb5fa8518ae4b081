"""Dividing work into tasks."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import TypeVar

_Function = TypeVar("_Function", bound=Callable[..., object])

# With this many tasks for each thread, uneven tasks and cores even out.
TASKS_PER_THREAD = 4


def cached_plan(plan: _Function) -> _Function:
    """Remember recent plans: making one takes longer than a small kernel runs."""
    return lru_cache(maxsize=256)(plan)  # type: ignore[return-value]


def ceil_div(count: int, size: int) -> int:
    """How many pieces of `size` hold `count`."""
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    """The first multiple that is at least `count`."""
    return ceil_div(count, multiple) * multiple


def even_size(count: int, most: int) -> int:
    """The size of the fewest near-equal pieces of `count` that are each at most `most`."""
    return ceil_div(count, ceil_div(count, max(most, 1)))


@cache
def widest_divisor(channels: int) -> int:
    """The widest vector, of at most 32 lanes, that divides `channels`."""
    return max(lanes for lanes in range(1, 33) if channels % lanes == 0)


def odd_lines(count: int) -> int:
    """A row pitch for `count` elements that keeps a column's rows in different cache sets."""
    return (ceil_div(count, 16) | 1) * 16
