"""Cross-entropy forward over materialized logits: an online softmax that reads a counted row once.

A row is split among lanes of one thread each. A lane keeps its own running max and sums, so the
only reduction across threads comes after the last load.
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

    # Load a block as a matrix. With more dimensions, the layout differs between Triton's versions.
    BLOCK: tl.constexpr = (STEPS, ROWS, LANES, VECTOR)
    WIDTH: tl.constexpr = LANES * VECTOR
    segments = tl.arange(0, STEPS * ROWS)[:, None]
    load_rows = tl.program_id(0).to(tl.int64) * ROWS + segments % ROWS
    label_pointers = criterion.target + first_token + load_rows
    ignore_index = criterion.ignore_index
    readable = tl.load(label_pointers, load_rows < row_count, ignore_index) != ignore_index

    lanes = tl.arange(0, LANES)[None, :] * VECTOR + tl.zeros((ROWS, LANES), tl.int32)
    offsets = tl.arange(0, STEPS)[:, None, None, None] * WIDTH + tl.arange(0, VECTOR)  # in a lane
    maxes = tl.full((ROWS, LANES), LOWEST, tl.float32)
    # The sum leaves the target out, so that 1 - p[target] suffers no cancellation.
    rest = tl.zeros((ROWS, LANES), tl.float32)
    moment, logit_sum, argmax = tl.zeros_like(rest), tl.zeros_like(rest), tl.zeros_like(lanes)
    for start in range(0, vocab, STEPS * WIDTH):
        classes = start + segments // ROWS * WIDTH + tl.arange(0, WIDTH)[None, :]
        valid = classes < vocab
        logits = load_wide(source + load_rows * row_stride + classes, readable & valid)
        logits = transform_stored_logits(logits, classes, valid, transform)
        logits = tempered(logits, transform, first_token + load_rows, readable)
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
        new_maxes = tl.maximum(maxes, tl.max(tl.max(logits, 0), 2))
        if results.argmax is not None:
            candidates = tl.where(logits == new_maxes[None, :, :, None], offsets, vocab)
            argmax = tl.where(new_maxes > maxes, first + tl.min(tl.min(candidates, 0), 2), argmax)
        logits -= new_maxes[None, :, :, None]
        is_target = offsets == (labels.to(tl.int32)[:, None] - first)[None, :, :, None]
        terms = tl.where(is_target, 0.0, exp(logits))
        rest, moment = rebase(rest, moment, maxes - new_maxes)
        rest += _lane_sum(terms)
        if results.entropy is not None:
            moment += _lane_sum(terms * finite_exponent(logits))
        maxes = new_maxes

    row_max = tl.max(maxes, 1)
    rest, moment = rebase(rest, moment, maxes - row_max[:, None])
    finish_tokens(
        results, tokens, present, counted, labels, target_logit, row_max, tl.sum(rest, 1),
        tl.sum(moment, 1), tl.sum(logit_sum, 1) / vocab,
        tl.min(tl.where(maxes == row_max[:, None], argmax, vocab - 1), 1), criterion,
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
    # Triton vectorizes the loads only if all three are multiples of 16.
    aligned = (vocab | logits.stride(0) | logits.data_ptr()) % 16 == 0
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
