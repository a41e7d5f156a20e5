"""dgrad over a sparse logit gradient: each token adds up its classes' rows of W, in float32.

L2's bandwidth bounds it. All tokens take one strip of W's columns before any takes the next, so
that the strip stays in L2.
"""

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import load_wide, store_narrow
from flce.kernels.interpreter import INTERPRETED, widen
from flce.operands import Array, SparseGradient
from flce.runtime.launch import TOKENS, Launch

_TOKENS, _COLUMNS = tl.constexpr(64 if INTERPRETED else 8), tl.constexpr(128)  # of a program
_LOADS = tl.constexpr(1 if INTERPRETED else 8)  # of rows, that a thread has in flight


@triton.jit(do_not_specialize=["slots", "token_count"])
def _sparse_dgrad(
    gradient: SparseGradient,
    slots: tl.tensor,
    token_count: tl.tensor,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    hidden: tl.tensor,
    weight_sum: "tl.tensor | None",
    out: tl.tensor,
) -> None:
    tokens = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    present, valid = tokens < token_count, columns < hidden
    counts = tl.load(gradient.counts + tokens, present, 0)
    total = tl.zeros((_TOKENS, _COLUMNS), tl.float32)
    for first in tl.range(0, tl.max(counts, 0), _LOADS, num_stages=1):
        for step in tl.static_range(_LOADS):
            at, used = tokens * slots + first + step, first + step < counts
            classes = tl.load(gradient.classes + at, used, -1)[:, None]
            terms = tl.load(gradient.terms + at, used, 0.0)[:, None]
            rows = weight + classes.to(tl.int64) * weight_stride + columns[None, :]
            total += terms * widen(tl.load(rows, (classes >= 0) & valid[None, :], 0.0))
    if weight_sum is not None:
        uniform = load_wide(gradient.uniform + tokens, present)[:, None]
        total -= tl.where(uniform != 0.0, uniform * load_wide(weight_sum + columns, valid), 0.0)
    out += tokens.to(tl.int64)[:, None] * hidden + columns[None, :]
    store_narrow(out, total, present[:, None] & valid[None, :])


def sparse_dgrad(
    gradient: SparseGradient,
    weight: Array,  # with dense rows
    weight_sum: Array | None,  # (H,): the smoothing weights @ W
    out: Array,  # dX
) -> Launch:
    (rows, slots), hidden = gradient.terms.shape, weight.shape[1]
    return Launch(
        _sparse_dgrad, (ceil_div(rows, _TOKENS.value), ceil_div(hidden, _COLUMNS.value)),
        gradient, slots, TOKENS, weight, weight.stride(0), hidden, weight_sum, out,
    )  # fmt: skip
