"""The distillation loss of a student's and a teacher's float32 logits, and its gradient.

The main kernel reads the logits three times: for the softmaxes, the loss and the gradient. A
second kernel recomputes a slice's gradient from saved statistics. q is the student, p the teacher.
"""

from typing import Any

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.config import row_block
from flce.kernels.divergence.cross_entropy import (
    cross_entropy_of_rows,
    load_labels,
    with_cross_entropy,
)
from flce.kernels.divergence.terms import counted_tokens, divergence_terms
from flce.kernels.elementwise import (
    INFINITY,
    LOWEST,
    exp,
    load_wide,
    store_narrow,
    through_softcap,
    transform_stored_logits,
)
from flce.kernels.interpreter import INTERPRETED
from flce.operands import Array, Distillation, Transform
from flce.runtime.launch import WITH_ASSERTS, Launch, token_stride

_BLOCK_ELEMENTS, _WARPS, _STAGES = 1024, 4, 3
_SLICE_ROWS, _SLICE_COLUMNS = tl.constexpr(64 if INTERPRETED else 4), tl.constexpr(256)


@triton.jit
def _load_logits(
    rows: tl.tensor, classes: tl.tensor, counted: tl.tensor, vocab: tl.tensor, transform: Transform
) -> tl.tensor:
    valid = classes < vocab
    logits = load_wide(rows[:, None] + classes[None, :], counted[:, None] & valid[None, :])
    logits = transform_stored_logits(logits, classes, valid, transform)
    return tl.where(valid[None, :], logits, -INFINITY)


@triton.jit
def _online_softmax(
    row_max: tl.tensor, total: tl.tensor, logits: tl.tensor, inv_temp: tl.tensor
) -> tl.tuple:
    new_max = tl.maximum(row_max, tl.max(logits, 1))
    terms = exp((logits - new_max[:, None]) * inv_temp)
    return new_max, total * exp((row_max - new_max) * inv_temp) + tl.sum(terms, 1)


@triton.jit
def _scale(grad_output: tl.tensor, counted: tl.tensor, distillation: Distillation) -> tl.tensor:
    scale = load_wide(grad_output, counted)[:, None] * distillation.inverse_temperature
    if distillation.student.scale is not None:
        scale *= distillation.student.scale
    return scale


@triton.jit
def _gradient(
    q_logits: tl.tensor,
    p_logits: tl.tensor,
    per_row: tl.tuple,  # see `SAVED_OF_A_DIVERGENCE`
    is_target: "tl.tensor | None",
    scale: tl.tensor,
    distillation: Distillation,
) -> tl.tensor:
    q_max, q_log_total, p_max, p_log_total, gradient_sum = per_row[:5]
    log_q = (q_logits - q_max) * distillation.inverse_temperature - q_log_total
    log_p = (p_logits - p_max) * distillation.inverse_temperature - p_log_total
    _, gradient = divergence_terms(log_q, log_p, distillation.mixture, True)
    gradient -= exp(log_q) * gradient_sum
    if is_target is not None:
        gradient = with_cross_entropy(
            gradient, q_logits - q_max, is_target, per_row[5], per_row[6], distillation
        )
    return through_softcap(gradient * scale, q_logits, distillation.student)


