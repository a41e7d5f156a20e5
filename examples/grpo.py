"""GRPO with a KL term and an entropy bonus, in three GEMMs."""

import torch
from torch import Tensor

import flce


def grpo_loss(
    hidden: Tensor,  # (completions, T, H)
    head: Tensor,
    labels: Tensor,  # (completions, T), with -100 for prompts and padding
    advantages: Tensor,  # (completions,)
    old_logprobs: Tensor,
    reference_logprobs: Tensor,
    clip: float = 0.2,
    kl_weight: float = 0.04,
    entropy_bonus: float = 0.01,
) -> tuple[Tensor, flce.TokenScores]:
    def objective(
        scores: flce.TokenScores, advantages: Tensor, old: Tensor, reference: Tensor, mask: Tensor
    ) -> Tensor:
        ratio, gap = (scores.logprobs - old).exp(), reference - scores.logprobs
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
        kl = gap.exp() - gap - 1
        assert scores.entropy is not None
        losses = kl_weight * kl - gain - entropy_bonus * scores.entropy
        return losses.where(mask, 0).sum() / count

    mask = labels != -100
    count = mask.sum().clamp_min(1)
    per_row = (advantages[:, None], old_logprobs, reference_logprobs, mask)
    return flce.linear_objective(hidden, head, labels, objective, *per_row, entropy=True)
