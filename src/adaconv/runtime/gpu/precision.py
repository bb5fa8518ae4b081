"""Loads, stores and matrix products under the precision rules."""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor

from adaconv.runtime.gpu import launch

INTERPRETING = tl.constexpr(launch.INTERPRETED)


@triton.constexpr_function
def compute_type(pointer_type: tl.dtype) -> tl.dtype:
    """The type of coordinates and sums, for a pointer to the input."""
    return tl.float64 if pointer_type.element_ty == tl.float64 else tl.float32


def float_bits(value: float) -> int:
    """Encode a float argument for `from_bits`. Triton would round it to float32."""
    return struct.unpack("q", struct.pack("d", value))[0]


@triton.jit
def from_bits(bits: tl.tensor, real: tl.constexpr) -> tl.tensor:
    return bits.to(tl.int64).to(tl.float64, bitcast=True).to(real)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor, real: tl.constexpr) -> tl.tensor:
    """Load as `real`, with 0 where masked."""
    values = tl.load(pointers, mask, 0.0)
    if values.dtype == tl.bfloat16:
        values = values.to(tl.float32)
    return values.to(real)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask)


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round to nearest. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETING and dtype == tl.bfloat16:
        bits = values.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, bits + 0x7FFF + ((bits >> 16) & 1), bits)
        values = (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    return values.to(dtype)


@triton.jit
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """Rounded correctly, which Triton's `/` is not in float32."""
    divisor = divisor + tl.zeros(dividend.shape, dividend.dtype)
    return tl.div_rn(dividend, divisor) if dividend.dtype == tl.float32 else dividend / divisor


def dot_precision(input: Tensor) -> str:
    """How `dot` multiplies: in TF32 only where PyTorch's convolutions may."""
    if input.dtype != torch.float32 or launch.INTERPRETED or launch.generation(input) < 8:
        return "ieee"
    # Six bfloat16 products carry all of float32's 24 bits, and still run on tensor cores.
    return "tf32" if torch.backends.cudnn.conv.fp32_precision == "tf32" else "bf16x6"  # type: ignore[attr-defined]


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, precision: tl.constexpr) -> tl.tensor:
    """Return `total + left @ right`."""
    if precision == "tf32":
        left, right = _add_half_unit(left), _add_half_unit(right)
    if INTERPRETING:  # It would multiply bfloat16's bit patterns as integers.
        left, right = left.to(total.dtype), right.to(total.dtype)
    return tl.dot(left, right, total, input_precision=precision, out_dtype=total.dtype)


@triton.jit
def _add_half_unit(values: tl.tensor) -> tl.tensor:
    """Tensor cores truncate to TF32, which biases every product. After this it is rounding."""
    leading = (values.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True)
    return values + leading * 0.00048828125
