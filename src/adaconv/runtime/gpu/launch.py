"""Kernel launches that cost few microseconds, and never recompile for a new size."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)

_compiled: dict[tuple[Any, ...], Any] = {}


def launch(
    kernel: Any,
    programs: int,
    tensors: Sequence[Tensor | None],
    integers: Sequence[Any],
    config: Any,
    **options: Any,
) -> None:
    """Run `kernel(*tensors, *integers, config)` on the tensors' device and its current stream.

    Args:
        programs: the length of the grid. It has one axis, as the others end at 65,535.
        integers: whatever depends on the batch or image size. The fields of a named tuple arrive
            as int32; other integers, alone or in plain tuples, as int64.
        config: a named tuple of compile-time constants, `warps` among them.
        options: for Triton's compiler; the same in every launch of a kernel.
    """
    grid = (programs, 1, 1)
    if INTERPRETED:
        with np.errstate(all="ignore"):
            kernel[grid](*tensors, *integers, config)
        return
    device = tensors[0].get_device()  # type: ignore[union-attr]
    pointers = [None if each is None else each.data_ptr() for each in tensors]
    types = [None if each is None else each.dtype for each in tensors]
    key = (kernel.fn, device, config, *types, *[(each or 0) % 16 == 0 for each in pointers])
    if torch.version.hip:  # There Triton also specialises on storage within 2 GiB.
        key += tuple(each is None or each.untyped_storage().nbytes() < 2**31 for each in tensors)
    with torch.cuda.device(device):
        compiled = _compiled.get(key)
        if compiled is None:
            # Deeper pipelines would stage every gathered corner in shared memory.
            options.update(grid=grid, num_warps=config.warps, num_stages=1)
            compiled = kernel.warmup(
                *tensors, *map(_stand_in, integers), _constant(config), **options
            )
            _compiled[key] = compiled
        compiled[grid](*pointers, *integers, config)


def generation(tensor: Tensor) -> int:
    """The major compute capability of the tensor's card, or 0 if it is not NVIDIA's."""
    return 9 if INTERPRETED else _generation(tensor.get_device())


@cache
def _generation(device: int) -> int:
    return 0 if torch.version.hip else torch.cuda.get_device_capability(device)[0]


def _constant(value: Any) -> Any:
    """Wrap each field, as Triton takes no plain int for a shape or an unrolled range."""
    if not isinstance(value, tuple):
        return tl.constexpr(value)
    return getattr(value, "_make", tuple)(map(_constant, value))


def _stand_in(value: Any) -> Any:
    """A value of the right width that Triton does not specialise on: not 1, no multiple of 16."""
    if hasattr(value, "_fields"):
        return value._make([3] * len(value))
    return tuple(map(_stand_in, value)) if isinstance(value, tuple) else 2**32 + 3


# Triton's own versions of these two take microseconds.
def ceil_div(count: int, block: int) -> int:
    """How many blocks cover `count`."""
    return -(-count // block)


def power_of_two(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def common_power_of_two(count: int, limit: int) -> int:
    """The greatest power of two that divides `count`, up to `limit`."""
    return min(count & -count, limit)
