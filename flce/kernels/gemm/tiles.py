"""What the GEMMs share: tile order, the layout of E, the logits mainloop and the epilogue store."""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.kernels.config import GEMM, STRIP_BYTES
from flce.kernels.interpreter import add_block, dot, narrow
from flce.operands import Array
from flce.runtime.launch import TmaDescriptor

BLOCK_M = tl.constexpr(GEMM.block_m)
BLOCK_N = tl.constexpr(GEMM.block_n)
BLOCK_K = tl.constexpr(GEMM.block_k)
_MAX_HIDDEN_GROUP_M = tl.constexpr(24)


def in_strips(matrix: Array) -> TmaDescriptor:
    """Describe an output of `write_transposed`, stored in subtiles that fit in shared memory."""
    return TmaDescriptor(matrix, STRIP_BYTES // (GEMM.block_m * matrix.itemsize), GEMM.block_m)


def stacked(exps: Array, rows: int, columns: int) -> tuple[TmaDescriptor, int]:
    """Describe E, which is (class tiles, rows, GEMM.block_n), as one tall matrix.

    Also return how many of its rows lie between one class tile and the next.
    """
    tiles, height, _ = exps.shape
    pitch = exps.stride(0) // exps.stride(1)
    tall = exps.recast(exps.dtype, ((tiles - 1) * pitch + height, GEMM.block_n), exps.strides[1:])
    return TmaDescriptor(tall, rows, columns), pitch


def stacked_strips(exps: Array) -> tuple[TmaDescriptor, int]:
    """Describe an E that `store_in_strips` writes, in subtiles that fit in shared memory."""
    return stacked(exps, GEMM.block_m, STRIP_BYTES // (GEMM.block_m * exps.itemsize))


def tile_pitch(exps: Array) -> int:
    return exps.stride(0) // GEMM.block_n


class Exps(NamedTuple):
    """E with any strides, for `exps_at`. Its `tile_pitch` depends on N, so is passed separately."""

    elements: Array  # (class tiles, rows, GEMM.block_n)
    row_step: int
    class_step: int

    @classmethod
    def of(cls, exps: Array) -> "Exps":
        return cls(exps, exps.stride(1), exps.stride(2))


@triton.jit
def exps_at(
    exps: tl.tuple, pitch: tl.tensor, tiles: tl.tensor, rows: tl.tensor, columns: tl.tensor
) -> tl.tensor:
    """Return pointers to elements of E. `exps` is any tuple with the fields of `Exps`."""
    start = tl.cast(tiles, tl.int64) * pitch * BLOCK_N + tl.cast(rows, tl.int64) * exps.row_step
    return exps.elements + start + columns * exps.class_step


@triton.jit
def tile_at(
    index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, group_m: tl.tensor
) -> tl.tuple:
    """Return a tile's coordinates in grouped order, so that tiles in flight share operands in L2.

    Neighbouring programs share the wider operand, which is quicker than sharing the other.
    """
    group_size = group_m * column_tiles
    top = index // group_size * group_m
    height = tl.minimum(row_tiles - top, group_m)
    within = index % group_size
    return top + within % height, within // height


@triton.jit
def hidden_tile_at(index: tl.tensor, hidden_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tuple:
    """Split H into few, even groups of tiles, since each group reads the logit gradient again."""
    groups = tl.cdiv(hidden_tiles, _MAX_HIDDEN_GROUP_M)
    return tile_at(index, hidden_tiles, column_tiles, tl.cdiv(hidden_tiles, groups))


@triton.jit
def logit_tile(
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    row: tl.tensor,
    first_class: tl.tensor,
    hidden: tl.tensor,
) -> tl.tensor:
    acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(tl.cdiv(hidden, BLOCK_K)):
        left = inputs.load([row, step * BLOCK_K])
        acc = dot(left, weight.load([first_class, step * BLOCK_K]).T, acc)
    return acc


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """Split a tile into its left and right columns. For an accumulator, this moves no data."""
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def store_in_strips(
    out: tl.tensor_descriptor, row: tl.tensor, column: tl.tensor, tile: tl.tensor
) -> None:
    WIDTH: tl.constexpr = tile.shape[1]
    if out.block_shape[1] < WIDTH:
        left, right = halves(tile)
        store_in_strips(out, row, column, left)
        store_in_strips(out, row, column + WIDTH // 2, right)
    elif tile.dtype == out.dtype:
        out.store([row, column], tile)
    else:
        out.store([row, column], narrow(tile, out.dtype))


@triton.jit
def write_transposed(
    out: tl.tensor_descriptor, row: tl.tensor, column: tl.tensor, tile: tl.tensor, ADD: tl.constexpr
) -> None:
    """Store or add a float32 tile's transpose. One program owns it, so adding is deterministic."""
    WIDTH: tl.constexpr = tile.shape[1]
    if out.block_shape[0] < WIDTH:
        left, right = halves(tile)
        write_transposed(out, row, column, left, ADD)
        write_transposed(out, row + WIDTH // 2, column, right, ADD)
    elif ADD:
        add_block(out, row, column, narrow(tile, out.dtype).T)
    else:
        out.store([row, column], narrow(tile, out.dtype).T)
