"""weights @ matrix in float32, without a float32 copy of the matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flce.integers import ceil_div, next_power_of_two
from flce.kernels.elementwise import load_wide
from flce.kernels.launch import FUSED_MULTIPLY_ADD

# Wide blocks read long runs of memory, and leave each thread its own columns.
_GROUP_ROWS, _BLOCK_ELEMENTS, _MOST_COLUMNS = 256, 16384, 2048


@triton.jit(do_not_specialize=["row_count"])
def _column_sums(
    matrix: tl.tensor,
    row_stride: tl.tensor,
    weights: "tl.tensor | None",
    weight_stride: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    GROUP_ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    group = tl.program_id(1).to(tl.int64)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, tl.minimum(GROUP_ROWS, row_count - group * GROUP_ROWS), BLOCK_ROWS):
        rows = group * GROUP_ROWS + first + tl.arange(0, BLOCK_ROWS)[:, None]
        weight = (rows < row_count).to(tl.float32)
        if weights is not None:
            weight = load_wide(weights + rows * weight_stride, rows < row_count)
        mask = (weight != 0.0) & (columns < width)[None, :]
        total += weight * load_wide(matrix + rows * row_stride + columns[None, :], mask)
    tl.store(out + group * width + columns, tl.sum(total, 0), mask=columns < width)


def column_sums(matrix: Tensor, weights: Tensor | None) -> Tensor:
    """Sum the weighted rows. A row of weight 0 is not read, so it may hold anything."""
    row_count, width = matrix.shape
    groups = matrix.new_empty((ceil_div(row_count, _GROUP_ROWS), width), dtype=torch.float32)
    columns = min(max(next_power_of_two(width), 256), _MOST_COLUMNS)
    _column_sums[(ceil_div(width, columns), groups.shape[0])](
        matrix, matrix.stride(0), weights, 1 if weights is None else weights.stride(0), groups,
        row_count, width, GROUP_ROWS=_GROUP_ROWS, BLOCK_ROWS=_BLOCK_ELEMENTS // columns,
        BLOCK_COLUMNS=columns, num_warps=8, **FUSED_MULTIPLY_ADD,
    )  # fmt: skip
    return groups.sum(0)
