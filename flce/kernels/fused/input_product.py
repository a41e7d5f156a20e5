"""Product 2: (logit gradient) @ W, into float32 pieces that `finish_inputs` adds up.

The output has few tiles and the sum over classes is long, so that sum is split to fill the chip.
The kernel picks the split itself, because only the device knows how many rows count.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from flce.integers import ceil_div, round_up
from flce.kernels.fused.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.fused.tiles import (
    COLUMNS,
    DEPTH,
    ROWS,
    TILE_COLUMNS,
    TILE_DEPTH,
    TILE_ROWS,
    WARPS,
    hidden_tile_at,
    in_strips,
    tiled,
    write_transposed,
)
from flce.kernels.interpreter import dot
from flce.kernels.launch import FUSED_MULTIPLY_ADD, processor_count

_MOST_SPLITS = tl.constexpr(64)
_STEPS_TO_WRITE_A_TILE = tl.constexpr(8)


class InputPieces(NamedTuple):
    sums: Tensor  # (at least splits * rows, H) float32; each piece starts on a whole tile
    splits: Tensor  # an int32 scalar


@functools.lru_cache(maxsize=256)
def piece_rows(rows: int, hidden: int, classes: int, processors: int) -> int:
    """Return the fewest rows of `InputPieces.sums` with which a full chunk runs near its best."""
    rows = round_up(rows, TILE_COLUMNS)
    tiles = ceil_div(hidden, TILE_ROWS) * rows // TILE_COLUMNS
    steps = ceil_div(classes, TILE_DEPTH)
    costs = [
        ceil_div(tiles * splits, processors)
        * (ceil_div(steps, splits) + _STEPS_TO_WRITE_A_TILE.value)
        for splits in range(1, _MOST_SPLITS.value + 1)
    ]
    good_enough = 1.04 * min(costs)
    return rows * next(splits for splits, cost in enumerate(costs, 1) if cost <= good_enough)


@triton.jit
def _fastest_split(
    hidden_tiles: tl.tensor, token_tiles: tl.tensor, steps: tl.tensor, capacity: tl.tensor
) -> tl.tensor:
    splits = 1 + tl.arange(0, _MOST_SPLITS)
    waves = tl.cdiv(hidden_tiles * token_tiles * splits, tl.num_programs(0))
    costs = waves * (tl.cdiv(steps, splits) + _STEPS_TO_WRITE_A_TILE)
    costs = tl.where(splits * token_tiles * COLUMNS <= capacity, costs, 2**31 - 1)
    return tl.min(tl.where(costs == tl.min(costs, 0), splits, _MOST_SPLITS), 0)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "capacity", "classes"])
def _input_product(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    gradient: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    chosen_splits: tl.tensor,
    capacity: tl.tensor,
    classes: tl.tensor,
    hidden: tl.tensor,
    ADD: tl.constexpr,
) -> None:
    hidden_tiles = tl.cdiv(hidden, ROWS)
    token_tiles = tl.cdiv(live_rows(order, start, size), COLUMNS)
    if ADD:
        splits = tl.load(chosen_splits)
    else:
        splits = _fastest_split(hidden_tiles, token_tiles, tl.cdiv(classes, DEPTH), capacity)
        tl.store(chosen_splits, splits, mask=tl.program_id(0) == 0)
    steps = tl.cdiv(classes, DEPTH * splits)  # the last piece reads zeros past the end
    tiles, programs = hidden_tiles * token_tiles, tl.num_programs(0)
    finished = tl.program_id(0) - programs
    for work in tl.range(tl.program_id(0), tiles * splits, programs, flatten=True):
        i, j = hidden_tile_at(work % tiles, hidden_tiles, token_tiles)
        first_step = work // tiles * steps
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            at = (first_step + step) * DEPTH
            total = dot(weight.load([at, i * ROWS]).T, gradient.load([j * COLUMNS, at]).T, total)

        finished += programs
        i, j = hidden_tile_at(finished % tiles, hidden_tiles, token_tiles)
        write_transposed(out, (finished // tiles * token_tiles + j) * COLUMNS, i * ROWS, total, ADD)


def input_product(
    chunk: Chunk,
    gradient: Tensor,  # (rows, classes)
    weight: Tensor,  # (classes, H)
    pieces: InputPieces,
    add: bool,
) -> None:
    _input_product[(processor_count(weight.device),)](
        *chunk, tiled(gradient, TILE_COLUMNS, TILE_DEPTH), tiled(weight, TILE_DEPTH, TILE_ROWS),
        in_strips(pieces.sums), pieces.splits, pieces.sums.shape[0], *weight.shape,
        ADD=add, num_warps=WARPS, num_stages=4, **FUSED_MULTIPLY_ADD,
    )  # fmt: skip
