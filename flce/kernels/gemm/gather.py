"""Gather a chunk's counted rows of X into a dense buffer, and compute their target logits.

The GEMMs read that buffer by TMA, and the logits GEMM shifts each row by its target logit. Without
targets that logit is -inf, so that each tile is shifted by its own max.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.integers import round_up
from flce.kernels.config import GEMM
from flce.kernels.elementwise import INFINITY, load_wide, tempered, transform_logits
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.tiles import BLOCK_M
from flce.kernels.interpreter import INTERPRETED, await_predecessor, narrow, widen
from flce.operands import Array, Head, Transform
from flce.problem import ALIGNMENT
from flce.runtime.launch import PDL, Launch, strides_of

_BLOCK_ROWS = 64 if INTERPRETED else 2
_BLOCK_COLUMNS = 1024


class ChunkRows(NamedTuple):
    """Rows past the counted ones are zero to the end of their tile. `all_rows` zeroes them all."""

    inputs: Array  # (rows, H)
    labels: Array  # (rows,) int32: rows of the weight, or -1 for another shard's class
    target_logit: Array  # (rows,), transformed; 0 for another shard's class
    temperatures: Array | None  # (rows,), where each token has its own

    def transform(self, by_token: Transform) -> Transform:
        """Return the transform for a GEMM, which indexes temperatures by row, not by token."""
        return by_token._replace(temperatures=self.temperatures)


@triton.jit(do_not_specialize=[*CHUNK_BOUNDS, "input_stride", "first_class", "classes"])
def _gather_rows(
    order: TokenOrder,
    start: tl.tensor,
    size: tl.tensor,
    head: Head,
    input_stride: tl.tensor,
    weight_stride: tl.tensor,
    weight_step: tl.tensor,
    hidden: tl.tensor,
    target: "tl.tensor | None",
    first_class: tl.tensor,
    classes: tl.tensor,
    transform: Transform,
    out: ChunkRows,
    ALL_ROWS: tl.constexpr,
    VECTOR: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    await_predecessor()
    live = live_rows(order, start, size)
    # Told that rows are aligned, Triton sums in one order whatever the stride.
    input_stride = input_stride // VECTOR * VECTOR
    if ALL_ROWS or tl.program_id(0) * BLOCK_ROWS < tl.cdiv(live, BLOCK_M) * BLOCK_M:
        rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        counted = rows < live
        tokens = tl.load(order.tokens + start + rows, mask=counted, other=0)
        labels = tl.full(rows.shape, -1, tl.int64)
        if target is not None:
            labels = tl.load(target + tokens, mask=counted, other=0) - first_class
        in_shard = counted & (labels >= 0) & (labels < classes)
        acc = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for first in range(0, hidden, BLOCK_COLUMNS):
            columns = first + tl.arange(0, BLOCK_COLUMNS)[None, :]
            mask = counted[:, None] & (columns < hidden)
            inputs = tl.load(head.input + tokens[:, None] * input_stride + columns, mask, 0)
            inputs = narrow(widen(inputs), out.inputs.dtype.element_ty)  # autocast's cast
            at = head.weight + labels[:, None] * weight_stride + columns.to(tl.int64) * weight_step
            weights = load_wide(at, mask & in_shard[:, None])
            tl.store(out.inputs + rows[:, None] * hidden + columns, inputs, mask=columns < hidden)
            acc += widen(inputs) * weights
        raw_logit = tl.sum(acc, 1)
        target_logit = transform_logits(raw_logit, labels, in_shard, transform)
        target_logit = tempered(target_logit, transform, tokens, counted)
        if out.temperatures is not None:
            temperature = tl.load(transform.temperatures + tokens, mask=counted, other=1.0)
            tl.store(out.temperatures + rows, temperature)
        if transform.softcap is not None:  # make a NaN, or the softcap would hide an infinite input
            target_logit += raw_logit * 0.0
        elsewhere = 0.0 if target is not None else raw_logit - INFINITY  # NaN unless X is finite
        tl.store(out.target_logit + rows, tl.where(in_shard, target_logit, elsewhere))
        tl.store(out.labels + rows, tl.where(in_shard, labels, -1))


def gather_rows(
    chunk: Chunk,
    head: Head,
    target: Array | None,
    first_class: int,  # the class of the weight's first row
    transform: Transform,
    out: ChunkRows,
    all_rows: bool,  # for cuBLAS, whose GEMMs cannot read the count on the device
) -> Launch:
    classes, hidden = head.weight.shape
    vector = ALIGNMENT // head.input.itemsize
    return Launch(
        _gather_rows, (round_up(chunk.size, GEMM.block_m) // _BLOCK_ROWS,),
        *chunk, head, head.input.stride(0), *strides_of(head.weight), hidden, target, first_class,
        classes, transform, out, ALL_ROWS=all_rows, VECTOR=1 if hidden % vector else vector,
        BLOCK_ROWS=_BLOCK_ROWS, BLOCK_COLUMNS=_BLOCK_COLUMNS, num_warps=4, **PDL,
    )  # fmt: skip
