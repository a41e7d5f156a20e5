"""The one pass of each Jensen-Shannon divergence: its losses and, given upstream, its gradients."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from flce.backends import heads, plan, portable_divergence, products
from flce.backends.compiled import caller_for
from flce.backends.routes import RowRoute, choose_row_route
from flce.operands import Distillation, GradientDtypes, Gradients, Head, Mixture, Transform
from flce.options import DivergenceOptions


class _Steps(NamedTuple):
    divergence: Callable[..., None]
    distillation: Callable[..., None]


@functools.cache
def _steps(route: RowRoute) -> _Steps:
    if route == "rowwise":
        from flce.kernels.distillation_rows import distillation_rows
        from flce.kernels.divergence_rows import divergence_rows

        return _Steps(divergence_rows, distillation_rows)
    return _Steps(
        functools.partial(portable_divergence.divergence_rows, caller_for(route)),
        functools.partial(portable_divergence.distillation_rows, caller_for(route)),
    )


def jsd(
    log_q: Tensor,
    log_p: Tensor,
    mixture: Mixture,
    options: DivergenceOptions,
    upstream: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    route = choose_row_route(log_q.device, options)
    step, log_p = _steps(route).divergence, heads.dense_rows(log_p)
    loss = log_q.new_empty(log_q.shape[0], dtype=options.loss_dtype)
    gradient = None if upstream is None else log_q.new_empty(log_q.shape)
    with heads.running_on(log_q):
        for start, rows in plan.row_chunks(heads.dense_rows(log_q), route):
            tokens = slice(start, start + rows.shape[0])
            out = None if gradient is None else gradient[tokens]
            step(rows, log_p[tokens], out, start, mixture, loss, upstream)
    return loss, gradient


def linear_jsd(
    student: Head,
    teacher: Head,
    mixture: Mixture,
    options: DivergenceOptions,
    upstream: Tensor | None,
    wanted: GradientDtypes,
) -> tuple[Tensor, Gradients]:
    route = choose_row_route(student.input.device, options)
    loss = student.input.new_empty(student.input.shape[0], dtype=options.loss_dtype)
    if not loss.numel():
        return loss, heads.zero_gradients(student, wanted)
    with heads.running_on(student.input):
        student = heads.prepare(student, options.compute_dtype)
        teacher = heads.prepare(teacher, options.teacher_dtype)
        chunk_tokens = plan.distillation_tokens(student, route, options)
        gradients = heads.empty_gradients(student, chunk_tokens, wanted, options)
        distillation = Distillation(
            Transform.of(student.bias, options.student_logit_scale, options.student_softcap),
            Transform.of(teacher.bias, options.teacher_logit_scale, options.teacher_softcap),
            1 / options.temperature,
            mixture,
        )
        _run_chunks(student, teacher, distillation, route, chunk_tokens, loss, upstream, gradients)
        return loss, heads.cast(gradients, wanted)


def _run_chunks(
    student: Head,
    teacher: Head,
    distillation: Distillation,
    route: RowRoute,
    chunk_tokens: int,
    loss: Tensor,
    upstream: Tensor | None,
    out: Gradients,
) -> None:
    step, (vocab, _), dtype = _steps(route).distillation, student.weight.shape, loss.dtype
    student_scratch, teacher_scratch = (
        products.empty_logits(loss, chunk_tokens, vocab, dtype) for _ in range(2)
    )
    if upstream is None:
        gradient_scratch = None
    elif route == "rowwise":  # its kernel writes behind the teacher's logits as it reads them
        gradient_scratch = teacher_scratch.view(student.weight.dtype)[:, :vocab]
    else:
        gradient_scratch = products.empty_logits(loss, chunk_tokens, vocab, student.weight.dtype)
    narrows = out.input is not None and student.weight.dtype != dtype
    typical_row = products.typical_row(student.weight) if narrows else None

    for start in range(0, len(loss), chunk_tokens):
        tokens = slice(start, start + chunk_tokens)
        inputs, teacher_inputs = (
            products.counted_rows(head.input, distillation.mixture, tokens)
            for head in (student, teacher)
        )
        logits, teacher_logits = student_scratch[: len(inputs)], teacher_scratch[: len(inputs)]
        gradient = None if gradient_scratch is None else gradient_scratch[: len(inputs)]
        products.project(inputs, student.weight, 0, logits)
        products.project(teacher_inputs, teacher.weight, 0, teacher_logits)
        rounding = loss.new_empty(len(inputs)) if narrows else None
        step(logits, teacher_logits, gradient, start, distillation, loss, upstream, rounding)
        for rows, side in ((inputs, distillation.student), (teacher_inputs, distillation.teacher)):
            if side.softcap is not None:
                loss[tokens] += heads.nan_unless_finite(rows)
        if gradient is not None:
            with products.summing_input_gradient(out, tokens, dtype) as sums:
                products.add_gradients(gradient, (start, 0), inputs, student.weight, sums)
                if sums.input is not None and rounding is not None and typical_row is not None:
                    sums.input.addr_(rounding, typical_row)
