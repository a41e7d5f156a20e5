"""The divergence steps in plain PyTorch, with the arguments of their Triton kernels."""

import torch
from torch import Tensor

from flce.backends.labels import assert_labels
from flce.backends.portable.compiled import Caller
from flce.backends.portable.cross_entropy import given, softcap_slope, store_gradient, transformed
from flce.operands import SAVED_OF_A_DIVERGENCE, Distillation, Mixture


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
    tokens, counted, scale = _of_rows(log_q, first_token, mixture, loss, grad_output)
    by_row = (log_q, log_p, out, counted, scale)
    (losses,) = call(_divergence, by_row, (mixture._replace(target=None),), 2)
    loss[tokens] = losses.where(counted, 0)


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
    softmaxes: Tensor | None,
) -> None:
    tokens, counted, scale = _of_rows(student, first_token, distillation.mixture, loss, grad_output)
    if (labels := _labels(distillation, tokens)) is not None:
        assert_labels(labels, student.shape[1], distillation.mixture.ignore_index)
    by_row = (student, teacher, out, counted, scale, labels)
    losses, lost, saved = call(_distillation, by_row, (_without_target(distillation),), 2)
    loss[tokens] = losses.where(counted, 0)
    if rounding is not None and lost is not None:
        rounding.copy_(lost)
    if softmaxes is not None:
        softmaxes[tokens] = saved


def distillation_gradient(
    call: Caller,
    student: Tensor,
    teacher: Tensor,
    out: Tensor,
    corner: tuple[int, int],
    distillation: Distillation,
    softmaxes: Tensor,
    grad_output: Tensor,
) -> None:
    (first_token, first_class), mixture = corner, distillation.mixture
    tokens, counted, scale = _of_rows(student, first_token, mixture, softmaxes[:, 0], grad_output)
    if (labels := _labels(distillation, tokens)) is not None:
        labels = labels - first_class
    by_row = (student, teacher, out, counted, scale, labels, softmaxes[tokens])
    call(_distillation_gradient, by_row, (_without_target(distillation),), 2)


def _labels(distillation: Distillation, tokens: slice) -> Tensor | None:
    """Return the tokens' labels, if there is a cross-entropy to use them."""
    target = distillation.mixture.target
    return None if target is None or distillation.cross_entropy_weight is None else target[tokens]


def _without_target(distillation: Distillation) -> Distillation:
    """Anything of size N would compile a step again for each N."""
    return distillation._replace(mixture=distillation.mixture._replace(target=None))


def _of_rows(
    block: Tensor, first_token: int, mixture: Mixture, loss: Tensor, grad_output: Tensor | None
) -> tuple[slice, Tensor, Tensor | None]:
    """Return a block's tokens, which of them count, and their grad_output."""
    tokens = slice(first_token, first_token + block.shape[0])
    counted = torch.ones_like(loss[tokens], dtype=torch.bool)
    if mixture.target is not None:
        counted = mixture.target[tokens] != mixture.ignore_index
    return tokens, counted, None if grad_output is None else grad_output.expand_as(loss)[tokens]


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


