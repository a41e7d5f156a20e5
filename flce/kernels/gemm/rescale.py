"""Prepare a slice of E for dgrad: rescale each row to one shift, and measure its rounding residual.

Where a chunk has several slices, dgrad accumulates them before the row's final shift is known. A
slice that raises the shift therefore scales down the partial sums, as in FlashAttention.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import INFINITY, LOWEST, exp, load_wide, store_narrow
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.dgrad import split_count
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.join_tiles import BLOCK_ROWS, join_tiles
from flce.kernels.gemm.logits_gemm import TileStatistics, tile_factors
from flce.kernels.gemm.tiles import BLOCK_N, exps_at, tile_pitch
from flce.kernels.interpreter import INTERPRETED, await_predecessor
from flce.operands import Array
from flce.runtime.launch import PDL, Launch

_RESCALED_TILES = tl.constexpr(4)
# A class is heavy above this share of its row's sum. The rounding errors of lighter classes are
# independent, and nearly cancel.
_LOG_HEAVY = tl.constexpr(math.log(1 / 512))
_SEARCHED_TILES = tl.constexpr(4 if INTERPRETED else 128)
SLICE_SIZES = ["pitch", "slice_tiles"]


class ExpSlice(NamedTuple):
    """A chunk's E for one slice of classes."""

    # These repeat the fields of `Exps`, since Triton 3.6 loses a stride of 1 in a nested tuple.
    elements: Array
    row_step: int
    class_step: int
    peaks: Array  # (class tiles, rows): each tile's max logit, which determines its shift
    sums: Array  # (class tiles, rows): each tile's sum before rounding
    rounding: Array | None  # (rows,): each row's rounding residual, for dX
    # Only where dgrad runs slice by slice:
    carried: Array | None  # (rows, 2): the shift of the slices so far, and their sum
    partials: Array | None  # see `SplitK`
    splits: Array | None

    def sizes(self) -> tuple[int, int, int, int]:
        hidden = 0 if self.partials is None else self.partials.shape[1]
        return tile_pitch(self.elements), len(self.peaks), self.peaks.stride(0), hidden


@triton.jit
def _rescale_rows(
    exps: ExpSlice,
    pitch: tl.tensor,
    rows: tl.tensor,
    maxes: tl.tensor,  # pointers to the max of each row's first tile
    max_stride: tl.tensor,
    overflowed: tl.tensor,
    target_logit: tl.tensor,
    shift: tl.tensor,
    tile_count: tl.tensor,
) -> None:
    """Rescale every tile of the overflowed rows to the row's shift."""
    for first in range(0, tile_count, _RESCALED_TILES):
        tiles = first + tl.arange(0, _RESCALED_TILES)[None, :]
        mask = overflowed[:, None] & (tiles < tile_count)
        tile_max = load_wide(maxes[:, None] + tiles.to(tl.int64) * max_stride, mask)
        factor = tile_factors(tile_max, target_logit, shift)
        columns, inside = tl.arange(0, BLOCK_N)[None, None, :], mask[:, :, None]
        at = exps_at(exps, pitch, tiles[:, :, None], rows[:, None, None], columns)
        store_narrow(at, load_wide(at, inside) * factor[:, :, None], inside)
    tl.debug_barrier()  # other threads read and write these next


@triton.jit
def _rounding_of_heavy_tiles(
    exps: ExpSlice,
    pitch: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    threshold: tl.tensor,  # a tile whose max exceeds this has a heavy class
    target_logit: tl.tensor,
    shift: tl.tensor,
    tile_count: tl.tensor,
) -> tl.tensor:
    """Reread the few tiles that have a heavy class, and compare them with their unrounded sums.

    Summing the rounded values in its epilogue would cost the logits GEMM 10% at a small H.
    """
    exact, stored = tl.zeros_like(shift), tl.zeros((rows.shape[0], BLOCK_N), tl.float32)
    for first in range(0, tile_count, _SEARCHED_TILES):
        tiles = first + tl.arange(0, _SEARCHED_TILES)[None, :]
        at = rows[:, None] + tiles.to(tl.int64) * stride
        searched = (tiles < tile_count) & (threshold < INFINITY)[:, None]
        maxes = tl.load(exps.peaks + at, mask=searched, other=-INFINITY)
        heavy = maxes > threshold[:, None]
        factors = tile_factors(maxes, target_logit, shift)
        exact += tl.sum(load_wide(exps.sums + at, heavy) * tl.where(heavy, factors, 0.0), 1)
        ranks = tl.where(heavy, tl.cumsum(heavy.to(tl.int32), 1), 0)
        for rank in range(tl.max(tl.max(ranks, 1), 0)):
            tile = tl.max(tl.where(ranks == rank + 1, tiles, -1), 1)[:, None]
            elements = exps_at(exps, pitch, tile, rows[:, None], tl.arange(0, BLOCK_N)[None, :])
            stored += load_wide(elements, tile >= 0)
    tl.debug_barrier()  # another thread writes E[target] next
    return exact - tl.sum(stored, 1)


