"""Multiply a stored gradient by a scalar on the device."""

import triton
import triton.language as tl
from torch import Tensor

from flce.integers import ceil_div
from flce.kernels.elementwise import load_wide, store_narrow
from flce.kernels.launch import FUSED_MULTIPLY_ADD, processor_count

_BLOCK = 4096
_PROGRAMS_A_PROCESSOR = 8


@triton.jit(do_not_specialize=["size"])
def _scale(
    values: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    size: tl.int64,
    IN_PLACE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    multiplier = tl.load(factor)
    if (multiplier != 1.0) | (not IN_PLACE):
        for block in range(tl.program_id(0), size // BLOCK, tl.num_programs(0)):
            at = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
            store_narrow(out + at, load_wide(values + at, True) * multiplier, True)
        # Only the tail is masked: a mask of unknown alignment keeps loads from vectorizing.
        if tl.program_id(0) == 0:
            at = size // BLOCK * BLOCK + tl.arange(0, BLOCK)
            store_narrow(out + at, load_wide(values + at, at < size) * multiplier, at < size)


def scale(values: Tensor, factor: Tensor, out: Tensor) -> None:
    """Scale dense `values`. In place, a factor of 1, the usual upstream value, moves no memory."""
    size = values.numel()
    programs = min(ceil_div(size, _BLOCK), _PROGRAMS_A_PROCESSOR * processor_count(values.device))
    _scale[(programs,)](
        values, factor, out, size, IN_PLACE=out is values, BLOCK=_BLOCK, num_warps=8,
        **FUSED_MULTIPLY_ADD,
    )  # fmt: skip
