"""Scattered sums by atomics, repeatable bit for bit in PyTorch's deterministic mode.

Float additions depend on their order; maxima and integer additions do not. So in that mode a
kernel runs twice: to find the largest term of each element, then to add the terms as 64-bit
fractions of it. With a scale for each element, a NaN or an outlier harms no other.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from adaconv.runtime.gpu.layout import copy, staging
from adaconv.runtime.tensors import compute_dtype


def scatter_passes(
    gradient: Tensor | None, terms: int, channels_last: bool = True
) -> Iterator[tuple[Tensor | None, Tensor | None, int]]:
    """Yield `sums, peaks, unit` for each run of a kernel that calls `scatter`; fill `gradient`.

    Args:
        gradient: `(N, C, H, W)` with any strides, or None for one run that scatters nothing.
        terms: a bound on the number of terms that one element receives.
        channels_last: the dense layout in which the kernel indexes the gradient.
    """
    if gradient is None:
        yield None, None, 0
        return
    result = staging(gradient, channels_last, compute_dtype(gradient)).zero_()
    if torch.are_deterministic_algorithms_enabled():
        # Magnitudes order as their bit patterns do, with NaN on top.
        peaks = result.view(torch.int64 if result.dtype == torch.float64 else torch.int32)
        yield None, peaks, 0
        sums, unit = torch.zeros_like(result, dtype=torch.int64), 2**62 >> terms.bit_length()
        yield sums, result, unit
        result.mul_(sums.to(result.dtype).div_(unit))
    else:
        yield result, None, 0
    copy(gradient, result)


@triton.jit
def scatter(target: tl.tuple, index: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    """Add `values` at `index` of a target that `scatter_passes` yielded."""
    if target[1] is None:
        if target[0] is not None:
            tl.atomic_add(target[0] + index, values, mask, sem="relaxed")
    elif target[0] is None:
        bits = tl.abs(values).to(target[1].dtype.element_ty, bitcast=True)
        tl.atomic_max(target[1] + index, bits, mask, sem="relaxed")
    else:
        share = values / tl.load(target[1] + index, mask, 1.0)
        share = tl.where(share == share, share, 0.0) * target[2].to(values.dtype)
        tl.atomic_add(target[0] + index, share.to(tl.int64), mask, sem="relaxed")
