"""After product 1: each token's results, and E turned into its logit gradient.

With T the row's total, the gradient is `row_scale * E` once E[target] is filled in.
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
from flce.kernels.gemm.rescale import BLOCK_SIZES, ExpSlice, rescale_on_overflow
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


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, *BLOCK_SIZES])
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
    block: ExpSlice,  # None unless WITH_BLOCK
    pitch: tl.tensor,
    block_tiles: tl.tensor,
    peaks_stride: tl.tensor,
    hidden: tl.tensor,
    WITH_GRADIENT: tl.constexpr,  # Triton 3.6 cannot compare a tuple that holds None with None
    WITH_BLOCK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    await_predecessor()
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = live_rows(order, start, size)
    present, counted = rows < present_rows(order, start, size), rows < live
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

    if WITH_BLOCK:
        rounding = rescale_on_overflow(
            block, pitch, block_tiles, peaks_stride, hidden, rows, live, counted, target_logit,
            peak, shift, rest,
        )  # fmt: skip
        if not WITH_GRADIENT and block.rounding is not None:
            tl.store(block.rounding + rows, rounding)
    if WITH_GRADIENT:
        own = exp(target_logit - shift)
        on_target, everywhere = gradient_terms(labels, counted, lse, criterion)
        # A z-loss at a negative lse can cancel the factor of p, by which E[target] is divided.
        least = tl.abs(on_target) * 1e-7
        of_probability = on_target + everywhere
        of_probability = tl.where(tl.abs(of_probability) < least, least, of_probability)
        at_target = (everywhere * own - on_target * rest) / of_probability
        at_target = tl.where(of_probability == 0.0, 0.0, at_target)
        column = tl.load(gathered.labels + rows, mask=counted, other=-1)
        capped = untempered(target_logit, transform, tokens, counted)
        at_target = through_softcap(at_target, capped, transform)
        tile = column.to(tl.int64) // BLOCK_N
        at = exps_at(block, pitch, tile, rows, column % BLOCK_N)
        rounding += store_narrow(at, at_target, (column >= 0) & (tile < block_tiles))
        if block.rounding is not None:
            # The term of a target in an earlier slice reaches dX whole, by the same way.
            rounding += tl.where(tile < block_tiles, 0.0, at_target)
            tl.store(block.rounding + rows, rounding)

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
    block: ExpSlice | None,  # of the first classes. Without `gradient`, it is only settled
) -> Launch:
    sizes = (0, 0, 0, 0) if block is None else block.sizes()
    return Launch(
        _finish_rows, (round_up(chunk.size, GEMM.block_m) // BLOCK_ROWS,),
        *chunk, gathered, statistics, statistics.peak.stride(0), statistics.peak.shape[0], vocab,
        transform, criterion, results, gradient, block, *sizes,
        WITH_GRADIENT=gradient is not None, WITH_BLOCK=block is not None,
        BLOCK_ROWS=BLOCK_ROWS, **PDL,
    )  # fmt: skip