@triton.jit(do_not_specialize=["first_token", "row_count", "grad_output_stride"])
def _distillation_rows(
    student: tl.tensor,
    teacher: tl.tensor,
    logit_stride: tl.tensor,
    out: "tl.tensor | None",
    out_stride: tl.tensor,
    first_token: tl.tensor,
    row_count: tl.tensor,
    vocab: tl.tensor,
    distillation: Distillation,
    loss: tl.tensor,
    grad_output: "tl.tensor | None",
    grad_output_stride: tl.tensor,
    rounding: "tl.tensor | None",
    softmaxes: "tl.tensor | None",
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tokens, present = first_token + rows, rows < row_count
    counted = counted_tokens(tokens, present, distillation.mixture)
    student += rows * logit_stride
    teacher += rows * logit_stride
    inv_temp = distillation.inverse_temperature
    MIXED: tl.constexpr = distillation.cross_entropy_weight is not None

    q_max, q_total = tl.full((ROWS,), LOWEST, tl.float32), tl.zeros((ROWS,), tl.float32)
    p_max, p_total = q_max, q_total
    for start in tl.range(0, vocab, COLUMNS, num_stages=STAGES):
        classes = start + tl.arange(0, COLUMNS)
        q_logits = _load_logits(student, classes, counted, vocab, distillation.student)
        p_logits = _load_logits(teacher, classes, counted, vocab, distillation.teacher)
        q_max, q_total = _online_softmax(q_max, q_total, q_logits, inv_temp)
        p_max, p_total = _online_softmax(p_max, p_total, p_logits, inv_temp)
    q_log_total, p_log_total = tl.log(q_total)[:, None], tl.log(p_total)[:, None]

    term_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    gradient_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    if MIXED:
        labels = load_labels(tokens, counted, distillation)
        target_class = labels.to(tl.int32)[:, None]
        rest_sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in tl.range(0, vocab, COLUMNS, num_stages=STAGES):
        classes = start + tl.arange(0, COLUMNS)
        q_logits = _load_logits(student, classes, counted, vocab, distillation.student)
        p_logits = _load_logits(teacher, classes, counted, vocab, distillation.teacher)
        log_q = (q_logits - q_max[:, None]) * inv_temp - q_log_total
        log_p = (p_logits - p_max[:, None]) * inv_temp - p_log_total
        terms, gradient = divergence_terms(log_q, log_p, distillation.mixture, True)
        term_sums += terms
        gradient_sums += gradient
        if MIXED:
            others = classes[None, :] != target_class
            rest_sums += tl.where(others, exp(q_logits - q_max[:, None]), 0.0)
    losses = tl.sum(term_sums, 1)
    if MIXED:
        nll, inverse_total, target_grad = cross_entropy_of_rows(
            student, labels, q_max, tl.sum(rest_sums, 1), vocab, distillation
        )
        losses = distillation.divergence_weight * losses + distillation.cross_entropy_weight * nll
    tl.store(loss + tokens, tl.where(counted, losses, 0.0), mask=present)

    per_row: tl.tuple = (
        q_max[:, None], q_log_total, p_max[:, None], p_log_total,
        tl.sum(gradient_sums, 1)[:, None],
    )  # fmt: skip
    if MIXED:
        per_row += (inverse_total[:, None], target_grad[:, None])
    if softmaxes is not None:
        saved = softmaxes + tokens[:, None] * len(per_row)
        for index in tl.static_range(len(per_row)):
            tl.store(saved + index, per_row[index], present[:, None])
    if out is not None:
        scale = _scale(grad_output + tokens * grad_output_stride, counted, distillation)
        residual = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, vocab, COLUMNS):
            classes = start + tl.arange(0, COLUMNS)
            q_logits = _load_logits(student, classes, counted, vocab, distillation.student)
            p_logits = _load_logits(teacher, classes, counted, vocab, distillation.teacher)
            is_target = classes[None, :] == target_class if MIXED else None
            gradient = _gradient(q_logits, p_logits, per_row, is_target, scale, distillation)
            tl.debug_barrier()  # `out` may alias logits that another warp has yet to read
            at = out + rows[:, None] * out_stride + classes[None, :]
            inside = present[:, None] & (classes < vocab)[None, :]
            residual += store_narrow(at, tl.where(counted[:, None], gradient, 0.0), inside)
        if rounding is not None:
            tl.store(rounding + rows, tl.sum(residual, 1), mask=present)


def _compiler_options(distillation: Distillation, vocab: int) -> dict[str, Any]:
    """Cap the registers with a cross-entropy, since the compiler's choice lowers occupancy."""
    if distillation.cross_entropy_weight is None:
        return {}
    student, teacher = distillation.student, distillation.teacher
    costly = (student.bias, student.softcap, teacher.bias, teacher.softcap)
    is_costly = any(x is not None for x in (*costly, distillation.mixture.minority_share))
    if is_costly or vocab < _BLOCK_ELEMENTS:  # these would spill under the cap
        return WITH_ASSERTS
    # With 64 registers, an H100 runs 1024 rows in one wave. Unvectorized loads need more.
    return {**WITH_ASSERTS, "maxnreg": 128 if vocab % 16 else 64}


