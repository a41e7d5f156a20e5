"""The logits GEMM. Its epilogue stores E = exp(logits - shift) and each tile's row statistics.

A row's shift is its target logit, which is known in advance, so tiles need no shared running max.
Only a tile that would come near overflow shifts by its own max, and `finish_rows` then rescales
the row. The target's element of E is left at 0. `Stored` lists what it can store instead.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.kernels.config import ENTROPY_STAGES, GEMM, Stored, logits_group_m, tiles_of
from flce.kernels.elementwise import (
    INFINITY,
    LOG2_E,
    LOWEST,
    exp,
    finite_exponent,
    tempered,
    through_softcap,
    transform_logits,
    transform_stored_logits,
    untempered,
)
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.tiles import (
    BLOCK_M,
    BLOCK_N,
    halves,
    logit_tile,
    stacked,
    stacked_strips,
    store_in_strips,
    tile_at,
)
from flce.kernels.interpreter import INTERPRETED, await_predecessor, fast_log
from flce.kernels.rows.token_terms import smoothing_weights
from flce.operands import Array, Criterion, Transform
from flce.runtime.launch import PDL, Launch, TmaDescriptor

# exp(32) = 2^46 leaves most of the exponent range to the sums and scales that follow.
_HEADROOM = tl.constexpr(32.0)
# In the accumulator, a thread holds the same two columns of every group of this many.
THREAD_GROUP = tl.constexpr(BLOCK_N.value // 2 if INTERPRETED else 8)
FLOAT16_SCALE = tl.constexpr(2.0**15)  # lifts numbers up to 1 to the top of float16's range


class TileStatistics(NamedTuple):
    """Statistics of each class tile and row, as (class tiles, rows). A shard can act as a tile."""

    peak: Array  # the max logit
    exp_sum: Array  # sum(E)
    logit_sum: Array | None  # weighted by the smoothing weights, for label smoothing
    argmax: Array | None  # int32
    moment: Array | None  # sum(E * log(E)), for the entropy
    shift: Array | None  # only a shard stores it; `tile_shift` computes a tile's
    capped_sum: Array | None  # sum(E * the softcap's slope), for dX

    @classmethod
    def none(cls) -> "TileStatistics":
        return cls._make([None] * len(cls._fields))

    @property
    def tile_stride(self) -> int:
        return 0 if self.peak is None else self.peak.stride(0)

    def of_classes(self, classes: range) -> "TileStatistics":
        tiles = tiles_of(classes)
        return TileStatistics._make(None if plane is None else plane[tiles] for plane in self)


@triton.jit
def tile_shift(tile_max: tl.tensor, target_logit: tl.tensor) -> tl.tensor:
    usual = tl.maximum(target_logit, LOWEST)
    return tl.where(tile_max - usual > _HEADROOM, tile_max, usual)


@triton.jit
def tile_factors(maxes: tl.tensor, target_logit: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Return the factors that rescale each tile to its row's shift. `maxes` is (rows, tiles)."""
    return exp(tl.minimum(tile_shift(maxes, target_logit[:, None]) - shift[:, None], 0.0))


@triton.jit
def log_origin(top: tl.tensor, exp_sum: tl.tensor) -> tl.tensor:
    """Return a number near a tile's largest log(E). `top` is that, unless it is the target's."""
    return tl.minimum(top, fast_log(exp_sum))


@triton.jit
def tile_logs(shifted: tl.tensor, top: tl.tensor, exp_sum: tl.tensor) -> tl.tensor:
    """Return log2(E), less each row's `log_origin`.

    In float16 this cannot underflow, and a tile's large terms keep more digits than in E.
    """
    return tl.fma(shifted, LOG2_E, (log_origin(top, exp_sum) * -LOG2_E)[:, None])


@triton.jit
def share_scale(exp_sum: tl.tensor) -> tl.tensor:
    return 1.0 / tl.maximum(exp_sum, 1e-30) * FLOAT16_SCALE


@triton.jit
def tile_shares(terms: tl.tensor, exp_sum: tl.tensor) -> tl.tensor:
    """No shift that is known in advance keeps a whole row of E within float16's range."""
    return terms * share_scale(exp_sum)[:, None]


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
    """Return a tile's coordinates, and its rows' target logits and labels."""
    i, j = tile_at(tl.minimum(index, row_tiles * class_tiles - 1), row_tiles, class_tiles, GROUP_M)
    target_logit, labels = _targets(gathered, i)
    return i, j, target_logit, labels


