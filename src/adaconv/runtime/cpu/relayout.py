"""Copying a whole tensor to another layout, in parallel and several times faster than `copy_`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from adaconv.runtime.cpu.blocks import at, write
from adaconv.runtime.cpu.kernel import Grid, View, kernel
from adaconv.runtime.cpu.planning import ceil_div, even_size
from adaconv.runtime.cpu.pointers import Pointer

_TASK_ELEMENTS = 32 * 1024


@kernel
def _relayout(dtype: Any) -> Callable[..., None]:
    def task(index: int, scratch: Pointer, target: View, source: View, rows: int) -> None:
        _, channels, height, width = source.shape
        image, strip = divmod(index, -(-height // rows))
        corner = image, 0, strip * rows, 0
        size = channels, min(rows, height - strip * rows), width
        write(target, corner, size, at(source, corner), source.strides[1:])

    return task


def relayout(target: Tensor, source: Tensor) -> Tensor:
    """Copy 4-D `source` into `target`, and return that."""
    batch, channels, height, width = source.shape
    rows = even_size(height, max(_TASK_ELEMENTS // (channels * width), 128 // width))
    grid = Grid(batch * ceil_div(height, rows), 0, 4 * source.numel())
    _relayout(source.dtype)(grid, target, source, rows)
    return target
