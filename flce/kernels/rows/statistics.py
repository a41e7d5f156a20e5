"""Forward of cross-entropy on logits in memory: one read of each counted row.

A row is shared among lanes, one thread each. A lane keeps its own running peak and sums, so
threads meet only after the last read.
"""

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.config import lane_block
from flce.kernels.elementwise import (
    INFINITY,
    LOWEST,
    exp,
    finite_exponent,
    load_wide,
    tempered,
    transform_stored_logits,
)
from flce.kernels.interpreter import INTERPRETED
from flce.kernels.rows.token_terms import check_labels, finish_tokens, rebase, smoothing_weights
from flce.operands import Array, Criterion, TokenResults, Transform
from flce.runtime.launch import WITH_ASSERTS, Launch


@triton.jit
def _lane_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, 0), 2)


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
    STEPS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    VECTOR: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tokens, present = first_token + rows, rows < row_count
    labels = tl.load(criterion.target + tokens, mask=present, other=criterion.ignore_index)
    counted = check_labels(labels, criterion, vocab)
    target_logit = load_wide(source + rows * row_stride + labels, counted)
    target_logit = transform_stored_logits(target_logit, labels, counted, transform)
    target_logit = tempered(target_logit, transform, tokens, counted)

    # A block is read as a matrix: for more dimensions, Triton's versions place threads differently.
    BLOCK: tl.constexpr = (STEPS, ROWS, LANES, VECTOR)
    WIDTH: tl.constexpr = LANES * VECTOR
    strips = tl.arange(0, STEPS * ROWS)[:, None]
    strip_rows = tl.program_id(0).to(tl.int64) * ROWS + strips % ROWS
    strip_labels = criterion.target + first_token + strip_rows
    ignore_index = criterion.ignore_index
    readable = tl.load(strip_labels, strip_rows < row_count, ignore_index) != ignore_index

    lanes = tl.arange(0, LANES)[None, :] * VECTOR + tl.zeros((ROWS, LANES), tl.int32)
    offsets = tl.arange(0, STEPS)[:, None, None, None] * WIDTH + tl.arange(0, VECTOR)  # in a lane
    peaks = tl.full((ROWS, LANES), LOWEST, tl.float32)
    rest = tl.zeros((ROWS, LANES), tl.float32)  # without the target: 1 - p[target] keeps its digits
    moment, logit_sum, argmax = tl.zeros_like(rest), tl.zeros_like(rest), tl.zeros_like(lanes)
    for start in range(0, vocab, STEPS * WIDTH):
        classes = start + strips // ROWS * WIDTH + tl.arange(0, WIDTH)[None, :]
        valid = classes < vocab
        logits = load_wide(source + strip_rows * row_stride + classes, readable & valid)
        logits = transform_stored_logits(logits, classes, valid, transform)
        logits = tempered(logits, transform, first_token + strip_rows, readable)
        if criterion.smoothing is not None:
            if criterion.smoothing_weight is not None:
                weights = smoothing_weights(classes, criterion, vocab)
                weighted = tl.where(weights != 0.0, logits, 0.0) * weights
            else:
                weighted = tl.where(valid, logits, 0.0)
            logit_sum += _lane_sum(weighted.reshape(BLOCK))
        if RAGGED:
            logits = tl.where(valid, logits, -INFINITY)
        logits, first = logits.reshape(BLOCK), start + lanes
        new_peaks = tl.maximum(peaks, tl.max(tl.max(logits, 0), 2))
        if results.argmax is not None:
            holders = tl.where(logits == new_peaks[None, :, :, None], offsets, vocab)
            argmax = tl.where(new_peaks > peaks, first + tl.min(tl.min(holders, 0), 2), argmax)
        logits -= new_peaks[None, :, :, None]
        is_target = offsets == (labels.to(tl.int32)[:, None] - first)[None, :, :, None]
        terms = tl.where(is_target, 0.0, exp(logits))
        rest, moment = rebase(rest, moment, peaks - new_peaks)
        rest += _lane_sum(terms)
        if results.entropy is not None:
            moment += _lane_sum(terms * finite_exponent(logits))
        peaks = new_peaks

    peak = tl.max(peaks, 1)
    rest, moment = rebase(rest, moment, peaks - peak[:, None])
    finish_tokens(
        results, tokens, present, counted, labels, target_logit, peak, tl.sum(rest, 1),
        tl.sum(moment, 1), tl.sum(logit_sum, 1) / vocab,
        tl.min(tl.where(peaks == peak[:, None], argmax, vocab - 1), 1), criterion,
    )  # fmt: skip


def row_statistics(
    logits: Array,  # (rows, V), unit stride along V
    first_token: int,
    transform: Transform,
    criterion: Criterion,
    results: TokenResults,
) -> Launch:
    """Fill `results` for the tokens that the rows of `logits` belong to."""
    row_count, vocab = logits.shape
    aligned = (vocab | logits.stride(0) | logits.data_ptr()) % 16 == 0  # or Triton loads singly
    steps, rows, lanes, vector = lane_block(
        vocab, 16 // logits.itemsize if aligned else 1, bool(INTERPRETED)
    )
    return Launch(
        _row_statistics, (ceil_div(row_count, rows),),
        logits, logits.stride(0), first_token, row_count, vocab, transform, criterion, results,
        STEPS=steps, ROWS=rows, LANES=lanes, VECTOR=vector,
        RAGGED=vocab % (steps * lanes * vector) != 0,
        num_warps=rows * lanes // 32, **WITH_ASSERTS,
    )  # fmt: skip
