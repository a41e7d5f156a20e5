"""Copy a chunk's counted inputs into a dense buffer, and take their target logits."""

from typing import NamedTuple

import triton
import triton.language as tl

from flce.integers import round_up
from flce.kernels.config import GEMM
from flce.kernels.elementwise import load_wide, tempered, transform_logits
from flce.kernels.gemm.chunk import CHUNK_BOUNDS, Chunk, TokenOrder, live_rows
from flce.kernels.gemm.tiles import BLOCK_M
from flce.kernels.interpreter import INTERPRETED, await_predecessor, narrow, widen
from flce.operands import Array, Head, Transform
from flce.problem import ALIGNMENT
from flce.runtime.launch import PDL, Launch, strides_of

_BLOCK_ROWS = 64 if INTERPRETED else 2
_BLOCK_COLUMNS = 1024


class ChunkRows(NamedTuple):
    """Rows past the counted ones are zero up to the end of their tile, or all of them are."""

    inputs: Array  # (rows, H)
    labels: Array  # (rows,) int32: rows of the weight, or -1 for another shard's class
    target_logit: Array  # (rows,), transformed; 0 for another shard's class
    temperatures: Array | None  # (rows,), where each token has its own

    def transform(self, by_token: Transform) -> Transform:
        """Return the transform for a product, which knows its rows and not their tokens."""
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
    target: tl.tensor,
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
        labels = tl.load(target + tokens, mask=counted, other=0) - first_class
        held = counted & (labels >= 0) & (labels < classes)
        products = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for first in range(0, hidden, BLOCK_COLUMNS):
            columns = first + tl.arange(0, BLOCK_COLUMNS)[None, :]
            mask = counted[:, None] & (columns < hidden)
            inputs = tl.load(head.input + tokens[:, None] * input_stride + columns, mask, 0)
            inputs = narrow(widen(inputs), out.inputs.dtype.element_ty)  # autocast's cast
            at = head.weight + labels[:, None] * weight_stride + columns.to(tl.int64) * weight_step
            weights = load_wide(at, mask & held[:, None])
            tl.store(out.inputs + rows[:, None] * hidden + columns, inputs, mask=columns < hidden)
            products += widen(inputs) * weights
        product = tl.sum(products, 1)
        target_logit = transform_logits(product, labels, held, transform)
        target_logit = tempered(target_logit, transform, tokens, counted)
        if out.temperatures is not None:
            own = tl.load(transform.temperatures + tokens, mask=counted, other=1.0)
            tl.store(out.temperatures + rows, own)
        if transform.softcap is not None:  # it would turn an infinite input into a plausible loss
            target_logit += product * 0.0
        tl.store(out.target_logit + rows, tl.where(held, target_logit, 0.0))
        tl.store(out.labels + rows, tl.where(held, labels, -1))


def gather_rows(
    chunk: Chunk,
    head: Head,
    target: Array,
    first_class: int,  # the class of the weight's first row
    transform: Transform,
    out: ChunkRows,
    all_rows: bool,  # for products that cannot read the count
) -> Launch:
    classes, hidden = head.weight.shape
    vector = ALIGNMENT // head.input.itemsize
    return Launch(
        _gather_rows, (round_up(chunk.size, GEMM.block_m) // _BLOCK_ROWS,),
        *chunk, head, head.input.stride(0), *strides_of(head.weight), hidden, target, first_class,
        classes, transform, out, ALL_ROWS=all_rows, VECTOR=1 if hidden % vector else vector,
        BLOCK_ROWS=_BLOCK_ROWS, BLOCK_COLUMNS=_BLOCK_COLUMNS, num_warps=4, **PDL,
    )  # fmt: skip
