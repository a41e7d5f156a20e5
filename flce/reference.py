"""Each loss in a few lines of plain PyTorch: the definition, and the oracle of the tests.

These materialize all the logits and check no arguments. They compute in the dtype they are given.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def transform_logits(
    logits: Tensor, logit_scale: float, softcap: float | None, masked: Tensor | None = None
) -> Tensor:
    if logit_scale != 1:
        logits = logits * logit_scale
    if softcap is None:
        return logits
    logits = softcap * torch.tanh(logits / softcap)
    return logits if masked is None else logits.masked_fill(masked, -math.inf)


def _masked_by(bias: Tensor | None) -> Tensor | None:
    """Return the classes that a bias of -inf masks, if there are any."""
    return bias.isneginf() if bias is not None and bias.isneginf().any() else None


def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weights: Tensor | None = None,
    divisor: float | Tensor | None = None,
    masked: Tensor | None = None,
) -> Tensor:
    counted = target != ignore_index
    logits = transform_logits(input[counted], logit_scale, softcap, masked)
    labels = target[counted].long()
    if masked is None:
        losses = F.cross_entropy(
            logits, labels, weight, reduction="none", label_smoothing=label_smoothing
        )
    else:  # the smoothing is spread over the unmasked classes only
        uniform = -logits.log_softmax(-1)[:, ~masked] * (1 if weight is None else weight[~masked])
        losses = F.cross_entropy(logits, labels, weight, reduction="none")
        losses = (1 - label_smoothing) * losses + label_smoothing * uniform.mean(-1)
    if z_loss:
        losses = losses + z_loss * logits.logsumexp(-1).square()
    if token_weights is not None:
        losses = losses * token_weights[counted]
    if reduction == "none":
        return losses.new_zeros(target.shape).masked_scatter(counted, losses)
    if reduction == "sum" or not len(labels):
        return losses.sum()
    if divisor is None:
        divisor = len(labels) if weight is None else weight[labels].sum()
    return losses.sum() / divisor


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    logits = F.linear(input, linear_weight, linear_bias)
    return cross_entropy(logits, target, masked=_masked_by(linear_bias), **options)


def linear_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    logits = F.linear(input, linear_weight, linear_bias)
    return logprobs(logits, target, masked=_masked_by(linear_bias), **options)


def logprobs(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    masked: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Return the targets' log-probabilities, lse, entropy and argmax."""
    ids = target if target.ndim == input.ndim else target[..., None]
    known = ids != ignore_index
    counted = known.any(-1)
    if isinstance(temperature, Tensor):
        temperature = temperature.to(input.dtype).expand(counted.shape)[counted][:, None]
    logits = transform_logits(input[counted], logit_scale, softcap, masked) / temperature
    log_p = logits.log_softmax(-1)
    gathered = log_p.gather(1, ids.long().where(known, 0)[counted])[known[counted]]
    scores = (
        logits.logsumexp(-1),
        -(log_p.exp() * log_p.masked_fill(log_p.isneginf(), 0)).sum(-1),
    )
    return (
        logits.new_zeros(ids.shape).masked_scatter(known, gathered).view(target.shape),
        *(logits.new_zeros(counted.shape).masked_scatter(counted, score) for score in scores),
        torch.full_like(counted, -1, dtype=torch.int64).masked_scatter(counted, logits.argmax(-1)),
    )


def linear_topk(
    input: Tensor,
    linear_weight: Tensor,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
) -> tuple[Tensor, Tensor]:
    logits = F.linear(input, linear_weight, linear_bias)
    logits = transform_logits(logits, logit_scale, softcap, _masked_by(linear_bias))
    if isinstance(temperature, Tensor):
        temperature = temperature.to(logits.dtype)[..., None]
    indices = logits.argsort(dim=-1, descending=True, stable=True)[..., :k]
    return (logits / temperature).log_softmax(-1).gather(-1, indices), indices


def jsd(
    log_q: Tensor,
    log_p: Tensor,
    target: Tensor | None = None,
    *,
    beta: float = 0.5,
    ignore_index: int = -100,
    reduction: str = "mean",
    token_weights: Tensor | None = None,
) -> Tensor:
    counted = log_q.new_ones(log_q.shape[:-1], dtype=torch.bool)
    if target is not None:
        counted = target != ignore_index
    # The clamp makes 0 * log(0) come out as 0.
    log_q, log_p = log_q[counted].clamp_min(-1e30), log_p[counted].detach().clamp_min(-1e30)

    def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
        return (log_a.exp() * (log_a - log_b)).sum(-1)

    if beta in (0, 1):
        losses = kl(log_q, log_p) if beta else kl(log_p, log_q)
    else:
        log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
        losses = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    if token_weights is not None:
        losses = losses * token_weights[counted]
    if reduction == "none":
        return losses.new_zeros(counted.shape).masked_scatter(counted, losses)
    return losses.sum() / (max(1, len(losses)) if reduction == "mean" else 1)


def linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    target: Tensor | None = None,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    cross_entropy_weight: float = 0.0,
    divisor: float | Tensor | None = None,
    student_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    **options: Any,
) -> Tensor:
    student = F.linear(student_input, student_weight, student_bias)
    teacher = F.linear(teacher_input, teacher_weight, teacher_bias)
    student = transform_logits(
        student, student_logit_scale, student_softcap, _masked_by(student_bias)
    )
    teacher = transform_logits(
        teacher, teacher_logit_scale, teacher_softcap, _masked_by(teacher_bias)
    )
    log_q, log_p = ((logits / temperature).log_softmax(-1) for logits in (student, teacher))
    if divisor is not None:
        options["reduction"] = "sum"
    loss = jsd(log_q, log_p, target, beta=beta, **options)
    if cross_entropy_weight:
        assert target is not None
        of_labels = cross_entropy(student, target, **options)
        loss = cross_entropy_weight * of_labels + (1 - cross_entropy_weight) * loss
    return loss if divisor is None else loss / divisor
