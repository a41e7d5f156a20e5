"""Quantize W and X for the FP8 GEMMs: subtract each column's mean, scale it, and transpose.

A mean that the rows share would use up FP8's few bits, so its term is added in float32 instead.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.config import FP8_DEPTH, FP8_ROW_GROUPS
from flce.kernels.elementwise import INFINITY, load_wide
from flce.kernels.fp8.formats import E4M3_LARGEST, TINY, as_byte
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.interpreter import INTERPRETED, await_predecessor
from flce.operands import Array
from flce.runtime.launch import PDL, Launch

_SIDE, _GROUPS = tl.constexpr(FP8_DEPTH), tl.constexpr(FP8_ROW_GROUPS)
_BLOCK_ROWS = tl.constexpr(FP8_DEPTH if INTERPRETED else 16)
_VECTOR = tl.constexpr(8)  # H and the rows' stride are multiples of it


class Centring(NamedTuple):
    """Each column's mean and scale. The matrix is centre + unit * its FP8 copy."""

    centre: Array  # (H,)
    unit: Array  # (H,)


@triton.jit
def _rows(
    matrix: tl.tensor, stride: tl.tensor, rows: tl.tensor, count: tl.tensor, hidden: tl.tensor
) -> tl.tuple:
    """Return this program's columns of some rows, and which of those exist."""
    columns = tl.program_id(0) * _SIDE + tl.arange(0, _SIDE)[None, :]
    present = rows[:, None] < count
    at = matrix + rows[:, None].to(tl.int64) * (stride // _VECTOR * _VECTOR) + columns
    return load_wide(at, present & (columns < hidden // _VECTOR * _VECTOR)), present


@triton.jit(do_not_specialize=CHUNK_BOUNDS)
def _column_ranges(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    matrix: tl.tensor,
    stride: tl.tensor,
    ranges: tl.tensor,
    hidden: tl.tensor,
    ALL: tl.constexpr,
) -> None:
    await_predecessor()
    count = size if ALL else live_rows(order, start, size)
    total = tl.zeros((_BLOCK_ROWS, _SIDE), tl.float32)
    minimum, maximum = total + INFINITY, total - INFINITY
    for top in range(tl.program_id(1) * _SIDE, count, _GROUPS * _SIDE):
        for first in tl.static_range(0, _SIDE, _BLOCK_ROWS):
            rows = tl.arange(0, _BLOCK_ROWS) + top + first
            tile, present = _rows(matrix, stride, rows, count, hidden)
            total += tile
            minimum = tl.minimum(minimum, tl.where(present, tile, INFINITY))
            maximum = tl.maximum(maximum, tl.where(present, tile, -INFINITY))
    columns = tl.program_id(0) * _SIDE + tl.arange(0, _SIDE)
    at, valid = ranges + tl.program_id(1) * 3 * hidden + columns, columns < hidden
    tl.store(at, tl.sum(total, 0), mask=valid)
    tl.store(at + hidden, tl.min(minimum, 0), mask=valid)
    tl.store(at + 2 * hidden, tl.max(maximum, 0), mask=valid)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "out_steps"])
def _narrow_columns(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    matrix: tl.tensor,
    stride: tl.tensor,
    ranges: tl.tensor,
    centring: Centring,
    out: tl.tensor,  # viewed as int32
    out_steps: tl.tensor,
    hidden: tl.tensor,
    ALL: tl.constexpr,
) -> None:
    await_predecessor()
    count = size if ALL else live_rows(order, start, size)
    columns = tl.program_id(0) * _SIDE + tl.arange(0, _SIDE)
    at = ranges + tl.arange(0, _GROUPS)[:, None] * 3 * hidden + columns[None, :]
    valid = (columns < hidden)[None, :]
    centre = tl.sum(load_wide(at, valid), 0) / tl.maximum(count, 1)
    below = centre - tl.min(load_wide(at + hidden, valid), 0)
    above = tl.max(load_wide(at + 2 * hidden, valid), 0) - centre
    unit = tl.maximum(tl.maximum(below, above), TINY) / E4M3_LARGEST
    if tl.program_id(1) == 0:
        tl.store(centring.centre + columns, centre, mask=columns < hidden)
        tl.store(centring.unit + columns, unit, mask=columns < hidden)
    quads, inverse_unit = tl.arange(0, _SIDE // 4), (1.0 / unit)[None, :]
    out += columns[None, :].to(tl.int64) * out_steps * (_SIDE // 4) + quads[:, None]
    for step in range(tl.program_id(1), tl.cdiv(count, _SIDE), _GROUPS):
        words = tl.zeros((_SIDE // 4, _SIDE), tl.int32)
        for byte in tl.static_range(4):
            tile, _ = _rows(matrix, stride, 4 * quads + byte + step * _SIDE, count, hidden)
            words |= as_byte((tile - centre[None, :]) * inverse_unit, tl.float8e4nv, byte)
        tl.store(out + step * (_SIDE // 4), words, mask=valid)


def narrow_columns(
    chunk: Chunk,
    matrix: Array,  # (rows, H), with aligned rows
    all_rows: bool,  # False takes only the chunk's counted rows
    ranges: Array,  # scratch: (groups, 3, H)
    centring: Centring,
    out: Array,  # (H, rows padded to FP8_DEPTH); the last row's block is padded with finite values
) -> tuple[Launch, Launch]:
    hidden, rows = matrix.shape[1], chunk._replace(size=len(matrix)) if all_rows else chunk
    grid, source = (ceil_div(hidden, FP8_DEPTH), FP8_ROW_GROUPS), (matrix, matrix.stride(0))
    options = dict(ALL=all_rows, num_warps=8, **PDL)
    return (
        Launch(_column_ranges, grid, *rows, *source, ranges, hidden, **options),
        Launch(
            _narrow_columns, grid, *rows, *source, ranges, centring, out.recast(torch.int32, ()),
            out.shape[1] // FP8_DEPTH, hidden, **options,
        ),
    )  # fmt: skip
