"""Involution's arithmetic on one band, with vectors along a group's channels or along a row.

A sweep takes the patch, the row in it of the band's first window, the kernels and the outputs.
"""

from typing import Any

from adaconv.ops.involution.cpu_patch import Band, Patch, column_at
from adaconv.ops.involution.cpu_plan import COLUMNS, GRAD_KERNEL, OUTPUT, Plan
from adaconv.runtime.cpu import host
from adaconv.runtime.cpu.blocks import Triple, clear
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.planning import ceil_div
from adaconv.runtime.cpu.pointers import Pointer, prefetch
from adaconv.runtime.cpu.product import correlation
from adaconv.runtime.cpu.shuffles import sum_lanes, sum_rows
from adaconv.runtime.cpu.tiles import TileType, load, store, zeros


def along_channels(dtype: Any, target: int, kernel_w: int, lanes: int, blocks: int) -> Any:
    """For channels-last bands, and a patch with a plane for each group of `blocks * lanes`."""
    cell, vectors = blocks * lanes, ceil_div(lanes * dtype.bitwidth // 8, host.VECTOR_BYTES)
    # Seven sums keep the multipliers busy, and divide the width of a classifier's every map.
    run = max(1, min(7, host.REGISTERS // (2 * vectors))) if target != GRAD_KERNEL else 1
    Pixel, Window = TileType(dtype, 1, lanes), TileType(dtype, kernel_w, lanes)
    Weights, WeightRow = TileType(dtype, kernel_w, 1), TileType(dtype, 1, kernel_w)
    Run = TileType(dtype, run, lanes)
    dense, halving = (correlation(kernel_w, stride, cell, target != OUTPUT) for stride in (1, 2))

    @inline
    def one_position(
        window: Pointer, steps: Triple, weights: Pointer, rows: int, output: Pointer, first: bool
    ) -> None:
        """A tile is one row of the window."""
        value = zeros(Pixel) if target == OUTPUT else load(Pixel, output, 0)
        for _ in range(rows):
            pixels = load(Window, window, steps[1])
            if target == OUTPUT:
                value += sum_rows(load(Weights, weights, 1) * pixels)
            elif target == GRAD_KERNEL:
                sums = sum_lanes(pixels * value)
                store(weights, 0, sums if first else sums + load(WeightRow, weights, 0))
            else:
                store(window, steps[1], pixels + load(Weights, weights, 1) * value)
            window += steps[0]
            weights += kernel_w
        if target == OUTPUT:
            store(output, 0, value)

    @inline
    def run_of_positions(
        window: Pointer,
        steps: Triple,
        weights: Pointer,
        rows: int,
        output: Pointer,
        pitches: tuple[int, int],
    ) -> None:
        """Neighbouring positions at stride 1 or 2, whose windows share pixels."""
        sums = zeros(Run) if target == OUTPUT else load(Run, output, pitches[1])
        for _ in range(rows):
            for ahead in range(run, 2 * run):  # The hardware cannot follow interleaved kernels.
                prefetch(weights + ahead * pitches[0])
            if steps[2] == cell:
                sums = dense(sums, window, weights, pitches[0])
            else:
                sums = halving(sums, window, weights, pitches[0])
            window += steps[0]
            weights += kernel_w
        if target == OUTPUT:
            store(output, pitches[1], sums)

    @inline
    def sweep(patch: Patch, top: int, weights: Band, outputs: Band, plan: Plan) -> None:
        taps, columns = plan.kernel_h * kernel_w, outputs.size[2]
        steps = plan.dilation_h * patch.pitch, plan.dilation_w * cell, plan.stride_w * cell
        pitches = weights.strides[2], outputs.strides[2]
        in_runs = 1 < run <= columns and plan.stride_w <= 2 and plan.dilation_w == 1
        for row in range(outputs.size[1]):
            skipped = max(0, -(top // plan.dilation_h))
            rows = min(plan.kernel_h, -((top - patch.height) // plan.dilation_h)) - skipped
            windows = patch.data + (top * patch.pitch + skipped * steps[0] + patch.left * cell)
            column = 0
            while column < columns:
                if in_runs and target == OUTPUT:  # The last run overlaps the one before it.
                    column = min(column, columns - run)
                is_run = in_runs and column + run <= columns
                window = windows + column * steps[2]
                output = outputs.data + (row * outputs.strides[1] + column * pitches[1])
                group = weights.data + (row * weights.strides[1] + column * pitches[0])
                if target == GRAD_KERNEL and rows < plan.kernel_h:
                    clear(group, weights.size[0])
                group += skipped * kernel_w
                for _ in range(outputs.size[0] // cell):
                    for lane in range(0, cell, lanes):
                        pixels, result = window + lane, output + lane
                        if run > 1 and is_run:
                            run_of_positions(pixels, steps, group, rows, result, pitches)
                        else:
                            one_position(pixels, steps, group, rows, result, lane == 0)
                    window += patch.plane
                    output += cell
                    group += taps
                column += run if is_run else 1
            top += plan.stride_h

    return sweep


def along_columns(dtype: Any, target: int) -> Any:
    """For planar bands with rows of whole vectors. It adds to what the pass computes."""
    Columns = TileType(dtype, 1, COLUMNS)

    @inline
    def add_products(
        sums: tuple[Pointer, int],
        left: tuple[Pointer, int],
        right: tuple[Pointer, int],
        rows: tuple[int, int],
        columns: int,
    ) -> None:
        """Each operand is its address and row pitch."""
        for row in range(rows[0], rows[1]):
            into, a, b = sums[0] + row * sums[1], left[0] + row * left[1], right[0] + row * right[1]
            column = 0
            while column < columns:
                product = load(Columns, a + column, 0) * load(Columns, b + column, 0)
                store(into + column, 0, load(Columns, into + column, 0) + product)
                column += COLUMNS

    @inline
    def sweep(patch: Patch, top: int, weights: Band, outputs: Band, plan: Plan) -> None:
        channels, height, columns = outputs.size
        for u in range(plan.kernel_h):
            y = top + u * plan.dilation_h
            rows = (
                max(0, -(y // plan.stride_h)),
                min(height, -((y - patch.height) // plan.stride_h)),
            )
            for v in range(plan.kernel_w):
                plane = patch.data + y * patch.pitch
                plane += column_at(patch, patch.left + v * plan.dilation_w)
                tap = weights.data + (u * plan.kernel_w + v) * weights.strides[0]
                for first in range(0, channels, plan.group_width):
                    for channel in range(first, first + plan.group_width):
                        pixels = plane + channel * patch.plane, plan.stride_h * patch.pitch
                        values = outputs.data + channel * outputs.strides[0], outputs.strides[1]
                        factors = tap, weights.strides[1]
                        if target == OUTPUT:
                            add_products(values, factors, pixels, rows, columns)
                        elif target == GRAD_KERNEL:
                            add_products(factors, values, pixels, rows, columns)
                        else:
                            add_products(pixels, factors, values, rows, columns)
                    tap += plan.kernel_h * plan.kernel_w * weights.strides[0]

    return sweep
