"""The loops that deformable convolution and the DCNv3 core share.

For a tile of pixels they locate the samples of each offset group and chunk of taps, then hand each
block of channels to the operator's `mix`, which combines the samples into outputs or the reverse.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from adaconv.ops.sampling.cpu_planes import Planes
from adaconv.ops.sampling.cpu_table import (
    PIXELS,
    TABLE_SIZE,
    Window,
    clear_slopes,
    finish,
    locate,
    move_pixels,
    start_tile,
)
from adaconv.ops.sampling.cpu_weights import Matrices
from adaconv.runtime.cpu.blocks import clear, copy
from adaconv.runtime.cpu.jit import inline
from adaconv.runtime.cpu.kernel import View
from adaconv.runtime.cpu.pointers import Pointer


class Split(NamedTuple):
    """How a pass is divided. A task has a run of the batch's pixels and a share of the channels."""

    pixels: int
    tile: int
    # Forward: output panels. Backward: blocks, with `pieces` tasks to an offset group.
    share: int
    pieces: int
    shares: int
    group_blocks: int
    # The row pitch of the tile of outputs, or of their gradients.
    pitch: int
    # Backward: 2 where runs are strips of an image, whose even and odd ones take turns.
    turns: int = 1


class Step(NamedTuple):
    """What `mix` works on: one block and one chunk of taps of a tile."""

    table: Pointer
    # `(pixels, pitch)`, starting at the first panel of the block's weight group.
    outputs: Pointer
    pitch: int
    scratch: Pointer
    pixels: int
    block: int
    chunk: int
    taps: int


@inline
def _move_outputs(
    tile: Pointer,
    pitch: int,
    view: View,
    matrices: Matrices,
    panels: tuple[int, int],
    pixels: tuple[int, int],
    out: bool,
) -> None:
    """Move a range of panels between a tile, where groups are padded, and a tensor."""
    padded = matrices.panels * matrices.panel
    lane, end = panels[0] * matrices.panel, panels[1] * matrices.panel
    while lane < end:
        group, within = lane // padded, lane % padded
        lanes = count = end - lane
        if padded > matrices.outputs:
            lanes, count = min(lanes, padded - within), min(lanes, matrices.outputs - within)
        move_pixels(tile, (1, pitch), view, (group * matrices.outputs + within, count), pixels, out)
        tile += lanes
        lane += lanes


