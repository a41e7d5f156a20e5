"""After product 1: each token's results, and E turned into its logit gradient.

With T the row's total, the gradient is `row_scale * E` once E[target] is filled in.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from flce.integers import round_up
from flce.kernels.elementwise import INFINITY, LOWEST, exp, load_wide, store_narrow, through_softcap
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.exp_product import TileStatistics, tile_shift
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.join_tiles import BLOCK_ROWS, join_tiles
from flce.kernels.gemm.tiles import COLUMNS
from flce.kernels.interpreter import INTERPRETED
from flce.kernels.launch import Array, Launch
from flce.kernels.rows.token_terms import finish_tokens, gradient_scale, gradient_terms
from flce.operands import Criterion, TokenResults, Transform
from flce.plan.tiles import (
    TILE_ROWS,
)

_REPAIR_TILES = tl.constexpr(4)
# Classes under this share of a row's sum round independently, and their errors all but cancel.
_LOG_HEAVY = tl.constexpr(math.log(1 / 512))
_SEARCHED_TILES = tl.constexpr(4 if INTERPRETED else 128)


class RowGradient(NamedTuple):
    """A chunk's logit gradient: row_scale * exps - uniform * smoothing weights."""

    grad_output: Array  # a scalar
    exps: Array  # (rows, V)
    peaks: Array  # (class tiles, rows), which say how each tile of `exps` is shifted
    row_scale: Array  # (rows,), zero past the counted rows
    uniform: Array | None  # (rows,), likewise; under label smoothing
    sums: Array  # like `peaks`: of each tile of `exps`, before it was rounded
    rounding: Array | None  # (rows,), for dX: what rounding took from the sum of each row


@triton.jit
def _repair(
    exps: tl.tensor,  # each row's first element
    peaks: tl.tensor,  # each row's first tile peak
    peaks_stride: tl.tensor,
    overflowed: tl.tensor,
    target_logit: tl.tensor,
    shift: tl.tensor,
    vocab: tl.tensor,
) -> None:
    """Bring every tile of the overflowed rows to the row's shift."""
    for first in range(0, tl.cdiv(vocab, COLUMNS), _REPAIR_TILES):
        tiles = first + tl.arange(0, _REPAIR_TILES)[None, :]
        mask = overflowed[:, None] & (tiles * COLUMNS < vocab)
        peak = load_wide(peaks[:, None] + tiles.to(tl.int64) * peaks_stride, mask)
        factor = exp(tl.minimum(tile_shift(peak, target_logit[:, None]) - shift[:, None], 0.0))
        classes = tiles[:, :, None] * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
        at, inside = exps[:, None, None] + classes, overflowed[:, None, None] & (classes < vocab)
        store_narrow(at, load_wide(at, inside) * factor[:, :, None], inside)
    tl.debug_barrier()  # other threads read and write these next


@triton.jit
def _rounding_of_heavy_tiles(
    gradient: RowGradient,
    exps: tl.tensor,  # each row's first element
    rows: tl.tensor,
    stride: tl.tensor,
    least_peak: tl.tensor,  # of a heavy tile
    target_logit: tl.tensor,
    shift: tl.tensor,
    vocab: tl.tensor,
) -> tl.tensor:
    """Read the few tiles that hold a large probability again, and compare them with their sums.

    Summing what it stores would cost product 1 a tenth of its time on a narrow head.
    """
    exact, stored = tl.zeros_like(shift), tl.zeros((rows.shape[0], COLUMNS), tl.float32)
    tile_count = tl.cdiv(vocab, COLUMNS)
    for first in range(0, tile_count, _SEARCHED_TILES):
        tiles = first + tl.arange(0, _SEARCHED_TILES)[None, :]
        at = rows[:, None] + tiles.to(tl.int64) * stride
        searched = (tiles < tile_count) & (least_peak < INFINITY)[:, None]
        peaks = tl.load(gradient.peaks + at, mask=searched, other=-INFINITY)
        heavy = peaks > least_peak[:, None]
        factors = exp(tl.minimum(tile_shift(peaks, target_logit[:, None]) - shift[:, None], 0.0))
        exact += tl.sum(load_wide(gradient.sums + at, heavy) * tl.where(heavy, factors, 0.0), 1)
        turns = tl.where(heavy, tl.cumsum(heavy.to(tl.int32), 1), 0)
        for turn in range(tl.max(tl.max(turns, 1), 0)):
            tile = tl.max(tl.where(turns == turn + 1, tiles, -1), 1)[:, None]
            classes = tile * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            stored += load_wide(exps[:, None] + classes, (tile >= 0) & (classes < vocab))
    tl.debug_barrier()  # another thread writes E[target] next
    return exact - tl.sum(stored, 1)


