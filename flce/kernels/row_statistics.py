"""Forward of cross-entropy on logits in memory: one read of each counted row."""

import triton
import triton.language as tl
from torch import Tensor

from flce.integers import ceil_div
from flce.kernels.elementwise import (
    INFINITY,
    LOWEST,
    exp,
    load_wide,
    log1p,
    transform_stored_logits,
)
from flce.kernels.launch import WITH_ASSERTS, row_block
from flce.kernels.token_terms import check_labels, store_results, times_class_weight, token_loss
from flce.operands import Criterion, TokenResults, Transform

_BLOCK_ELEMENTS, _WARPS, _STAGES = 8192, 4, 2


@triton.jit(do_not_specialize=["first_token", "row_count"])
def _row_statistics(
    source: tl.tensor,
    row_stride: tl.tensor,
    first_token: tl.tensor,
    row_count: tl.tensor,
    vocab: tl.tensor,
    transform: Transform,
    criterion: Criterion,
    results: TokenResults,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tokens, present = first_token + rows, rows < row_count
    labels = tl.load(criterion.target + tokens, mask=present, other=criterion.ignore_index)
    counted = check_labels(labels, criterion, vocab)
    source += rows * row_stride
    target_logit = load_wide(source + labels, counted)
    target_logit = transform_stored_logits(target_logit, labels, counted, transform)

    peak = tl.full((ROWS,), LOWEST, tl.float32)
    rest = tl.zeros((ROWS,), tl.float32)  # leaves the target out, so 1 - p[target] keeps its digits
    logit_sum = tl.zeros((ROWS,), tl.float32)
    argmax = tl.zeros((ROWS,), tl.int32)
    for start in tl.range(0, vocab, COLUMNS, num_stages=STAGES):
        classes = start + tl.arange(0, COLUMNS)
        valid = (classes < vocab)[None, :]
        logits = load_wide(source[:, None] + classes[None, :], counted[:, None] & valid)
        logits = transform_stored_logits(logits, classes, classes < vocab, transform)
        if criterion.smoothing is not None:
            weighted = times_class_weight(tl.where(valid, logits, 0.0), classes, criterion, vocab)
            logit_sum += tl.sum(weighted, 1)
        logits = tl.where(valid, logits, -INFINITY)
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        if results.argmax is not None:
            first = tl.min(tl.where(logits == new_peak[:, None], classes[None, :], vocab - 1), 1)
            argmax = tl.where(new_peak > peak, first, argmax)
        terms = exp(logits - new_peak[:, None])
        terms = tl.where(classes[None, :] == labels.to(tl.int32)[:, None], 0.0, terms)
        rest = rest * exp(peak - new_peak) + tl.sum(terms, 1)
        peak = new_peak

    gap = peak - target_logit
    log_total = tl.where(gap == 0.0, log1p(rest), tl.log(rest + exp(-gap)))
    nll = gap + log_total
    loss = token_loss(tokens, labels, counted, peak + log_total, nll, logit_sum / vocab, criterion)
    store_results(results, tokens, present, counted, loss, peak, log_total, nll, argmax)


def row_statistics(
    logits: Tensor,  # (rows, V), unit stride along V
    first_token: int,
    transform: Transform,
    criterion: Criterion,
    results: TokenResults,
) -> None:
    """Fill `results` for the tokens that the rows of `logits` belong to."""
    row_count, vocab = logits.shape
    rows, columns = row_block(vocab, _BLOCK_ELEMENTS)
    _row_statistics[(ceil_div(row_count, rows),)](
        logits, logits.stride(0), first_token, row_count, vocab, transform, criterion, results,
        ROWS=rows, COLUMNS=columns, STAGES=_STAGES, num_warps=_WARPS, **WITH_ASSERTS,
    )  # fmt: skip
