"""FP8 conversions and dots. Triton's interpreter gets both wrong, so they are emulated there."""

import triton
import triton.language as tl

from flce.kernels.interpreter import INTERPRETED, dot

E4M3_LARGEST, E5M2_LARGEST = tl.constexpr(448.0), tl.constexpr(57344.0)
TINY = tl.constexpr(1e-30)  # the floor of any amax that a scale is computed from


@triton.jit
def to_fp8(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `dtype`. Values out of range saturate."""
    if INTERPRETED:  # either format is the top of a float16, e4m3 after scaling by 2^-8
        IS_E4M3: tl.constexpr = dtype == tl.float8e4nv
        DROPPED: tl.constexpr = 7 if IS_E4M3 else 8
        size = tl.minimum(tl.abs(values), E4M3_LARGEST if IS_E4M3 else E5M2_LARGEST)
        size *= 2.0**-8 if IS_E4M3 else 1.0
        binade = tl.maximum(size, 2.0**-14).to(tl.int32, bitcast=True) & 0x7F800000
        absorbing = binade.to(tl.float32, bitcast=True) * 2.0 ** (13 + DROPPED)
        bits = (size + absorbing - absorbing).to(tl.float16).to(tl.uint16, bitcast=True) >> DROPPED
        bits = tl.where(values == values, bits | tl.where(values < 0.0, 0x80, 0), 0x7F)
        return bits.to(tl.uint8).to(dtype, bitcast=True)
    else:
        return values.to(dtype)


@triton.jit
def as_byte(values: tl.tensor, dtype: tl.constexpr, byte: tl.constexpr) -> tl.tensor:
    """Convert to FP8, and put each value in byte `byte` of an int32.

    Transposed copies pack four rows into each word, since single bytes would cause bank conflicts.
    """
    return to_fp8(values, dtype).to(tl.uint8, bitcast=True).to(tl.int32) << (8 * byte)


@triton.jit
def _decoded(values: tl.tensor) -> tl.tensor:
    IS_E4M3: tl.constexpr = values.dtype == tl.float8e4nv
    bits = values.to(tl.uint8, bitcast=True).to(tl.int32)
    half = ((bits & 0x80) << 8) | ((bits & 0x7F) << (7 if IS_E4M3 else 8))
    decoded = half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    return tl.where((bits & 0x7F) == 0x7F, float("nan"), decoded * (2.0**8 if IS_E4M3 else 1.0))


@triton.jit
def fp8_dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """On Hopper, `acc` keeps 14 bits, and each term is truncated to them."""
    if INTERPRETED:
        left, right = _decoded(left), _decoded(right)
    return dot(left, right, acc)
