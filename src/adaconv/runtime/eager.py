"""Telling ordinary eager calls from those that something traces, transforms or watches."""

from collections.abc import Sequence
from functools import reduce
from operator import or_

import torch
from torch import Tensor

_ORDINARY = (
    "CPU CUDA AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA ADInplaceOrView BackendSelect"
)
_ORDINARY_KEYS = reduce(
    or_,
    (torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)) for key in _ORDINARY.split()),
).raw_repr()


def is_plain_eager(tensors: Sequence[Tensor | None]) -> bool:
    """Whether PyTorch's dispatcher would do nothing with these tensors but record autograd.

    Tracers, modes, `torch.func`, tensor subclasses and lazily negated views all show as a dispatch
    key on the thread or on a tensor.
    """
    if torch.compiler.is_compiling() or torch.overrides.has_torch_function(tensors):
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for tensor in tensors:
        if tensor is not None:
            keys |= torch._C._dispatch_keys(tensor).raw_repr()
    return not keys & ~_ORDINARY_KEYS
