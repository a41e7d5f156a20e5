"""The steps over every token at once, in plain PyTorch. `kernels.rows.totals` has their twins."""

import torch
from torch import Tensor

from flce.operands import Criterion, Mean, Totals


def mean_scale(mean: Mean, tokens: int, vocab: int, is_mean: bool) -> None:
    target, ignore_index, class_weight, divisor, scale = mean
    if not is_mean or target is None:
        if divisor is None:
            scale.fill_(tokens if is_mean else 1).reciprocal_()
        else:
            scale.copy_(divisor.reshape(())).reciprocal_()
        return
    counted = target != ignore_index
    if divisor is not None:
        total = divisor.reshape(())
    elif class_weight is not None:
        # The clamp keeps a bad label from a stray read; the loss itself reports it.
        total = class_weight[target.clamp(0, vocab - 1)].where(counted, 0).sum()
    else:
        total = counted.sum()
    scale.copy_(total.to(scale.dtype).where(counted.any(), 1).reciprocal())


def total_tokens(totals: Totals, criterion: Criterion | None, tokens: int) -> None:
    def reduce(values: Tensor, out: Tensor) -> None:
        if totals.loss is not None:
            values = values.sum() if totals.scale is None else values.sum() * totals.scale
        out.copy_(values)

    if totals.loss is not None:
        reduce(totals.token_loss, totals.loss)
    if totals.logprobs is not None:
        totals.logprobs.copy_(0 - totals.token_loss)  # not -loss, which gives ignored tokens -0.0
    if totals.lse is None or totals.softmax is None:
        return
    lse = torch.add(totals.softmax[:, 0], totals.softmax[:, 1], out=totals.lse)
    if totals.counted is not None and totals.z_loss is not None and criterion is not None:
        counted = criterion.target != criterion.ignore_index
        z_loss = criterion.z_loss * lse.square() if criterion.z_loss else torch.zeros_like(lse)
        if criterion.token_weights is not None:
            z_loss = z_loss * criterion.token_weights.where(counted, 0)
        reduce(z_loss, totals.z_loss)
        totals.counted.copy_(counted.sum())


def smoothing_weights(bias: Tensor | None, criterion: Criterion) -> None:
    """Share the smoothing among the classes that the bias does not mask, by their weights."""
    out, mean = criterion.smoothing_weight, criterion.mean_smoothing_weight
    assert out is not None
    assert mean is not None
    unmasked = torch.ones_like(out, dtype=torch.bool) if bias is None else bias != -torch.inf
    out.copy_(unmasked).div_(out.mean())
    if criterion.class_weight is not None:
        out.mul_(criterion.class_weight.where(unmasked, 0))
    mean.copy_(out.mean())
