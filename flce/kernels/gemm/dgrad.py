"""dgrad: (logit gradient) @ W, as float32 partial sums that `finish_dgrad` adds up.

The output has few tiles and the sum over classes is long, so split-K fills the SMs.
The kernel chooses the number of splits itself, because only the device knows how many rows count.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.kernels.config import GEMM, MOST_SPLITS, STEPS_TO_WRITE_A_TILE
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.tiles import (
    BLOCK_K,
    BLOCK_M,
    BLOCK_N,
    hidden_tile_at,
    in_strips,
    stacked,
    write_transposed,
)
from flce.kernels.interpreter import await_predecessor, dot
from flce.operands import Array
from flce.runtime.launch import PDL, Launch, TmaDescriptor

_MOST_SPLITS = tl.constexpr(MOST_SPLITS)
_STEPS_TO_WRITE_A_TILE = tl.constexpr(STEPS_TO_WRITE_A_TILE)


class SplitK(NamedTuple):
    partials: Array  # (at least splits * rows, H) float32; each split starts on a whole tile
    splits: Array | None  # an int32 scalar; None is one split


@triton.jit
def split_count(splits: "tl.tensor | None") -> tl.tensor:
    return 1 if splits is None else tl.load(splits)


@triton.jit
def fastest_split(
    hidden_tiles: tl.tensor, token_tiles: tl.tensor, steps: tl.tensor, capacity: tl.tensor
) -> tl.tensor:
    """Return the cheapest number of splits whose partial sums fit in `capacity` rows."""
    splits = 1 + tl.arange(0, _MOST_SPLITS)
    waves = tl.cdiv(hidden_tiles * token_tiles * splits, tl.num_programs(0))
    costs = waves * (tl.cdiv(steps, splits) + _STEPS_TO_WRITE_A_TILE)
    costs = tl.where(splits * token_tiles * BLOCK_N <= capacity, costs, 2**31 - 1)
    return tl.min(tl.where(costs == tl.min(costs, 0), splits, _MOST_SPLITS), 0)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "capacity", "classes"])
def _dgrad(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gradient: tl.tensor_descriptor,
    pitch: tl.tensor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    chosen_splits: tl.tensor,
    capacity: tl.tensor,
    classes: tl.tensor,
    hidden: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    await_predecessor()
    hidden_tiles = tl.cdiv(hidden, BLOCK_M)
    token_tiles = tl.cdiv(live_rows(order, start, size), BLOCK_N)
    if ADD:
        splits = tl.load(chosen_splits)
    else:
        splits = fastest_split(hidden_tiles, token_tiles, tl.cdiv(classes, BLOCK_K), capacity)
        tl.store(chosen_splits, splits, mask=tl.program_id(0) == 0)
    steps = tl.cdiv(classes, BLOCK_K * splits)  # the last split reads zeros past the end
    tiles, programs = hidden_tiles * token_tiles, tl.num_programs(0)
    epilogue_work = tl.program_id(0) - programs
    for work in tl.range(tl.program_id(0), tiles * splits, programs, flatten=True):
        i, j = hidden_tile_at(work % tiles, hidden_tiles, token_tiles)
        first_step = work // tiles * steps
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):
            at = (first_step + step) * BLOCK_K
            left = weight.load([at, i * BLOCK_M]).T
            right = gradient.load([at // BLOCK_N * pitch + j * BLOCK_N, at % BLOCK_N]).T
            acc = dot(left, right, acc)

        epilogue_work += programs
        i, j = hidden_tile_at(epilogue_work % tiles, hidden_tiles, token_tiles)
        write_transposed(
            out, (epilogue_work // tiles * token_tiles + j) * BLOCK_N, i * BLOCK_M, acc, ADD
        )


def dgrad(
    chunk: Chunk,
    gradient: Array,  # laid out like E
    weight: Array,  # (classes, H)
    split_k: SplitK,
    add: bool,
    sms: int,
) -> Launch:
    return Launch(
        _dgrad, (sms,),
        *chunk, *stacked(gradient, GEMM.block_n, GEMM.block_k),
        TmaDescriptor(weight, GEMM.block_k, GEMM.block_m),
        in_strips(split_k.partials), split_k.splits, split_k.partials.shape[0], *weight.shape,
        ADD=add, num_warps=GEMM.num_warps, num_stages=GEMM.num_stages, **PDL,
    )  # fmt: skip
