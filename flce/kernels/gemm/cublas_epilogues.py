"""The logits GEMM's epilogues as separate kernels, over float32 logits that cuBLAS has stored.

cuBLAS computes a slice a few class tiles at a time. The host launches an epilogue after each such
GEMM, over the rows that it multiplied (see `grid_for`). Rows that do not count get zeros, since
cuBLAS reads them in dgrad and wgrad.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.config import GEMM, Stored
from flce.kernels.elementwise import (
    INFINITY,
    load_wide,
    store_narrow,
    tempered,
    through_softcap,
    transform_stored_logits,
    untempered,
)
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.logits_gemm import (
    TileStatistics,
    exponentiate,
    final_logits,
    tile_logs,
    tile_shares,
    tile_shift,
)
from flce.kernels.gemm.recompute_gemm import tile_gradient
from flce.kernels.gemm.tiles import BLOCK_N, Exps, exps_at, tile_pitch
from flce.kernels.interpreter import INTERPRETED
from flce.operands import Array, Criterion, Transform
from flce.runtime.launch import Dynamic, Launch

_ROWS, _WARPS = tl.constexpr(GEMM.block_m if INTERPRETED else 16), 4
_TILE_RANGE = ["first_tile", "tiles"]  # these differ between the launches of one slice
_SLICE = ["pitch", "first_class", "width"]


class Tiles(NamedTuple):
    """The tiles of classes, within a slice, that one launch takes."""

    grid: Dynamic  # see `grid_for`
    first: int
    number: int


def grid_for(rows: int, tiles: int) -> tuple[int, int, int]:
    return ceil_div(rows, _ROWS.value) * tiles, 1, 1


@triton.jit
def _program_tile(first_tile: tl.tensor, tiles: tl.tensor) -> tl.tuple:
    """Return a program's rows, and its tile of classes in the slice."""
    rows = (tl.program_id(0) // tiles).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    return rows, first_tile + tl.program_id(0) % tiles


@triton.jit
def _load_logits(
    source: tl.tensor, stride: tl.tensor, rows: tl.tensor, counted: tl.tensor, tile: tl.tensor
) -> tl.tensor:
    columns = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    return load_wide(source + rows[:, None] * stride + columns[None, :], counted[:, None])


@triton.jit
def _tile_of(exps: Exps, pitch: tl.tensor, j: tl.tensor, rows: tl.tensor) -> tl.tensor:
    return exps_at(exps, pitch, j, rows[:, None], tl.arange(0, BLOCK_N)[None, :])


@triton.jit(do_not_specialize=[*_TILE_RANGE, *CHUNK_BOUNDS, *_SLICE])
def _exp_tiles(
    first_tile: tl.tensor,
    tiles: tl.tensor,
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    source: tl.tensor,
    source_stride: tl.tensor,
    out: Exps,  # None unless STORES
    pitch: tl.tensor,
    gathered: ChunkRows,
    statistics: TileStatistics,
    statistics_stride: tl.tensor,
    first_class: tl.tensor,
    width: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    STORES: tl.constexpr,
    SLOPED: tl.constexpr,
    STORED: tl.constexpr,
) -> None:
    rows, j = _program_tile(first_tile, tiles)
    counted, classes = rows < live_rows(order, start, size), j * BLOCK_N + tl.arange(0, BLOCK_N)
    logits = _load_logits(source, source_stride, rows, counted, j - first_tile)
    logits = transform_stored_logits(logits, classes, classes < width, transform)
    logits = tempered(logits, transform, rows, True)
    at = j.to(tl.int64) * statistics_stride + rows
    target_logit = tl.load(gathered.target_logit + rows)
    tile_max, _, shifted, terms, exp_sum = exponentiate(
        logits, None, j, at, target_logit, tl.load(gathered.labels + rows), statistics, first_class,
        width, criterion, True, 1,
    )  # fmt: skip
    tl.store(statistics.peak + at, tile_max)
    tl.store(statistics.exp_sum + at, exp_sum)
    if STORED == "logs":
        logs = tile_logs(shifted, tile_max - tile_shift(tile_max, target_logit), exp_sum)
        store_narrow(_tile_of(out, pitch, j, rows), logs, counted[:, None])
    elif STORES:
        is_stored = counted[:, None] & (terms != 0.0)
        if SLOPED:
            terms = through_softcap(terms, untempered(logits, transform, rows, True), transform)
        terms = tl.where(is_stored, terms, 0.0)
        stored = tile_shares(terms, exp_sum) if STORED == "shares" else terms
        store_narrow(_tile_of(out, pitch, j, rows), stored, True)
        if statistics.capped_sum is not None:
            tl.store(statistics.capped_sum + at, tl.sum(terms, 1))


def exp_tiles(
    tiles: Tiles,
    chunk: Chunk,
    gathered: ChunkRows,
    products: Array,  # (rows, whole class tiles): the output of one cuBLAS GEMM
    classes: range,
    transform: Transform,
    criterion: Criterion,
    statistics: TileStatistics,
    out: Array | None,
    sloped: bool,
    stored: Stored,
) -> Launch:
    """The epilogue of `logits_gemm`."""
    statistics = statistics.of_classes(classes)
    return Launch(
        _exp_tiles, *tiles, *chunk, products, products.stride(0),
        *((None, 0) if out is None else (Exps.of(out), tile_pitch(out))), gathered, statistics,
        statistics.tile_stride, classes.start, len(classes),
        gathered.transform(transform).of_classes(classes), criterion.of_classes(classes),
        STORES=out is not None, SLOPED=sloped and transform.softcap is not None,
        STORED=stored, num_warps=_WARPS,
    )  # fmt: skip


@triton.jit(do_not_specialize=[*_TILE_RANGE, *CHUNK_BOUNDS, "first_class", "width"])
def _logit_tiles(
    first_tile: tl.tensor,
    tiles: tl.tensor,
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    source: tl.tensor,
    source_stride: tl.tensor,
    statistics: TileStatistics,
    statistics_stride: tl.tensor,
    first_class: tl.tensor,
    width: tl.tensor,
    transform: Transform,
    TRANSFORMS: tl.constexpr,
) -> None:
    rows, j = _program_tile(first_tile, tiles)
    counted, classes = rows < live_rows(order, start, size), j * BLOCK_N + tl.arange(0, BLOCK_N)
    logits = _load_logits(source, source_stride, rows, counted, j)
    logits = final_logits(logits, rows, classes, width, transform, True)
    if TRANSFORMS or (j + 1) * BLOCK_N > width:
        tl.debug_barrier()  # threads that share an element must all read it first
        tl.store(source + rows[:, None] * source_stride + classes[None, :], logits)
    if statistics.peak is not None:
        at, no_target = j.to(tl.int64) * statistics_stride + rows, tl.zeros(rows.shape, tl.float32)
        tile_max, _, _, _, exp_sum = exponentiate(
            logits, None, j, at, no_target - INFINITY, None, statistics, first_class, width, None,
            False, 1,
        )  # fmt: skip
        tl.store(statistics.peak + at, tile_max)
        tl.store(statistics.exp_sum + at, exp_sum)


def logit_tiles(
    tiles: Tiles,
    chunk: Chunk,
    gathered: ChunkRows,
    products: Array,  # of the whole slice; they become its logits
    classes: range,
    transform: Transform,
    statistics: TileStatistics,
) -> Launch:
    """The epilogue of a `logits_gemm` that stores "logits"."""
    transform = gathered.transform(transform).of_classes(classes)
    return Launch(
        _logit_tiles, *tiles, *chunk, products, products.stride(0), statistics.of_classes(classes),
        statistics.tile_stride, classes.start, len(classes), transform,
        TRANSFORMS=any(x is not None for x in transform), num_warps=_WARPS,
    )  # fmt: skip


@triton.jit(do_not_specialize=[*_TILE_RANGE, *CHUNK_BOUNDS, *_SLICE])
def _gradient_tiles(
    first_tile: tl.tensor,
    tiles: tl.tensor,
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    source: tl.tensor,
    source_stride: tl.tensor,
    out: Exps,
    pitch: tl.tensor,
    labels: tl.tensor,
    factors: tl.tensor,
    rounding: "tl.tensor | None",
    rounding_stride: tl.tensor,
    first_class: tl.tensor,
    width: tl.tensor,
    transform: Transform,
    criterion: Criterion,
) -> None:
    rows, j = _program_tile(first_tile, tiles)
    counted, end = rows < live_rows(order, start, size), first_class + width
    classes = first_class + j * BLOCK_N + tl.arange(0, BLOCK_N)
    logits = _load_logits(source, source_stride, rows, counted, j - first_tile)
    gradient = tile_gradient(logits, rows, classes, labels, factors, end, transform, criterion)
    gradient = tl.where(counted[:, None] & (classes < end)[None, :], gradient, 0.0)
    residual = store_narrow(_tile_of(out, pitch, j, rows), gradient, True)
    if rounding is not None:  # one program owns each sum in a launch, so this is deterministic
        at = rounding + j.to(tl.int64) * rounding_stride + rows
        tl.atomic_add(at, tl.sum(residual, 1), sem="relaxed")


def gradient_tiles(
    tiles: Tiles,
    chunk: Chunk,
    gathered: ChunkRows,
    factors: Array,
    products: Array,
    classes: range,
    transform: Transform,
    criterion: Criterion,
    out: Array,
    rounding: Array | None,
) -> Launch:
    """The epilogue of `recompute_gemm`."""
    return Launch(
        _gradient_tiles, *tiles, *chunk, products, products.stride(0), Exps.of(out),
        tile_pitch(out), gathered.labels, factors, rounding, len(factors), classes.start,
        len(classes), gathered.transform(transform), criterion, num_warps=_WARPS,
    )  # fmt: skip
