"""After an objective: E turned into the logit gradient, for any gradient of a token's scores.

Most rows need only a scale and E[target]. A row whose gradient is no multiple of its softmax, as
through the entropy, is rewritten. That takes the logits from the rounded E, which is too coarse for
a nearly flat softmax, so the kernel also estimates its error.
"""

import triton
import triton.language as tl

from flce.integers import round_up
from flce.kernels.config import GEMM
from flce.kernels.elementwise import (
    exp,
    finite_exponent,
    load_wide,
    store_narrow,
    through_softcap,
    untempered,
)
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.join_tiles import join_tiles
from flce.kernels.gemm.logits_gemm import TileStatistics
from flce.kernels.gemm.tiles import BLOCK_N, Exps, exps_at, tile_pitch
from flce.kernels.interpreter import INTERPRETED, await_predecessor, fast_log
from flce.kernels.rows.token_terms import gradient_factors, rebase
from flce.operands import Array, Criterion, Transform
from flce.runtime.launch import PDL, Launch

_BLOCK_ROWS = 64 if INTERPRETED else 2
_BLOCK_TILES = tl.constexpr(4 if INTERPRETED else 16)
_VECTOR = tl.constexpr(8)  # classes that one thread reads at once
# The root mean square of bfloat16's relative rounding, and the error that it may add in log(E).
_ROUNDING, _ALLOWED_ERROR = tl.constexpr(1.65e-3), tl.constexpr(2.5e-3)


