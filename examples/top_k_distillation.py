"""Distil from a teacher's stored top-k log-probabilities, with no teacher in memory."""

from torch import Tensor

import flce


def top_k_loss(
    hidden: Tensor,  # (..., H)
    head: Tensor,
    teacher_ids: Tensor,  # (..., K), with -100 for a place or a token to ignore
    teacher_logprobs: Tensor,  # (..., K)
) -> Tensor:
    """Return the mean KL from the teacher, whose k probabilities are rescaled to add up to 1."""

    def objective(scores: flce.TokenScores, teacher: Tensor, known: Tensor) -> Tensor:
        teacher = teacher.float().where(known, -1e30).log_softmax(-1)
        return (teacher.exp() * (teacher - scores.logprobs)).where(known, 0).sum()

    known = teacher_ids != -100
    total, _ = flce.linear_objective(hidden, head, teacher_ids, objective, teacher_logprobs, known)
    return total / known.any(-1).sum().clamp_min(1)
