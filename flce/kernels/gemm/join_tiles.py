"""Merge the logits GEMM's tile statistics into one set a row, as an online softmax does."""

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import INFINITY, LOWEST, load_wide
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.logits_gemm import TileStatistics, tile_shift
from flce.kernels.interpreter import INTERPRETED
from flce.kernels.rows.token_terms import rebase
from flce.runtime.launch import Launch

BLOCK_ROWS = 64 if INTERPRETED else 8
_JOINED_TILES = tl.constexpr(4 if INTERPRETED else 256)
_NO_CLASS = tl.constexpr(2**31 - 1)


@triton.jit
def join_tiles(
    statistics: TileStatistics,
    stride: tl.tensor,
    tile_count: tl.tensor,
    rows: tl.tensor,
    counted: tl.tensor,
    target_logit: tl.tensor,
) -> tl.tuple:
    """Return the rows' statistics as those of one tile, in the order of `TileStatistics`."""
    shift = tl.maximum(target_logit, LOWEST)
    rest, logit_sum, moment = tl.zeros_like(shift), tl.zeros_like(shift), tl.zeros_like(shift)
    row_max, argmax = tl.full(rows.shape, -INFINITY, tl.float32), tl.zeros(rows.shape, tl.int32)
    for first in range(0, tile_count, _JOINED_TILES):
        tiles = first + tl.arange(0, _JOINED_TILES)[:, None]
        at = tiles.to(tl.int64) * stride + rows[None, :]
        mask = (tiles < tile_count) & counted[None, :]
        maxes = tl.load(statistics.peak + at, mask=mask, other=-INFINITY)
        sums = load_wide(statistics.exp_sum + at, mask)
        if statistics.shift is not None:
            shifts = tl.load(statistics.shift + at, mask=mask, other=LOWEST)
        else:
            # The GEMM can round a huge target logit far above the gathered one. A tile whose sum
            # is 0 must therefore not set the row's shift.
            shifts = tile_shift(tl.where(sums == 0.0, -INFINITY, maxes), target_logit[None, :])
        moments = tl.zeros_like(sums)
        if statistics.moment is not None:
            moments = load_wide(statistics.moment + at, mask)
        new_shift = tl.maximum(shift, tl.max(shifts, 0))
        rest, moment = rebase(rest, moment, shift - new_shift)
        sums, moments = rebase(sums, moments, shifts - new_shift[None, :])
        rest, moment, shift = rest + tl.sum(sums, 0), moment + tl.sum(moments, 0), new_shift
        if statistics.logit_sum is not None:
            logit_sum += tl.sum(load_wide(statistics.logit_sum + at, mask), 0)
        block_max = tl.max(maxes, 0)
        if statistics.argmax is not None:
            candidates = tl.load(
                statistics.argmax + at, mask & (maxes == block_max[None, :]), _NO_CLASS
            )
            argmax = tl.where(block_max > row_max, tl.min(candidates, 0), argmax)
        row_max = tl.maximum(row_max, block_max)
    return row_max, rest, logit_sum, argmax, moment, shift


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "first_class"])
def _join_shard(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gathered: ChunkRows,
    statistics: TileStatistics,
    stride: tl.tensor,
    tile_count: tl.tensor,
    first_class: tl.tensor,
    out: TileStatistics,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    counted = rows < live_rows(order, start, size)
    target_logit = load_wide(gathered.target_logit + rows, counted)
    row_max, exp_sum, logit_sum, argmax, moment, shift = join_tiles(
        statistics, stride, tile_count, rows, counted, target_logit
    )
    tl.store(out.peak + rows, row_max)
    tl.store(out.exp_sum + rows, exp_sum)
    tl.store(out.shift + rows, shift)
    if out.logit_sum is not None:
        tl.store(out.logit_sum + rows, logit_sum)
    if out.argmax is not None:
        tl.store(out.argmax + rows, first_class + argmax)
    if out.moment is not None:
        tl.store(out.moment + rows, moment)


def join_shard(
    chunk: Chunk,
    gathered: ChunkRows,
    statistics: TileStatistics,
    first_class: int,
    out: TileStatistics,  # of one tile, with a shift
) -> Launch:
    """Reduce this shard's statistics, so that the other ranks can treat it as one tile."""
    return Launch(
        _join_shard, (ceil_div(chunk.size, BLOCK_ROWS),),
        *chunk, gathered, statistics, statistics.peak.stride(0), statistics.peak.shape[0],
        first_class, out, BLOCK_ROWS=BLOCK_ROWS,
    )  # fmt: skip
