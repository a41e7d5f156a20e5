"""Store a teacher's top-k log-probabilities, and distil from them with no teacher in memory."""

import torch
from torch import Tensor

import flce


@torch.no_grad()
def teacher_targets(hidden: Tensor, head: Tensor, labels: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the ids and the log-probabilities to store with a batch."""
    logprobs, ids = flce.linear_topk(hidden, head, k)
    return ids.masked_fill(labels[..., None] == -100, -100).int(), logprobs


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
