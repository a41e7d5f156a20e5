"""The statistics that a loss can return."""

from typing import Any, NamedTuple

from torch import Tensor


class LossStats(NamedTuple):
    """What a cross-entropy gives with `return_stats=True`. Only `loss` is differentiable.

    Attributes:
        z_loss: The part of `loss` that `z_loss` added, reduced in the same way.
        counted_tokens: The number of tokens that are not ignored, as an int64 scalar.
        lse: Each token's log-sum-exp, or 0 where it is ignored.
        argmax: Each token's first likeliest class, or -1 where it is ignored.
    """

    loss: Tensor
    z_loss: Tensor
    counted_tokens: Tensor
    lse: Tensor
    argmax: Tensor


def loss_or_stats(results: Any) -> Tensor | LossStats:
    if results.counted is None:
        return results.loss
    return LossStats(results.loss, results.z_loss, results.counted, results.lse, results.argmax)


class DistillationStats(NamedTuple):
    """What `linear_jsd` gives with `return_stats=True`. Only `loss` is differentiable.

    The others have one unweighted number a token. An ignored token has 0, and an argmax of -1.

    Attributes:
        divergence: The divergence, without any cross-entropy.
        entropy: The student's entropy, after the temperature.
        argmax: The student's likeliest class.
    """

    loss: Tensor
    divergence: Tensor
    entropy: Tensor
    argmax: Tensor


def loss_or_distillation_stats(results: Any) -> Tensor | DistillationStats:
    if results.divergence is None:
        return results.loss
    return DistillationStats(results.loss, results.divergence, results.entropy, results.argmax)
