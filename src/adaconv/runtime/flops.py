"""Formulas for `torch.utils.flop_counter.FlopCounterMode`.

That module imports Triton, so the formulas wait until someone else has imported it.
"""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch

from adaconv._imports import when_imported


def register_flops(name: str, multiply_adds: Callable[..., float]) -> None:
    """Count as PyTorch does for `conv2d`: two a multiply-add, and one pass a gradient."""

    def forward(*call: Any, out_shape: Sequence[int]) -> int:
        return round(2 * prod(out_shape) * multiply_adds(*call[:-1]))

    def backward(grad_shape: Sequence[int], wanted: Sequence[bool], *call: Any, **_: Any) -> int:
        return min(sum(wanted), 2) * forward(*call, out_shape=grad_shape)

    def hand_over(counter: Any) -> None:
        for operator, formula in ((name, forward), (f"{name}_backward", backward)):
            packet = getattr(torch.ops.adaconv, operator)
            if packet not in counter.flop_registry:
                counter.register_flop_formula(packet)(formula)

    when_imported("torch.utils.flop_counter", hand_over)
