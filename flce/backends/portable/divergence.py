"""The steps of the divergences in plain PyTorch. `kernels.divergence` has the same as kernels."""

import torch
from torch import Tensor

from flce.backends.portable.compiled import Caller
from flce.backends.portable.cross_entropy import (
    finite,
    given,
    softcap_slope,
    store_gradient,
    transformed,
)
from flce.operands import Distillation, Mixture, Transform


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
    tokens = slice(first_token, first_token + log_q.shape[0])
    counted = counted_in(log_q, tokens, mixture)
    scale = None if grad_output is None else grad_output.expand_as(loss)[tokens]
    by_row = (log_q, log_p, out, counted, scale)
    (losses,) = call(_divergence, by_row, (mixture._replace(target=None),), 2)
    loss[tokens] = losses.where(counted, 0)


def counted_in(rows: Tensor, tokens: slice, mixture: Mixture) -> Tensor:
    if mixture.target is None:
        return rows.new_ones(len(rows), dtype=torch.bool)
    return mixture.target[tokens] != mixture.ignore_index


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
) -> tuple[Tensor]:
    dtype = torch.promote_types(log_q.dtype, torch.float32)
    terms, gradient = _terms(log_q.to(dtype), log_p.to(dtype), mixture)
    if out is not None:
        out.copy_(_scaled(gradient, counted, scale))
    return (terms.sum(1),)


def transform_in_place(logits: Tensor, transform: Transform) -> None:
    logits.copy_(transformed(logits, _columns(logits), transform))


def softmax_of(logits: Tensor, with_argmax: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    peak = finite(logits.amax(1))  # a whole shard of the vocabulary may be masked
    total = (logits - peak[:, None]).exp_().sum(1)
    return peak, total, logits.argmax(1) if with_argmax else None


def sum_terms(
    student: Tensor,
    teacher: Tensor,
    saved: Tensor,
    labels: Tensor | None,
    distillation: Distillation,
    with_entropy: bool,
) -> tuple[Tensor]:
    """Return a column for each of `SUMS_OF_A_DIVERGENCE`, and a last one for any entropy."""
    log_q, terms, gradient = _through_softmax(student, teacher, saved, distillation.mixture)
    sums = [terms.sum(1), gradient.sum(1)]
    if labels is not None:
        is_target = _columns(student) == labels[:, None]
        gaps = (saved[:, :1] - student).mul_(distillation.temperature)
        gap = gaps.where(is_target, 0).sum(1)
        sums += [gaps.neg_().exp_().masked_fill_(is_target, 0).sum(1), gap]
    if with_entropy:
        sums.append(-finite(log_q).mul_(log_q.exp()).sum(1))
    return (torch.stack(sums, 1),)


def finish_tokens(sums: Tensor, saved: Tensor, distillation: Distillation) -> Tensor:
    """Complete `saved`, and return the losses."""
    divergence, saved[:, 4], *others = sums.unbind(1)
    if distillation.cross_entropy_weight is None:
        return divergence
    rest, gap, *_ = others
    total = rest + (-gap).exp()
    saved[:, 5], saved[:, 6] = 1 / total, -rest / total
    nll = torch.where(gap < 1, (rest * gap.exp()).log1p(), gap + total.log())
    return _mixed(divergence.clone(), nll, distillation)


def gradient_of_logits(
    student: Tensor,
    teacher: Tensor,
    out: Tensor,
    saved: Tensor,
    labels: Tensor | None,
    counted: Tensor,
    scale: Tensor,
    distillation: Distillation,
) -> tuple[Tensor | None]:
    """Write the gradient of the student's GEMM. Return what rounding took from each row's sum."""
    q_peak, *_, gradient_sum, inverse_total, at_target = saved.split(1, 1)
    log_q, _, gradient = _through_softmax(student, teacher, saved, distillation.mixture)
    gradient -= log_q.exp_().mul_(gradient_sum)
    if labels is not None:
        own = (student - q_peak).mul_(distillation.temperature).exp_().mul_(inverse_total)
        torch.where(_columns(student) == labels[:, None], at_target, own, out=own)
        gradient = _mixed(gradient, own.mul_(distillation.temperature), distillation)
    if (slope := softcap_slope(student, distillation.student)) is not None:
        gradient *= slope
    scale = scale * given(distillation.student.scale, 1.0)
    gradient.mul_(scale[:, None]).masked_fill_(~counted[:, None], 0)
    return (store_gradient(out, gradient, out.dtype != gradient.dtype),)


def _columns(logits: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device)


def _through_softmax(
    student: Tensor, teacher: Tensor, saved: Tensor, mixture: Mixture
) -> tuple[Tensor, Tensor, Tensor]:
    """Return log(q), the terms and their gradient.

    A softmax ignores a multiple of q in that gradient. This one makes it 0 for equal models.
    """
    q_peak, q_log_total, p_peak, p_log_total, *_ = saved.split(1, 1)
    log_q = (student - q_peak).sub_(q_log_total)
    terms, gradient = _terms(log_q, (teacher - p_peak).sub_(p_log_total), mixture)
    if mixture.teacher_share is None:
        gradient += log_q.exp()
    return log_q, terms, terms if mixture.student_share is None else gradient


def _mixed(divergence: Tensor, cross_entropy: Tensor, distillation: Distillation) -> Tensor:
    """It uses both tensors up."""
    cross_entropy *= given(distillation.cross_entropy_weight, 0.0)
    return divergence.mul_(given(distillation.divergence_weight, 1.0)).add_(cross_entropy)
