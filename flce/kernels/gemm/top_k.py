"""Each row's k largest logits, from a chunk's stored logits and its tiles' statistics.

However the classes are cut into runs, the k largest logits lie in the k runs with the largest
maxima. So a program keeps k tiles, then k groups of 16 classes within those, then k classes. Each
step keeps its choices in the order of their classes, and gives ties to the first.
"""

import triton
import triton.language as tl

from flce.integers import ceil_div, next_power_of_two
from flce.kernels.elementwise import INFINITY, exp, load_wide, log1p
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.logits_gemm import TileStatistics
from flce.kernels.gemm.tiles import BLOCK_N, Exps, exps_at, tile_pitch
from flce.kernels.interpreter import INTERPRETED, await_predecessor
from flce.operands import Array, TokenResults
from flce.runtime.launch import PDL, Launch

_GROUP = tl.constexpr(16)  # the classes of a group, and the groups of a tile
_ROWS = tl.constexpr(16 if INTERPRETED else 1)
_LEAST_SLOTS, _CANDIDATES_A_WARP = 16, 512
_GROUPS_A_WARP = 128  # that it reads at once
_RANKED = tl.constexpr(16)  # classes at once


def candidates_a_row(k: int) -> int:
    """Return the 32-bit numbers of scratch that a row takes: two lists, and the groups' maxima."""
    return (2 + _GROUP.value) * _slots(k)


def _slots(k: int) -> int:
    return max(_LEAST_SLOTS, next_power_of_two(k))


@triton.jit
def _in_order(values: tl.tensor) -> tl.tensor:
    """Return positive integers in the order of these floats. A NaN counts as the largest."""
    bits = tl.where(values == values, values, INFINITY)
    bits = tl.where(values == 0.0, 0.0, bits).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def _keep_largest(
    values: tl.tensor, ids: tl.tensor, is_candidate: tl.tensor, count: tl.tensor, out: tl.tensor
) -> None:
    """Store the ids of each row's `count` largest candidates. It finds their least bit by bit."""
    keys = tl.where(is_candidate, _in_order(values), 0)
    least, bit = tl.zeros((_ROWS, 1), tl.uint32), tl.full((_ROWS, 1), 2**31, tl.uint32)
    for _ in range(32):
        at_least = tl.sum((keys >= (least | bit)).to(tl.int32), 1)[:, None]
        least, bit = tl.where(at_least >= count, least | bit, least), bit >> 1
    free = count - tl.sum((keys > least).to(tl.int32), 1)[:, None]
    is_tie = keys == least
    is_kept = is_candidate & (
        (keys > least) | (is_tie & (tl.cumsum(is_tie.to(tl.int32), 1) <= free))
    )
    tl.store(out + tl.cumsum(is_kept.to(tl.int32), 1) - 1, ids, mask=is_kept)
    tl.debug_barrier()  # other threads read them next


