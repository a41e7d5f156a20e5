"""Product 3: dW (+)= (logit gradient)ᵀ @ X, over a chunk's counted rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.kernels.elementwise import load_wide
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.tiles import (
    COLUMNS,
    DEPTH,
    ROWS,
    hidden_tile_at,
    in_strips,
    stacked,
    write_transposed,
)
from flce.kernels.interpreter import await_predecessor, dot
from flce.kernels.launch import OVERLAPPED, Array, Launch, Tiled
from flce.plan.tiles import (
    GEMM_WARPS,
    GRADIENT_STAGES,
    TILE_COLUMNS,
    TILE_DEPTH,
    TILE_ROWS,
)


class SmoothingTerm(NamedTuple):
    """Label smoothing takes the outer product of these from dW."""

    weights: Array | None  # (V,); None is all ones
    input_sum: Array  # (H,)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "pitch", "classes"])
def _weight_product(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gradient: tl.tensor_descriptor,
    pitch: tl.tensor,
    inputs: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    smoothing: SmoothingTerm,  # None unless SMOOTHED
    classes: tl.tensor,
    hidden: tl.tensor,
    SMOOTHED: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    await_predecessor()
    steps = tl.cdiv(live_rows(order, start, size), DEPTH)
    hidden_tiles, class_tiles = tl.cdiv(hidden, ROWS), tl.cdiv(classes, COLUMNS)
    tiles, programs = hidden_tiles * class_tiles, tl.num_programs(0)
    if ADD:
        tiles = tl.where(steps > 0, tiles, 0)
    finished = tl.program_id(0) - programs
    for tile in tl.range(tl.program_id(0), tiles, programs, flatten=True):
        i, j = hidden_tile_at(tile, hidden_tiles, class_tiles)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            left = inputs.load([step * DEPTH, i * ROWS]).T
            total = dot(left, gradient.load([j * pitch + step * DEPTH, 0]), total)

        finished += programs
        i, j = hidden_tile_at(finished, hidden_tiles, class_tiles)
        if SMOOTHED:
            rows, columns = i * ROWS + tl.arange(0, ROWS), j * COLUMNS + tl.arange(0, COLUMNS)
            term = load_wide(smoothing.input_sum + rows, rows < hidden)[:, None]
            if smoothing.weights is not None:
                term *= load_wide(smoothing.weights + columns, columns < classes)[None, :]
            total -= term
        write_transposed(out, j * COLUMNS, i * ROWS, total, ADD)


def weight_product(
    chunk: Chunk,
    gradient: Array,  # laid out like E
    inputs: Array,  # (rows, H)
    out: Array,  # (classes, H)
    add: bool,
    smoothing: SmoothingTerm | None,
    sms: int,
) -> Launch:
    return Launch(
        _weight_product, (sms,),
        *chunk, *stacked(gradient, TILE_DEPTH, TILE_COLUMNS), Tiled(inputs, TILE_DEPTH, TILE_ROWS),
        in_strips(out), smoothing, *out.shape, SMOOTHED=smoothing is not None,
        ADD=add, num_warps=GEMM_WARPS, num_stages=GRADIENT_STAGES, **OVERLAPPED,
    )  # fmt: skip
