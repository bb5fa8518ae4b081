"""The precision and layout rules of all operators."""

from collections.abc import Sequence

import torch
from torch import Tensor


def compute_dtype(input: Tensor) -> torch.dtype:
    """The dtype of coordinates and sums: never a half type."""
    return torch.float64 if input.dtype == torch.float64 else torch.float32


def autocast_dtype(input: Tensor) -> torch.dtype:
    """The dtype that `conv2d` would return for `input`."""
    device = "cpu" if input.is_cpu else input.device.type  # Which is the slower to ask.
    if device != "meta" and torch.is_autocast_enabled(device) and input.dtype != torch.float64:
        return torch.get_autocast_dtype(device)
    return input.dtype


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, without the cost of a call when nothing changes."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def is_channels_last(tensor: Tensor) -> bool:
    """Whether the channels of an `(N, C, H, W)` tensor lie closer together than its columns."""
    strides = tensor.stride()
    return strides[1] < strides[3]


def empty_maps(input: Tensor, shape: Sequence[int]) -> Tensor:
    """Allocate `(N, C, H, W)` maps with `input`'s dtype, device and layout."""
    layout = torch.channels_last if is_channels_last(input) else torch.contiguous_format
    return torch.empty(shape, dtype=input.dtype, device=input.device, memory_format=layout)
