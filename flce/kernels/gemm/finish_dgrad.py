"""Reduce dgrad's split-K partial sums into dX, and apply the logit gradient's row scales.

The scales go on the rows of dX, and on X before wgrad, because those are much smaller than E.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.integers import ceil_div, next_power_of_two
from flce.kernels.elementwise import INFINITY, load_wide, store_narrow
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows, present_rows
from flce.kernels.gemm.dgrad import SplitK, split_count
from flce.kernels.gemm.tiles import BLOCK_N
from flce.kernels.interpreter import INTERPRETED, await_predecessor
from flce.operands import SAMPLED_ROWS, Array
from flce.runtime.launch import PDL, Launch, strides_of

_BLOCK_ROWS = 64 if INTERPRETED else 8
_BLOCK_COLUMNS = 256
_TYPICAL_COLUMNS = 256 if INTERPRETED else 32
_RESIDUAL_TILES = tl.constexpr(32)


class Rounding(NamedTuple):
    """Each row's rounding residual in the logit gradient, and what adds it back to dX.

    A row of that gradient sums to about 0, so a mean that W's rows share cancels from dX. Rounding
    disturbs the sum, and would let that mean in.
    """

    amounts: Array  # (tiles, rows): the residuals, still to be summed over the tiles
    labels: Array  # (rows,) int32: the residual multiplies the target's row of W
    weight: Array  # (classes, H)


class RowScales(NamedTuple):
    """dX = row_scale * (sum of partials + rounding) - uniform * weight_sum."""

    row_scale: Array  # (rows,)
    uniform: Array | None  # (rows,)
    weight_sum: Array | None  # (H,), under label smoothing
    inputs: Array | None  # (rows, H), scaled in place


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "classes"])
def _finish_dgrad(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    split_k: SplitK,  # None when `out` is None
    rounding: Rounding,  # likewise
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    classes: tl.tensor,
    residual_stride: tl.tensor,
    residual_tiles: tl.tensor,
    out: "tl.tensor | None",
    scales: RowScales,  # None unless SCALED
    hidden: tl.tensor,
    SCALED: tl.constexpr,
    ZEROES_IGNORED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    await_predecessor()
    column_blocks = tl.cdiv(hidden, BLOCK_COLUMNS)
    first_row = (tl.program_id(0) // column_blocks).to(tl.int64) * BLOCK_ROWS
    rows = first_row + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = (
        tl.program_id(0) % column_blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    )
    live = live_rows(order, start, size)
    counted, valid = rows < live, columns < hidden
    if SCALED:
        row_scale = load_wide(scales.row_scale + rows, counted)
        if scales.inputs is not None:
            inputs = scales.inputs + rows * hidden + columns
            store_narrow(inputs, load_wide(inputs, counted & valid) * row_scale, counted & valid)
    if out is not None:
        total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for split in range(split_count(split_k.splits)):
            split_rows = split * tl.cdiv(live, BLOCK_N) * BLOCK_N + rows
            total += load_wide(split_k.partials + split_rows * hidden + columns, counted & valid)
        labels = tl.load(rounding.labels + rows, mask=counted, other=0)
        # For a target in another shard, any row of W will do, since all share the mean.
        labels = tl.where(labels < 0, rows % classes, labels)
        at = (
            rounding.weight
            + labels.to(tl.int64) * weight_stride
            + columns.to(tl.int64) * weight_step
        )
        residual = tl.zeros((BLOCK_ROWS, 1), tl.float32)
        for first in range(0, residual_tiles, _RESIDUAL_TILES):
            tiles = first + tl.arange(0, _RESIDUAL_TILES)[None, :]
            residuals = rounding.amounts + tiles * residual_stride + rows
            residual += tl.sum(load_wide(residuals, counted & (tiles < residual_tiles)), 1)[:, None]
        total += residual * load_wide(at, counted & valid)
        if SCALED:
            total *= row_scale
            if scales.weight_sum is not None:
                weight_sum = load_wide(scales.weight_sum + columns, valid)
                total -= load_wide(scales.uniform + rows, counted) * weight_sum
        written = rows < present_rows(order, start, size) if ZEROES_IGNORED else counted
        tokens = tl.load(order.tokens + start + rows, mask=written, other=0)
        total = tl.where(counted, total, 0.0)
        store_narrow(out + tokens * hidden + columns, total, written & valid)


def finish_dgrad(
    chunk: Chunk,
    hidden: int,
    split_k: SplitK | None,
    rounding: Rounding | None,
    out: Array | None,  # dX
    scales: RowScales | None,
    zeroes_ignored: bool,  # whether to zero the ignored tokens' rows of dX, or leave them alone
) -> Launch:
    layout = (0, 0, 0, 0, 0)
    if rounding is not None:
        residuals, _, weight = rounding
        layout = (*strides_of(weight), len(weight), residuals.stride(0), len(residuals))
    return Launch(
        _finish_dgrad, (ceil_div(chunk.size, _BLOCK_ROWS) * ceil_div(hidden, _BLOCK_COLUMNS),),
        *chunk, split_k, rounding, *layout, out, scales, hidden,
        SCALED=scales is not None, ZEROES_IGNORED=zeroes_ignored, BLOCK_ROWS=_BLOCK_ROWS,
        BLOCK_COLUMNS=_BLOCK_COLUMNS, **PDL,
    )  # fmt: skip


@triton.jit
def _typical_row(
    weight: tl.tensor,
    row_stride: tl.tensor,
    column_step: tl.tensor,
    count: tl.tensor,
    hidden: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    await_predecessor()
    rows = tl.arange(0, ROWS).to(tl.int64)[:, None]
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    at, sampled = weight + rows * row_stride + columns[None, :] * column_step, rows < count
    values = tl.where(sampled, load_wide(at, sampled & (columns < hidden)[None, :]), INFINITY)
    below = tl.sum((values[None, :, :] < values[:, None, :]).to(tl.int32), 1)
    median = tl.max(tl.where(below <= count // 2, values, -INFINITY), 0)
    tl.store(out + columns, median, mask=columns < hidden)


def typical_row(weight: Array, out: Array) -> Launch:
    """Write the row of W for a `Rounding` without targets. See `SAMPLED_ROWS`."""
    (classes, hidden), (row_stride, column_step) = weight.shape, strides_of(weight)
    step = ceil_div(classes, SAMPLED_ROWS)
    return Launch(
        _typical_row, (ceil_div(hidden, _TYPICAL_COLUMNS),),
        weight, step * row_stride, column_step, ceil_div(classes, step), hidden, out,
        ROWS=next_power_of_two(SAMPLED_ROWS), COLUMNS=_TYPICAL_COLUMNS, **PDL,
    )  # fmt: skip
