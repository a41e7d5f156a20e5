"""The loss and the gradient of a KL divergence, from what `kl_gemm` has stored of each tile."""

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.config import GEMM
from flce.kernels.divergence.finish import Sides, load_saved, load_softmaxes
from flce.kernels.divergence.kl_gemm import WIDTH, TileTerms, gradient_bound
from flce.kernels.divergence.terms import divergence_terms
from flce.kernels.elementwise import INFINITY, exp, load_wide, store_narrow
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.join_tiles import BLOCK_ROWS
from flce.kernels.gemm.logits_gemm import FLOAT16_SCALE, TileStatistics
from flce.kernels.gemm.tiles import BLOCK_M, BLOCK_N
from flce.kernels.interpreter import INTERPRETED, await_predecessor, fast_log
from flce.kernels.rows.token_terms import gradient_scale
from flce.operands import Array, Criterion, Distillation
from flce.runtime.launch import PDL, Launch, token_stride

_SUMMED_TILES = tl.constexpr(8 if INTERPRETED else 128)
_ROWS, _WARPS = GEMM.block_m if INTERPRETED else 16, 4
_FACTORED_TILES = 8


@triton.jit
def _log_share(
    statistics: TileStatistics,
    at: tl.tensor,
    mask: tl.tensor,
    peak: tl.tensor,
    log_total: tl.tensor,
) -> tl.tensor:
    log_sum = fast_log(tl.load(statistics.exp_sum + at, mask, 1.0))
    return (tl.load(statistics.peak + at, mask, -INFINITY) - peak) + (log_sum - log_total)


@triton.jit
def _tile_terms(
    statistics: Sides,
    own_kls: tl.tensor,
    at: tl.tensor,
    mask: tl.tensor,
    softmaxes: tl.tuple,  # see `load_softmaxes`
    distillation: Distillation,
) -> tl.tuple:
    """Return each tile's part of the KL, its gradient in log(Q), Q, and the weight of its own KL.

    Q is the student's probability of the whole tile.
    """
    log_q = _log_share(statistics.student, at, mask, softmaxes[0], softmaxes[1])
    log_p = _log_share(statistics.teacher, at, mask, softmaxes[2], softmaxes[3])
    terms, gradient = divergence_terms(log_q, log_p, distillation.mixture, True)
    FORWARD: tl.constexpr = distillation.mixture.teacher_share is None
    weight = exp(log_p if FORWARD else log_q)
    terms += weight * load_wide(own_kls + at, mask)
    return terms, gradient if FORWARD else terms, exp(log_q), weight


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS])
def _sum_tiles(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    statistics: Sides,
    own_kls: tl.tensor,
    stride: tl.tensor,
    tile_count: tl.tensor,
    whole: Sides,
    distillation: Distillation,
    out: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    await_predecessor()
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    counted = (rows < live_rows(order, start, size))[None, :]
    softmaxes = load_softmaxes(whole, rows[None, :], counted)
    term_sums = tl.zeros((_SUMMED_TILES, ROWS), tl.float32)
    gradient_sums = term_sums
    for first in range(0, tile_count, _SUMMED_TILES):
        tiles = first + tl.arange(0, _SUMMED_TILES)[:, None]
        at, mask = tiles.to(tl.int64) * stride + rows[None, :], counted & (tiles < tile_count)
        terms, gradient, _, _ = _tile_terms(statistics, own_kls, at, mask, softmaxes, distillation)
        term_sums += terms
        gradient_sums += gradient
    tl.store(out + rows, tl.sum(term_sums, 0))
    tl.store(out + stride + rows, tl.sum(gradient_sums, 0))


def sum_tiles(
    chunk: Chunk,
    statistics: Sides,
    own_kls: Array,
    whole: Sides,
    distillation: Distillation,
    out: Array,  # (planes, rows): see `SUMS_OF_A_DIVERGENCE`
) -> Launch:
    tiles, rows = own_kls.shape
    return Launch(
        _sum_tiles, (rows // BLOCK_ROWS,),
        *chunk, statistics, own_kls, rows, tiles, whole, distillation, out, ROWS=BLOCK_ROWS, **PDL,
    )  # fmt: skip


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "grad_output_stride"])
def _tile_factors(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    statistics: Sides,
    own_kls: tl.tensor,
    stride: tl.tensor,
    tile_count: tl.tensor,
    softmaxes: tl.tensor,
    distillation: Distillation,
    criterion: Criterion,
    grad_output: tl.tensor,
    grad_output_stride: tl.tensor,
    is_live: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    await_predecessor()
    row_blocks = stride // BLOCK_M
    rows = tl.program_id(0) % row_blocks * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    tiles = tl.program_id(0) // row_blocks * TILES + tl.arange(0, TILES)[:, None]
    counted = rows < live_rows(order, start, size)
    at, mask = tiles.to(tl.int64) * stride + rows, counted & (tiles < tile_count)
    tokens = tl.load(order.tokens + start + rows, mask=counted, other=0)
    saved = load_saved(softmaxes, tokens, counted)
    grad_output += tokens * grad_output_stride
    scale = gradient_scale(grad_output, tokens, counted, criterion, distillation.student)
    scale *= 1.0 / FLOAT16_SCALE
    _, gradient, share, weight = _tile_terms(statistics, own_kls, at, mask, saved, distillation)
    of_gradient = weight * gradient_bound(load_wide(own_kls + at, mask), distillation)
    tl.debug_barrier()  # threads that share a tile must all read it first
    tl.store(statistics.student.exp_sum + at, (gradient - share * saved[4]) * scale, mask)
    tl.store(own_kls + at, of_gradient * scale, mask)
    tl.store(is_live + rows, counted.to(tl.float32), tl.program_id(0) < row_blocks)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS])