@triton.jit
def _thread_sums(values: tl.tensor) -> tl.tensor:
    return tl.sum(values.reshape(values.shape[0], values.shape[1] // _VECTOR, _VECTOR), 2)


@triton.jit
def _rewrite(
    exps: Exps,
    pitch: tl.tensor,
    rows: tl.tensor,
    tile_count: tl.tensor,
    rewritten: tl.tensor,
    tokens: tl.tensor,
    shift: tl.tensor,
    constant: tl.tensor,
    of_log: tl.tensor,
    transform: Transform,
    ESTIMATES: tl.constexpr,
) -> tl.tuple:
    """E becomes E * (constant + of_log * log(E)), times the softcap's slope.

    Return each row's sum before the slope, what rounding took from it afterwards, and its excess
    error.
    """
    offsets = tl.arange(0, _BLOCK_TILES * BLOCK_N)[None, :]
    total = tl.zeros((shift.shape[0], _BLOCK_TILES * BLOCK_N // _VECTOR), tl.float32)
    lost, excess = tl.zeros_like(total), tl.zeros_like(total)
    for first in range(0, tile_count, _BLOCK_TILES):
        tiles = first + offsets // BLOCK_N
        at = exps_at(exps, pitch, tiles, rows[:, None], offsets % BLOCK_N)
        inside = rewritten[:, None] & (tiles < tile_count)
        terms = load_wide(at, inside)
        exponents = finite_exponent(fast_log(terms))
        gradient = terms * (constant[:, None] + of_log[:, None] * exponents)
        total += _thread_sums(gradient)
        logits = untempered(shift[:, None] + exponents, transform, tokens, rewritten)
        sloped = through_softcap(gradient, logits, transform)
        lost += _thread_sums(store_narrow(at, sloped, inside))
        if ESTIMATES:
            by_log = through_softcap(terms * of_log[:, None], logits, transform)
            if transform.softcap is not None:  # whose slope is taken from log(E) too
                bend = untempered(logits, transform, tokens, rewritten) / transform.softcap
                by_log -= gradient * bend * (2.0 / transform.softcap)
            error, allowed = by_log * _ROUNDING, sloped * _ALLOWED_ERROR
            excess += _thread_sums(error * error - allowed * allowed)
    tl.debug_barrier()  # another thread writes E[target] next
    return tl.sum(total, 1), tl.sum(lost, 1), tl.sum(excess, 1)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "tile_count"])
def _apply_score_gradients(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gathered: ChunkRows,
    statistics: TileStatistics,
    statistics_stride: tl.tensor,
    softmax: tl.tensor,
    grad_output: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    exps: Exps,
    pitch: tl.tensor,
    tile_count: tl.tensor,
    rounding: "tl.tensor | None",
    row_scale: tl.tensor,
    excess_error: "tl.tensor | None",
    REWRITE_ALL: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    await_predecessor()
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    counted = rows < live_rows(order, start, size)
    tokens = tl.load(order.tokens + start + rows, mask=counted, other=0)
    labels = tl.load(criterion.target + tokens, mask=counted, other=0)
    shift, log_total, of_probability, of_log, at_target, _ = gradient_factors(
        softmax, grad_output + tokens, tokens, labels, counted, counted, 1, criterion, transform
    )
    target_logit, share = load_wide(gathered.target_logit + rows, counted), exp(-log_total)
    # E[target] is divided by the factor of p, which a gradient through lse can cancel.
    rewritten = (of_log != 0.0) | (tl.abs(of_probability) < tl.abs(at_target) * 1e-7)
    rewritten = counted if REWRITE_ALL else counted & rewritten
    amount, excess = tl.zeros_like(shift), tl.zeros_like(shift)
    if rounding is not None:
        amount = load_wide(rounding + rows, counted)
    if tl.max(rewritten.to(tl.int32), 0) > 0:
        constant, of_log = (of_probability - of_log * log_total) * share, of_log * share
        total, lost, excess = _rewrite(
            exps, pitch, rows, tile_count, rewritten, tokens, shift, constant, of_log, transform,
            excess_error is not None,
        )  # fmt: skip
        if rounding is not None:  # E was rounded once already, but its sums were not
            peak, rest, _logit_sum, _argmax, moment, own_shift = join_tiles(
                statistics, statistics_stride, tile_count, rows, rewritten, target_logit
            )
            rest, moment = rebase(rest, moment, tl.minimum(own_shift - shift, 0.0))
            missed = constant * rest + of_log * moment - total
            peak = untempered(peak, transform, tokens, rewritten)
            amount = tl.where(rewritten, lost + through_softcap(missed, peak, transform), amount)

    scale = tl.where(rewritten, 1.0, of_probability * share)
    target_logit = untempered(target_logit, transform, tokens, counted)
    at_target = through_softcap(at_target, target_logit, transform)
    column = tl.load(gathered.labels + rows, mask=counted, other=-1)
    if excess_error is not None:
        allowed = tl.where(column >= 0, at_target * _ALLOWED_ERROR, 0.0)
        tl.atomic_add(excess_error + tokens, excess - allowed * allowed, counted, sem="relaxed")
    at_target = tl.where(scale == 0.0, 0.0, at_target / scale)
    at = exps_at(exps, pitch, column // BLOCK_N, rows, column % BLOCK_N)
    amount += store_narrow(at, at_target, column >= 0)
    tl.store(row_scale + rows, tl.where(counted, scale, 0.0))
    if rounding is not None:
        tl.store(rounding + rows, amount)


def apply_score_gradients(
    chunk: Chunk,
    gathered: ChunkRows,
    statistics: TileStatistics,  # of this rank's tiles
    softmax: Array,
    grad_output: Array,  # one value a token
    transform: Transform,
    criterion: Criterion,
    exps: Array,  # settled, and without the softcap's slope
    rounding: Array | None,
    row_scale: Array,
    excess_error: Array | None,  # see `Exchange`
    unscaled: bool,  # every row gets a scale of 1
) -> Launch:
    return Launch(
        _apply_score_gradients, (round_up(chunk.size, GEMM.block_m) // _BLOCK_ROWS,),
        *chunk, gathered, statistics._replace(argmax=None), statistics.peak.stride(0), softmax,
        grad_output, transform, criterion, Exps.of(exps), tile_pitch(exps), len(exps), rounding,
        row_scale, excess_error, REWRITE_ALL=unscaled or transform.softcap is not None,
        BLOCK_ROWS=_BLOCK_ROWS, **PDL,
    )  # fmt: skip