def distillation_rows(
    student: Array,  # (rows, V) raw logits, unit stride along V
    teacher: Array,  # likewise, with the same row stride
    out: Array | None,  # the student's gradient; each row may start where the teacher's does
    first_token: int,
    distillation: Distillation,
    loss: Array,  # (N,)
    grad_output: Array | None,  # a scalar or (N,); given with `out`
    rounding: Array | None,  # (rows,): gets the rounding residual of each row of `out`
    softmaxes: Array | None,  # one row a token: gets what `distillation_gradient` needs
) -> Launch:
    row_count, vocab = student.shape
    rows, columns = row_block(vocab, _BLOCK_ELEMENTS)
    return Launch(
        _distillation_rows, (ceil_div(row_count, rows),),
        student, teacher, student.stride(0), out, 0 if out is None else out.stride(0), first_token,
        row_count, vocab, distillation, loss, grad_output, token_stride(grad_output), rounding,
        softmaxes, ROWS=rows, COLUMNS=columns, STAGES=_STAGES, num_warps=_WARPS,
        **_compiler_options(distillation, vocab),
    )  # fmt: skip


@triton.jit(do_not_specialize=["first_token", "first_class", "row_count", "grad_output_stride"])
def _distillation_gradient(
    student: tl.tensor,
    teacher: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    first_token: tl.tensor,
    first_class: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    distillation: Distillation,
    softmaxes: tl.tensor,
    grad_output: tl.tensor,
    grad_output_stride: tl.tensor,
    SAVED: tl.constexpr,
) -> None:
    blocks = tl.cdiv(width, _SLICE_COLUMNS)
    rows = (tl.program_id(0) // blocks).to(tl.int64) * _SLICE_ROWS + tl.arange(0, _SLICE_ROWS)
    classes = tl.program_id(0) % blocks * _SLICE_COLUMNS + tl.arange(0, _SLICE_COLUMNS)
    tokens, present = first_token + rows, rows < row_count
    counted = counted_tokens(tokens, present, distillation.mixture)
    q_logits = _load_logits(student + rows * stride, classes, counted, width, distillation.student)
    p_logits = _load_logits(teacher + rows * stride, classes, counted, width, distillation.teacher)
    saved, known = softmaxes + tokens[:, None] * SAVED, counted[:, None]
    per_row: tl.tuple = (
        load_wide(saved, known), load_wide(saved + 1, known), load_wide(saved + 2, known),
        load_wide(saved + 3, known), load_wide(saved + 4, known),
    )  # fmt: skip
    is_target = None
    if distillation.cross_entropy_weight is not None:
        per_row += (load_wide(saved + 5, known), load_wide(saved + 6, known))
        target_class = load_labels(tokens, counted, distillation).to(tl.int32) - first_class
        is_target = classes[None, :] == target_class[:, None]
    scale = _scale(grad_output + tokens * grad_output_stride, counted, distillation)
    gradient = _gradient(q_logits, p_logits, per_row, is_target, scale, distillation)
    gradient = tl.where(known, gradient, 0.0)
    inside = present[:, None] & (classes < width)[None, :]
    store_narrow(out + rows[:, None] * stride + classes[None, :], gradient, inside)


def distillation_gradient(
    student: Array,  # (rows, some classes)
    teacher: Array,  # likewise, with the same row stride
    out: Array,  # likewise
    corner: tuple[int, int],  # the first token and the first class
    distillation: Distillation,  # with the biases of these classes
    softmaxes: Array,
    grad_output: Array,
) -> Launch:
    """Write the student's gradient for a slice of the classes, from the saved softmaxes."""
    row_count, width = student.shape
    grid = (ceil_div(row_count, _SLICE_ROWS.value) * ceil_div(width, _SLICE_COLUMNS.value),)
    return Launch(
        _distillation_gradient, grid, student, teacher, out, student.stride(0), *corner,
        row_count, width, distillation, softmaxes, grad_output, token_stride(grad_output),
        SAVED=softmaxes.shape[1], num_warps=_WARPS,
    )  # fmt: skip
