"""The samples of a tile of output pixels and a few taps: where they lie, and their gradients."""

from typing import Any, NamedTuple

from adaconv.ops.sampling.cpu_planes import Planes
from adaconv.ops.sampling.reference import MAX_SHIFT
from adaconv.runtime.cpu import host
from adaconv.runtime.cpu.blocks import at, clear, copy
from adaconv.runtime.cpu.jit import inline, routine
from adaconv.runtime.cpu.kernel import View
from adaconv.runtime.cpu.pointers import Pointer, as_indices
from adaconv.runtime.cpu.shuffles import stack, sum_lanes, sum_rows
from adaconv.runtime.cpu.tiles import (
    Tile,
    TileType,
    floor,
    load,
    shape_for,
    store,
    to_indices,
    where,
    zeros,
)

# The most pixels and taps in a table. Every register tile's height divides PIXELS.
PIXELS, TAPS = 96, 10
_LANES = host.LANES

# A table is rows of PIXELS elements in scratch memory. These are where each kind starts.
_IMAGE, _ROW, _COLUMN = 0, PIXELS, 2 * PIXELS
_SHIFTS = 3 * PIXELS  # Two rows a tap: offsets, then their fractions, then their gradients.
_MASK = _SHIFTS + 2 * TAPS * PIXELS
_CELL = _MASK + TAPS * PIXELS
_WEIGHTS = _CELL + TAPS * PIXELS  # Four rows a tap, one for each neighbour.
# For each pixel and tap, the gradient of its four weights.
_SLOPES = _WEIGHTS + 4 * TAPS * PIXELS
TABLE_SIZE = _SLOPES + 4 * TAPS * PIXELS


class Window(NamedTuple):
    kernel_h: int
    kernel_w: int
    stride_h: int
    stride_w: int
    padding_h: int
    padding_w: int
    dilation_h: int
    dilation_w: int
    # DCNv3's conventions: column-major taps, dx before dy, and a grid scaled about its centre.
    dcnv3: int


