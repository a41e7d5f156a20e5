"""Join the tiles of product 1: each token's results, and E turned into its logit gradient.

With T the row's total, the gradient is `row_scale * E` once E[target] is filled in.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from flce.integers import round_up
from flce.kernels.elementwise import (
    INFINITY,
    LOWEST,
    exp,
    load_wide,
    log1p,
    store_narrow,
    through_softcap,
)
from flce.kernels.fused.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.fused.exp_product import TileStatistics, tile_shift
from flce.kernels.fused.gather import ChunkRows
from flce.kernels.fused.tiles import COLUMNS, TILE_ROWS
from flce.kernels.interpreter import INTERPRETED
from flce.kernels.token_terms import gradient_scale, gradient_terms, store_results, token_loss
from flce.operands import Criterion, TokenResults, Transform

_BLOCK_ROWS = 64 if INTERPRETED else 8
_BLOCK_TILES = 4 if INTERPRETED else 256
_REPAIR_TILES = tl.constexpr(4)


class RowGradient(NamedTuple):
    """A chunk's logit gradient: row_scale * exps - uniform * class weights."""

    upstream: Tensor  # a scalar
    exps: Tensor  # (rows, V)
    row_scale: Tensor  # (rows,), zero past the counted rows
    uniform: Tensor | None  # (rows,), likewise; under label smoothing


@triton.jit
def _repair(
    exps: tl.tensor,  # each row's first element
    peaks: tl.tensor,  # each row's first tile peak
    statistics_stride: tl.tensor,
    overflowed: tl.tensor,
    target_logit: tl.tensor,
    shift: tl.tensor,
    vocab: tl.tensor,
) -> None:
    """Bring every tile of the overflowed rows to the row's shift."""
    for first in range(0, tl.cdiv(vocab, COLUMNS), _REPAIR_TILES):
        tiles = first + tl.arange(0, _REPAIR_TILES)[None, :]
        mask = overflowed[:, None] & (tiles * COLUMNS < vocab)
        peak = load_wide(peaks[:, None] + tiles.to(tl.int64) * statistics_stride, mask)
        factor = exp(tl.minimum(tile_shift(peak, target_logit[:, None]) - shift[:, None], 0.0))
        classes = tiles[:, :, None] * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
        at, inside = exps[:, None, None] + classes, overflowed[:, None, None] & (classes < vocab)
        store_narrow(at, load_wide(at, inside) * factor[:, :, None], inside)
    tl.debug_barrier()  # another thread writes E[target] next


@triton.jit(do_not_specialize=CHUNK_BOUNDS)
def _finish_rows(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gathered: ChunkRows,
    statistics: TileStatistics,
    statistics_stride: tl.tensor,
    vocab: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    results: TokenResults,
    gradient: RowGradient,  # None unless WITH_GRADIENT
    exps_stride: tl.tensor,
    WITH_GRADIENT: tl.constexpr,  # Triton 3.6 cannot compare a tuple that holds None with None
    BLOCK_ROWS: tl.constexpr,
    BLOCK_TILES: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    present, counted = rows < size, rows < live_rows(order, start, size)
    tokens = tl.load(order.tokens + start + rows, mask=present, other=0)
    labels = tl.load(gathered.labels + rows, mask=counted, other=0)
    target_logit = load_wide(gathered.target_logit + rows, counted)

    usual_shift = tl.maximum(target_logit, LOWEST)
    shift = usual_shift
    rest = tl.zeros((BLOCK_ROWS,), tl.float32)
    logit_sum = tl.zeros((BLOCK_ROWS,), tl.float32)
    best = tl.full((BLOCK_ROWS,), -INFINITY, tl.float32)
    argmax = tl.zeros((BLOCK_ROWS,), tl.int32)
    for first in range(0, tl.cdiv(vocab, COLUMNS), BLOCK_TILES):
        tiles = first + tl.arange(0, BLOCK_TILES)[:, None]
        at = tiles.to(tl.int64) * statistics_stride + rows[None, :]
        mask = (tiles * COLUMNS < vocab) & counted[None, :]
        peaks = tl.load(statistics.peak + at, mask=mask, other=-INFINITY)
        sums = load_wide(statistics.exp_sum + at, mask)
        # A huge target logit can round apart from itself; its otherwise empty tile must not lead.
        shifts = tile_shift(tl.where(sums == 0.0, -INFINITY, peaks), target_logit[None, :])
        new_shift = tl.maximum(shift, tl.max(shifts, 0))
        rest = rest * exp(shift - new_shift) + tl.sum(sums * exp(shifts - new_shift[None, :]), 0)
        shift = new_shift
        if statistics.logit_sum is not None:
            logit_sum += tl.sum(load_wide(statistics.logit_sum + at, mask), 0)
        if statistics.argmax is not None:
            peak = tl.max(peaks, 0)
            holders = tl.load(statistics.argmax + at, mask & (peaks == peak[None, :]), vocab - 1)
            argmax = tl.where(peak > best, tl.min(holders, 0), argmax)
            best = tl.maximum(best, peak)

    gap = shift - target_logit
    own = exp(-gap)
    total = rest + own
    log_total = tl.where(gap == 0.0, log1p(rest), tl.log(total))
    lse, nll = shift + log_total, gap + log_total
    loss = token_loss(tokens, labels, counted, lse, nll, logit_sum / vocab, criterion)
    store_results(results, tokens, present, counted, loss, shift, log_total, nll, argmax)

    if WITH_GRADIENT:
        exps = gradient.exps + rows * exps_stride
        overflowed = counted & (shift > usual_shift)
        if tl.max(overflowed.to(tl.int32), 0) > 0:
            peaks_of_rows = statistics.peak + rows
            _repair(exps, peaks_of_rows, statistics_stride, overflowed, target_logit, shift, vocab)

        on_target, everywhere = gradient_terms(labels, counted, lse, criterion)
        # A z-loss at a negative lse can cancel the factor of p, by which E[target] is divided.
        least = tl.abs(on_target) * 1e-7
        of_probability = on_target + everywhere
        of_probability = tl.where(tl.abs(of_probability) < least, least, of_probability)
        at_target = (everywhere * own - on_target * rest) / of_probability
        at_target = tl.where(of_probability == 0.0, 0.0, at_target)
        store_narrow(exps + labels, through_softcap(at_target, target_logit, transform), counted)

        upstream = gradient.upstream + tl.zeros_like(rows)
        scale = gradient_scale(upstream, tokens, counted, criterion, transform)
        tl.store(gradient.row_scale + rows, tl.where(counted, scale * of_probability / total, 0.0))
        if gradient.uniform is not None:
            tl.store(gradient.uniform + rows, scale * criterion.smoothing / vocab)


def finish_rows(
    chunk: Chunk,
    gathered: ChunkRows,
    statistics: TileStatistics,
    vocab: int,
    transform: Transform,
    criterion: Criterion,
    results: TokenResults,
    gradient: RowGradient | None,
) -> None:
    _finish_rows[(round_up(chunk.size, TILE_ROWS) // _BLOCK_ROWS,)](
        *chunk, gathered, statistics, statistics.peak.stride(0), vocab, transform, criterion,
        results, gradient, 0 if gradient is None else gradient.exps.stride(0),
        WITH_GRADIENT=gradient is not None, BLOCK_ROWS=_BLOCK_ROWS, BLOCK_TILES=_BLOCK_TILES,
    )  # fmt: skip
