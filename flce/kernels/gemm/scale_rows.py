"""Apply the row scales to all counted rows of X, for a wgrad over the saved E of all tokens."""

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import load_wide, store_narrow
from flce.kernels.gemm.chunk import TokenOrder
from flce.kernels.interpreter import INTERPRETED, narrow, widen
from flce.operands import Array
from flce.runtime.launch import Launch, token_stride

_BLOCK_ROWS = 64 if INTERPRETED else 8
_BLOCK_COLUMNS = 256


@triton.jit(do_not_specialize=["grad_output_stride", "in_backward"])
def _scale_rows(
    order: TokenOrder,
    source: tl.tensor,
    source_stride: tl.tensor,
    scales: tl.tensor,
    grad_output: tl.tensor,
    grad_output_stride: tl.tensor,
    in_backward: tl.tensor,
    out: tl.tensor,
    weights: tl.tensor,
    hidden: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    counted, valid = rows < tl.load(order.counts), columns < hidden
    tokens = tl.load(order.tokens + rows, mask=counted, other=0)
    at = grad_output + tokens * grad_output_stride
    weight = load_wide(scales + rows, counted) * tl.load(at, counted & (in_backward != 0), 1.0)
    at = source + tl.where(in_backward != 0, rows, tokens) * source_stride + columns
    inputs = widen(narrow(load_wide(at, counted & valid), out.dtype.element_ty))  # autocast's cast
    store_narrow(out + rows * hidden + columns, inputs * weight, valid)
    tl.store(weights + rows, weight, mask=tl.program_id(1) == 0)


def scale_rows(
    order: TokenOrder,
    source: Array,  # X; with a grad_output, the rows that forward gathered
    scales: Array,  # (rows,)
    grad_output: Array | None,  # a scalar, or one value a token
    out: Array,  # (rows, H), zero past the counted rows
    weights: Array,  # (rows,): gets each row's whole scale
) -> Launch:
    """Forward and backward share one compiled kernel, since which of them runs it depends on N."""
    rows, hidden = out.shape
    return Launch(
        _scale_rows, (rows // _BLOCK_ROWS, ceil_div(hidden, _BLOCK_COLUMNS)),
        order, source, source.stride(0), scales, scales if grad_output is None else grad_output,
        token_stride(grad_output), int(grad_output is not None), out, weights, hidden,
        BLOCK_ROWS=_BLOCK_ROWS, BLOCK_COLUMNS=_BLOCK_COLUMNS,
    )  # fmt: skip
