"""A softmax over some of the classes, and how such parts join: slices of a row, or shards."""

import torch
from torch import Tensor

from flce.backends.portable import cross_entropy as portable
from flce.backends.portable.row_steps import RowSteps
from flce.operands import Criterion, TokenResults, Transform

# Some numbers of each token, in float64. The nll of a target outside the part is -1.
Part = dict[str, Tensor]


def part_of(
    steps: RowSteps,
    logits: Tensor,
    classes: range,  # of the whole vocabulary
    vocab: int,
    target: Tensor,
    transform: Transform,  # with the bias of these classes
    criterion: Criterion,
    scratch: TokenResults,
) -> Part:
    labels = target - classes.start
    has_target = (labels >= 0) & (labels < len(classes))
    labels = labels.where(has_target, 0).where(target != criterion.ignore_index, -1)
    # With a smoothing of 1, the loss is the uniform term alone.
    smoothing = weight = mean_weight = None
    if criterion.smoothing is not None:
        smoothing = 1.0
        if criterion.smoothing_weight is not None:
            weight = criterion.smoothing_weight[classes.start : classes.stop]
            mean_weight = weight.mean()
    alone = Criterion(labels, -1, None, None, smoothing, weight, mean_weight, None)
    steps.statistics(logits, 0, transform, alone, scratch)

    shift, log_total, nll = scratch.softmax.to(torch.float64, copy=True).unbind(1)
    part = {"shift": shift, "log_total": log_total, "nll": nll.where(has_target, -1)}
    if smoothing is not None:
        share = torch.full_like(shift, len(classes) / vocab)
        part["uniform_nll"] = share * scratch.loss
        part["weight_share"] = share if mean_weight is None else share * mean_weight
    if scratch.argmax is not None:
        part["argmax"] = (scratch.argmax + classes.start).double()
    if scratch.entropy is not None:
        part["entropy"] = scratch.entropy.to(torch.float64, copy=True)
    return part


def joined(parts: Part) -> Part:
    """Join parts that are stacked along a first dimension, in the order of their classes."""
    shift, leader = parts["shift"].max(0)
    log_masses = parts["shift"] - shift + parts["log_total"]
    log_total = log_masses.logsumexp(0)
    log_shares, has_target = log_masses - log_total, parts["nll"] != -1
    nll = (parts["nll"] - log_shares).where(has_target, 0).sum(0).where(has_target.any(0), -1)
    whole = {"shift": shift, "log_total": log_total, "nll": nll}
    if "uniform_nll" in parts:
        terms = parts["uniform_nll"] - parts["weight_share"] * log_shares
        whole["uniform_nll"] = terms.where(parts["weight_share"] != 0, 0).sum(0)  # 0: all masked
        whole["weight_share"] = parts["weight_share"].sum(0)
    if "argmax" in parts:
        whole["argmax"] = parts["argmax"].gather(0, leader[None])[0]
    if "entropy" in parts:
        shares = log_shares.exp()
        whole["entropy"] = (shares * (parts["entropy"] - log_shares)).where(shares != 0, 0).sum(0)
    return whole


def store_whole(whole: Part, tokens: slice, criterion: Criterion, results: TokenResults) -> None:
    target, token_weights, rest = portable.split_criterion(criterion, tokens)
    softmax = torch.stack([whole["shift"], whole["log_total"], whole["nll"]], 1)
    argmax = whole["argmax"].long() if "argmax" in whole else None
    values = portable.token_results(
        softmax, whole.get("uniform_nll"), argmax, whole.get("entropy"), target, token_weights, rest
    )
    portable.store(values, results, tokens)
