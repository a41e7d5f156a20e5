"""The cross-entropy term of `linear_jsd`. Its softmax reuses the student's row max."""

import triton
import triton.language as tl

from flce.kernels.elementwise import exp, load_wide, log1p, transform_stored_logits
from flce.kernels.rows.token_terms import check_labels
from flce.operands import Distillation


@triton.jit
def load_labels(tokens: tl.tensor, counted: tl.tensor, distillation: Distillation) -> tl.tensor:
    mixture = distillation.mixture
    return tl.load(mixture.target + tokens, mask=counted, other=mixture.ignore_index)


@triton.jit
def cross_entropy_of_rows(
    student: tl.tensor,  # where each row starts
    labels: tl.tensor,
    row_max: tl.tensor,
    rest: tl.tensor,  # sum(exp(logits - row_max)) over all classes but the target
    vocab: tl.tensor,
    distillation: Distillation,
) -> tl.tuple:
    """Return the loss, one over the softmax's total, and the gradient at the target."""
    known = check_labels(labels, distillation.mixture, vocab)
    target_logit = load_wide(student + labels, known)
    gap = row_max - transform_stored_logits(target_logit, labels, known, distillation.student)
    total = rest + exp(-gap)
    nll = tl.where(gap < 1.0, log1p(rest * exp(gap)), gap + tl.log(total))
    return nll, 1.0 / total, -rest / total


@triton.jit
def with_cross_entropy(
    gradient: tl.tensor,  # of the divergence, with respect to logits / temperature
    shifted: tl.tensor,  # the student's logits minus their row max
    is_target: tl.tensor,
    inverse_total: tl.tensor,
    target_grad: tl.tensor,
    distillation: Distillation,
) -> tl.tensor:
    weight: tl.tensor = distillation.cross_entropy_weight
    weight /= distillation.inverse_temperature
    nll_grad = tl.where(is_target, weight * target_grad, (weight * inverse_total) * exp(shifted))
    return distillation.divergence_weight * gradient + nll_grad