@triton.jit
def _children(parents: tl.tensor, slots: tl.tensor, is_candidate: tl.tensor) -> tl.tensor:
    return tl.load(parents + slots // _GROUP, is_candidate, 0) * _GROUP + slots % _GROUP


@triton.jit
def _logits_at(
    logits: Exps, pitch: tl.tensor, rows: tl.tensor, classes: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    at = exps_at(logits, pitch, classes // BLOCK_N, rows, classes % BLOCK_N)
    return tl.load(at, mask, -INFINITY)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "tile_count", "k"])
def _select_top_k(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    logits: Exps,
    pitch: tl.tensor,
    statistics: TileStatistics,
    stride: tl.tensor,
    tile_count: tl.tensor,
    target_logit: tl.tensor,
    scratch: tl.tensor,
    k: tl.tensor,
    results: TokenResults,
    TILES: tl.constexpr,
    SLOTS: tl.constexpr,
    READ: tl.constexpr,
) -> None:
    await_predecessor()
    rows = (tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS))[:, None]
    live = rows < live_rows(order, start, size)
    first_list = scratch + rows * (2 + _GROUP) * SLOTS
    second_list, maxima = first_list + SLOTS, first_list + 2 * SLOTS

    tiles = tl.arange(0, TILES)[None, :]
    at, is_tile = tiles.to(tl.int64) * stride + rows, live & (tiles < tile_count)
    peaks, kept = tl.load(statistics.peak + at, is_tile, -INFINITY), tl.minimum(k, tile_count)
    _keep_largest(peaks, tiles, is_tile, kept, first_list)

    # The largest logit is left out of the sum, so that a confident token keeps its digits.
    peak = tl.max(peaks, 1)[:, None]
    top_tile = tl.min(tl.where(peaks == peak, tiles, tile_count - 1), 1)[:, None]
    terms = load_wide(statistics.exp_sum + at, is_tile) * exp(peaks - peak)
    rest = tl.sum(tl.where(tiles == top_tile, 0.0, terms), 1)
    classes = top_tile * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    shifted = _logits_at(logits, pitch, rows, classes, live) - peak
    is_peak = shifted == 0.0
    rest += tl.sum(tl.where(is_peak, 0.0, exp(shifted)), 1) + (tl.sum(is_peak.to(tl.int32), 1) - 1)
    poison = load_wide(target_logit + rows, live)
    log_total = tl.where(poison == poison, log1p(rest)[:, None], poison)

    for first in range(0, kept * _GROUP, READ):
        slots = first + tl.arange(0, READ)[None, :]
        mask = live & (slots < kept * _GROUP)
        groups = _children(first_list, slots, mask)[:, :, None]
        starts = exps_at(
            logits, pitch, groups // _GROUP, rows[:, :, None], groups % _GROUP * _GROUP
        )
        block = tl.load(starts + tl.arange(0, _GROUP)[None, None, :], mask[:, :, None], -INFINITY)
        tl.store(maxima + slots, tl.max(block, 2).to(tl.int32, bitcast=True), mask)
    tl.debug_barrier()
    slots = tl.arange(0, _GROUP * min(SLOTS, TILES))[None, :]
    mask, kept = live & (slots < kept * _GROUP), tl.minimum(k, kept * _GROUP)
    values = tl.load(maxima + slots, mask, 0).to(tl.float32, bitcast=True)
    _keep_largest(values, _children(first_list, slots, mask), mask, kept, second_list)

    slots = tl.arange(0, _GROUP * SLOTS)[None, :]
    mask = live & (slots < kept * _GROUP)
    classes = _children(second_list, slots, mask)
    _keep_largest(_logits_at(logits, pitch, rows, classes, mask), classes, mask, k, first_list)

    # A class's place in the result is the number of classes that come before it.
    slots = tl.arange(0, SLOTS)[None, :]
    mask = live & (slots < k)
    classes = tl.load(first_list + slots, mask, 0)
    values = _logits_at(logits, pitch, rows, classes, mask)
    keys, before = _in_order(values), tl.zeros((_ROWS, SLOTS, _RANKED), tl.int32)
    tl.store(second_list + slots, tl.where(mask, keys, 0).to(tl.int32, bitcast=True))
    tl.debug_barrier()
    for first in range(0, k, _RANKED):
        others = first + tl.arange(0, _RANKED)[None, :]
        rivals = tl.load(second_list + others).to(tl.uint32, bitcast=True)[:, None, :]
        is_earlier = (others[:, None, :] < slots[:, :, None]).to(tl.uint32)
        before += (rivals + is_earlier > keys[:, :, None]).to(tl.int32)
    places = tl.sum(before, 2)
    tokens = tl.load(order.tokens + start + rows, live, 0)
    tl.store(results.argmax + tokens * k + places, classes, mask)
    tl.store(results.loss + tokens * k + places, (values - peak) - log_total, mask)
    tl.store(results.softmax + 3 * tokens, peak, live)
    tl.store(results.softmax + 3 * tokens + 1, log_total, live)
    tl.store(results.softmax + 3 * tokens + 2, log_total, live)


def select_top_k(
    chunk: Chunk,
    logits: Array,  # laid out like E
    statistics: TileStatistics,
    target_logit: Array,  # NaN where a row of X is not finite
    scratch: Array,  # (rows, `candidates_a_row`) int32
    results: TokenResults,  # `loss` gets the log-probabilities, and `argmax` their classes
) -> Launch:
    k, tiles = results.loss.shape[1], max(next_power_of_two(len(logits)), _LEAST_SLOTS)
    warps = min(ceil_div(max(tiles, _GROUP.value * _slots(k)), _CANDIDATES_A_WARP), 16)
    return Launch(
        _select_top_k, (ceil_div(chunk.size, _ROWS.value),),
        *chunk, Exps.of(logits), tile_pitch(logits), statistics, statistics.tile_stride,
        len(logits), target_logit, scratch, k, results, TILES=tiles, SLOTS=_slots(k),
        READ=_GROUPS_A_WARP * warps, num_warps=warps, **PDL,
    )  # fmt: skip
