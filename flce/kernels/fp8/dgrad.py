"""dgrad in FP8: a GEMM over the tail, then the large terms and W's column means in float32.

To bound the FP8 accumulator's error, K is split into short runs that are summed separately.
"""

import torch
import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.config import FP8_DEPTH, FP8_RUN_STEPS, GEMM
from flce.kernels.elementwise import load_wide
from flce.kernels.fp8.formats import E4M3_LARGEST, fp8_dot
from flce.kernels.fp8.large_terms import NO_CLASS, SLOTS, LargeTerms
from flce.kernels.fp8.operands import Centring
from flce.kernels.fp8.tail import SIDE, in_bytes, square_at
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.dgrad import SplitK, fastest_split, split_count
from flce.kernels.gemm.tiles import (
    BLOCK_M,
    BLOCK_N,
    hidden_tile_at,
    in_strips,
    tile_pitch,
    write_transposed,
)
from flce.kernels.interpreter import INTERPRETED, await_predecessor
from flce.operands import Array
from flce.runtime.launch import PDL, Launch, TmaDescriptor

# The runs add up in float16, which fits in the registers beside the accumulator. This scale keeps
# them in range: a row's tail sums to under 64 * 448, and is multiplied by numbers up to 448.
_INTO_FLOAT16 = tl.constexpr(2.0**-8)
_BLOCK_ROWS, _BLOCK_COLUMNS = (64, 256) if INTERPRETED else (1, 1024)
_BLOCK_TERMS = tl.constexpr(4)


@triton.jit
def _packed(tile: tl.tensor) -> tl.tensor:
    """Pack pairs of float16 into int32. As a loop-carried value, float16 would spill registers."""
    even, odd = tile.to(tl.uint16, bitcast=True).reshape(BLOCK_M, BLOCK_N // 2, 2).split()
    return even.to(tl.int32) | (odd.to(tl.int32) << 16)


@triton.jit
def _unpacked(words: tl.tensor) -> tl.tensor:
    pairs = tl.join(words.to(tl.uint16), (words >> 16).to(tl.uint16))
    return pairs.reshape(BLOCK_M, BLOCK_N).to(tl.float16, bitcast=True)


@triton.jit
def _run_steps(steps: tl.tensor, MOST: tl.constexpr) -> tl.tensor:
    """Return the cheapest length of equal runs that cover `steps`. Ending a run costs one step."""
    lengths = 1 + tl.arange(0, MOST)
    costs = tl.cdiv(steps, lengths) * (lengths + 1)
    return tl.max(tl.where(costs == tl.min(costs, 0), lengths, 1), 0)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "capacity", "classes"])
def _fp8_dgrad(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    tail: tl.tensor_descriptor,
    pitch: tl.tensor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    chosen_splits: tl.tensor,
    capacity: tl.tensor,
    classes: tl.tensor,
    hidden: tl.tensor,
    RUN_STEPS: tl.constexpr,
) -> None:
    await_predecessor()
    hidden_tiles = tl.cdiv(hidden, BLOCK_M)
    token_tiles = tl.cdiv(live_rows(order, start, size), BLOCK_N)
    splits = fastest_split(hidden_tiles, token_tiles, tl.cdiv(classes, SIDE), capacity)
    # This kernel is not persistent, since Triton flattens only an outermost loop.
    work = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tiles = hidden_tiles * token_tiles
    tl.store(chosen_splits, splits, mask=work == 0)
    if work >= tiles * splits:
        return
    steps = _run_steps(tl.cdiv(classes, SIDE * splits), RUN_STEPS)
    runs = tl.cdiv(classes, SIDE * splits * steps)  # the last ones read zeros past the end
    tl.assume(steps > 0)
    i, j = hidden_tile_at(work % tiles, hidden_tiles, token_tiles)
    total = tl.zeros((BLOCK_M, BLOCK_N // 2), tl.int32)
    for run in tl.range(work // tiles * runs, (work // tiles + 1) * runs, flatten=True):
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):
            k_block = run * steps + step
            row, byte = square_at(k_block, j * BLOCK_N, pitch)
            acc = fp8_dot(weight.load([i * BLOCK_M, k_block * SIDE]), tail.load([row, byte]).T, acc)
        total = _packed(_unpacked(total) + (acc * _INTO_FLOAT16).to(tl.float16))
    first_row = (work // tiles * token_tiles + j) * BLOCK_N
    write_transposed(out, first_row, i * BLOCK_M, _unpacked(total), False)


@triton.jit(do_not_specialize=CHUNK_BOUNDS)
def _add_large_input_terms(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    large: LargeTerms,
    weight: tl.tensor,
    weight_stride: tl.tensor,
    centring: Centring,
    split_k: SplitK,
    hidden: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    await_predecessor()
    live, first_row = live_rows(order, start, size), tl.program_id(0).to(tl.int64) * BLOCK_ROWS
    if first_row < live:
        rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
        columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
        valid = columns < hidden
        at, mask = split_k.partials + rows * hidden + columns, (rows < live) & valid
        total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for split in range(split_count(split_k.splits)):
            split_rows = (split * tl.cdiv(live, BLOCK_N) * BLOCK_N).to(tl.int64)
            total += load_wide(at + split_rows * hidden, mask)
        total *= load_wide(centring.unit + columns, valid) / (E4M3_LARGEST * _INTO_FLOAT16)
        total *= tl.load(large.limit + rows)
        total += tl.load(large.tail_sum + rows) * load_wide(centring.centre + columns, valid)
        listed = tl.load(large.classes + rows * SLOTS + tl.arange(0, SLOTS)[None, :]) != NO_CLASS
        for first in range(0, tl.max(tl.sum(listed.to(tl.int32), 1), 0), _BLOCK_TERMS):
            for offset in tl.static_range(_BLOCK_TERMS):
                slots = rows * SLOTS + first + offset
                classes = tl.load(large.classes + slots)
                row = weight + classes.to(tl.int64) * weight_stride + columns
                terms = load_wide(large.terms + slots, classes != NO_CLASS)
                total += terms * load_wide(row, (classes != NO_CLASS) & valid)
        tl.store(at, total, mask=mask)


def fp8_dgrad(
    chunk: Chunk,
    exps: Array,  # after `narrow_tail`
    large: LargeTerms,
    weight: Array,  # (classes, H)
    narrowed: Array,  # its FP8 copy
    centring: Centring,
    split_k: SplitK,  # the first split gets the whole result
    sms: int,
) -> tuple[Launch, Launch]:
    classes, hidden = weight.shape
    most_tiles = ceil_div(hidden, GEMM.block_m) * len(split_k.partials) // GEMM.block_n
    return (
        Launch(
            _fp8_dgrad, (sms, ceil_div(most_tiles, sms)),
            *chunk, in_bytes(exps, torch.float8_e4m3fn, GEMM.block_n), tile_pitch(exps),
            TmaDescriptor(narrowed, GEMM.block_m, FP8_DEPTH), in_strips(split_k.partials),
            split_k.splits, len(split_k.partials), classes, hidden, RUN_STEPS=FP8_RUN_STEPS,
            num_warps=GEMM.num_warps, num_stages=GEMM.num_stages, **PDL,
        ),
        Launch(
            _add_large_input_terms,
            (ceil_div(chunk.size, _BLOCK_ROWS), ceil_div(hidden, _BLOCK_COLUMNS)),
            *chunk, large, weight, weight.stride(0), centring, split_k, hidden,
            BLOCK_ROWS=_BLOCK_ROWS, BLOCK_COLUMNS=_BLOCK_COLUMNS, **PDL,
        ),
    )  # fmt: skip