@routine
def move_pixels(
    buffer: Pointer,
    strides: tuple[int, int],
    view: View,
    channels: tuple[int, int],
    pixels: tuple[int, int],
    out: bool,
) -> None:
    """Copy a range of channels and of the batch's pixels into `buffer`, or `out` of it.

    Ranges are `(first, count)`, and `strides` the buffer's for a channel and a pixel.
    """
    height, width = view.shape[2:]
    run = height * width if view.strides[2] == width * view.strides[3] else width
    pixel, end = pixels[0], pixels[0] + pixels[1]
    while pixel < end:
        image, place = pixel // (height * width), pixel % (height * width)
        count = min(end - pixel, run - place % run)
        tensor = at(view, (image, channels[0], place // width, place % width)), view.strides[1:]
        scratch = buffer, (strides[0], 0, strides[1])
        target, source = (tensor, scratch) if out else (scratch, tensor)
        copy(target[0], target[1], source[0], source[1], (channels[1], 1, count))
        buffer += count * strides[1]
        pixel += count


@inline
def start_tile(table: Pointer, offset: View, window: Window, first: int, count: int) -> None:
    """Note the image and the window's corner for each pixel of a tile."""
    height, width = offset.shape[2:]
    image, y, x = first // (height * width), first // width % height, first % width
    indices = as_indices(table)
    for pixel in range(count):
        indices[_IMAGE + pixel] = image
        indices[_ROW + pixel] = y * window.stride_h - window.padding_h
        indices[_COLUMN + pixel] = x * window.stride_w - window.padding_w
        x += 1
        if x == width:
            x, y = 0, y + 1
            if y == height:
                y, image = 0, image + 1


@inline
def tap_place(window: Window, tap: int) -> tuple[int, int, int, int]:
    """A tap's fixed row and column in its window, then the parts that scale with its offsets."""
    if not window.dcnv3:
        return (
            tap // window.kernel_w * window.dilation_h,
            tap % window.kernel_w * window.dilation_w,
            0,
            0,
        )
    y = window.dilation_h * (window.kernel_h - 1) // 2
    x = window.dilation_w * (window.kernel_w - 1) // 2
    row, column = tap % window.kernel_h, tap // window.kernel_h
    return y, x, row * window.dilation_h - y, column * window.dilation_w - x


@inline
def split_shift(shift: Tile) -> tuple[Tile, Tile]:
    """Whole pixels and the fraction past them. NaN goes off the map and stays in the fraction."""
    shift = where(abs(shift) > MAX_SHIFT, MAX_SHIFT, shift)
    whole = floor(shift)
    return where(whole < MAX_SHIFT, whole, MAX_SHIFT), shift - whole


@inline
def _split(shifts: Pointer, start: Tile, lead: int, scale: float) -> tuple[Tile, Tile]:
    """The pixel before each sample on one axis, and the fraction past it, which is also stored."""
    whole, fraction = split_shift((load(shape_for(shifts, 1, _LANES), shifts, 0) + lead) * scale)
    store(shifts, 0, fraction)
    return start + to_indices(whole), fraction


@inline
def locate(
    table: Pointer,
    offset: View,
    mask: View,
    scale: float,
    window: Window,
    planes: Planes,
    taps: tuple[int, int],
    pixels: tuple[int, int],
) -> None:
    """Find each sample's cell and weights. Taps are counted through all offset groups."""
    move_pixels(table + _SHIFTS, (PIXELS, 1), offset, (2 * taps[0], 2 * taps[1]), pixels, False)
    masked = mask.shape[0] > 0
    if masked:
        move_pixels(table + _MASK, (PIXELS, 1), mask, taps, pixels, False)
    indices = as_indices(table)
    Values, Indices = shape_for(table, 1, _LANES), shape_for(indices, 1, _LANES)
    for tap in range(taps[1]):
        number = (taps[0] + tap) % (window.kernel_h * window.kernel_w)
        base_y, base_x, lead_y, lead_x = tap_place(window, number)
        shifts_y = table + (_SHIFTS + (2 * tap + window.dcnv3) * PIXELS)
        shifts_x = table + (_SHIFTS + (2 * tap + 1 - window.dcnv3) * PIXELS)
        for pixel in range(0, pixels[1], _LANES):
            row = load(Indices, indices + (_ROW + pixel), 0) + base_y
            column = load(Indices, indices + (_COLUMN + pixel), 0) + base_x
            y, down = _split(shifts_y + pixel, row, lead_y, scale)
            x, right = _split(shifts_x + pixel, column, lead_x, scale)
            near = (y >= -1) & (y < planes.height) & (x >= -1) & (x < planes.width)
            cell = where(near, (y + 2) * (planes.width + 1) + x + 1, 0)
            store(as_indices(table + _CELL) + (tap * PIXELS + pixel), 0, cell)
            up, left = 1 - down, 1 - right
            if masked:
                factor = load(Values, table + (_MASK + tap * PIXELS + pixel), 0)
                up, down = up * factor, down * factor
            weights = stack(up * stack(left, right), down * stack(left, right))
            store(table + (_WEIGHTS + 4 * tap * PIXELS + pixel), PIXELS, weights)


@inline
def finish(
    table: Pointer,
    grad_offset: View,
    grad_mask: View,
    masked: bool,
    scale: float,
    window: Window,
    taps: tuple[int, int],
    pixels: tuple[int, int],
) -> None:
    """Turn the gradients of the weights into those of the offsets and mask, and write them."""
    size = 4 * taps[1], 1, pixels[1]
    copy(table + _WEIGHTS, (PIXELS, 0, 1), table + _SLOPES, (1, 0, 4 * TAPS), size)
    Values = shape_for(table, 1, _LANES)
    for tap in range(taps[1]):
        shifts_y = table + (_SHIFTS + (2 * tap + window.dcnv3) * PIXELS)
        shifts_x = table + (_SHIFTS + (2 * tap + 1 - window.dcnv3) * PIXELS)
        for pixel in range(0, pixels[1], _LANES):
            slopes = table + (_WEIGHTS + 4 * tap * PIXELS + pixel)
            masks = table + (_MASK + tap * PIXELS + pixel)
            down, right = load(Values, shifts_y + pixel, 0), load(Values, shifts_x + pixel, 0)
            top, bottom = load(Values, slopes, 0), load(Values, slopes + 2 * PIXELS, 0)
            top_rise = load(Values, slopes + PIXELS, 0) - top
            bottom_rise = load(Values, slopes + 3 * PIXELS, 0) - bottom
            top += right * top_rise
            along_y = bottom + right * bottom_rise - top
            along_x = top_rise + down * (bottom_rise - top_rise)
            factor = (load(Values, masks, 0) if masked else zeros(Values) + 1) * scale
            store(masks, 0, top + down * along_y)
            store(shifts_y + pixel, 0, along_y * factor)
            store(shifts_x + pixel, 0, along_x * factor)
    if grad_offset.shape[0] > 0:
        channels = 2 * taps[0], 2 * taps[1]
        move_pixels(table + _SHIFTS, (PIXELS, 1), grad_offset, channels, pixels, True)
    if grad_mask.shape[0] > 0:
        move_pixels(table + _MASK, (PIXELS, 1), grad_mask, taps, pixels, True)


@inline
def clear_slopes(table: Pointer, pixels: int) -> None:
    """Start the sums that `scatter` adds to."""
    clear(table + _SLOPES, pixels * 4 * TAPS)


@inline
def plane_of(table: Pointer, planes: Planes, block: int, pixel: int) -> int:
    """Where the plane of a block, in a pixel's image, starts."""
    return (as_indices(table)[_IMAGE + pixel] * planes.blocks + block) * planes.size


def bilinear(dtype: Any, lanes: int) -> tuple[Any, Any]:
    """Specialise the reading of one sample, and its gradients, on the block width."""
    Pair, Weights, Slopes = TileType(dtype, 2, lanes), TileType(dtype, 2, 1), TileType(dtype, 1, 4)

    @inline
    def gather(table: Pointer, plane: Pointer, planes: Planes, pixel: int, tap: int) -> Tile:
        """The sample, times its mask."""
        upper = plane + as_indices(table + _CELL)[tap * PIXELS + pixel] * lanes
        weights = table + (_WEIGHTS + 4 * tap * PIXELS + pixel)
        top = load(Pair, upper, lanes) * load(Weights, weights, PIXELS)
        bottom = load(Pair, upper + (planes.width + 1) * lanes, lanes)
        return sum_rows(top + bottom * load(Weights, weights + 2 * PIXELS, PIXELS))

    @inline
    def scatter(
        table: Pointer,
        plane: Pointer,
        grad_plane: Pointer,
        planes: Planes,
        pixel: int,
        tap: int,
        gradient: Tile,
        wants: tuple[bool, bool],
    ) -> None:
        """Carry a sample's gradient to the input and to its weights, as far as `wants` says."""
        upper = as_indices(table + _CELL)[tap * PIXELS + pixel] * lanes
        lower = upper + (planes.width + 1) * lanes
        if wants[0]:
            weights = table + (_WEIGHTS + 4 * tap * PIXELS + pixel)
            top = gradient * load(Weights, weights, PIXELS)
            store(grad_plane + upper, lanes, load(Pair, grad_plane + upper, lanes) + top)
            bottom = gradient * load(Weights, weights + 2 * PIXELS, PIXELS)
            store(grad_plane + lower, lanes, load(Pair, grad_plane + lower, lanes) + bottom)
        if wants[1]:
            corners = stack(load(Pair, plane + upper, lanes), load(Pair, plane + lower, lanes))
            slopes = table + (_SLOPES + (pixel * TAPS + tap) * 4)
            store(slopes, 0, load(Slopes, slopes, 0) + sum_lanes(corners * gradient))

    return gather, scatter
