"""Trading a little time for memory in training."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from adaconv.nn.base import has_hooks
from adaconv.runtime import backend
from adaconv.runtime.eager import is_plain_eager


class Recomputed(nn.Sequential):
    """Keeps only its input for the backward pass on a CPU, and runs again there.

    For layers that have large maps and little work. Hooked ones run once, as usual.
    """

    def forward(self, input: Tensor) -> Tensor:
        trains = self.training and torch.is_grad_enabled()
        if not (trains and is_plain_eager([input]) and input.is_cpu) or self._is_watched():
            return super().forward(input)
        contexts = nullcontext(), _Snapshot(self)
        return checkpoint(super().forward, input, use_reentrant=False, context_fn=lambda: contexts)

    def _is_watched(self) -> bool:
        return any(has_hooks(part) for part in self.modules() if part is not self)


class _Snapshot:
    """Inside it a module is as it was, with spare buffers: batch norms count each batch once."""

    def __init__(self, module: nn.Module) -> None:
        self.states: list[tuple[Any, dict[str, Any]]] = [
            (backend.request, {"name": backend.request.name})
        ]
        for part in module.modules():
            buffers = {k: v if v is None else v.clone() for k, v in part._buffers.items()}
            tensors = {"_parameters": dict(part._parameters), "_buffers": buffers}
            self.states.append((part, {"training": part.training, **tensors}))

    def _swap(self, *_: Any) -> None:
        for owner, state in self.states:
            for name in state:
                state[name], vars(owner)[name] = vars(owner)[name], state[name]

    __enter__ = __exit__ = _swap
