"""Product 1: E = exp(logits - shift) straight from the accumulators, and each tile's row sums.

A row's shift is its target logit, so its tiles agree without meeting. Only a tile that would come
near overflow takes its own peak, and `finish_rows` repairs the row. The target is left out of E.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.kernels.config import GEMM, logits_group_m, tiles_of
from flce.kernels.elementwise import (
    INFINITY,
    LOWEST,
    exp,
    finite_exponent,
    tempered,
    through_softcap,
    transform_logits,
    untempered,
)
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.tiles import BLOCK_M, BLOCK_N, halves, logit_tile, stacked, tile_at
from flce.kernels.interpreter import INTERPRETED, await_predecessor, fast_log, narrow
from flce.kernels.rows.token_terms import smoothing_weights
from flce.operands import Array, Criterion, Transform
from flce.runtime.launch import PDL, Launch, TmaDescriptor

# exp(32) = 2^46 leaves most of the exponent range to the sums and scales that follow.
_HEADROOM = tl.constexpr(32.0)
# A thread holds the same two places in each group of so many columns of the accumulators.
_GROUP = tl.constexpr(BLOCK_N.value // 2 if INTERPRETED else 8)


class TileStatistics(NamedTuple):
    """For each tile of classes and each row: (class tiles, rows). A shard can stand as a tile."""

    peak: Array
    exp_sum: Array
    logit_sum: Array | None  # with the smoothing weights, for label smoothing
    argmax: Array | None  # int32
    moment: Array | None  # sum(E * log(E)), for the entropy
    shift: Array | None  # of a shard; a tile's is `tile_shift`
    capped_sum: Array | None  # sum(E * the softcap's slope), for dX

    def of_classes(self, classes: range) -> "TileStatistics":
        tiles = tiles_of(classes)
        return TileStatistics._make(None if plane is None else plane[tiles] for plane in self)


@triton.jit
def tile_shift(peak: tl.tensor, target_logit: tl.tensor) -> tl.tensor:
    usual = tl.maximum(target_logit, LOWEST)
    return tl.where(peak - usual > _HEADROOM, peak, usual)


@triton.jit
def tile_factors(peaks: tl.tensor, target_logit: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Return what brings each tile to its row's shift. `peaks` is (rows, tiles)."""
    return exp(tl.minimum(tile_shift(peaks, target_logit[:, None]) - shift[:, None], 0.0))


@triton.jit
def _targets(gathered: ChunkRows, row_tile: tl.tensor) -> tl.tuple:
    rows = row_tile * BLOCK_M + tl.arange(0, BLOCK_M)
    return tl.load(gathered.target_logit + rows), tl.load(gathered.labels + rows)


@triton.jit
def _fetch_tile(
    index: tl.tensor,
    row_tiles: tl.tensor,
    class_tiles: tl.tensor,
    gathered: ChunkRows,
    GROUP_M: tl.constexpr,
) -> tl.tuple:
    """Return a tile's place, and its rows' target logits and labels."""
    i, j = tile_at(tl.minimum(index, row_tiles * class_tiles - 1), row_tiles, class_tiles, GROUP_M)
    target_logit, labels = _targets(gathered, i)
    return i, j, target_logit, labels


