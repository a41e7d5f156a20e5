"""Draw each token's samples from the stored logits. `backends.sampled.portable` defines the draw.

A point finds its tile from the tiles' sums, so it reads only that tile's logits.
"""

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import INFINITY, LOG2_E, exp, load_wide, one_minus_exp
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.logits_gemm import TileStatistics, log_origin, tile_shift
from flce.kernels.gemm.tiles import BLOCK_N, Exps, exps_at, tile_pitch
from flce.kernels.interpreter import INTERPRETED, await_predecessor, widen
from flce.kernels.rows.token_terms import load_softmax
from flce.operands import Array, Criterion, TokenResults
from flce.runtime.launch import PDL, TOKENS, Launch

_SUMMED_TILES = tl.constexpr(4 if INTERPRETED else 256)
_TILE_ROWS, _TILE_POINTS = (64, 512) if INTERPRETED else (8, 128)  # of a program of `_find_tiles`
_POINTS = 2048 if INTERPRETED else 16  # of a program of `_find_classes`
_PACKED_SLOTS = 8192 if INTERPRETED else 512  # of a program


@triton.jit
def _spacing(total: tl.tensor, nll: tl.tensor, SAMPLES: tl.constexpr) -> tl.tensor:
    """A shard's `total` is only some of the probability, so it gets only some of the points."""
    return tl.maximum(one_minus_exp(-nll), total) * (1.0 / SAMPLES)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch"])
