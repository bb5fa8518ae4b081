"""Deformable convolution in plain PyTorch."""

from collections.abc import Sequence

from torch import Tensor

from adaconv.ops.sampling.reference import sample, window_starts


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    """Sum, over the taps, that tap's weights times the input sampled at its shifted position."""
    _, group_channels, kernel_h, kernel_w = weight.shape
    taps, size = kernel_h * kernel_w, offset.shape[2:]
    offset = offset.unflatten(1, (-1, taps, 2))
    maps = input.unflatten(1, (offset.shape[1], -1))
    weight = weight.unflatten(0, (input.shape[1] // group_channels, -1))
    rows = window_starts(size[0], stride[0], padding[0], input.device).unsqueeze(1)
    columns = window_starts(size[1], stride[1], padding[1], input.device)
    output = input.new_zeros(())
    for tap in range(taps):
        i, j = divmod(tap, kernel_w)
        dy, dx = offset[:, :, tap].unbind(2)
        samples = sample(maps, rows + i * dilation[0], columns + j * dilation[1], dy, dx)
        if mask is not None:
            samples = samples * mask[:, tap::taps, None]
        samples = samples.flatten(3).flatten(1, 2).unflatten(1, (-1, group_channels))
        output = output + weight[..., i, j] @ samples
    output = output.flatten(1, 2).unflatten(2, size)
    return output if bias is None else output + bias[:, None, None]
