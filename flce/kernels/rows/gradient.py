"""Cross-entropy backward over materialized logits: one read and one write, in place if asked."""

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.config import row_block
from flce.kernels.elementwise import load_wide, store_narrow, tempered, transform_logits
from flce.kernels.rows.token_terms import gradient_factors, logit_gradient
from flce.operands import Array, Criterion, Transform
from flce.runtime.launch import Launch, token_stride

_BLOCK_ELEMENTS, _WARPS = 2048, 4


@triton.jit(do_not_specialize=["first_token", "row_count", "grad_output_stride"])
def _row_gradient(
    source: tl.tensor,
    source_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    first_token: tl.tensor,
    row_count: tl.tensor,
    first_class: tl.tensor,
    width: tl.tensor,
    vocab: tl.tensor,
    softmax: tl.tensor,
    grad_output: tl.tensor,
    grad_output_stride: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    column_blocks = tl.cdiv(width, COLUMNS)
    rows = (tl.program_id(0) // column_blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    columns = tl.program_id(0) % column_blocks * COLUMNS + tl.arange(0, COLUMNS)
    tokens, classes = first_token + rows, first_class + columns
    present, valid = rows < row_count, (columns < width)[None, :]
    inside = present[:, None] & valid
    logits = load_wide(source + rows[:, None] * source_stride + columns[None, :], inside)
    logits = transform_logits(logits, classes, columns < width, transform)
    logits = tempered(logits, transform, tokens, present)

    labels = tl.load(criterion.target + tokens, mask=present, other=criterion.ignore_index)
    counted = labels != criterion.ignore_index
    grad_output += tokens * grad_output_stride
    factors = gradient_factors(
        softmax, grad_output, tokens, labels, present, counted, vocab, criterion, transform
    )
    gradient = logit_gradient(
        logits, tokens, present, classes, labels.to(tl.int32), factors, criterion, transform, vocab
    )
    gradient = tl.where(counted[:, None], gradient, 0.0)
    store_narrow(out + rows[:, None] * out_stride + columns[None, :], gradient, inside)


def row_gradient(
    logits: Array,  # (rows, width), unit stride along the classes
    out: Array,  # likewise; may be `logits`
    corner: tuple[int, int],  # the token and the class of logits[0, 0]
    vocab: int,
    softmax: Array,
    grad_output: Array,
    transform: Transform,
    criterion: Criterion,
) -> Launch:
    """Write the gradient of a block of logits."""
    (row_count, width), (first_token, first_class) = logits.shape, corner
    rows, columns = row_block(vocab, _BLOCK_ELEMENTS)
    return Launch(
        _row_gradient, (ceil_div(row_count, rows) * ceil_div(width, columns),),
        logits, logits.stride(0), out, out.stride(0), first_token, row_count, first_class, width,
        vocab, softmax, grad_output, token_stride(grad_output), transform, criterion,
        ROWS=rows, COLUMNS=columns, num_warps=_WARPS,
    )  # fmt: skip
