"""One class's part of a Jensen-Shannon divergence, mixed in log space."""

import triton
import triton.language as tl

from flce.kernels.elementwise import INFINITY, exp, one_minus_exp
from flce.kernels.interpreter import fast_log
from flce.operands import Mixture


@triton.jit
def counted_tokens(tokens: tl.tensor, present: tl.tensor, mixture: Mixture) -> tl.tensor:
    if mixture.target is not None:
        labels = tl.load(mixture.target + tokens, mask=present, other=mixture.ignore_index)
        present = labels != mixture.ignore_index
    return present


@triton.jit
def _plain_kl(log_a: tl.tensor, log_b: tl.tensor) -> tl.tensor:
    impossible = (log_a == -INFINITY) & (log_b < INFINITY)  # a NaN in either must show
    return exp(log_a) * tl.where(impossible, 0.0, log_a - log_b)


@triton.jit
def divergence_terms(
    log_q: tl.tensor, log_p: tl.tensor, mixture: Mixture, THROUGH_SOFTMAX: tl.constexpr
) -> tl.tuple:
    """Return the terms of the divergence, and their gradient in `log_q`.

    A softmax ignores a multiple of q in that gradient. THROUGH_SOFTMAX picks the multiple with
    which equal models give exactly 0.
    """
    if mixture.teacher_share is None:
        terms, gradient = _plain_kl(log_p, log_q), -exp(log_p)
        if THROUGH_SOFTMAX:
            gradient += exp(log_q)
    elif mixture.student_share is None:
        terms = _plain_kl(log_q, log_p)
        gradient = terms if THROUGH_SOFTMAX else terms + exp(log_q)
    else:
        gap = tl.where(log_p == log_q, 0.0, log_p - log_q)
        teacher_leads, distance = gap > 0.0, tl.abs(gap)
        greater_share = tl.where(teacher_leads, mixture.teacher_share, mixture.student_share)
        lesser_share = tl.where(teacher_leads, mixture.student_share, mixture.teacher_share)
        ratio = exp(-distance)
        # lead is log(greater / M), which is -log(1 - x); lag is log(lesser / M).
        x = lesser_share * one_minus_exp(-distance)
        if mixture.minority_share is not None:
            # Where the minority leads, M lies so near the lesser that lead - distance cancels.
            # There the series gives -lag instead.
            flipped = greater_share == mixture.minority_share
            posterior = tl.fdiv(greater_share, greater_share + lesser_share * ratio)
            x = tl.where(flipped, posterior * one_minus_exp(-distance), x)
        # The series keeps its digits for nearly equal models.
        series = 1 / 3 + x * (1 / 4 + x * (1 / 5 + x * (1 / 6 + x * (1 / 7))))
        series = x * (1.0 + x * (1 / 2 + x * series))
        near = x < 0.125
        lead = tl.where(near, series, -fast_log(greater_share + lesser_share * ratio))
        greater = exp(tl.where(teacher_leads, log_p, log_q))
        lag = lead - distance
        if mixture.minority_share is not None:
            lead = tl.where(near & flipped, distance - series, lead)
            lag = tl.where(near & flipped, -series, lag)
        greater_part = greater_share * greater * lead
        lesser_part = lesser_share * greater * tl.where(ratio == 0, 0.0, ratio * lag)
        terms = greater_part + lesser_part
        gradient = tl.where(teacher_leads, lesser_part, greater_part)
    return terms, gradient
