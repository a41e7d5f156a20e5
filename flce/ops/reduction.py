"""The statistics that a loss can return."""

from typing import Any, NamedTuple

from torch import Tensor


class LossStats(NamedTuple):
    """What `return_stats=True` gives. Only `loss` is differentiable."""

    loss: Tensor
    z_loss: Tensor  # the part of `loss` that `z_loss` added, reduced in the same way
    counted_tokens: Tensor  # an int64 scalar
    lse: Tensor  # shaped like the target; 0 where it is ignored
    argmax: Tensor  # likewise; -1 where it is ignored


def loss_or_stats(results: Any) -> Tensor | LossStats:
    if results.counted is None:
        return results.loss
    return LossStats(results.loss, results.z_loss, results.counted, results.lse, results.argmax)


class DistillationStats(NamedTuple):
    """What `linear_jsd` gives with `return_stats=True`. Only `loss` is differentiable.

    The others have one unweighted number a token. An ignored token has 0, and an argmax of -1.
    """

    loss: Tensor
    divergence: Tensor  # without any cross-entropy
    entropy: Tensor  # of the student, after the temperature
    argmax: Tensor  # likewise


def loss_or_distillation_stats(results: Any) -> Tensor | DistillationStats:
    if results.divergence is None:
        return results.loss
    return DistillationStats(results.loss, results.divergence, results.entropy, results.argmax)
