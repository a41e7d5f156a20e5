"""The divergence steps in plain PyTorch, with the arguments of their Triton kernels."""

from typing import Any

import torch
from torch import Tensor

from flce.operands import Distillation, Mixture
from flce.rowwise.compiled import Caller, Step
from flce.rowwise.portable import given, softcap_slope, store_gradient, transformed


def divergence_rows(
    call: Caller,
    log_q: Tensor,
    log_p: Tensor,
    out: Tensor | None,
    first_token: int,
    mixture: Mixture,
    loss: Tensor,
    grad_output: Tensor | None,
) -> None:
    shares = mixture._replace(target=None)
    _run(call, _divergence, (log_q, log_p, out), first_token, mixture, shares, loss, grad_output)


def distillation_rows(
    call: Caller,
    student: Tensor,
    teacher: Tensor,
    out: Tensor | None,
    first_token: int,
    distillation: Distillation,
    loss: Tensor,
    grad_output: Tensor | None,
    rounding: Tensor | None,
) -> None:
    mixture = distillation.mixture
    rest = distillation._replace(mixture=mixture._replace(target=None))
    blocks = (student, teacher, out)
    lost = _run(call, _distillation, blocks, first_token, mixture, rest, loss, grad_output)
    if rounding is not None and lost is not None:
        rounding.copy_(lost)


def _run(
    call: Caller,
    step: Step,
    blocks: tuple[Tensor, Tensor, Tensor | None],
    first_token: int,
    mixture: Mixture,
    settings: Any,  # with nothing of size N, which would compile again for each N
    loss: Tensor,
    grad_output: Tensor | None,
) -> Tensor | None:
    tokens = slice(first_token, first_token + blocks[0].shape[0])
    counted = torch.ones_like(loss[tokens], dtype=torch.bool)
    if mixture.target is not None:
        counted = mixture.target[tokens] != mixture.ignore_index
    scale = None if grad_output is None else grad_output.expand_as(loss)[tokens]
    losses, rounding = call(step, (*blocks, counted, scale), (settings,), 2)
    loss[tokens] = losses.where(counted, 0)
    return rounding


def _terms(log_q: Tensor, log_p: Tensor, mixture: Mixture) -> tuple[Tensor, Tensor]:
    """Return each class's part of the divergence, and its gradient in `log_q`."""
    teacher, student = mixture.teacher_share, mixture.student_share
    q, p = log_q.exp(), log_p.exp()
    if teacher is None:
        return p * _gap_where_possible(log_p, log_q), -p
    if student is None:
        terms = q * _gap_where_possible(log_q, log_p)
        return terms, terms + q
    student_part = student * q * _log_over_mixture(log_q, log_p, student, teacher).where(q != 0, 0)
    teacher_part = teacher * p * _log_over_mixture(log_p, log_q, teacher, student).where(p != 0, 0)
    return student_part + teacher_part, student_part


def _log_over_mixture(log_a: Tensor, log_b: Tensor, a_share: float, b_share: float) -> Tensor:
    """Return log(a / M): exactly 0 for equal models, and without cancellation near them."""
    gap = (log_b - log_a).where(log_b != log_a, 0)
    excess = b_share * gap.expm1()  # M / a - 1
    far = (a_share * (-gap.clamp_min(0)).exp() + b_share * gap.clamp_max(0).exp()).log()
    return -torch.where(excess.abs() < 0.5, excess.log1p(), far + gap.clamp_min(0))


def _gap_where_possible(log_a: Tensor, log_b: Tensor) -> Tensor:
    """Return log(a / b), or 0 where a is impossible and b is a number."""
    return (log_a - log_b).masked_fill(log_a.isneginf() & (log_b < torch.inf), 0)


def _scaled(gradient: Tensor, counted: Tensor, scale: Tensor) -> Tensor:
    return (gradient * scale[:, None]).where(counted[:, None], 0)


def _divergence(
    log_q: Tensor,
    log_p: Tensor,
    out: Tensor | None,
    counted: Tensor,
    scale: Tensor,
    mixture: Mixture,
) -> tuple[Tensor, None]:
    dtype = torch.promote_types(log_q.dtype, torch.float32)
    terms, gradient = _terms(log_q.to(dtype), log_p.to(dtype), mixture)
    if out is not None:
        out.copy_(_scaled(gradient, counted, scale))
    return terms.sum(1), None


def _distillation(
    student: Tensor,
    teacher: Tensor,
    out: Tensor | None,
    counted: Tensor,
    scale: Tensor,
    distillation: Distillation,
) -> tuple[Tensor, Tensor | None]:
    classes = torch.arange(student.shape[1], device=student.device)
    student = transformed(student, classes, distillation.student)
    teacher = transformed(teacher, classes, distillation.teacher)
    log_q, log_p = (
        (logits * distillation.inverse_temperature).log_softmax(1) for logits in (student, teacher)
    )
    terms, gradient = _terms(log_q, log_p, distillation.mixture)
    rounding = None
    if out is not None:
        q = log_q.exp()
        # The softmax ignores a multiple of q; without it, equal models give exactly 0.
        if distillation.mixture.teacher_share is None:
            gradient = gradient + q
        elif distillation.mixture.student_share is None:
            gradient = terms
        gradient = gradient - q * gradient.sum(1, keepdim=True)
        slope = softcap_slope(student, distillation.student)
        factor = given(distillation.student.scale, 1.0) * distillation.inverse_temperature
        gradient = _scaled(gradient if slope is None else gradient * slope, counted, scale * factor)
        rounding = store_gradient(out, gradient, out.dtype != gradient.dtype)
    return terms.sum(1), rounding