def _distillation(
    student: Tensor,
    teacher: Tensor,
    out: Tensor | None,
    counted: Tensor,
    scale: Tensor,
    labels: Tensor | None,
    distillation: Distillation,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    student, teacher = _transformed(student, teacher, distillation)
    peaks = [logits.amax(1, keepdim=True) for logits in (student, teacher)]
    log_q, log_p = (
        ((logits - peak) * distillation.inverse_temperature).log_softmax(1)
        for logits, peak in zip((student, teacher), peaks, strict=True)
    )
    terms, gradient = _terms(log_q, log_p, distillation.mixture)
    losses = terms.sum(1)
    of_labels: list[Tensor] = []
    if labels is not None:
        nll, *of_labels = _cross_entropy(student, peaks[0], labels)
        losses = _weighted(losses, nll, distillation)
    if out is None:
        return losses, None, None
    q = log_q.exp()
    gradient = _centred(terms, gradient, q, distillation.mixture)
    gradient_sum = gradient.sum(1, keepdim=True)
    q_log_total, p_log_total = (-side.amax(1, keepdim=True) for side in (log_q, log_p))
    saved = torch.cat([peaks[0], q_log_total, peaks[1], p_log_total, gradient_sum, *of_labels], 1)
    gradient = gradient.sub(q * gradient_sum)
    gradient = _with_cross_entropy(gradient, student, labels, saved, distillation)
    gradient = _of_products(gradient, student, counted, scale, distillation)
    return losses, store_gradient(out, gradient, out.dtype != gradient.dtype), saved


def _distillation_gradient(
    student: Tensor,
    teacher: Tensor,
    out: Tensor,
    counted: Tensor,
    scale: Tensor,
    labels: Tensor | None,
    saved: Tensor,
    distillation: Distillation,
) -> None:
    q_peak, q_log_total, p_peak, p_log_total, gradient_sum, *_ = saved.split(1, 1)
    student, teacher = _transformed(student, teacher, distillation)
    log_q = (student - q_peak) * distillation.inverse_temperature - q_log_total
    log_p = (teacher - p_peak) * distillation.inverse_temperature - p_log_total
    terms, gradient = _terms(log_q, log_p, distillation.mixture)
    q = log_q.exp()
    gradient = _centred(terms, gradient, q, distillation.mixture)
    gradient = gradient.sub(q * gradient_sum)  # apart, or the plan would need one more block
    gradient = _with_cross_entropy(gradient, student, labels, saved, distillation)
    out.copy_(_of_products(gradient, student, counted, scale, distillation))


def _is_target(logits: Tensor, labels: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == labels[:, None]


def _cross_entropy(logits: Tensor, peak: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, one over the softmax's total, and the gradient at the target."""
    rest = (logits - peak).exp_().masked_fill_(_is_target(logits, labels), 0).sum(1, keepdim=True)
    gap = peak - logits.gather(1, labels.clamp(0, logits.shape[1] - 1)[:, None])
    total = rest + (-gap).exp()
    nll = torch.where(gap < 1, (rest * gap.exp()).log1p(), gap + total.log())
    return nll[:, 0], 1 / total, -rest / total


def _weighted(divergence: Tensor, cross_entropy: Tensor, distillation: Distillation) -> Tensor:
    """It uses both tensors up."""
    cross_entropy *= given(distillation.cross_entropy_weight, 0.0)
    return divergence.mul_(given(distillation.divergence_weight, 1.0)).add_(cross_entropy)


def _with_cross_entropy(
    gradient: Tensor, logits: Tensor, labels: Tensor | None, saved: Tensor, sides: Distillation
) -> Tensor:
    """Mix into the divergence's gradient, which is that of the logits over the temperature."""
    if labels is None:
        return gradient
    inverse_total, at_target = saved[:, SAVED_OF_A_DIVERGENCE:].split(1, 1)
    own = (logits - saved[:, :1]).exp_().mul_(inverse_total)
    torch.where(_is_target(logits, labels), at_target, own, out=own)
    return _weighted(gradient, own.div_(sides.inverse_temperature), sides)


def _transformed(student: Tensor, teacher: Tensor, sides: Distillation) -> tuple[Tensor, Tensor]:
    classes = torch.arange(student.shape[1], device=student.device)
    student = transformed(student, classes, sides.student)
    return student, transformed(teacher, classes, sides.teacher)


def _centred(terms: Tensor, gradient: Tensor, q: Tensor, mixture: Mixture) -> Tensor:
    """The softmax ignores a multiple of q; without it, equal models give exactly 0."""
    if mixture.teacher_share is None:
        return gradient + q
    return terms if mixture.student_share is None else gradient


def _of_products(
    gradient: Tensor, student: Tensor, counted: Tensor, scale: Tensor, distillation: Distillation
) -> Tensor:
    """Take the gradient back through the student's temperature, softcap and scale."""
    if (slope := softcap_slope(student, distillation.student)) is not None:
        gradient *= slope
    factor = given(distillation.student.scale, 1.0) * distillation.inverse_temperature
    return gradient.mul_((scale * factor)[:, None]).masked_fill_(~counted[:, None], 0)
