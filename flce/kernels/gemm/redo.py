"""Decide on the device whether a phase's gradients must be recomputed, and if so zero them.

The recompute phase reads its token count from `redone`, so it does nothing when that is 0.
"""

import math

import triton
import triton.language as tl

from flce.kernels.elementwise import load_wide, store_narrow
from flce.operands import Array
from flce.runtime.launch import Launch

_BLOCK = tl.constexpr(4096)


@triton.jit
def _clear(out: tl.tensor, size: tl.tensor) -> None:
    for block in range(tl.program_id(0), tl.cdiv(size, _BLOCK), tl.num_programs(0)):
        at = tl.cast(block, tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
        store_narrow(out + at, tl.zeros((_BLOCK,), tl.float32), at < size)


@triton.jit(do_not_specialize=["term_count", "weight_size", "bias_size"])
def _decide_redo(
    excess_error: tl.tensor,
    term_count: tl.tensor,
    counted: tl.tensor,
    redone: tl.tensor,
    weight: "tl.tensor | None",
    weight_size: tl.int64,
    bias: "tl.tensor | None",
    bias_size: tl.int64,
) -> None:
    # Every program adds the terms in the same order, so all of them decide alike.
    terms = tl.zeros((_BLOCK,), tl.float32)
    for first in range(0, term_count, _BLOCK):
        at = first + tl.arange(0, _BLOCK)
        terms += load_wide(excess_error + at, at < term_count)
    count = tl.where(tl.sum(terms, 0) <= 0.0, 0, tl.load(counted))
    tl.store(redone, count, mask=tl.program_id(0) == 0)
    if count > 0:
        if weight is not None:
            _clear(weight, weight_size)
        if bias is not None:
            _clear(bias, bias_size)


def decide_redo(
    excess_error: Array,  # see `Exchange`
    counted: Array,
    redone: Array,  # gets `counted`, or 0
    weight: Array | None,  # the accumulator of dW, dense
    bias: Array | None,
    sms: int,
) -> Launch:
    weight_size, bias_size = (0 if x is None else math.prod(x.shape) for x in (weight, bias))
    return Launch(
        _decide_redo, (sms,),
        excess_error, len(excess_error), counted, redone, weight, weight_size, bias, bias_size,
        num_warps=16,
    )  # fmt: skip