def _combine_tiles(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    terms: TileTerms,
    factors: TileTerms,
    stride: tl.tensor,
    tile_count: tl.tensor,
    out: tl.tensor,
    rounding: "tl.tensor | None",
    ROWS: tl.constexpr,
) -> None:
    await_predecessor()
    live, row_blocks = live_rows(order, start, size), stride // ROWS
    first_row = tl.program_id(0) % row_blocks * ROWS
    if first_row < tl.cdiv(live, BLOCK_M) * BLOCK_M:
        j, rows = (tl.program_id(0) // row_blocks).to(tl.int64), first_row + tl.arange(0, ROWS)
        parts = tl.arange(0, BLOCK_N // WIDTH)[None, :, None]
        tiles = j * (BLOCK_N // WIDTH) + parts
        at = tiles * stride + rows[:, None, None]
        mask = (rows < live)[:, None, None] & (tiles < tile_count)
        elements = (j * stride + rows[:, None, None]) * BLOCK_N + parts * WIDTH
        elements += tl.arange(0, WIDTH)[None, None, :]
        gradient = load_wide(terms.shares + elements, mask) * load_wide(factors.shares + at, mask)
        of_gradient = load_wide(factors.gradient + at, mask)
        gradient += load_wide(terms.gradient + elements, mask) * of_gradient
        residual = store_narrow(out + elements, gradient, True)
        if rounding is not None:
            tl.store(rounding + j * stride + rows, tl.sum(tl.sum(residual, 2), 1))


def gradient_of_tiles(
    chunk: Chunk,
    statistics: Sides,  # it uses these and `own_kls` up
    own_kls: Array,
    terms: TileTerms,
    softmaxes: Array,  # from `finish_divergence`
    distillation: Distillation,
    criterion: Criterion,
    grad_output: Array,
    out: Array,  # dense, laid out like E; it may lie over either of the terms
    is_live: Array,  # (rows,): gets 1 for a counted row, and 0 otherwise
    rounding: Array | None,  # (class tiles, rows): gets each tile's residual
) -> tuple[Launch, Launch]:
    """A tile's gradient is a multiple of its softmax, plus one of its own KL's gradient."""
    tiles, rows = own_kls.shape
    factoring = Launch(
        _tile_factors, (rows // GEMM.block_m * ceil_div(tiles, _FACTORED_TILES),),
        *chunk, statistics, own_kls, rows, tiles, softmaxes, distillation, criterion, grad_output,
        token_stride(grad_output), is_live, TILES=_FACTORED_TILES, **PDL,
    )  # fmt: skip
    factors = TileTerms(statistics.student.exp_sum, own_kls)
    return factoring, Launch(
        _combine_tiles, (rows // _ROWS * len(out),),
        *chunk, terms, factors, rows, tiles, out, rounding, ROWS=_ROWS, num_warps=_WARPS, **PDL,
    )  # fmt: skip
