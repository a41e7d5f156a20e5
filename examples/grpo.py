"""GRPO with a KL term and an entropy bonus, in three matrix products."""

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
        return (kl_weight * kl - gain - entropy_bonus * scores.entropy).where(mask, 0).sum()

    mask = labels != -100
    total, scores = flce.linear_objective(
        hidden, head, labels, objective, advantages[:, None], old_logprobs, reference_logprobs,
        mask, entropy=True,
    )  # fmt: skip
    return total / mask.sum().clamp_min(1), scores
