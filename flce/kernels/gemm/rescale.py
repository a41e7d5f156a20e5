"""Ready a slice of E for product 2: give each row one shift, and find what rounding took.

Where a chunk has several slices, product 2 adds them up before the row's last shift is known. A
slice that raises the shift therefore scales down the sums so far, as flash attention does.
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

_REPAIR_TILES = tl.constexpr(4)
# Classes under this share of a row's sum round independently, and their errors all but cancel.
_LOG_HEAVY = tl.constexpr(math.log(1 / 512))
_SEARCHED_TILES = tl.constexpr(4 if INTERPRETED else 128)
BLOCK_SIZES = ["pitch", "block_tiles"]


class ExpSlice(NamedTuple):
    """A chunk's E for some classes."""

    # As in `Exps`. Triton 3.6 loses a step of 1 in a tuple inside a tuple.
    elements: Array
    row_step: int
    class_step: int
    peaks: Array  # (class tiles, rows), which say how each tile is shifted
    sums: Array  # likewise: of each tile, before it was rounded
    rounding: Array | None  # (rows,), for dX: what rounding took from the sum of each row
    # Where product 2 takes the chunk in slices:
    carried: Array | None  # (rows, 2): the shift of the slices so far, and their sum
    partials: Array | None  # see `SplitK`
    splits: Array | None

    def sizes(self) -> tuple[int, int, int, int]:
        hidden = 0 if self.partials is None else self.partials.shape[1]
        return tile_pitch(self.elements), len(self.peaks), self.peaks.stride(0), hidden


@triton.jit
def _repair(
    block: ExpSlice,
    pitch: tl.tensor,
    rows: tl.tensor,
    peaks: tl.tensor,  # each row's first tile peak
    peaks_stride: tl.tensor,
    overflowed: tl.tensor,
    target_logit: tl.tensor,
    shift: tl.tensor,
    tile_count: tl.tensor,
) -> None:
    """Bring every tile of the overflowed rows to the row's shift."""
    for first in range(0, tile_count, _REPAIR_TILES):
        tiles = first + tl.arange(0, _REPAIR_TILES)[None, :]
        mask = overflowed[:, None] & (tiles < tile_count)
        peak = load_wide(peaks[:, None] + tiles.to(tl.int64) * peaks_stride, mask)
        factor = tile_factors(peak, target_logit, shift)
        columns, inside = tl.arange(0, BLOCK_N)[None, None, :], mask[:, :, None]
        at = exps_at(block, pitch, tiles[:, :, None], rows[:, None, None], columns)
        store_narrow(at, load_wide(at, inside) * factor[:, :, None], inside)
    tl.debug_barrier()  # other threads read and write these next


@triton.jit
def _rounding_of_heavy_tiles(
    block: ExpSlice,
    pitch: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    least_peak: tl.tensor,  # of a heavy tile
    target_logit: tl.tensor,
    shift: tl.tensor,
    tile_count: tl.tensor,
) -> tl.tensor:
    """Read the few tiles that hold a large probability again, and compare them with their sums.

    Summing what it stores would cost product 1 a tenth of its time on a narrow head.
    """
    exact, stored = tl.zeros_like(shift), tl.zeros((rows.shape[0], BLOCK_N), tl.float32)
    for first in range(0, tile_count, _SEARCHED_TILES):
        tiles = first + tl.arange(0, _SEARCHED_TILES)[None, :]
        at = rows[:, None] + tiles.to(tl.int64) * stride
        searched = (tiles < tile_count) & (least_peak < INFINITY)[:, None]
        peaks = tl.load(block.peaks + at, mask=searched, other=-INFINITY)
        heavy = peaks > least_peak[:, None]
        factors = tile_factors(peaks, target_logit, shift)
        exact += tl.sum(load_wide(block.sums + at, heavy) * tl.where(heavy, factors, 0.0), 1)
        turns = tl.where(heavy, tl.cumsum(heavy.to(tl.int32), 1), 0)
        for turn in range(tl.max(tl.max(turns, 1), 0)):
            tile = tl.max(tl.where(turns == turn + 1, tiles, -1), 1)[:, None]
            elements = exps_at(block, pitch, tile, rows[:, None], tl.arange(0, BLOCK_N)[None, :])
            stored += load_wide(elements, tile >= 0)
    tl.debug_barrier()  # another thread writes E[target] next
    return exact - tl.sum(stored, 1)


