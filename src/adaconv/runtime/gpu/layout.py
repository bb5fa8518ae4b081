"""Dense NCHW and channels-last copies, and coalesced access to them."""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from adaconv.runtime.gpu.launch import ceil_div, launch, power_of_two
from adaconv.runtime.gpu.precision import compute_type, load, store

_FORMATS = (torch.contiguous_format, torch.channels_last)


def dense(maps: Tensor, channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    """Return `(N, C, H, W)` maps in one of the two dense layouts, copying only if needed."""
    result = staging(maps, channels_last, dtype)
    copy(result, maps)
    return result


def staging(maps: Tensor, channels_last: bool, dtype: torch.dtype | None = None) -> Tensor:
    """Somewhere dense to compute `maps`, before `copy(maps, ...)`: itself if it can be."""
    layout = _FORMATS[channels_last]
    if maps.is_contiguous(memory_format=layout) and dtype in (None, maps.dtype):
        return maps
    return torch.empty_like(maps, dtype=dtype, memory_format=layout)


def copy(target: Tensor, source: Tensor) -> None:
    """`target.copy_(source)`, with both sides coalesced between NCHW and channels-last."""
    if target is source:
        return
    interleaves = source.is_contiguous()
    planar, interleaved = (source, target) if interleaves else (target, source)
    if interleaved.is_contiguous() or not (
        planar.is_contiguous() and interleaved.is_contiguous(memory_format=torch.channels_last)
    ):
        target.copy_(source)
        return
    batch, channels, height, width = source.shape
    config = _configure(channels, interleaves)
    programs = ceil_div(batch * height * width, config.block_p) * ceil_div(channels, config.block_c)
    launch(_transpose, programs, (target, source), (batch, height * width), config)


def sum_into(target: Tensor, parts: Tensor, dim: int | tuple[int, ...]) -> None:
    """Add up partial sums in their own precision, and in a fixed order."""
    if target.dtype == parts.dtype:
        torch.sum(parts, dim, out=target)
    else:
        target.copy_(parts.sum(dim))


@triton.jit
def tile(starts: tl.tensor, offsets: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """A matrix of pointers, whose neighbours along `axis` go to neighbouring threads.

    Where Triton sees no contiguous axis, its choice differs between versions. The hint settles
    that, and with no alignment promised it cannot widen an access. None gives no hint.
    """
    pointers = starts + offsets
    if axis is not None:
        pointers = tl.max_contiguous(tl.multiple_of(pointers, (1, 1)), (2 - axis, 1 + axis))
    return pointers


class _Config(NamedTuple):
    channels: int
    interleaves: bool
    block_p: int
    block_c: int
    warps: int = 4


@cache
def _configure(channels: int, interleaves: bool) -> _Config:
    block_c = min(power_of_two(channels), 32)
    return _Config(channels, interleaves, 2048 // block_c, block_c)


@triton.jit
def _transpose(
    target: tl.tensor, source: tl.tensor, batch: tl.tensor, area: tl.tensor, config: tl.constexpr
) -> None:
    slabs: tl.constexpr = (config.channels + config.block_c - 1) // config.block_c
    program = tl.program_id(0)
    pixel = (program // slabs).to(tl.int64) * config.block_p + tl.arange(0, config.block_p)[:, None]
    channel = program % slabs * config.block_c + tl.arange(0, config.block_c)[None, :]
    live = (pixel < batch.to(tl.int64) * area) & (channel < config.channels)
    planar = pixel + (pixel // area * (config.channels - 1) + channel) * area
    interleaved = pixel * config.channels + channel
    real: tl.constexpr = compute_type(source.dtype)
    if config.interleaves:
        store(target + interleaved, load(tile(source, planar, 0), live, real), live)
    else:
        store(tile(target, planar, 0), load(source + interleaved, live, real), live)
