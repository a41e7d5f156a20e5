"""The mean's divisor, and the statistics that a loss can return."""

from typing import NamedTuple

import torch
from torch import Tensor

from flce.options import BaseOptions, Options


class LossStats(NamedTuple):
    """What `return_stats=True` gives. Only `loss` is differentiable."""

    loss: Tensor
    z_loss: Tensor  # the part of `loss` that `z_loss` added, reduced in the same way
    counted_tokens: Tensor  # an int64 scalar
    lse: Tensor  # shaped like the target; 0 where it is ignored
    argmax: Tensor  # likewise; -1 where it is ignored


def loss_scale(
    target: Tensor, weight: Tensor | None, divisor: float | Tensor | None, options: BaseOptions
) -> Tensor | None:
    """Return one over the mean's divisor, on the device. None for the other reductions."""
    if options.reduction != "mean":
        return None
    dtype = options.loss_dtype
    counted = target != options.ignore_index
    if divisor is None and weight is None:
        return counted.sum().clamp_min(1).to(dtype).reciprocal()
    if isinstance(divisor, Tensor):
        total = divisor.detach().reshape(()).to(dtype)
    elif divisor is not None:
        total = target.new_ones((), dtype=dtype) * divisor
    elif weight is not None:
        # The clamp keeps a bad label from a stray read; the loss itself reports it.
        labels = target.clamp(0, weight.shape[0] - 1)
        total = weight.detach()[labels].to(dtype).where(counted, 0).sum()
    return total.where(counted.any(), 1).reciprocal()


def divergence_scale(rows: Tensor, target: Tensor | None, options: BaseOptions) -> Tensor | None:
    if target is not None:
        return loss_scale(target, None, None, options)
    if options.reduction != "mean":
        return None
    return rows.new_full((), rows.shape[0], dtype=options.loss_dtype).clamp_min(1).reciprocal()


def reduce(per_token: Tensor, scale: Tensor | None, options: BaseOptions) -> Tensor:
    if options.reduction == "none":
        return per_token
    return per_token.sum() if scale is None else per_token.sum() * scale


def loss_stats(
    loss: Tensor,
    softmax: Tensor,
    argmax: Tensor,
    target: Tensor,  # in the caller's shape
    token_weights: Tensor | None,  # likewise
    scale: Tensor | None,
    options: Options,
) -> LossStats:
    counted = target != options.ignore_index
    lse = (softmax[:, 0] + softmax[:, 1]).detach().view(target.shape)
    z_loss = options.z_loss * lse.square() if options.z_loss else torch.zeros_like(lse)
    if token_weights is not None:
        z_loss = z_loss * token_weights.to(lse.dtype).where(counted, 0)
    return LossStats(
        loss, reduce(z_loss, scale, options), counted.sum(), lse, argmax.view(target.shape)
    )
