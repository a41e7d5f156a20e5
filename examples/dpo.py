"""DPO. A row is one pair, so that no row's gradient depends on another row."""

import torch.nn.functional as F
from torch import Tensor

import flce


def dpo_loss(
    hidden: Tensor,  # (pairs, 2, T, H): the chosen answer, then the rejected one
    head: Tensor,
    labels: Tensor,  # (pairs, 2, T), with -100 for prompts and padding
    reference_logprobs: Tensor,  # (pairs, 2), of whole answers
    beta: float = 0.1,
) -> tuple[Tensor, flce.TokenScores]:
    def objective(scores: flce.TokenScores, reference: Tensor) -> Tensor:
        chosen, rejected = (scores.logprobs.sum(2) - reference).unbind(1)
        return -F.logsigmoid(beta * (chosen - rejected)).mean()

    return flce.linear_objective(hidden, head, labels, objective, reference_logprobs)
