"""wgrad: (logit gradient)ᵀ @ X over a chunk's counted rows, stored in dW or added to it."""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.kernels.config import GEMM
from flce.kernels.elementwise import load_wide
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


class SmoothingTerm(NamedTuple):
    """Label smoothing subtracts the outer product of these from dW."""

    weights: Array | None  # (V,); None is all ones
    input_sum: Array  # (H,)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "classes"])
def _wgrad(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gradient: tl.tensor_descriptor,
    pitch: tl.tensor,
    inputs: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    smoothing: SmoothingTerm,  # None unless SMOOTHED
    factor: "tl.tensor | None",
    classes: tl.tensor,
    hidden: tl.tensor,
    SMOOTHED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    await_predecessor()
    steps = tl.cdiv(live_rows(order, start, size), BLOCK_K)
    hidden_tiles, class_tiles = tl.cdiv(hidden, BLOCK_M), tl.cdiv(classes, BLOCK_N)
    tiles, programs = hidden_tiles * class_tiles, tl.num_programs(0)
    if ADD:
        tiles = tl.where(steps > 0, tiles, 0)
    if factor is not None:
        factor = tl.load(factor)
    epilogue_tile = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), tiles, programs, flatten=True):
        i, j = hidden_tile_at(tile, hidden_tiles, class_tiles)
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for step in range(steps):
            left = inputs.load([step * BLOCK_K, i * BLOCK_M]).T
            acc = dot(left, gradient.load([j * pitch + step * BLOCK_K, 0]), acc)

        epilogue_tile += programs
        i, j = hidden_tile_at(epilogue_tile, hidden_tiles, class_tiles)
        if SMOOTHED:
            rows, columns = i * BLOCK_M + tl.arange(0, BLOCK_M), j * BLOCK_N + tl.arange(0, BLOCK_N)
            term = load_wide(smoothing.input_sum + rows, rows < hidden)[:, None]
            if smoothing.weights is not None:
                term *= load_wide(smoothing.weights + columns, columns < classes)[None, :]
            acc -= term
        if factor is not None:
            acc *= factor
        write_transposed(out, j * BLOCK_N, i * BLOCK_M, acc, ADD)


def wgrad(
    chunk: Chunk,
    gradient: Array,  # laid out like E
    inputs: Array,  # (rows, H)
    out: Array,  # (classes, H)
    add: bool,
    smoothing: SmoothingTerm | None,
    factor: Array | None,  # a scalar that multiplies the chunk's part
    sms: int,
) -> Launch:
    return Launch(
        _wgrad, (sms,),
        *chunk, *stacked(gradient, GEMM.block_k, GEMM.block_n),
        TmaDescriptor(inputs, GEMM.block_k, GEMM.block_m),
        in_strips(out), smoothing, factor, *out.shape, SMOOTHED=smoothing is not None,
        ADD=add, num_warps=GEMM.num_warps, num_stages=GEMM.num_stages, **PDL,
    )  # fmt: skip
