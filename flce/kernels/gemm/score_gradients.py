"""Turn E into the logit gradient, given an objective's gradients of each token's scores.

The scores are the log-probability, the lse and the entropy. Most rows need only a scale and
E[target]. A row whose gradient is no multiple of its softmax, as with the entropy, is rewritten
with logits recovered from the rounded E. That is too coarse for a nearly flat softmax, so the
kernel also estimates its error.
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
# bfloat16's RMS relative rounding error, and the relative error allowed for using log(E).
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
    log_coeff: tl.tensor,
    transform: Transform,
    ESTIMATES: tl.constexpr,
) -> tl.tuple:
    """Replace E with E * (constant + log_coeff * log(E)), times the softcap's slope.

    Return each row's sum before the slope, its rounding residual after it, and its excess error.
    """
    offsets = tl.arange(0, _BLOCK_TILES * BLOCK_N)[None, :]
    total = tl.zeros((shift.shape[0], _BLOCK_TILES * BLOCK_N // _VECTOR), tl.float32)
    residual, excess = tl.zeros_like(total), tl.zeros_like(total)
    for first in range(0, tile_count, _BLOCK_TILES):
        tiles = first + offsets // BLOCK_N
        at = exps_at(exps, pitch, tiles, rows[:, None], offsets % BLOCK_N)
        inside = rewritten[:, None] & (tiles < tile_count)
        terms = load_wide(at, inside)
        exponents = finite_exponent(fast_log(terms))
        gradient = terms * (constant[:, None] + log_coeff[:, None] * exponents)
        total += _thread_sums(gradient)
        logits = untempered(shift[:, None] + exponents, transform, tokens, rewritten)
        sloped = through_softcap(gradient, logits, transform)
        residual += _thread_sums(store_narrow(at, sloped, inside))
        if ESTIMATES:
            sensitivity = through_softcap(terms * log_coeff[:, None], logits, transform)
            if transform.softcap is not None:  # its slope also comes from log(E)
                curvature = untempered(logits, transform, tokens, rewritten) / transform.softcap
                sensitivity -= gradient * curvature * (2.0 / transform.softcap)
            error, allowed = sensitivity * _ROUNDING, sloped * _ALLOWED_ERROR
            excess += _thread_sums(error * error - allowed * allowed)
    tl.debug_barrier()  # another thread writes E[target] next
    return tl.sum(total, 1), tl.sum(residual, 1), tl.sum(excess, 1)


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
    shift, log_total, p_coeff, log_coeff, target_grad, _ = gradient_factors(
        softmax, grad_output + tokens, tokens, labels, counted, counted, 1, criterion, transform
    )
    target_logit, inverse_total = load_wide(gathered.target_logit + rows, counted), exp(-log_total)
    # E[target] is divided by p's coefficient, which a gradient through lse can cancel.
    rewritten = (log_coeff != 0.0) | (tl.abs(p_coeff) < tl.abs(target_grad) * 1e-7)
    rewritten = counted if REWRITE_ALL else counted & rewritten
    row_residual, excess = tl.zeros_like(shift), tl.zeros_like(shift)
    if rounding is not None:
        row_residual = load_wide(rounding + rows, counted)
    if tl.max(rewritten.to(tl.int32), 0) > 0:
        constant, log_coeff = (
            (p_coeff - log_coeff * log_total) * inverse_total,
            log_coeff * inverse_total,
        )
        total, residual, excess = _rewrite(
            exps, pitch, rows, tile_count, rewritten, tokens, shift, constant, log_coeff, transform,
            excess_error is not None,
        )  # fmt: skip
        if rounding is not None:  # E was rounded once already, but its sums were not
            row_max, rest, _logit_sum, _argmax, moment, local_shift = join_tiles(
                statistics, statistics_stride, tile_count, rows, rewritten, target_logit
            )
            rest, moment = rebase(rest, moment, tl.minimum(local_shift - shift, 0.0))
            missed = constant * rest + log_coeff * moment - total
            row_max = untempered(row_max, transform, tokens, rewritten)
            row_residual = tl.where(
                rewritten, residual + through_softcap(missed, row_max, transform), row_residual
            )

    scale = tl.where(rewritten, 1.0, p_coeff * inverse_total)
    target_logit = untempered(target_logit, transform, tokens, counted)
    target_grad = through_softcap(target_grad, target_logit, transform)
    column = tl.load(gathered.labels + rows, mask=counted, other=-1)
    if excess_error is not None:
        allowed = tl.where(column >= 0, target_grad * _ALLOWED_ERROR, 0.0)
        tl.atomic_add(excess_error + tokens, excess - allowed * allowed, counted, sem="relaxed")
    target_grad = tl.where(scale == 0.0, 0.0, target_grad / scale)
    at = exps_at(exps, pitch, column // BLOCK_N, rows, column % BLOCK_N)
    row_residual += store_narrow(at, target_grad, column >= 0)
    tl.store(row_scale + rows, tl.where(counted, scale, 0.0))
    if rounding is not None:
        tl.store(rounding + rows, row_residual)


def apply_score_gradients(
    chunk: Chunk,
    gathered: ChunkRows,
    statistics: TileStatistics,  # of this rank's tiles
    softmax: Array,
    grad_output: Array,  # one value a token
    transform: Transform,
    criterion: Criterion,
    exps: Array,  # rescaled to one shift a row, and without the softcap's slope
    rounding: Array | None,
    row_scale: Array,
    excess_error: Array | None,  # see `Exchange`
    unscaled: bool,  # whether to rewrite every row, so that its scale is 1
) -> Launch:
    return Launch(
        _apply_score_gradients, (round_up(chunk.size, GEMM.block_m) // _BLOCK_ROWS,),
        *chunk, gathered, statistics._replace(argmax=None), statistics.peak.stride(0), softmax,
        grad_output, transform, criterion, Exps.of(exps), tile_pitch(exps), len(exps), rounding,
        row_scale, excess_error, REWRITE_ALL=unscaled or transform.softcap is not None,
        BLOCK_ROWS=_BLOCK_ROWS, **PDL,
    )  # fmt: skip
