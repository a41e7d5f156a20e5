"""The divergence of two matrices of log-probabilities: one read of each, one gradient write."""

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.config import row_block
from flce.kernels.divergence.terms import counted_tokens, divergence_terms
from flce.kernels.elementwise import load_wide, store_narrow
from flce.operands import Array, Mixture
from flce.runtime.launch import Launch, token_stride

_BLOCK_ELEMENTS, _WARPS = 2048, 8


@triton.jit(do_not_specialize=["first_token", "row_count", "grad_output_stride"])
def _divergence_rows(
    log_q: tl.tensor,
    q_stride: tl.tensor,
    log_p: tl.tensor,
    p_stride: tl.tensor,
    out: "tl.tensor | None",
    first_token: tl.tensor,
    row_count: tl.tensor,
    vocab: tl.tensor,
    mixture: Mixture,
    loss: tl.tensor,
    grad_output: "tl.tensor | None",
    grad_output_stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tokens, present = first_token + rows, rows < row_count
    counted = counted_tokens(tokens, present, mixture)
    if out is not None:
        scale = load_wide(grad_output + tokens * grad_output_stride, counted)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, vocab, COLUMNS):
        classes = start + tl.arange(0, COLUMNS)[None, :]
        # Masked elements load as 0 for both models, so their terms are 0.
        mask = counted[:, None] & (classes < vocab)
        student = load_wide(log_q + rows[:, None] * q_stride + classes, mask)
        teacher = load_wide(log_p + rows[:, None] * p_stride + classes, mask)
        terms, gradient = divergence_terms(student, teacher, mixture, False)
        total += terms
        if out is not None:
            inside = present[:, None] & (classes < vocab)
            store_narrow(out + rows[:, None] * vocab + classes, gradient * scale, inside)
    tl.store(loss + tokens, tl.sum(total, 1), mask=present)


def divergence_rows(
    log_q: Array,  # (rows, V), unit stride along V
    log_p: Array,  # likewise
    out: Array | None,  # dense: the gradient of log_q
    first_token: int,
    mixture: Mixture,
    loss: Array,  # (N,)
    grad_output: Array | None,  # a scalar or (N,); given with `out`
) -> Launch:
    row_count, vocab = log_q.shape
    rows, columns = row_block(vocab, _BLOCK_ELEMENTS)
    return Launch(
        _divergence_rows, (ceil_div(row_count, rows),),
        log_q, log_q.stride(0), log_p, log_p.stride(0), out, first_token, row_count, vocab,
        mixture, loss, grad_output, token_stride(grad_output),
        ROWS=rows, COLUMNS=columns, num_warps=_WARPS,
    )  # fmt: skip
