"""Formulas for `torch.utils.flop_counter.FlopCounterMode`.

That module imports Triton, so the formulas wait until someone else has imported it.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from math import prod
from types import ModuleType
from typing import Any

import torch

_COUNTER = "torch.utils.flop_counter"
_formulas: dict[Any, Callable[..., int]] = {}


def register_flops(name: str, multiply_adds: Callable[..., int]) -> None:
    """Count as PyTorch does for `conv2d`: two a multiply-add, and one pass a gradient."""

    def forward(*call: Any, out_shape: Sequence[int]) -> int:
        return 2 * prod(out_shape) * multiply_adds(*call[:-1])

    def backward(grad_shape: Sequence[int], wanted: Sequence[bool], *call: Any, **_: Any) -> int:
        return min(sum(wanted), 2) * forward(*call, out_shape=grad_shape)

    _formulas[getattr(torch.ops.adaconv, name)] = forward
    _formulas[getattr(torch.ops.adaconv, f"{name}_backward")] = backward
    if _COUNTER in sys.modules:
        _hand_over(sys.modules[_COUNTER])


def _hand_over(counter: ModuleType) -> None:
    for operator, formula in _formulas.items():
        if operator not in counter.flop_registry:
            counter.register_flop_formula(operator)(formula)


class _ImportWatcher:
    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name == _COUNTER else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _hand_over(module)

            spec.loader.exec_module = execute_and_register
        return spec


if _COUNTER not in sys.modules:
    sys.meta_path.insert(0, _ImportWatcher())