@triton.jit
def _scale_partials(
    exps: ExpSlice, rows: tl.tensor, live: tl.tensor, factor: tl.tensor, hidden: tl.tensor
) -> None:
    for split in range(split_count(exps.splits)):
        starts = exps.partials + (split * tl.cdiv(live, BLOCK_N) * BLOCK_N + rows) * hidden
        for first in range(0, hidden, BLOCK_N):
            columns = first + tl.arange(0, BLOCK_N)[None, :]
            at, mask = starts[:, None] + columns, (factor != 1.0)[:, None] & (columns < hidden)
            tl.store(at, load_wide(at, mask) * factor[:, None], mask=mask)


@triton.jit
def rescale_on_overflow(
    exps: ExpSlice,
    pitch: tl.tensor,
    slice_tiles: tl.tensor,
    max_stride: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    carries: tl.tensor,  # true for rows whose earlier slices are in the partial sums
    target_logit: tl.tensor,
    row_max: tl.tensor,
    shift: tl.tensor,
    rest: tl.tensor,
) -> tl.tensor:
    """Rescale this slice and the earlier ones to `shift`. Return their rounding residual."""
    counted = rows < live
    overflowed = counted & (shift > tl.maximum(target_logit, LOWEST))
    if tl.max(overflowed.to(tl.int32), 0) > 0:
        maxes = exps.peaks + rows
        _rescale_rows(
            exps,
            pitch,
            rows,
            maxes,
            max_stride,
            overflowed,
            target_logit,
            shift,
            slice_tiles,
        )
    rounding = tl.zeros_like(shift)
    if exps.rounding is not None:
        threshold = shift + tl.log(rest) + _LOG_HEAVY
        threshold = tl.where(counted & (row_max > threshold), threshold, INFINITY)
        if tl.min(threshold, 0) < INFINITY:
            rounding = _rounding_of_heavy_tiles(
                exps, pitch, rows, max_stride, threshold, target_logit, shift, slice_tiles
            )
    if exps.carried is not None:
        drop = load_wide(exps.carried + 2 * rows, carries) - shift
        factor = tl.where(carries & (drop < 0.0), exp(drop), 1.0)
        rounding += load_wide(exps.rounding + rows, carries) * factor
        if tl.min(factor, 0) < 1.0:
            _scale_partials(exps, rows, live, factor, hidden)
        tl.debug_barrier()  # other threads overwrite the values just read
    return rounding


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, *SLICE_SIZES, "is_first"])
def _rescale_slice(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gathered: ChunkRows,
    statistics: TileStatistics,
    exps: ExpSlice,
    pitch: tl.tensor,
    slice_tiles: tl.tensor,
    max_stride: tl.tensor,
    hidden: tl.tensor,
    is_first: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    await_predecessor()
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = live_rows(order, start, size)
    counted = rows < live
    carries, carried = counted & (is_first == 0), exps.carried + 2 * rows
    target_logit = load_wide(gathered.target_logit + rows, counted)
    row_max, slice_rest, _, _, _, slice_shift = join_tiles(
        statistics, max_stride, slice_tiles, rows, counted, target_logit
    )
    old_shift = tl.load(carried, mask=carries, other=LOWEST)
    shift = tl.maximum(slice_shift, old_shift)
    rest = slice_rest * exp(slice_shift - shift)
    rest += load_wide(carried + 1, carries) * exp(old_shift - shift)
    rounding = rescale_on_overflow(
        exps, pitch, slice_tiles, max_stride, hidden, rows, live, carries, target_logit, row_max,
        shift, rest,
    )  # fmt: skip
    tl.store(exps.rounding + rows, rounding, mask=counted)
    tl.store(carried, shift, mask=counted)
    tl.store(carried + 1, rest, mask=counted)


def rescale_slice(
    chunk: Chunk, gathered: ChunkRows, statistics: TileStatistics, block: ExpSlice, is_first: bool
) -> Launch:
    """`statistics` covers this slice alone. `finish_rows` handles the chunk's last slice."""
    statistics = statistics._replace(logit_sum=None, argmax=None, moment=None)
    return Launch(
        _rescale_slice, (ceil_div(chunk.size, BLOCK_ROWS),),
        *chunk, gathered, statistics, block, *block.sizes(), int(is_first), BLOCK_ROWS=BLOCK_ROWS,
        **PDL,
    )  # fmt: skip
