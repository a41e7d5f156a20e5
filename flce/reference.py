"""Each loss in a few lines of plain PyTorch: the definition, and the oracle of the tests.

These hold all the logits and check nothing. They compute in the dtype they are given.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def transform_logits(logits: Tensor, logit_scale: float, softcap: float | None) -> Tensor:
    if logit_scale != 1:
        logits = logits * logit_scale
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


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
) -> Tensor:
    counted = target != ignore_index
    logits, labels = transform_logits(input[counted], logit_scale, softcap), target[counted].long()
    losses = F.cross_entropy(
        logits, labels, weight, reduction="none", label_smoothing=label_smoothing
    )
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
    return cross_entropy(F.linear(input, linear_weight, linear_bias), target, **options)
