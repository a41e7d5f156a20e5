"""Per-token losses whose masked sum takes three GEMMs, and whose other uses are still right.

Forward makes the gradients of the masked sum. Backward checks that the caller's loss is a multiple
of that sum, and otherwise makes them again.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

import flce
from flce.lazy.calls import call
from flce.ops.run import is_capturing

_IGNORED = -100
_ROUNDINGS = 8  # of the few products between the caller's loss and its gradient


def token_losses(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    mask: Tensor | None,
    may_wait: bool = True,  # for the device, in backward
    **options: Any,
) -> Tensor:
    """Return each token's cross-entropy, or 0 where `mask` is. A `group` shards the vocabulary."""
    if mask is not None:
        labels = labels.masked_fill(mask == 0, _IGNORED)
    # A frozen head and sampled gradients cost the same under any loss.
    gains = weight.requires_grad and options.get("grad_precision") != "sampled"
    may_wait = may_wait and not is_capturing(hidden.device)
    if mask is None or not (gains and may_wait and torch.is_grad_enabled()):
        return 0 - call(flce.linear_logprobs, hidden, weight, labels, **options).logprobs
    weights = mask.detach().float().masked_fill(labels == _IGNORED, 0)
    latest: dict[str, Tensor] = {}

    def masked_sum(scores: flce.TokenScores) -> Tensor:
        latest["logprobs"] = scores.logprobs  # those of the last call keep their gradient
        return (scores.logprobs * weights).sum()

    total, _ = call(flce.linear_objective, hidden, weight, labels, masked_sum, **options)
    return _ThroughSum.apply(total, latest.pop("logprobs"), weights)


class _ThroughSum(torch.autograd.Function):
    """Send the losses' gradient to their masked sum if it can stand for it, or else to each."""

    @staticmethod
    def forward(ctx: Any, total: Tensor, logprobs: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(weights)
        return 0 - logprobs

    @staticmethod
    def backward(ctx: Any, of_losses: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (weights,) = ctx.saved_tensors
        gradient = -of_losses.masked_fill(weights == 0, 0)
        if weights.numel() == 0 or is_capturing(gradient.device):
            return None, gradient, None
        heaviest = weights.abs().argmax().reshape(1)
        factor = (gradient.take(heaviest) / weights.take(heaviest)).nan_to_num()[0]
        allowed = _ROUNDINGS * torch.finfo(torch.float32).eps * gradient.abs()
        if ((gradient - factor * weights).abs() <= allowed).all() & gradient.isfinite().all():
            return factor, None, None
        warnings.warn(
            "flce: the loss is not a multiple of the token losses' sum under loss_mask, so the "
            "head's gradients are made twice. They are right, but a call without loss_mask is "
            "quicker for this loss.",
            stacklevel=2,
        )
        return None, gradient, None
