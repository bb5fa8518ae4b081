"""Which cases run in which settings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, product
from random import Random
from typing import Any, get_args

import torch

from adaconv.bench.case import Case, Form, Layout, Pass, Precision, Setting
from adaconv.bench.draws import log_uniform
from adaconv.bench.models import MODEL_CASES
from adaconv.bench.operators import OPERATORS, USER_CASES

Race = tuple[Case, Setting]

# Keeps the slowest rival of a random case to a few seconds.
_MAX_WORK = 40_000_000
_KINDS = ("tiny", "thin", "odd", "large")


@dataclass(frozen=True)
class Choices:
    """The values to run. An empty list leaves the choice to the schedule."""

    passes: Sequence[Pass] = ()
    layouts: Sequence[Layout] = ()
    precisions: Sequence[Precision] = ()
    forms: Sequence[Form] = ()
    threads: Sequence[int] = ()
    device: str = "cpu"


def user_races(choices: Choices) -> Iterator[Race]:
    """The layer shapes of published networks: by default as float32 functions on all threads."""
    return _in_every_setting(USER_CASES, choices, get_args(Layout))


def model_races(choices: Choices) -> Iterator[Race]:
    """Whole networks against their plain counterparts, by default channels-last."""
    return _in_every_setting(MODEL_CASES, choices, ["channels-last"])


def random_races(choices: Choices, count: int, seed: int) -> Iterator[Race]:
    """`count` random cases of each operator, each in a random setting.

    A case depends only on the seed and its number, so it can be run again with other choices.
    """
    for operator in OPERATORS:
        for number, kind in enumerate(islice(cycle(_KINDS), count)):
            random = Random(f"{seed} {operator.operator} {number}")
            case = _draw_case(random, operator, kind)
            axes: list[Sequence[Any]] = [
                choices.passes or get_args(Pass),
                case.layouts or choices.layouts or get_args(Layout),
                choices.precisions or ("float32", *get_args(Precision)),
                case.forms or choices.forms or get_args(Form),
                choices.threads or (1, torch.get_num_threads()),
                [choices.device],
            ]
            # Unlike `choice`, one draw whatever the length, so other axes keep their values.
            yield case, Setting(*(axis[int(random.random() * len(axis))] for axis in axes))


def _in_every_setting(
    cases: Sequence[Case], choices: Choices, layouts: Sequence[Layout]
) -> Iterator[Race]:
    for case in cases:
        for values in product(
            choices.passes or get_args(Pass),
            case.layouts or choices.layouts or layouts,
            choices.precisions or ["float32"],
            case.forms or choices.forms or ["function"],
            choices.threads or [torch.get_num_threads()],
            [choices.device],
        ):
            yield case, Setting(*values)


def _draw_case(random: Random, operator: type[Case], kind: str) -> Case:
    # The options stay while shapes are rejected, or large kernels would be rare.
    options_seed = random.random()
    affordable: list[Case] = []
    while len(affordable) < (6 if kind == "large" else 1):
        case = operator.draw(Random(options_seed), *_draw_shape(random, kind))
        if case.work() <= _MAX_WORK:
            affordable.append(case)
    return max(affordable, key=operator.work)


def _draw_shape(random: Random, kind: str) -> tuple[int, int, int, int]:
    batch, channels = log_uniform(random, 1, 256), log_uniform(random, 1, 2048)
    if kind == "tiny":
        batch, channels = random.randint(1, 2), log_uniform(random, 1, 32)
        sides = [random.randint(7, 14), random.randint(7, 14)]
    elif kind == "thin":
        sides = random.sample([random.randint(1, 7), log_uniform(random, 64, 1024)], 2)
    elif kind == "odd":
        sides = [log_uniform(random, 7, 127) | 1, log_uniform(random, 7, 127) | 1]
    else:
        sides = [random.choice((7, 14, 32, 64, 128, 256, 512, 1024))] * 2
    return batch, channels, sides[0], sides[1]
