"""The tiling that all the fused products share."""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from flce.kernels.interpreter import add_block, dot, narrow

TILE_ROWS, TILE_COLUMNS, TILE_DEPTH = 128, 256, 64
ROWS = tl.constexpr(TILE_ROWS)
COLUMNS = tl.constexpr(TILE_COLUMNS)
DEPTH = tl.constexpr(TILE_DEPTH)
WARPS = 8
# The bytes of output that fit in shared memory beside three or four stages of operands.
_THREE_STAGE_STRIP, FOUR_STAGE_STRIP = 65536, 32768


def tiled(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return TensorDescriptor(matrix, list(matrix.shape), [matrix.stride(0), 1], [rows, columns])


def tiled_output(matrix: Tensor, strip_bytes: int = _THREE_STAGE_STRIP) -> TensorDescriptor:
    """A tile leaves through shared memory, in strips."""
    return tiled(matrix, TILE_ROWS, min(TILE_COLUMNS, strip_bytes // (TILE_ROWS * matrix.itemsize)))


@triton.jit
def tile_at(
    index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, GROUP: tl.constexpr
) -> tl.tuple:
    """Walk down bands of GROUP tile rows, so that tiles in flight share their operands in L2."""
    band_size = GROUP * column_tiles
    top = index // band_size * GROUP
    height = tl.minimum(row_tiles - top, GROUP)
    within = index % band_size
    return top + within % height, within // height


@triton.jit
def logit_tile(
    inputs: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    row: tl.tensor,
    first_class: tl.tensor,
    hidden: tl.tensor,
) -> tl.tensor:
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(hidden, DEPTH)):
        left = inputs.load([row, step * DEPTH])
        total = dot(left, weight.load([first_class, step * DEPTH]).T, total)
    return total


@triton.jit
def write_tile(
    out: tl.tensor_descriptor, row: tl.tensor, column: tl.tensor, tile: tl.tensor, ADD: tl.constexpr
) -> None:
    """Store or add a float32 tile. One program owns it, so adding is deterministic."""
    WIDTH: tl.constexpr = tile.shape[1]
    if out.block_shape[1] < WIDTH:
        left, right = tile.reshape(ROWS, 2, WIDTH // 2).permute(0, 2, 1).split()
        write_tile(out, row, column, left, ADD)
        write_tile(out, row, column + WIDTH // 2, right, ADD)
    elif ADD:
        add_block(out, row, column, narrow(tile, out.dtype))
    else:
        out.store([row, column], narrow(tile, out.dtype))
