"""The DCNv3 and DCNv4 core in plain PyTorch."""

from collections.abc import Sequence

from torch import Tensor

from adaconv.ops.sampling.reference import sample, window_starts


def deform_aggregate2d(
    input: Tensor,
    offset: Tensor,
    mask: Tensor,
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    offset_scale: float,
) -> Tensor:
    """Sum the masked samples of each group, on a grid stretched about its centre."""
    taps = kernel_size[0] * kernel_size[1]
    mask = mask.movedim(3, 1).unflatten(1, (-1, taps))
    offset = offset.movedim(3, 1).unflatten(1, (-1, taps, 2))
    maps = input.movedim(3, 1).unflatten(1, (mask.shape[1], -1))
    centre_y, centre_x = (d * (k - 1) // 2 for d, k in zip(dilation, kernel_size, strict=True))
    rows = window_starts(mask.shape[3], stride[0], padding[0], input.device) + centre_y
    columns = window_starts(mask.shape[4], stride[1], padding[1], input.device) + centre_x
    output = input.new_zeros(())
    for tap in range(taps):
        j, i = divmod(tap, kernel_size[0])
        dx = offset_scale * (j * dilation[1] - centre_x + offset[:, :, tap, 0])
        dy = offset_scale * (i * dilation[0] - centre_y + offset[:, :, tap, 1])
        output = output + mask[:, :, tap, None] * sample(maps, rows.unsqueeze(1), columns, dy, dx)
    return output.flatten(1, 2).movedim(1, 3)
