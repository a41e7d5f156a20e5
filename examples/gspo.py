"""GSPO: one clipped ratio for each whole completion. A chunk never splits a row."""

import torch
from torch import Tensor

import flce


def gspo_loss(
    hidden: Tensor,  # (completions, T, H)
    head: Tensor,
    labels: Tensor,  # (completions, T), with -100 for prompts and padding
    advantages: Tensor,  # (completions,)
    old_logprobs: Tensor,
    clip: float = 4e-4,
) -> tuple[Tensor, flce.TokenScores]:
    def objective(
        scores: flce.TokenScores, advantages: Tensor, old: Tensor, mask: Tensor
    ) -> Tensor:
        ratio = ((scores.logprobs - old).where(mask, 0).sum(1) / mask.sum(1).clamp_min(1)).exp()
        clipped = ratio.clamp(1 - clip, 1 + clip)
        return -torch.minimum(ratio * advantages, clipped * advantages).mean()

    return flce.linear_objective(
        hidden, head, labels, objective, advantages, old_logprobs, labels != -100
    )
