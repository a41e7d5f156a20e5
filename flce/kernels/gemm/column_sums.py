"""weights @ matrix in float32, without a float32 copy of the matrix.

The bias gradient and label smoothing need it. One kernel sums groups of rows, and a second adds up
the groups.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.integers import ceil_div, next_power_of_two
from flce.kernels.config import SUMMED_ROWS
from flce.kernels.elementwise import load_wide
from flce.operands import Array
from flce.runtime.launch import Launch

# Wide blocks read long contiguous ranges, and give each thread its own columns.
_BLOCK_ELEMENTS, _MOST_COLUMNS = 16384, 2048
_GROUP_ROWS = tl.constexpr(SUMMED_ROWS)
_JOINED_GROUPS, _JOINED_COLUMNS = tl.constexpr(32), tl.constexpr(128)


class UniformTerm(NamedTuple):
    """Label smoothing subtracts sum(uniform) * weights from the gradient of the bias."""

    uniform: Array | None = None  # one for each summed row
    weights: Array | None = None  # None is all ones


@triton.jit(do_not_specialize=["row_count"])
def _column_sums(
    matrix: tl.tensor,
    row_stride: tl.tensor,
    column_step: tl.tensor,
    block_stride: tl.tensor,
    weights: "tl.tensor | None",
    out: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    matrix += tl.program_id(0).to(tl.int64) * block_stride
    matrix += tl.arange(0, BLOCK_COLUMNS)[None, :] * column_step
    group = tl.program_id(1).to(tl.int64)
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, tl.minimum(_GROUP_ROWS, row_count - group * _GROUP_ROWS), BLOCK_ROWS):
        rows = group * _GROUP_ROWS + first + tl.arange(0, BLOCK_ROWS)[:, None]
        weight = (rows < row_count).to(tl.float32)
        if weights is not None:
            weight = load_wide(weights + rows, rows < row_count)
        mask = (weight != 0.0) & (columns < width)[None, :]
        total += weight * load_wide(matrix + rows * row_stride, mask)
    tl.store(out + group * width + columns, tl.sum(total, 0), mask=columns < width)


@triton.jit(do_not_specialize=["row_count", "add"])
def _join_groups(
    groups: tl.tensor,
    out: tl.tensor,
    term: UniformTerm,
    row_count: tl.tensor,
    width: tl.tensor,
    add: tl.tensor,
) -> None:
    columns = tl.program_id(0) * _JOINED_COLUMNS + tl.arange(0, _JOINED_COLUMNS)
    valid, group_count = columns < width, tl.cdiv(row_count, _GROUP_ROWS)
    total = load_wide(out + columns, valid & (add != 0))
    for first in range(0, group_count, _JOINED_GROUPS):
        rows = first + tl.arange(0, _JOINED_GROUPS)[:, None].to(tl.int64)
        mask = (rows < group_count) & valid[None, :]
        total += tl.sum(load_wide(groups + rows * width + columns[None, :], mask), 0)
    if term.uniform is not None:
        uniform = tl.zeros((1024,), tl.float32)
        for first in range(0, row_count, 1024):
            tokens = first + tl.arange(0, 1024)
            uniform += load_wide(term.uniform + tokens, tokens < row_count)
        if term.weights is not None:
            total -= tl.sum(uniform, 0) * load_wide(term.weights + columns, valid)
        else:
            total -= tl.sum(uniform, 0)
    tl.store(out + columns, total, mask=valid)


def column_sums(
    matrix: Array,  # (rows, columns), or laid out like E
    weights: Array | None,
    groups: Array,  # scratch: `width` floats for each group of rows
    out: Array,
    add: bool = False,
    term: UniformTerm = UniformTerm(),  # noqa: B008  (immutable)
) -> tuple[Launch, Launch]:
    """Sum the weighted rows. A row of weight 0 is not read, so it may hold anything."""
    row_count, width = matrix.shape[-2], len(out)
    group_count = ceil_div(row_count, SUMMED_ROWS)
    columns = min(max(next_power_of_two(width), 256), _MOST_COLUMNS)
    block_stride = columns
    if matrix.ndim == 3:
        columns, block_stride = matrix.shape[2], matrix.stride(0)
    by_group = Launch(
        _column_sums, (ceil_div(width, columns), group_count), matrix, matrix.stride(-2),
        matrix.stride(-1), block_stride, weights, groups, row_count, width,
        BLOCK_ROWS=_BLOCK_ELEMENTS // columns, BLOCK_COLUMNS=columns, num_warps=8,
    )  # fmt: skip
    grid = (ceil_div(width, _JOINED_COLUMNS.value),)
    return by_group, Launch(_join_groups, grid, groups, out, term, row_count, width, int(add))
