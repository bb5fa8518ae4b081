"""The layout that samples are read from: one zero-bordered plane for each block of channels.

A plane is `(H + 3) * (W + 1) + 1` cells of `lanes` channels. Two rows of zeros lie above the image
and one below, and one column of zeros between rows. So a sample's four neighbours need no tests,
and a sample that is off the map reads the zeros at cell 0.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adaconv.runtime.cpu.blocks import at, clear, copy
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import Grid, View, kernel
from adaconv.runtime.cpu.planning import ceil_div, even_size, round_up
from adaconv.runtime.cpu.pointers import Pointer
from adaconv.runtime.cpu.replay import temporary


class Planes(NamedTuple):
    height: int
    width: int
    lanes: int
    # Channels come in runs that share their offsets and weight group. No block spans two runs.
    run: int
    blocks_per_run: int
    blocks: int
    # Elements in one plane.
    size: int
    # Position-sensitive pooling has this many score maps for each channel, each with its planes.
    score_maps: int


def plan_planes(
    channels: int, height: int, width: int, run: int, most_lanes: int, score_maps: int = 1
) -> Planes:
    """Choose the block width that wastes least on padding and on the fixed cost of a sample."""
    widths = (lanes for lanes in (64, 32, 24, 16, 8, 4, 2, 1) if lanes <= most_lanes)
    lanes = min(widths, key=lambda lanes: ceil_div(run, lanes) * (lanes + 6))
    per_run = ceil_div(run, lanes)
    size = round_up(((height + 3) * (width + 1) + 1) * lanes, 16)
    return Planes(height, width, lanes, run, per_run, channels // run * per_run, size, score_maps)


@inline
def block_channels(planes: Planes, block: int) -> tuple[int, int]:
    """A block's first channel, and how many of its lanes hold one."""
    run, within = block // planes.blocks_per_run, block % planes.blocks_per_run * planes.lanes
    return run * planes.run + within, min(planes.lanes, planes.run - within)


@kernel
def _transfer(dtype: Any) -> Callable[..., None]:
    def task(
        index: int,
        scratch: Pointer,
        packed: Pointer,
        maps: View,
        planes: Planes,
        rows: int,
        unpack: int,
    ) -> None:
        image, strip = divmod(index, -(-planes.height // rows))
        top, bottom = strip * rows, min(strip * rows + rows, planes.height)
        pitch = (planes.width + 1) * planes.lanes
        start = 0 if top == 0 else (top + 2) * pitch
        end = planes.size if bottom == planes.height else (bottom + 2) * pitch
        theirs = maps.strides[1] * planes.score_maps, maps.strides[2], maps.strides[3]
        for number in range(planes.blocks * planes.score_maps):
            plane = packed + (image * planes.blocks * planes.score_maps + number) * planes.size
            channel, channels = block_channels(planes, number // planes.score_maps)
            channel = channel * planes.score_maps + number % planes.score_maps
            ours = plane + ((top + 2) * pitch + planes.lanes), (1, pitch, planes.lanes)
            tensor = at(maps, (image, channel, top, 0)), theirs
            if not unpack:
                clear(plane + start, end - start)
            target, source = (tensor, ours) if unpack else (ours, tensor)
            copy(target[0], target[1], source[0], source[1], (channels, bottom - top, planes.width))

    return task


def _run(packed: Tensor, maps: Tensor, planes: Planes, unpack: bool) -> None:
    images, channels, height, width = maps.shape
    rows = even_size(height, max(32768 // (channels * width), 128 // width))
    grid = Grid(images * ceil_div(height, rows), 0, 4 * packed.numel())
    _transfer(maps.dtype)(grid, packed, maps, planes, rows, unpack)


def compile_packing(dtype: torch.dtype) -> None:
    """Compile now what a later size may need."""
    _transfer(dtype)


def empty_planes(maps: Tensor, planes: Planes, copies: int = 1) -> Tensor:
    """Allocate a row of planes for each copy of `(N, C, H, W)` maps."""
    count = maps.shape[0] * planes.blocks * planes.score_maps
    return temporary(maps, (copies, count * planes.size))


def pack(maps: Tensor, planes: Planes) -> Tensor:
    """Copy `(N, C, H, W)` maps into new planes."""
    packed = empty_planes(maps, planes)
    _run(packed, maps, planes, False)
    return packed


def unpack(maps: Tensor, packed: Tensor, planes: Planes) -> None:
    """Copy planes into `(N, C, H, W)` maps."""
    _run(packed, maps, planes, True)