def _find_tiles(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gathered: ChunkRows,
    statistics: TileStatistics,
    stride: tl.tensor,
    tile_count: tl.tensor,
    softmax: tl.tensor,
    logs: Exps,
    pitch: tl.tensor,
    running: tl.tensor,
    samples: tl.tensor,
    offsets: tl.tensor,
    LIST_ROWS: tl.constexpr,
    SAMPLES: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
) -> None:
    """Leave in each point's slot its tile, and the share of that tile's sum that lies before it."""
    await_predecessor()
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    counted = rows < live_rows(order, start, size)
    tokens = tl.load(order.tokens + start + rows, mask=counted, other=0)
    shift, log_total, nll = load_softmax(softmax, tokens, counted)
    target_logit, total = load_wide(gathered.target_logit + rows, counted), tl.zeros_like(shift)
    running += rows[:, None] * tile_count
    for first in range(0, tile_count, _SUMMED_TILES):
        tiles = first + tl.arange(0, _SUMMED_TILES)[None, :]
        at = tiles.to(tl.int64) * stride + rows[:, None]
        mask = counted[:, None] & (tiles < tile_count)
        shifts = tile_shift(load_wide(statistics.peak + at, mask), target_logit[:, None])
        sums = load_wide(statistics.exp_sum + at, mask)
        sums = tl.where(sums == 0.0, 0.0, sums * exp(shifts - shift[:, None] - log_total[:, None]))
        tl.store(running + tiles, total[:, None] + tl.cumsum(sums, 1), mask)
        total += tl.sum(sums, 1)
    # The sums leave the target out, so no point must find it either.
    column = tl.load(gathered.labels + rows, mask=counted, other=-1)
    tl.store(
        exps_at(logs, pitch, column // BLOCK_N, rows, column % BLOCK_N), -INFINITY, column >= 0
    )
    tl.debug_barrier()  # other threads read the running sums next

    last = load_wide(running + tile_count - 1, counted[:, None])
    spacing, offset = _spacing(last, nll[:, None], SAMPLES), load_wide(offsets + tokens, counted)
    samples += tokens[:, None] * (LIST_ROWS * (1 + SAMPLES)) + 1
    for first_point in range(0, SAMPLES, BLOCK_POINTS):
        points = first_point + tl.arange(0, BLOCK_POINTS)[None, :]
        position = (points + offset[:, None]) * spacing
        valid, tile = counted[:, None] & (position < last), tl.zeros(position.shape, tl.int32)
        for level in tl.static_range(LEVELS - 1, -1, -1):
            probe = tile + (1 << level)
            passed = tl.load(running + probe - 1, valid & (probe < tile_count), INFINITY)
            tile = tl.where(passed <= position, probe, tile)
        before = load_wide(running + tile - 1, valid & (tile > 0))
        share = (position - before) / (load_wide(running + tile, valid) - before)
        tl.store(samples + points, tl.where(valid, tile, -1).to(tl.float32), counted[:, None])
        tl.store(samples + (1 + SAMPLES) + points, share, counted[:, None])


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch"])
def _find_classes(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gathered: ChunkRows,
    statistics: TileStatistics,
    stride: tl.tensor,
    tile_count: tl.tensor,
    softmax: tl.tensor,
    logs: Exps,
    pitch: tl.tensor,
    running: tl.tensor,
    samples: tl.tensor,
    LIST_ROWS: tl.constexpr,
    SAMPLES: tl.constexpr,
    BLOCK_POINTS: tl.constexpr,
) -> None:
    await_predecessor()
    first, points = tl.program_id(0).to(tl.int64) * BLOCK_POINTS, tl.arange(0, BLOCK_POINTS)
    # Only the interpreter's blocks span rows. Elsewhere, a row's own numbers are scalars.
    rows = (first + points if BLOCK_POINTS > SAMPLES else first) // SAMPLES
    counted = rows < live_rows(order, start, size)
    tokens = tl.load(order.tokens + start + rows, mask=counted, other=0)
    samples += tokens * (LIST_ROWS * (1 + SAMPLES)) + 1 + (first + points) % SAMPLES
    tile = tl.load(samples, counted, -1.0).to(tl.int32)
    valid, elements = tile >= 0, exps_at(logs, pitch, tile, rows, 0)
    log2 = tl.load(elements[:, None] + tl.arange(0, BLOCK_N)[None, :], valid[:, None], 0.0)
    within = tl.cumsum(tl.exp2(widen(log2)), 1)
    tile_sum = tl.max(within, 1)
    passed = within <= (load_wide(samples + (1 + SAMPLES), valid) * tile_sum)[:, None]
    column = tl.minimum(tl.sum(passed.to(tl.int32), 1), BLOCK_N - 1)

    running += rows * tile_count
    of_tile = load_wide(running + tile, valid) - load_wide(running + tile - 1, tile > 0)
    own = load_wide(elements + column, valid)
    probability = of_tile * (tl.exp2(own) / tile_sum)
    valid &= probability > 0.0  # rounding can land a point on a masked class
    shift, log_total, nll = load_softmax(softmax, tokens, counted)
    spacing = _spacing(load_wide(running + tile_count - 1, counted), nll, SAMPLES)
    tl.debug_barrier()  # other threads may still have to read these slots
    tl.store(samples, tl.where(valid, tile * BLOCK_N + column, -1).to(tl.float32), counted)
    tl.store(samples + (1 + SAMPLES), tl.maximum(probability, spacing), counted)
    if LIST_ROWS > 2:
        at = tile.to(tl.int64) * stride + rows
        peak = load_wide(statistics.peak + at, valid)
        own_shift = tile_shift(peak, load_wide(gathered.target_logit + rows, counted))
        origin = log_origin(peak - own_shift, load_wide(statistics.exp_sum + at, valid))
        logprob = own * (1.0 / LOG2_E) + origin + (own_shift - shift) - log_total
        tl.store(samples + 2 * (1 + SAMPLES), logprob, counted)


def draw(
    chunk: Chunk,
    gathered: ChunkRows,
    statistics: TileStatistics,  # of this rank's tiles
    softmax: Array,
    logs: Array,  # from `tile_logs`, laid out like E
    running: Array,  # scratch: (rows, class tiles)
    offsets: Array,
    samples: Array,
) -> tuple[Launch, Launch]:
    """Fill one slot for each point. `pack_samples` finishes the lists."""
    tiles, count = len(logs), samples.shape[2] - 1
    arguments = (
        *chunk, gathered, statistics, statistics.peak.stride(0), tiles, softmax, Exps.of(logs),
        tile_pitch(logs), running, samples,
    )  # fmt: skip
    constants = {"LIST_ROWS": samples.shape[1], "SAMPLES": count, **PDL}
    find_tiles = Launch(
        _find_tiles, (ceil_div(chunk.size, _TILE_ROWS),), *arguments, offsets, **constants,
        LEVELS=(tiles - 1).bit_length(), BLOCK_ROWS=_TILE_ROWS,
        BLOCK_POINTS=min(count, _TILE_POINTS),
    )  # fmt: skip
    return find_tiles, Launch(
        _find_classes, (ceil_div(chunk.size * count, _POINTS),), *arguments, **constants,
        BLOCK_POINTS=_POINTS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["token_count", "first_class", "classes"])
def _pack_samples(
    samples: tl.tensor,
    token_count: tl.tensor,
    results: TokenResults,
    criterion: Criterion,
    first_class: tl.tensor,
    classes: tl.tensor,
    LIST_ROWS: tl.constexpr,
    SAMPLES: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    await_predecessor()
    SLOTS: tl.constexpr = 1 + SAMPLES
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    present, points = tokens < token_count, tl.arange(0, SAMPLES)[None, :]
    labels = tl.load(criterion.target + tokens, present, criterion.ignore_index)
    counted = labels != criterion.ignore_index
    samples += tokens * (LIST_ROWS * SLOTS)
    slots = samples[:, None] + 1
    drawn = tl.load(slots + points, counted[:, None], -1.0)
    is_new = (drawn >= 0.0) & (
        drawn != tl.load(slots + points - 1, counted[:, None] & (points > 0), -1.0)
    )
    probabilities = load_wide(slots + SLOTS + points, is_new)
    if LIST_ROWS > 2:
        logprobs = load_wide(slots + 2 * SLOTS + points, is_new)
    new_so_far = tl.cumsum(is_new.to(tl.int32), 1)
    slots += tl.where(is_new, new_so_far - 1, SAMPLES - 1 - (points - new_so_far))
    tl.debug_barrier()  # other threads overwrite the slots just read
    tl.store(slots, tl.where(is_new, drawn, -1.0), present[:, None])
    tl.store(slots + SLOTS, probabilities, present[:, None])

    nll, row = load_softmax(results.softmax, tokens, counted)[2], labels - first_class
    has_target = counted & (row >= 0) & (row < classes)
    tl.store(samples, tl.where(has_target, row, -1).to(tl.float32), present)
    missing = tl.where(has_target, one_minus_exp(-nll), 0.0) - tl.sum(probabilities, 1)
    tl.store(samples + SLOTS, missing, present)
    if LIST_ROWS > 2:
        tl.store(slots + 2 * SLOTS, logprobs, present[:, None])
        if results.entropy is not None:
            nll = load_wide(results.entropy + tokens, counted)
        tl.store(samples + 2 * SLOTS, -nll, present)


def pack_samples(
    samples: Array, results: TokenResults, criterion: Criterion, classes: range
) -> Launch:
    """Drop repeats, move each list's used slots to its front, and fill slot 0."""
    tokens, list_rows, slots = samples.shape
    block = ceil_div(_PACKED_SLOTS, slots - 1)
    return Launch(
        _pack_samples, (ceil_div(tokens, block),), samples, TOKENS, results, criterion,
        classes.start, len(classes), LIST_ROWS=list_rows, SAMPLES=slots - 1, BLOCK_TOKENS=block,
        **PDL,
    )  # fmt: skip
