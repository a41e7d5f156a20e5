"""Reduce the tile statistics to each token's results, and prepare E for dgrad and wgrad.

Once this kernel has filled in E[target], a row's logit gradient is `row_scale * E`. So no pass over
all of E is needed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.integers import round_up
from flce.kernels.config import GEMM
from flce.kernels.elementwise import exp, load_wide, store_narrow, through_softcap, untempered
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows, present_rows
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.join_tiles import BLOCK_ROWS, join_tiles
from flce.kernels.gemm.logits_gemm import TileStatistics
from flce.kernels.gemm.rescale import SLICE_SIZES, ExpSlice, rescale_on_overflow
from flce.kernels.gemm.tiles import BLOCK_N, exps_at
from flce.kernels.interpreter import await_predecessor
from flce.kernels.rows.token_terms import finish_tokens, gradient_scale, gradient_terms
from flce.operands import Array, Criterion, TokenResults, Transform
from flce.runtime.launch import PDL, Launch


class RowGradient(NamedTuple):
    """A chunk's logit gradient is row_scale * E - uniform * smoothing weights."""

    grad_output: Array  # a scalar
    row_scale: Array  # (rows,), zero past the counted rows
    uniform: Array | None  # (rows,), likewise; under label smoothing


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, *SLICE_SIZES])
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
    exps: ExpSlice,  # None unless WITH_EXPS
    pitch: tl.tensor,
    slice_tiles: tl.tensor,
    max_stride: tl.tensor,
    hidden: tl.tensor,
    WITH_GRADIENT: tl.constexpr,  # Triton 3.6 cannot compare a tuple that holds None with None
    WITH_EXPS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    await_predecessor()
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = live_rows(order, start, size)
    present, counted = rows < present_rows(order, start, size), rows < live
    tokens = tl.load(order.tokens + start + rows, mask=present, other=0)
    labels = tl.load(criterion.target + tokens, mask=counted, other=0)
    target_logit = load_wide(gathered.target_logit + rows, counted)
    row_max, rest, logit_sum, argmax, moment, shift = join_tiles(
        statistics, statistics_stride, tile_count, rows, counted, target_logit
    )
    lse = finish_tokens(
        results, tokens, present, counted, labels, target_logit, shift, rest, moment,
        logit_sum / vocab, argmax, criterion,
    )  # fmt: skip

    if WITH_EXPS:
        rounding = rescale_on_overflow(
            exps, pitch, slice_tiles, max_stride, hidden, rows, live, counted, target_logit,
            row_max, shift, rest,
        )  # fmt: skip
        if not WITH_GRADIENT and exps.rounding is not None:
            tl.store(exps.rounding + rows, rounding)
    if WITH_GRADIENT:
        target_exp = exp(target_logit - shift)
        nll_coeff, lse_coeff = gradient_terms(labels, counted, lse, criterion)
        # E[target] is divided by p's coefficient, which a z-loss at a negative lse can cancel.
        least = tl.abs(nll_coeff) * 1e-7
        p_coeff = nll_coeff + lse_coeff
        p_coeff = tl.where(tl.abs(p_coeff) < least, least, p_coeff)
        target_grad = (lse_coeff * target_exp - nll_coeff * rest) / p_coeff
        target_grad = tl.where(p_coeff == 0.0, 0.0, target_grad)
        column = tl.load(gathered.labels + rows, mask=counted, other=-1)
        capped = untempered(target_logit, transform, tokens, counted)
        target_grad = through_softcap(target_grad, capped, transform)
        tile = column.to(tl.int64) // BLOCK_N
        at = exps_at(exps, pitch, tile, rows, column % BLOCK_N)
        rounding += store_narrow(at, target_grad, (column >= 0) & (tile < slice_tiles))
        if exps.rounding is not None:
            # A target in an earlier slice is gone from E, so its whole term joins the residual.
            rounding += tl.where(tile < slice_tiles, 0.0, target_grad)
            tl.store(exps.rounding + rows, rounding)

        grad_output = gradient.grad_output + tl.zeros_like(rows)
        scale = gradient_scale(grad_output, tokens, counted, criterion, transform)
        row_scale = scale * p_coeff / (rest + target_exp)
        tl.store(gradient.row_scale + rows, tl.where(counted, row_scale, 0.0))
        if gradient.uniform is not None:
            tl.store(gradient.uniform + rows, scale * criterion.smoothing / vocab)


def finish_rows(
    chunk: Chunk,
    gathered: ChunkRows,
    statistics: TileStatistics,  # of the whole vocabulary
    vocab: int,
    transform: Transform,
    criterion: Criterion,
    results: TokenResults,
    gradient: RowGradient | None,
    block: ExpSlice | None,  # the slice that starts at class 0; only rescaled without `gradient`
) -> Launch:
    sizes = (0, 0, 0, 0) if block is None else block.sizes()
    return Launch(
        _finish_rows, (round_up(chunk.size, GEMM.block_m) // BLOCK_ROWS,),
        *chunk, gathered, statistics, statistics.peak.stride(0), statistics.peak.shape[0], vocab,
        transform, criterion, results, gradient, block, *sizes,
        WITH_GRADIENT=gradient is not None, WITH_EXPS=block is not None,
        BLOCK_ROWS=BLOCK_ROWS, **PDL,
    )  # fmt: skip