@triton.jit
def _argmax(logits: tl.tensor, peak: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    groups = logits.reshape(logits.shape[0], BLOCK_N // GROUP, GROUP)
    starts = GROUP * tl.arange(0, BLOCK_N // GROUP)[None, :, None]
    first = tl.min(tl.where(groups == peak[:, None, None], starts, BLOCK_N), 1)
    return tl.min(first + tl.arange(0, GROUP)[None, :], 1)


@triton.jit
def _add_products(sums: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Add one group of columns after another. Triton 3.9 sums as a tree, which spills."""
    if left.shape[1] > sums.shape[1]:
        lefts, rights = halves(left), halves(right)
        return _add_products(_add_products(sums, lefts[0], rights[0]), lefts[1], rights[1])
    else:
        return tl.fma(left, right, sums)


@triton.jit
def exponentiate(
    logits: tl.tensor,  # of the j-th tile of classes, transformed
    factors: "tl.tensor | None",  # positive, one a row: what the logits must yet be multiplied by
    j: tl.tensor,
    at: tl.tensor,  # the rows' places in `statistics`
    target_logit: tl.tensor,
    labels: tl.tensor,
    statistics: TileStatistics,
    first_class: tl.tensor,
    vocab: tl.tensor,
    criterion: Criterion,
    RAGGED: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """Store the statistics that options ask for. Return the peak, the shift, E and its sum.

    A GROUP over 1 spares registers: columns are compared by their groups' starts, which are
    constants. So do `factors`, since the products are then never held beside the logits.
    """
    columns = tl.arange(0, BLOCK_N)
    starts, places = (columns & -GROUP)[None, :], (columns & (GROUP - 1))[None, :]
    valid = starts < vocab - j * BLOCK_N - places if RAGGED else True
    if statistics.logit_sum is not None:
        tl.static_assert(factors is None)
        if criterion.smoothing_weight is not None:  # 0 past the last class and for a masked one
            weights = smoothing_weights(j * BLOCK_N + columns, criterion, vocab)[None, :]
            weighted = tl.where(weights != 0.0, logits, 0.0) * weights
        else:
            weighted = tl.where(valid, logits, 0.0)
        tl.store(statistics.logit_sum + at, tl.sum(weighted, 1))
    if RAGGED:
        logits = tl.where(valid, logits, -INFINITY)
    peak = tl.max(logits, 1)
    if statistics.argmax is not None:
        tl.store(statistics.argmax + at, first_class + j * BLOCK_N + _argmax(logits, peak, GROUP))
    if factors is not None:
        peak, logits = peak * factors, logits * factors[:, None]
    shift = tile_shift(peak, target_logit)[:, None]
    shifted = logits - shift
    is_target = starts == (labels - (first_class + j * BLOCK_N))[:, None] - places
    terms = tl.where(is_target, 0.0, exp(shifted))
    if statistics.moment is not None:
        sums = tl.zeros((terms.shape[0], GROUP if GROUP > 1 else BLOCK_N), tl.float32)
        sums = _add_products(sums, terms, finite_exponent(shifted))
        tl.store(statistics.moment + at, tl.sum(sums, 1))
    return peak, shift, terms, tl.sum(terms, 1)


@triton.jit
def _finish_tile(
    logits: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    target_logit: tl.tensor,
    labels: tl.tensor,
    out: "tl.tensor_descriptor | None",
    pitch: tl.tensor,
    statistics: TileStatistics,
    statistics_stride: tl.tensor,
    first_class: tl.tensor,
    vocab: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    SLOPED: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    rows, columns = i * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    classes, at = j * BLOCK_N + columns, tl.cast(j, tl.int64) * statistics_stride + rows
    logits = transform_logits(logits, classes, classes < vocab, transform)
    factors = None
    if transform.temperatures is not None:
        factors = tempered(tl.full((BLOCK_M,), 1.0, tl.float32), transform, rows, True)
    peak, shift, terms, exp_sum = exponentiate(
        logits, factors, j, at, target_logit, labels, statistics, first_class, vocab, criterion,
        RAGGED, 1 if statistics.argmax is None else _GROUP,
    )  # fmt: skip
    if out is not None:
        if SLOPED:  # keeping the logits until here would spill registers
            logits = untempered(shift + finite_exponent(fast_log(terms)), transform, rows, True)
            terms = through_softcap(terms, logits, transform)
        out.store([j * pitch + i * BLOCK_M, 0], narrow(terms, out.dtype))
        if statistics.capped_sum is not None:
            tl.store(statistics.capped_sum + at, tl.sum(terms, 1))
    tl.store(statistics.peak + at, peak)
    tl.store(statistics.exp_sum + at, exp_sum)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "first_class"])
def _logits_gemm(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: "tl.tensor_descriptor | None",
    pitch: tl.tensor,
    gathered: ChunkRows,
    statistics: TileStatistics,
    statistics_stride: tl.tensor,
    first_class: tl.tensor,
    vocab: tl.tensor,
    hidden: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    SLOPED: tl.constexpr,
    RAGGED: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    await_predecessor()
    row_tiles, class_tiles = tl.cdiv(live_rows(order, start, size), BLOCK_M), vocab // BLOCK_N
    programs, first = tl.num_programs(0), tl.program_id(0)
    if RAGGED:  # only the last column of tiles pays for a mask
        for i in range(first, row_tiles, programs):
            logits = logit_tile(inputs, weight, i * BLOCK_M, class_tiles * BLOCK_N, hidden)
            _finish_tile(
                logits, i, class_tiles, *_targets(gathered, i), out, pitch, statistics,
                statistics_stride, first_class, vocab, transform, criterion, SLOPED, True,
            )  # fmt: skip
        first = (first + programs - row_tiles % programs) % programs  # the others go next
    tiles, finished = row_tiles * class_tiles, first
    if first < tiles:
        # An epilogue fetches for the next one, so that the tensor cores never wait on a load.
        i, j, target_logit, labels = _fetch_tile(
            finished, row_tiles, class_tiles, gathered, GROUP_M
        )
        for tile in tl.range(first, tiles, programs, flatten=True):
            row_tile, class_tile = tile_at(tile, row_tiles, class_tiles, GROUP_M)
            logits = logit_tile(inputs, weight, row_tile * BLOCK_M, class_tile * BLOCK_N, hidden)
            _finish_tile(
                logits, i, j, target_logit, labels, out, pitch, statistics, statistics_stride,
                first_class, vocab, transform, criterion, SLOPED, False,
            )  # fmt: skip
            finished += programs  # the epilogue's own counter lets the loops fuse
            i, j, target_logit, labels = _fetch_tile(
                finished, row_tiles, class_tiles, gathered, GROUP_M
            )


def logits_gemm(
    chunk: Chunk,
    gathered: ChunkRows,
    head_weight: Array,
    classes: range,  # from the start of a tile
    transform: Transform,
    criterion: Criterion,
    statistics: TileStatistics,  # of the whole head
    out: Array | None,  # E of these classes; None stores nothing
    sloped: bool,  # E is multiplied by the slope of any softcap
    sms: int,
) -> Launch:
    weight, statistics = head_weight[classes.start : classes.stop], statistics.of_classes(classes)
    transform = gathered.transform(transform).of_classes(classes)
    criterion = criterion.of_classes(classes)
    return Launch(
        _logits_gemm, (sms,),
        *chunk, TmaDescriptor(gathered.inputs, GEMM.block_m, GEMM.block_k),
        TmaDescriptor(weight, GEMM.block_n, GEMM.block_k),
        *((None, 0) if out is None else stacked(out, GEMM.block_m, GEMM.block_n)),
        gathered, statistics, statistics.peak.stride(0), classes.start, *weight.shape, transform,
        criterion, SLOPED=sloped and out is not None and transform.softcap is not None,
        RAGGED=len(classes) % GEMM.block_n != 0, GROUP_M=logits_group_m(weight.shape[1]),
        num_warps=GEMM.num_warps, num_stages=GEMM.logits_stages, **PDL,
    )  # fmt: skip
