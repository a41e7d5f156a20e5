"""Move each row's target and large terms from E into a sparse list, leaving the row's tail in E.

The threshold is relative to the row's sum without the target, so that a confident token's small
gradient is as accurate as any other.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.kernels.config import LARGE_TERMS
from flce.kernels.elementwise import INFINITY, exp, load_wide, one_minus_exp
from flce.kernels.fp8.formats import TINY
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.logits_gemm import TileStatistics, tile_factors
from flce.kernels.gemm.tiles import BLOCK_N, Exps, exps_at, tile_pitch
from flce.kernels.interpreter import INTERPRETED, await_predecessor, narrow
from flce.kernels.rows.token_terms import load_softmax
from flce.operands import Array
from flce.runtime.launch import PDL, Launch

SLOTS, NO_CLASS = tl.constexpr(LARGE_TERMS), tl.constexpr(2**31 - 1)
_BLOCK_ROWS = 64 if INTERPRETED else 4
_SEARCHED_TILES = tl.constexpr(4 if INTERPRETED else 128)
_MEASURED_TILES = tl.constexpr(4 if INTERPRETED else 8)
_ROUNDED_UP = tl.constexpr(1 + 2**-7)  # the most by which bfloat16 rounds a value up
_ALLOWED_ERROR = tl.constexpr(3.5e-3)  # the tail's allowed error, relative to the large terms


class LargeTerms(NamedTuple):
    classes: Array  # (rows, SLOTS) int32: ascending, then NO_CLASS
    terms: Array  # (rows, SLOTS): their values in E
    limit: Array  # (rows,): no term of the tail is larger
    tail_sum: Array  # (rows,)


@triton.jit
def _measure(
    exps: Exps,
    pitch: tl.tensor,
    statistics: TileStatistics,
    stride: tl.tensor,
    tile_count: tl.tensor,
    rows: tl.tensor,
    labels: tl.tensor,
    measured: tl.tensor,
) -> tl.tensor:
    """Put each tile's largest term and its sum into `statistics`. Return the rows' L1 norms."""
    columns = tl.arange(0, BLOCK_N)[None, None, :]
    mass = tl.zeros((rows.shape[0], _MEASURED_TILES), tl.float32)
    for first in range(0, tile_count, _MEASURED_TILES):
        tiles = first + tl.arange(0, _MEASURED_TILES)[None, :]
        inside = measured[:, None] & (tiles < tile_count)
        at = exps_at(exps, pitch, tiles[:, :, None], rows[:, None, None], columns)
        is_target = columns == (labels[:, None] - tiles * BLOCK_N)[:, :, None]
        terms = tl.where(is_target, 0.0, load_wide(at, inside[:, :, None]))
        offsets = rows[:, None] + tiles.to(tl.int64) * stride
        tl.store(statistics.peak + offsets, tl.max(tl.abs(terms), 2), mask=inside)
        tl.store(statistics.exp_sum + offsets, tl.sum(terms, 2), mask=inside)
        mass += tl.sum(tl.abs(terms), 2)
    tl.debug_barrier()  # other threads read these next
    return tl.sum(mass, 1)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "tile_count"])
def _take_large_terms(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gathered: ChunkRows,
    statistics: TileStatistics,
    stride: tl.tensor,
    softmax: tl.tensor,
    row_scale: tl.tensor,
    exps: Exps,
    pitch: tl.tensor,
    tile_count: tl.tensor,
    out: LargeTerms,
    excess_error: tl.tensor,
    SLOPED: tl.constexpr,
    REWRITTEN: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    await_predecessor()
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    counted = rows < live_rows(order, start, size)
    tokens = tl.load(order.tokens + start + rows, mask=counted, other=0)
    shift, log_total, nll = load_softmax(softmax, tokens, counted)
    target_logit = load_wide(gathered.target_logit + rows, counted)
    mass = exp(log_total) * one_minus_exp(-nll)
    labels = tl.load(gathered.labels + rows, mask=counted, other=-1)
    measured = counted & SLOPED
    if REWRITTEN:
        measured |= load_wide(row_scale + rows, counted) == 1.0
    if (SLOPED or REWRITTEN) and tl.max(measured.to(tl.int32), 0) > 0:
        own = _measure(exps, pitch, statistics, stride, tile_count, rows, labels, measured)
        mass = tl.where(measured, own, mass)
    limit = tl.maximum(mass / (SLOTS - 2), TINY)  # spare a slot each for the target and rounding

    columns, slots = tl.arange(0, BLOCK_N)[None, :], (rows * SLOTS)[:, None]
    taken, tail_sum = tl.zeros((BLOCK_ROWS,), tl.int32), tl.zeros_like(mass)
    allowance, squares = load_wide(row_scale + rows, counted) * _ALLOWED_ERROR, tl.zeros_like(mass)
    for first in range(0, tile_count, _SEARCHED_TILES):
        tiles = first + tl.arange(0, _SEARCHED_TILES)[None, :]
        own, searched = (
            rows[:, None] + tiles.to(tl.int64) * stride,
            counted[:, None] & (tiles < tile_count),
        )
        maxes = tl.load(statistics.peak + own, mask=searched, other=-INFINITY)
        factors = tile_factors(maxes, target_logit, shift)
        largest = tl.where(measured[:, None], maxes, exp(maxes - shift[:, None]) * _ROUNDED_UP)
        has_target = (labels >= 0)[:, None] & (tiles == (labels // BLOCK_N)[:, None])
        scanned = searched & ((largest > limit[:, None]) | has_target)
        sums = load_wide(statistics.exp_sum + own, searched & ~scanned)
        tail_sum += tl.sum(sums * tl.where(measured[:, None] | scanned, 1.0, factors), 1)
        ranks = tl.where(scanned, tl.cumsum(scanned.to(tl.int32), 1), 0)
        for rank in range(tl.max(tl.max(ranks, 1), 0)):
            tile = tl.max(tl.where(ranks == rank + 1, tiles, -1), 1)[:, None]
            at, classes = (
                exps_at(exps, pitch, tile, rows[:, None], columns),
                tile * BLOCK_N + columns,
            )
            terms = load_wide(at, tile >= 0)
            large = (tile >= 0) & ((tl.abs(terms) > limit[:, None]) | (classes == labels[:, None]))
            slot = taken[:, None] + tl.cumsum(large.to(tl.int32), 1) - 1
            large &= slot < SLOTS
            tl.store(out.classes + slots + slot, classes, mask=large)
            tl.store(out.terms + slots + slot, terms, mask=large)
            allowed = tl.where(large, terms * allowance[:, None], 0.0)
            squares += tl.sum(allowed * allowed, 1)
            tail = tl.where(large, 0.0, terms)
            tl.store(at, narrow(tail, at.dtype.element_ty), mask=tile >= 0)
            taken, tail_sum = taken + tl.sum(large.to(tl.int32), 1), tail_sum + tl.sum(tail, 1)
    slot = tl.arange(0, SLOTS)[None, :]
    tl.store(out.classes + slots + slot, NO_CLASS, mask=slot >= taken[:, None])
    tl.store(out.limit + rows, limit)
    tl.store(out.tail_sum + rows, tail_sum)
    tl.atomic_add(excess_error + tokens, -squares, counted, sem="relaxed")


def take_large_terms(
    chunk: Chunk,
    gathered: ChunkRows,
    statistics: TileStatistics,  # of this rank's tiles; the kernel may overwrite them
    softmax: Array,
    row_scale: Array,
    exps: Array,
    out: LargeTerms,
    excess_error: Array,  # see `Exchange`; the error that the large terms allow is subtracted
    sloped: bool,  # E has a softcap's slope, so the statistics do not describe it
    rewritten: bool,  # likewise for any row that `apply_score_gradients` left with a scale of 1
) -> Launch:
    statistics = TileStatistics(statistics.peak, statistics.exp_sum, *[None] * 5)
    return Launch(
        _take_large_terms, (len(out.classes) // _BLOCK_ROWS,),
        *chunk, gathered, statistics, statistics.peak.stride(0), softmax, row_scale, Exps.of(exps),
        tile_pitch(exps), len(exps), out, excess_error, SLOPED=sloped, REWRITTEN=rewritten,
        BLOCK_ROWS=_BLOCK_ROWS, **PDL,
    )  # fmt: skip
