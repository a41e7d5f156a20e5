"""Run `SFTTrainer`'s head in three GEMMs instead of four.

The trainer asks the head for log-probabilities and then sums them, so their gradient is known up to
one scalar. Forward therefore computes the head's gradients, and backward checks that the upstream
gradient is the one that forward assumed.
"""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import flce

# For each loss_type, a token's weight in the loss from its log-probability.
_WEIGHTS: dict[str, Callable[[Tensor], Tensor]] = {"nll": torch.ones_like, "dft": torch.exp}
_ROUNDING = 1e-6  # of a few float32 operations
_weights_of: Callable[[Tensor], Tensor] | None = None


def with_known_loss(compute_loss: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compute_loss)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> Any:
        global _weights_of
        _weights_of = _WEIGHTS.get(self.args.loss_type)
        try:
            return compute_loss(self, *args, **kwargs)
        finally:
            _weights_of = None

    return wrapper


def target_scores(
    hidden: Tensor, weight: Tensor, targets: Tensor, linear_bias: Tensor | None, **options: Any
) -> flce.TokenScores:
    """`linear_logprobs`, without its fourth GEMM if called under `with_known_loss`."""

    def general(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> flce.TokenScores:
        return flce.linear_logprobs(hidden, weight, targets, linear_bias=bias, **options)

    weights_of = _weights_of
    if not (weights_of and torch.is_grad_enabled() and weight.requires_grad and len(targets)):
        return general(hidden, weight, linear_bias)

    def objective(scores: flce.TokenScores) -> Tensor:
        return (weights_of(scores.logprobs.detach()) * scores.logprobs).sum()

    total, scores = flce.linear_objective(
        hidden, weight, targets, objective, linear_bias=linear_bias, **options
    )
    device = hidden.device.type
    autocast = torch.autocast(
        device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    )
    logprobs, entropy = _ThroughTotal.apply(
        total, hidden, weight, linear_bias, scores, weights_of(scores.logprobs), autocast(general)
    )
    return scores._replace(logprobs=logprobs, entropy=entropy)


class _ThroughTotal(torch.autograd.Function):
    """Make detached scores differentiable: through their weighted sum, or else by a recompute."""

    @staticmethod
    def forward(
        ctx: Any, total: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor | None,
        scores: flce.TokenScores, weights: Tensor, general: Callable[..., flce.TokenScores],
    ) -> tuple[Tensor, Tensor | None]:  # fmt: skip
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, bias, weights)
        ctx.general = general
        return scores.logprobs.clone(), None if scores.entropy is None else scores.entropy.clone()

    @staticmethod
    def backward(ctx: Any, of_logprobs: Tensor | None, of_entropy: Tensor | None) -> Any:
        *operands, weights = ctx.saved_tensors
        if of_entropy is None:
            if of_logprobs is None:
                return (None,) * 7
            if (factor := _factor(of_logprobs, weights)) is not None:
                return factor, *[None] * 6
        warnings.warn(
            "this SFTTrainer's loss is not the one that its loss_type names, so flce computes the "
            "head's gradients a second time. They are right, but take longer than TRL's own.",
            stacklevel=2,
        )
        needed = ctx.needs_input_grad[1:4]
        with torch.enable_grad():  # use new leaves, or the operands' hooks would run twice
            operands = [
                x if x is None else x.detach().requires_grad_(x.requires_grad) for x in operands
            ]
            scores = ctx.general(*operands)
        pairs = [(scores.logprobs, of_logprobs), (scores.entropy, of_entropy)]
        outputs, upstream = zip(*[pair for pair in pairs if pair[1] is not None], strict=True)
        inputs = list(itertools.compress(operands, needed))
        found = iter(torch.autograd.grad(outputs, inputs, upstream))
        return None, *[next(found) if need else None for need in needed], None, None, None


def _factor(gradient: Tensor, weights: Tensor) -> Tensor | None:
    """Return the number that turns `weights` into `gradient`, if there is one."""
    heaviest = weights.argmax()
    factor = gradient[heaviest] / weights[heaviest].clamp_min(torch.finfo(weights.dtype).tiny)
    error = (gradient - factor * weights).abs().max()
    # This waits for the device, as SFTTrainer has just done for its metrics.
    if error > _ROUNDING * gradient[heaviest].abs():
        return None
    return factor.where(error.isfinite(), error)  # propagate any token's NaN