@triton.jit
def tile_argmax(logits: tl.tensor, tile_max: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    groups = logits.reshape(logits.shape[0], logits.shape[1] // GROUP, GROUP)
    starts = GROUP * tl.arange(0, logits.shape[1] // GROUP)[None, :, None]
    first = tl.min(tl.where(groups == tile_max[:, None, None], starts, BLOCK_N), 1)
    return tl.min(first + tl.arange(0, GROUP)[None, :], 1)


@triton.jit
def _fma_by_groups(sums: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Add left * right by groups of columns in turn. Triton 3.9 sums as a tree, which spills."""
    if left.shape[1] > sums.shape[1]:
        lefts, rights = halves(left), halves(right)
        return _fma_by_groups(_fma_by_groups(sums, lefts[0], rights[0]), lefts[1], rights[1])
    else:
        return tl.fma(left, right, sums)


@triton.jit
def tile_moment(terms: tl.tensor, shifted: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    sums = tl.zeros((terms.shape[0], GROUP if GROUP > 1 else terms.shape[1]), tl.float32)
    return tl.sum(_fma_by_groups(sums, terms, finite_exponent(shifted)), 1)


@triton.jit
def exponentiate(
    logits: tl.tensor,  # the j-th class tile, after `transform_logits`
    factors: "tl.tensor | None",  # a positive scale for each row, not yet applied to the logits
    j: tl.tensor,
    at: tl.tensor,  # the rows' offsets in `statistics`
    target_logit: tl.tensor,
    labels: "tl.tensor | None",
    statistics: TileStatistics,
    first_class: tl.tensor,
    vocab: tl.tensor,
    criterion: Criterion,
    RAGGED: tl.constexpr,
    GROUP: tl.constexpr,
) -> tl.tuple:
    """Store the optional statistics. Return the row max, the shift, log(E), E and its row sum.

    A GROUP over 1 saves registers, since columns are then compared by their groups' starts, which
    are constants. Passing `factors` does too, since the unscaled and the scaled logits are then
    never live together.
    """
    columns = tl.arange(0, BLOCK_N)
    starts, in_group = (columns & -GROUP)[None, :], (columns & (GROUP - 1))[None, :]
    valid = starts < vocab - j * BLOCK_N - in_group if RAGGED else True
    if statistics.logit_sum is not None:
        tl.static_assert(factors is None)
        if criterion.smoothing_weight is not None:  # it is 0 for padding and masked classes
            weights = smoothing_weights(j * BLOCK_N + columns, criterion, vocab)[None, :]
            weighted = tl.where(weights != 0.0, logits, 0.0) * weights
        else:
            weighted = tl.where(valid, logits, 0.0)
        tl.store(statistics.logit_sum + at, tl.sum(weighted, 1))
    if RAGGED:
        logits = tl.where(valid, logits, -INFINITY)
    tile_max = tl.max(logits, 1)
    if statistics.argmax is not None:
        argmax = tile_argmax(logits, tile_max, GROUP)
        tl.store(statistics.argmax + at, first_class + j * BLOCK_N + argmax)
    if factors is not None:
        tile_max, logits = tile_max * factors, logits * factors[:, None]
    shift = tile_shift(tile_max, target_logit)[:, None]
    shifted = logits - shift
    if labels is None:
        terms = exp(shifted)
    else:  # compared after the exponentials, the mask would take 550 more instructions
        is_target = starts == (labels - (first_class + j * BLOCK_N))[:, None] - in_group
        terms = tl.where(is_target, 0.0, exp(shifted))
    if statistics.moment is not None:
        tl.store(statistics.moment + at, tile_moment(terms, shifted, GROUP))
    return tile_max, shift, shifted, terms, tl.sum(terms, 1)


@triton.jit
def final_logits(
    logits: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    vocab: tl.tensor,
    transform: Transform,
    RAGGED: tl.constexpr,
) -> tl.tensor:
    """Return what the softmax takes. Columns past the last class get -inf."""
    logits = transform_stored_logits(logits, classes, classes < vocab, transform)
    logits = tempered(logits, transform, rows, True)
    return tl.where((classes < vocab)[None, :], logits, -INFINITY) if RAGGED else logits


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
    STORED: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    rows, columns = i * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    classes, at = j * BLOCK_N + columns, tl.cast(j, tl.int64) * statistics_stride + rows
    GROUP: tl.constexpr = THREAD_GROUP if RAGGED or statistics.argmax is not None else 1
    row = j * pitch + i * BLOCK_M
    if STORED == "logits":
        logits = final_logits(logits, rows, classes, vocab, transform, RAGGED)
        left, right = halves(logits)
        store_in_strips(out, row, 0, left)
        if statistics.peak is not None:  # meanwhile the left half leaves shared memory
            tile_max, _, _, _, exp_sum = exponentiate(
                logits, None, j, at, target_logit, None, statistics, first_class, vocab, criterion,
                False, GROUP,
            )  # fmt: skip
            tl.store(statistics.peak + at, tile_max)
            tl.store(statistics.exp_sum + at, exp_sum)
        store_in_strips(out, row, BLOCK_N // 2, right)
    else:
        logits = transform_logits(logits, classes, classes < vocab, transform)
        factors = None
        if transform.temperatures is not None:
            factors = tempered(tl.full((BLOCK_M,), 1.0, tl.float32), transform, rows, True)
        tile_max, shift, shifted, terms, exp_sum = exponentiate(
            logits, factors, j, at, target_logit, labels, statistics, first_class, vocab, criterion,
            RAGGED, GROUP,
        )  # fmt: skip
        # Other orders of these stores spill registers.
        PEAK_FIRST: tl.constexpr = statistics.moment is None or STORED == "logs"
        if PEAK_FIRST:
            tl.store(statistics.peak + at, tile_max)
        if out is not None:
            if STORED == "logs":
                terms = tile_logs(shifted, tile_max - tile_shift(tile_max, target_logit), exp_sum)
            elif SLOPED:  # recover the logits from E, since keeping them live would spill too
                logits = untempered(shift + finite_exponent(fast_log(terms)), transform, rows, True)
                terms = through_softcap(terms, logits, transform)
            if statistics.capped_sum is not None:
                tl.store(statistics.capped_sum + at, tl.sum(terms, 1))
            if STORED == "shares":
                terms = tile_shares(terms, exp_sum)
            store_in_strips(out, row, 0, terms)
        if not PEAK_FIRST:
            tl.store(statistics.peak + at, tile_max)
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
    STORED: tl.constexpr,
    RAGGED: tl.constexpr,
    GROUP_M: tl.constexpr,
) -> None:
    await_predecessor()
    row_tiles, class_tiles = tl.cdiv(live_rows(order, start, size), BLOCK_M), vocab // BLOCK_N
    programs, first = tl.num_programs(0), tl.program_id(0)
    if RAGGED:  # only the last column of tiles pays for a mask
        for i in range(first, row_tiles, programs):
            j = class_tiles + i // row_tiles  # with a constant, the hoisted mask would spill
            logits = logit_tile(inputs, weight, i * BLOCK_M, j * BLOCK_N, hidden)
            _finish_tile(
                logits, i, j, *_targets(gathered, i), out, pitch, statistics,
                statistics_stride, first_class, vocab, transform, criterion, SLOPED, STORED, True,
            )  # fmt: skip
        first = (first + programs - row_tiles % programs) % programs  # continue the round-robin
    tiles, epilogue_tile = row_tiles * class_tiles, first
    if first < tiles:
        # Each epilogue prefetches the next one's targets, so tensor cores never wait on a load.
        i, j, target_logit, labels = _fetch_tile(
            epilogue_tile, row_tiles, class_tiles, gathered, GROUP_M
        )
        for tile in tl.range(first, tiles, programs, flatten=True):
            row_tile, class_tile = tile_at(tile, row_tiles, class_tiles, GROUP_M)
            logits = logit_tile(inputs, weight, row_tile * BLOCK_M, class_tile * BLOCK_N, hidden)
            _finish_tile(
                logits, i, j, target_logit, labels, out, pitch, statistics, statistics_stride,
                first_class, vocab, transform, criterion, SLOPED, STORED, False,
            )  # fmt: skip
            epilogue_tile += programs  # a separate counter lets Triton flatten the loops
            i, j, target_logit, labels = _fetch_tile(
                epilogue_tile, row_tiles, class_tiles, gathered, GROUP_M
            )


def logits_gemm(
    chunk: Chunk,
    gathered: ChunkRows,
    head_weight: Array,
    classes: range,  # starts on a tile boundary
    transform: Transform,
    criterion: Criterion,
    statistics: TileStatistics,  # of the whole head
    out: Array | None,  # E of these classes; None stores nothing
    sloped: bool,  # whether to multiply E by the softcap's slope, if there is a softcap
    stored: Stored,
    sms: int,
) -> Launch:
    weight, statistics = head_weight[classes.start : classes.stop], statistics.of_classes(classes)
    transform = gathered.transform(transform).of_classes(classes)
    criterion = criterion.of_classes(classes)
    is_sloped = sloped and out is not None and transform.softcap is not None
    stores, stages = (None, 0) if out is None else stacked_strips(out), GEMM.num_stages
    if out is not None and statistics.moment is not None and stored != "logits":
        stores, stages = stacked(out, GEMM.block_m, GEMM.block_n), ENTROPY_STAGES
    return Launch(
        _logits_gemm, (sms,),
        *chunk, TmaDescriptor(gathered.inputs, GEMM.block_m, GEMM.block_k),
        TmaDescriptor(weight, GEMM.block_n, GEMM.block_k),
        *stores,
        gathered, statistics, statistics.tile_stride, classes.start, *weight.shape, transform,
        criterion, SLOPED=is_sloped, STORED=stored, RAGGED=len(classes) % GEMM.block_n != 0,
        GROUP_M=logits_group_m(weight.shape[1]), num_warps=GEMM.num_warps,
        num_stages=stages, **PDL,
    )  # fmt: skip