@triton.jit(do_not_specialize=CHUNK_BOUNDS)
def _finish_rows(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gathered: ChunkRows,
    statistics: TileStatistics,
    statistics_stride: tl.tensor,
    tile_count: tl.tensor,
    vocab: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    results: TokenResults,
    gradient: RowGradient,  # None unless WITH_GRADIENT
    exps_width: tl.tensor,
    exps_stride: tl.tensor,
    peaks_stride: tl.tensor,
    WITH_GRADIENT: tl.constexpr,  # Triton 3.6 cannot compare a tuple that holds None with None
    BLOCK_ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    present, counted = rows < size, rows < live_rows(order, start, size)
    tokens = tl.load(order.tokens + start + rows, mask=present, other=0)
    labels = tl.load(criterion.target + tokens, mask=counted, other=0)
    target_logit = load_wide(gathered.target_logit + rows, counted)
    peak, rest, logit_sum, argmax, moment, shift = join_tiles(
        statistics, statistics_stride, tile_count, rows, counted, target_logit
    )
    lse = finish_tokens(
        results, tokens, present, counted, labels, target_logit, shift, rest, moment,
        logit_sum / vocab, argmax, criterion,
    )  # fmt: skip

    if WITH_GRADIENT:
        exps = gradient.exps + rows * exps_stride
        overflowed = counted & (shift > tl.maximum(target_logit, LOWEST))
        if tl.max(overflowed.to(tl.int32), 0) > 0:
            peaks = gradient.peaks + rows
            _repair(exps, peaks, peaks_stride, overflowed, target_logit, shift, exps_width)
        rounding = tl.zeros_like(shift)
        if gradient.rounding is not None:
            least_peak = shift + tl.log(rest) + _LOG_HEAVY
            least_peak = tl.where(counted & (peak > least_peak), least_peak, INFINITY)
            if tl.min(least_peak, 0) < INFINITY:
                rounding = _rounding_of_heavy_tiles(
                    gradient, exps, rows, peaks_stride, least_peak, target_logit, shift, exps_width
                )

        own = exp(target_logit - shift)
        on_target, everywhere = gradient_terms(labels, counted, lse, criterion)
        # A z-loss at a negative lse can cancel the factor of p, by which E[target] is divided.
        least = tl.abs(on_target) * 1e-7
        of_probability = on_target + everywhere
        of_probability = tl.where(tl.abs(of_probability) < least, least, of_probability)
        at_target = (everywhere * own - on_target * rest) / of_probability
        at_target = tl.where(of_probability == 0.0, 0.0, at_target)
        column = tl.load(gathered.labels + rows, mask=counted, other=-1)
        at_target = through_softcap(at_target, target_logit, transform)
        rounding += store_narrow(exps + column, at_target, column >= 0)
        if gradient.rounding is not None:
            tl.store(gradient.rounding + rows, rounding)

        grad_output = gradient.grad_output + tl.zeros_like(rows)
        scale = gradient_scale(grad_output, tokens, counted, criterion, transform)
        row_scale = scale * of_probability / (rest + own)
        tl.store(gradient.row_scale + rows, tl.where(counted, row_scale, 0.0))
        if gradient.uniform is not None:
            tl.store(gradient.uniform + rows, scale * criterion.smoothing / vocab)


def finish_rows(
    chunk: Chunk,
    gathered: ChunkRows,
    statistics: TileStatistics,  # which cover the whole vocabulary
    vocab: int,
    transform: Transform,
    criterion: Criterion,
    results: TokenResults,
    gradient: RowGradient | None,
) -> Launch:
    layout = (0, 0, 0)
    if gradient is not None:
        layout = (gradient.exps.shape[1], gradient.exps.stride(0), gradient.peaks.stride(0))
    return Launch(
        _finish_rows, (round_up(chunk.size, TILE_ROWS) // BLOCK_ROWS,),
        *chunk, gathered, statistics, statistics.peak.stride(0), statistics.peak.shape[0], vocab,
        transform, criterion, results, gradient, *layout,
        WITH_GRADIENT=gradient is not None, BLOCK_ROWS=BLOCK_ROWS,
    )  # fmt: skip
