"""Keep a float16 dW within range while forward adds it up, before the loss scale is known.

A token adds at most its largest logit gradient times its largest input to any element. wgrad
multiplies by a power of two that takes the sum of those bounds near the top of float16's range. If
a later chunk outgrows that, the sum so far is scaled down, as in an online softmax.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import load_wide, one_minus_exp
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.recompute_gemm import load_factors
from flce.kernels.interpreter import INTERPRETED, await_predecessor
from flce.kernels.rows.scale import PROGRAMS_AN_SM, scale_one
from flce.kernels.rows.token_terms import load_softmax, mean_smoothing_weight
from flce.operands import Array, Criterion
from flce.runtime.launch import PDL, Launch

_ROWS, _COLUMNS = tl.constexpr(64 if INTERPRETED else 2), tl.constexpr(1024)
_SUMMED = tl.constexpr(2048)
_TOP = tl.constexpr(64000.0)  # leaves room for the roundings
_LEAST_BOUND = tl.constexpr(2.0**-48)  # the least product of two float16 numbers
_EXPONENT_BITS = tl.constexpr(0x7F800000)


class WeightRange(NamedTuple):
    bounds: Array  # (rows,)
    # (2, 2): the sum of the bounds so far, and wgrad's factor. Chunks take the two rows in turn.
    states: Array


@triton.jit(do_not_specialize=CHUNK_BOUNDS)
def _token_bounds(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    inputs: tl.tensor,
    hidden: tl.tensor,
    factors: tl.tensor,
    softmax: tl.tensor,
    vocab: tl.tensor,
    criterion: Criterion,
    out: tl.tensor,
) -> None:
    await_predecessor()
    rows = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    counted, largest = rows < live_rows(order, start, size), tl.zeros((_ROWS, _COLUMNS), tl.float32)
    for first in range(0, hidden, _COLUMNS):
        columns = first + tl.arange(0, _COLUMNS)[None, :]
        at, mask = inputs + rows[:, None] * hidden + columns, counted[:, None] & (columns < hidden)
        largest = tl.maximum(largest, tl.abs(load_wide(at, mask)))
    _, _, nll = load_softmax(softmax, tl.load(order.tokens + start + rows, counted, 0), counted)
    _, _, p_coeff, _, target_grad, uniform = load_factors(factors, rows)
    gradient = tl.maximum(tl.abs(target_grad), tl.abs(p_coeff) * one_minus_exp(-nll))
    gradient += tl.abs(uniform * mean_smoothing_weight(criterion)) * vocab
    tl.store(out + rows, gradient * tl.max(largest, 1))


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "turn", "elements"])
def _fit_range(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    own: WeightRange,
    turn: tl.tensor,
    weight: tl.tensor,
    elements: tl.int64,
    units: tl.tensor,
) -> None:
    await_predecessor()
    live, sums = live_rows(order, start, size), tl.zeros((_SUMMED,), tl.float32)
    for first in range(0, live, _SUMMED):
        rows = first + tl.arange(0, _SUMMED)
        sums += load_wide(own.bounds + rows, rows < live)
    before, after = own.states + 2 * (1 - turn), own.states + 2 * turn
    total = tl.sum(sums, 0) + load_wide(before, start > 0)
    # Expect the tokens to come to add twice as much as those so far.
    to_come = tl.maximum(tl.load(order.counts) - start - size, 0)
    expected = tl.maximum(total, _LEAST_BOUND) * (1.0 + 2.0 * to_come / (start + size))
    fitting = (1.0 / expected * _TOP).to(tl.int32, bitcast=True) & _EXPONENT_BITS
    fitting = fitting.to(tl.float32, bitcast=True)
    old = tl.load(before + 1, start > 0, fitting)
    factor = tl.where(total * old > _TOP, fitting, old)
    scale_one(weight, weight, elements, tl.div_rn(factor, old))
    if tl.program_id(0) == 0:
        tl.store(after, total)
        tl.store(after + 1, factor)
        tl.store(units + 1, tl.div_rn(tl.load(units), factor))


def fit_range(
    chunk: Chunk,
    index: int,  # of the chunk
    inputs: Array,  # its gathered rows
    factors: Array,  # from `row_factors`
    softmax: Array,
    vocab: int,
    criterion: Criterion,
    own: WeightRange,
    weight: Array,  # the whole of dW
    units: Array,  # see `Results.unit`
    sms: int,
) -> tuple[list[Launch], Array]:
    """Return the launches to run before the chunk's wgrad, and the factor that it must apply."""
    hidden = inputs.shape[1]
    bounding = Launch(
        _token_bounds, (ceil_div(chunk.size, _ROWS.value),),
        *chunk, inputs, hidden, factors, softmax, vocab, criterion, own.bounds, **PDL,
    )  # fmt: skip
    fitting = Launch(
        _fit_range, (PROGRAMS_AN_SM * sms,),
        *chunk, own, index % 2, weight, len(weight) * hidden, units, num_warps=8, **PDL,
    )  # fmt: skip
    factor = own.states[index % 2, 1]
    factor.aligned = False  # so that both rows' factors share one compiled wgrad
    return [bounding, fitting], factor