def forward_task(mix: Any) -> Callable[..., None]:
    """The forward loops around `mix(step, input, weight, unpacked, planes, matrices, panels)`.

    The weight comes either packed, or `unpacked` for `mix` to pack a matrix at a time.
    """

    def task(
        index: int,
        scratch: Pointer,
        output: View,
        input: Pointer,
        offset: View,
        mask: View,
        weight: Pointer,
        unpacked: View,
        bias: View,
        scale: float,
        window: Window,
        planes: Planes,
        matrices: Matrices,
        split: Split,
    ) -> None:
        all_pixels = output.shape[0] * output.shape[2] * output.shape[3]
        share, run = divmod(index, -(-all_pixels // split.pixels))
        first_panel = share * split.share
        end_panel = min(
            first_panel + split.share, planes.blocks // matrices.blocks * matrices.panels
        )
        first_block = first_panel // matrices.panels * matrices.blocks
        end_block = ((end_panel - 1) // matrices.panels + 1) * matrices.blocks
        table, biases = scratch, scratch + TABLE_SIZE
        sums = biases + split.pitch
        spare = sums + PIXELS * split.pitch
        clear(scratch, TABLE_SIZE + split.pitch)
        if bias.shape[0] > 0:
            _move_outputs(biases, 0, bias, matrices, (first_panel, end_panel), (0, 1), False)

        end = min(all_pixels, (run + 1) * split.pixels)
        for first in range(run * split.pixels, end, split.tile):
            pixels = first, min(split.tile, end - first)
            start_tile(table, offset, window, first, pixels[1])
            copy(sums, (split.pitch, 0, 1), biases, (0, 0, 1), (split.tile, 1, split.pitch))
            for group in range(
                first_block // split.group_blocks, -(-end_block // split.group_blocks)
            ):
                low = max(first_block, group * split.group_blocks)
                high = min(end_block, (group + 1) * split.group_blocks)
                for chunk in range(matrices.chunks):
                    tap = chunk * matrices.chunk
                    taps = group * matrices.taps + tap, min(matrices.chunk, matrices.taps - tap)
                    locate(table, offset, mask, scale, window, planes, taps, pixels)
                    for block in range(low, high):
                        panel = block // matrices.blocks * matrices.panels
                        outputs = sums + (panel - first_panel) * matrices.panel
                        step = Step(
                            table, outputs, split.pitch, spare, pixels[1], block, chunk, taps[1]
                        )
                        panels = (
                            max(first_panel - panel, 0),
                            min(end_panel - panel, matrices.panels),
                        )
                        mix(step, input, weight, unpacked, planes, matrices, panels)
            _move_outputs(
                sums, split.pitch, output, matrices, (first_panel, end_panel), pixels, True
            )

    return task


def backward_task(mix: Any) -> Callable[..., None]:
    """The backward loops around `mix(step, inputs, weights, planes, matrices, wants)`.

    A task owns its blocks' planes in its images, or as far as its strip's samples reach. Each run
    of a turn has its own copy of the weight's gradient, and each piece of an offset group its own
    of the offsets' and mask's.
    """

    def task(
        index: int,
        scratch: Pointer,
        grad_input: Pointer,
        grad_offset: View,
        grad_mask: View,
        grad_weight: Pointer,
        grad_output: View,
        input: Pointer,
        offset: View,
        mask: View,
        weight: Pointer,
        wants_input: int,
        weight_size: int,
        turn: int,
        scale: float,
        window: Window,
        planes: Planes,
        matrices: Matrices,
        split: Split,
    ) -> None:
        image_pixels = offset.shape[2] * offset.shape[3]
        all_pixels = offset.shape[0] * image_pixels
        owner, share = divmod(index, split.shares)
        run = owner * split.turns + turn
        span, piece = max(split.share, split.group_blocks), share % split.pieces
        first_block = share // split.pieces * span + piece * split.share
        end_block = min(
            first_block + split.share, (share // split.pieces + 1) * span, planes.blocks
        )
        first_panel = first_block // matrices.blocks * matrices.panels
        end_panel = ((end_block - 1) // matrices.blocks + 1) * matrices.panels
        table, upstream = scratch, scratch + TABLE_SIZE
        spare = upstream + PIXELS * split.pitch
        clear(scratch, TABLE_SIZE + split.tile * split.pitch)
        wants = wants_input > 0, grad_offset.shape[0] + grad_mask.shape[0] > 0, weight_size > 0
        inputs, weights = (input, grad_input), (weight, grad_weight + owner * weight_size)

        end = min(all_pixels, (run + 1) * split.pixels)
        if wants_input and split.turns == 1:
            for image in range(run * split.pixels // image_pixels, end // image_pixels):
                owned = grad_input + (image * planes.blocks + first_block) * planes.size
                clear(owned, (end_block - first_block) * planes.size)
        for first in range(run * split.pixels, end, split.tile):
            pixels = first, min(split.tile, end - first)
            start_tile(table, offset, window, first, pixels[1])
            _move_outputs(
                upstream,
                split.pitch,
                grad_output,
                matrices,
                (first_panel, end_panel),
                pixels,
                False,
            )
            for group in range(
                first_block // split.group_blocks, -(-end_block // split.group_blocks)
            ):
                low = max(first_block, group * split.group_blocks)
                high = min(end_block, (group + 1) * split.group_blocks)
                for chunk in range(matrices.chunks):
                    tap = chunk * matrices.chunk
                    taps = group * matrices.taps + tap, min(matrices.chunk, matrices.taps - tap)
                    locate(table, offset, mask, scale, window, planes, taps, pixels)
                    clear_slopes(table, pixels[1])
                    for block in range(low, high):
                        panel = block // matrices.blocks * matrices.panels
                        outputs = upstream + (panel - first_panel) * matrices.panel
                        step = Step(
                            table, outputs, split.pitch, spare, pixels[1], block, chunk, taps[1]
                        )
                        mix(step, inputs, weights, planes, matrices, wants)
                    if wants[1]:
                        ours = first + piece * all_pixels, pixels[1]
                        finish(
                            table,
                            grad_offset,
                            grad_mask,
                            mask.shape[0] > 0,
                            scale,
                            window,
                            taps,
                            ours,
                        )

    return task