@triton.jit
def _scale_partials(
    block: ExpSlice, rows: tl.tensor, live: tl.tensor, factor: tl.tensor, hidden: tl.tensor
) -> None:
    for split in range(split_count(block.splits)):
        starts = block.partials + (split * tl.cdiv(live, BLOCK_N) * BLOCK_N + rows) * hidden
        for first in range(0, hidden, BLOCK_N):
            columns = first + tl.arange(0, BLOCK_N)[None, :]
            at, mask = starts[:, None] + columns, (factor != 1.0)[:, None] & (columns < hidden)
            tl.store(at, load_wide(at, mask) * factor[:, None], mask=mask)


@triton.jit
def rescale_on_overflow(
    block: ExpSlice,
    pitch: tl.tensor,
    block_tiles: tl.tensor,
    peaks_stride: tl.tensor,
    hidden: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    carries: tl.tensor,  # the rows whose earlier slices are in the partial sums
    target_logit: tl.tensor,
    peak: tl.tensor,
    shift: tl.tensor,
    rest: tl.tensor,
) -> tl.tensor:
    """Bring the block and the earlier slices to `shift`. Return what rounding took from them."""
    counted = rows < live
    overflowed = counted & (shift > tl.maximum(target_logit, LOWEST))
    if tl.max(overflowed.to(tl.int32), 0) > 0:
        peaks = block.peaks + rows
        _repair(
            block,
            pitch,
            rows,
            peaks,
            peaks_stride,
            overflowed,
            target_logit,
            shift,
            block_tiles,
        )
    rounding = tl.zeros_like(shift)
    if block.rounding is not None:
        least_peak = shift + tl.log(rest) + _LOG_HEAVY
        least_peak = tl.where(counted & (peak > least_peak), least_peak, INFINITY)
        if tl.min(least_peak, 0) < INFINITY:
            rounding = _rounding_of_heavy_tiles(
                block, pitch, rows, peaks_stride, least_peak, target_logit, shift, block_tiles
            )
    if block.carried is not None:
        drop = load_wide(block.carried + 2 * rows, carries) - shift
        factor = tl.where(carries & (drop < 0.0), exp(drop), 1.0)
        rounding += load_wide(block.rounding + rows, carries) * factor
        if tl.min(factor, 0) < 1.0:
            _scale_partials(block, rows, live, factor, hidden)
        tl.debug_barrier()  # other threads overwrite what these have read
    return rounding


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, *BLOCK_SIZES, "is_first"])
def _rescale_slice(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gathered: ChunkRows,
    statistics: TileStatistics,
    block: ExpSlice,
    pitch: tl.tensor,
    block_tiles: tl.tensor,
    peaks_stride: tl.tensor,
    hidden: tl.tensor,
    is_first: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    await_predecessor()
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    live = live_rows(order, start, size)
    counted = rows < live
    carries, carried = counted & (is_first == 0), block.carried + 2 * rows
    target_logit = load_wide(gathered.target_logit + rows, counted)
    peak, own_rest, _, _, _, own_shift = join_tiles(
        statistics, peaks_stride, block_tiles, rows, counted, target_logit
    )
    old_shift = tl.load(carried, mask=carries, other=LOWEST)
    shift = tl.maximum(own_shift, old_shift)
    rest = own_rest * exp(own_shift - shift)
    rest += load_wide(carried + 1, carries) * exp(old_shift - shift)
    rounding = rescale_on_overflow(
        block, pitch, block_tiles, peaks_stride, hidden, rows, live, carries, target_logit, peak,
        shift, rest,
    )  # fmt: skip
    tl.store(block.rounding + rows, rounding, mask=counted)
    tl.store(carried, shift, mask=counted)
    tl.store(carried + 1, rest, mask=counted)


def rescale_slice(
    chunk: Chunk, gathered: ChunkRows, statistics: TileStatistics, block: ExpSlice, is_first: bool
) -> Launch:
    """`statistics` are the block's. The chunk's last slice is left to `finish_rows`."""
    statistics = statistics._replace(logit_sum=None, argmax=None, moment=None)
    return Launch(
        _rescale_slice, (ceil_div(chunk.size, BLOCK_ROWS),),
        *chunk, gathered, statistics, block, *block.sizes(), int(is_first), BLOCK_ROWS=BLOCK_ROWS,
        **PDL,
    )  # fmt: skip
