"""What the two cross-entropies do around their operators."""

from torch import Tensor

from flce.ops.operator import LossOperator, Tensors
from flce.ops.reduction import LossStats, loss_scale, loss_stats
from flce.options import Options


def run_criterion(
    operator: LossOperator[Options],
    trained: Tensors,
    target: Tensor,
    weight: Tensor | None,
    token_weights: Tensor | None,
    divisor: float | Tensor | None,
    options: Options,
) -> Tensor | LossStats:
    target = target.long()
    flat_weights = None if token_weights is None else token_weights.flatten()
    scale = loss_scale(target, weight, divisor, options)
    loss, softmax, argmax = operator(
        (*trained, target.flatten(), weight, flat_weights), scale, options
    )
    if options.reduction == "none" and target.ndim != 1:
        loss = loss.view(target.shape)
    if options.return_stats:
        return loss_stats(loss, softmax, argmax, target, token_weights, scale, options)
    return loss
