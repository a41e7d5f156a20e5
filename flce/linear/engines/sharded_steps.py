"""The row steps on one shard of the vocabulary: its own softmax, joined with the others'."""

import torch
import torch.nn.functional as F
from torch import Tensor

from flce.linear import shards
from flce.operands import Criterion, TokenResults, Transform
from flce.options import Options
from flce.rowwise import portable
from flce.rowwise.labels import assert_labels
from flce.rowwise.steps import RowSteps


def sharded_steps(steps: RowSteps, classes: int, options: Options) -> RowSteps:
    sharded = _ShardedSteps(steps, classes, options)
    return steps._replace(statistics=sharded.statistics, gradient=sharded.gradient)


class _ShardedSteps:
    def __init__(self, steps: RowSteps, classes: int, options: Options) -> None:
        self.steps, self.classes, self.options = steps, classes, options

    def statistics(
        self,
        logits: Tensor,
        first_token: int,
        transform: Transform,
        criterion: Criterion,
        results: TokenResults,
    ) -> None:
        tokens = slice(first_token, first_token + len(logits))
        target, token_weights, rest = portable.split_criterion(criterion, tokens)
        assert_labels(target, self.options.vocab, criterion.ignore_index)
        own = TokenResults._make(None if out is None else out[tokens] for out in results)
        columns = self._own_columns(logits, target, transform, rest, own)
        gathered = shards.gather(torch.stack([*columns.values()]), shards.group_of(self.options))
        parts = dict(zip(columns, gathered.unbind(1), strict=True))  # each (ranks, tokens)

        shift, leader = parts["shift"].max(0)
        log_masses = parts["shift"] - shift + parts["log_total"]
        log_total = log_masses.logsumexp(0)
        log_shares = log_masses - log_total
        nll = (parts["nll"] - log_shares).where(parts["nll"] != -1, 0).sum(0)
        uniform_nll = argmax = entropy = None
        if "uniform_nll" in parts:
            terms = parts["uniform_nll"] - parts["weight_share"] * log_shares
            uniform_nll = terms.where(parts["weight_share"] != 0, 0).sum(0)  # 0: all masked
        if "argmax" in parts:
            argmax = parts["argmax"].gather(0, leader[None])[0].long()
        if "entropy" in parts:
            shares = log_shares.exp()
            entropy = (shares * (parts["entropy"] - log_shares)).where(shares != 0, 0).sum(0)
        softmax = torch.stack([shift, log_total, nll], 1)
        joined = portable.token_results(
            softmax, uniform_nll, argmax, entropy, target, token_weights, rest
        )
        portable.store(joined, results, tokens)

    def _own_columns(
        self,
        logits: Tensor,
        target: Tensor,
        transform: Transform,
        criterion: Criterion,
        own: TokenResults,  # scratch
    ) -> dict[str, Tensor]:
        """Return this shard's numbers in float64. The nll of another shard's target is -1."""
        options, labels = self.options, target - self.options.first_class
        held = (labels >= 0) & (labels < self.classes)
        labels = labels.where(held, 0).where(target != criterion.ignore_index, -1)
        # With a smoothing of 1, the loss is the uniform term alone.
        smoothing = weight = mean_weight = None
        if criterion.smoothing is not None:
            smoothing, weight = (
                1.0,
                shards.own_weights(criterion, self.classes, options).smoothing_weight,
            )
            mean_weight = None if weight is None else weight.mean()
        alone = Criterion(labels, -1, None, None, smoothing, weight, mean_weight, None)
        self.steps.statistics(logits, 0, transform, alone, own)

        shift, log_total, nll = own.softmax.double().unbind(1)
        columns = {"shift": shift, "log_total": log_total, "nll": nll.where(held, -1)}
        if smoothing is not None:
            share = torch.full_like(shift, self.classes / options.vocab)
            columns["uniform_nll"] = share * own.loss
            columns["weight_share"] = share if mean_weight is None else share * mean_weight
        if own.argmax is not None:
            columns["argmax"] = (own.argmax + options.first_class).double()
        if own.entropy is not None:
            columns["entropy"] = own.entropy.double()
        return columns

    def gradient(
        self,
        logits: Tensor,
        out: Tensor,
        corner: tuple[int, int],
        _: int,
        softmax: Tensor,
        grad_output: Tensor,
        transform: Transform,
        criterion: Criterion,
    ) -> Tensor | None:
        first = self.options.first_class
        if transform.bias is not None:  # the step looks it up by class
            transform = transform._replace(bias=F.pad(transform.bias, (first, 0)))
        return self.steps.gradient(
            logits, out, (corner[0], first + corner[1]), self.options.vocab, softmax, grad_output,
            transform, criterion,
        )  # fmt: skip
