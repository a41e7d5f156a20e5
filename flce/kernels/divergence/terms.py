"""One class's term of a Jensen-Shannon divergence. The mixture M is computed in log space."""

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
    impossible = (log_a == -INFINITY) & (log_b < INFINITY)  # a NaN in either must propagate
    return exp(log_a) * tl.where(impossible, 0.0, log_a - log_b)


@triton.jit
def divergence_terms(
    log_q: tl.tensor, log_p: tl.tensor, mixture: Mixture, THROUGH_SOFTMAX: tl.constexpr
) -> tl.tuple:
    """Return the terms of the divergence, and their gradient with respect to `log_q`.

    A softmax's backward cancels any multiple of q in that gradient. THROUGH_SOFTMAX adds the
    multiple that makes the gradient exactly 0 for equal models.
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
        p_is_greater, distance = gap > 0.0, tl.abs(gap)
        greater_share = tl.where(p_is_greater, mixture.teacher_share, mixture.student_share)
        lesser_share = tl.where(p_is_greater, mixture.student_share, mixture.teacher_share)
        ratio = exp(-distance)
        # Of p and q, log_hi is log(greater / M) = -log(1 - x), and log_lo is log(lesser / M).
        x = lesser_share * one_minus_exp(-distance)
        if mixture.minority_share is not None:
            # Where the greater has the minority share, M is so near the lesser that
            # log_hi - distance cancels. There the series computes -log_lo instead.
            flipped = greater_share == mixture.minority_share
            posterior = tl.fdiv(greater_share, greater_share + lesser_share * ratio)
            x = tl.where(flipped, posterior * one_minus_exp(-distance), x)
        # The series stays accurate for nearly equal models.
        series = 1 / 3 + x * (1 / 4 + x * (1 / 5 + x * (1 / 6 + x * (1 / 7))))
        series = x * (1.0 + x * (1 / 2 + x * series))
        near = x < 0.125
        log_hi = tl.where(near, series, -fast_log(greater_share + lesser_share * ratio))
        greater = exp(tl.where(p_is_greater, log_p, log_q))
        log_lo = log_hi - distance
        if mixture.minority_share is not None:
            log_hi = tl.where(near & flipped, distance - series, log_hi)
            log_lo = tl.where(near & flipped, -series, log_lo)
        greater_part = greater_share * greater * log_hi
        lesser_part = lesser_share * greater * tl.where(ratio == 0, 0.0, ratio * log_lo)
        terms = greater_part + lesser_part
        gradient = tl.where(p_is_greater, lesser_part, greater_part)
    return terms, gradient
