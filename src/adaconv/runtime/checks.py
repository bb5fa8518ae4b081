"""Argument checks and size rules, with errors that name the argument."""

from collections.abc import Sequence
from operator import index

import torch
from torch import Tensor

Size = int | Sequence[int]
Pair = tuple[int, int]

# Kernels hold positions within one map in 32 bits.
MAX_PIXELS = 2**28
MAX_STEP = 2**14

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def integer(name: str, value: int, minimum: int = 1, maximum: int = MAX_STEP) -> int:
    """Return `value` as an int within the limits."""
    if not isinstance(value, int):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an int; got {value!r}")
        value = index(value)
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} must be between {minimum} and {maximum}; got {value}")
    return value


def pair(name: str, value: Size, minimum: int = 1) -> Pair:
    """Return an int or an `(h, w)` pair as a pair."""
    if type(value) is int and minimum <= value <= MAX_STEP:
        return value, value
    if not isinstance(value, (tuple, list)):
        both = integer(name, value, minimum)  # type: ignore[arg-type]
        return both, both
    if len(value) not in (1, 2):
        raise ValueError(f"{name} must be an int or an (h, w) pair; got {value!r}")
    return integer(name, value[0], minimum), integer(name, value[-1], minimum)


def check_tensor(name: str, tensor: Tensor, axes: Sequence[str], input: Tensor) -> None:
    """Require a floating-point tensor on `input`'s device, with one dimension per axis name."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(tensor).__name__}")
    if tensor.dtype not in _FLOATS:
        raise TypeError(
            f"{name} must have dtype float16, bfloat16, float32 or float64; got {tensor.dtype}"
        )
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}); got {tuple(tensor.shape)}")
    if tensor.device != input.device:
        raise ValueError(f"{name} must be on input's device, {input.device}; got {tensor.device}")


def check_input(input: Tensor, axes: str = "NCHW") -> None:
    """Require a batch of feature maps. Only the batch may be empty."""
    check_tensor("input", input, axes, input)
    shape = input.shape
    if shape[1] == 0 or shape[2] == 0 or shape[3] == 0:
        raise ValueError(
            f"input needs a channel count, height and width of at least 1; got {tuple(shape)}"
        )


def check_shape(name: str, tensor: Tensor, expected: Sequence[int], reason: str) -> None:
    """Require an exact shape; `reason` says where it comes from."""
    if tensor.shape != tuple(expected):
        raise ValueError(
            f"{name} must have shape {tuple(expected)}, {reason}; got {tuple(tensor.shape)}"
        )


def check_precision(name: str, tensor: Tensor, input: Tensor) -> None:
    """Half and single precision mix, as autocast makes them; float64 values mix with neither."""
    if (tensor.dtype == torch.float64) != (input.dtype == torch.float64):
        raise TypeError(f"{name} must have input's dtype, {input.dtype}; got {tensor.dtype}")


def check_map_size(name: str, height: int, width: int) -> None:
    """Refuse a map too large to index."""
    if height * width > MAX_PIXELS:
        raise ValueError(f"{name} may have at most {MAX_PIXELS} pixels; got {height}x{width}")


def output_size(
    size: Sequence[int],
    kernel_size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Pair:
    """Return a convolution's output height and width."""
    rows = size[0] + 2 * padding[0] - dilation[0] * (kernel_size[0] - 1) - 1
    columns = size[1] + 2 * padding[1] - dilation[1] * (kernel_size[1] - 1) - 1
    if kernel_size[0] < 1 or kernel_size[1] < 1:
        raise ValueError(f"the kernel size must be at least 1; got {tuple(kernel_size)}")
    if rows < 0 or columns < 0:
        raise ValueError(
            f"input of size {tuple(size)} with padding {tuple(padding)} is smaller than the "
            f"kernel of size {tuple(kernel_size)} with dilation {tuple(dilation)}"
        )
    return rows // stride[0] + 1, columns // stride[1] + 1
