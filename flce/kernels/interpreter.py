"""Wrappers for operations that Triton's CPU interpreter, or some GPU, gets wrong or lacks."""

import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice

from flce._compat import compiler_option, make_interpreted_comparisons_boolean, triton_interprets

INTERPRETED = tl.constexpr(triton_interprets())
if INTERPRETED:
    make_interpreted_comparisons_boolean()


@triton.jit
def await_predecessor() -> None:
    """Wait for the previous kernel. Any kernel launched with `launch.PDL` must start with this."""
    if not INTERPRETED and compiler_option("launch_pdl"):
        cuda.gdc_wait()


@triton.jit
def widen(values: tl.tensor) -> tl.tensor:
    if INTERPRETED and values.dtype == tl.bfloat16:
        bits = values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        values = bits.to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def narrow(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest `dtype`. The interpreter would truncate to bfloat16."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = values.to(tl.uint32, bitcast=True)
        bits = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        values = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values.to(dtype)


@triton.jit
def split_bfloat16(values: tl.tensor) -> tl.tuple:
    """Round float32 to bfloat16 on sm_80 or later, and also return the rounding residual.

    Where the result is read again, Triton converts one number at a time. That is slower than
    converting pairs, and spills registers in a GEMM's epilogue.
    """
    if INTERPRETED:
        rounded = narrow(values, tl.bfloat16)
        return rounded, values - widen(rounded)
    else:
        return tl.inline_asm_elementwise(
            """{
            .reg .b32 low, high;
            cvt.rn.bf16x2.f32 $0, $4, $3;
            shl.b32 low, $0, 16;
            and.b32 high, $0, 0xffff0000;
            sub.f32 $1, $3, low;
            sub.f32 $2, $4, high;
            }""",
            "=&r,=&r,=&r,r,r", [values], (tl.bfloat16, tl.float32), is_pure=True, pack=2,
        )  # fmt: skip


@triton.jit
def split_float16(values: tl.tensor) -> tl.tuple:
    """Like `split_bfloat16`."""
    if INTERPRETED:
        rounded = values.to(tl.float16)
        return rounded, values - widen(rounded)
    else:
        return tl.inline_asm_elementwise(
            """{
            .reg .f16 low, high;
            .reg .f32 wide;
            cvt.rn.f16x2.f32 $0, $4, $3;
            mov.b32 {low, high}, $0;
            cvt.f32.f16 wide, low;
            sub.f32 $1, $3, wide;
            cvt.f32.f16 wide, high;
            sub.f32 $2, $4, wide;
            }""",
            "=&r,=&r,=&r,r,r", [values], (tl.float16, tl.float32), is_pure=True, pack=2,
        )  # fmt: skip


@triton.jit
def fast_log(values: tl.tensor) -> tl.tensor:
    """The hardware's logarithm. Near 1, its error of 1e-7 is absolute, not relative."""
    if INTERPRETED or compiler_option("backend_name") != "cuda":
        return tl.log(values)
    else:
        return libdevice.fast_logf(values)


@triton.jit
def fast_reciprocal(values: tl.tensor) -> tl.tensor:
    """The hardware's reciprocal, accurate to one rounding. It flushes subnormal numbers to 0."""
    if INTERPRETED or compiler_option("backend_name") != "cuda":
        return 1.0 / values
    else:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [values], tl.float32, is_pure=True, pack=1
        )


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # in float32, NumPy's sum would depend on a row's position in the tile
        left, right = widen(left).to(tl.float64), widen(right).to(tl.float64)
        return acc + tl.dot(left, right, out_dtype=tl.float64).to(tl.float32)
    else:
        return tl.dot(left, right, acc)


@triton.jit
def add_block(
    out: tl.tensor_descriptor, row: tl.tensor, column: tl.tensor, block: tl.tensor
) -> None:
    if INTERPRETED:
        out.store([row, column], narrow(widen(out.load([row, column])) + widen(block), out.dtype))
    else:
        out.atomic_add([row, column], block)
