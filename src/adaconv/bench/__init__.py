"""The benchmark: each operator races its rivals, on users' shapes or on random ones."""

from adaconv.bench.case import Case, Setting
from adaconv.bench.runner import Row, measure
from adaconv.bench.schedule import Choices, model_races, random_races, user_races

__all__ = [
    "Case",
    "Choices",
    "Row",
    "Setting",
    "measure",
    "model_races",
    "random_races",
    "user_races",
]
