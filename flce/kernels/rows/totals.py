"""Reductions over all tokens or classes: the mean's divisor, the totals, the smoothing weights.

One program computes each sum, so the result is deterministic.
"""

import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import INFINITY, load_wide
from flce.operands import Array, Criterion, Mean, Totals
from flce.runtime.launch import Dynamic, Launch

_BLOCK, _WARPS = tl.constexpr(4096), 16


@triton.jit
def write_scale(mean: Mean, token_count: tl.tensor, vocab: tl.tensor, MEAN: tl.constexpr) -> None:
    total = tl.full((), 1.0, tl.float32)
    if MEAN:
        count = token_count
        weights = tl.zeros((_BLOCK,), tl.float32)
        if mean.target is not None:
            counts = tl.zeros((_BLOCK,), tl.int32)
            for start in range(0, token_count, _BLOCK):
                tokens = start + tl.arange(0, _BLOCK)
                labels = tl.load(mean.target + tokens, tokens < token_count, mean.ignore_index)
                counted = labels != mean.ignore_index
                counts += counted.to(tl.int32)
                if mean.class_weight is not None:  # the loss's own kernel reports a bad label
                    known = counted & (labels >= 0) & (labels < vocab)
                    weights += load_wide(mean.class_weight + labels, known)
            count = tl.sum(counts, 0)
        if mean.divisor is not None:
            total = load_wide(mean.divisor, True)
        elif mean.class_weight is not None:
            total = tl.sum(weights, 0)
        else:
            total = count.to(tl.float32)
        total = tl.where(count > 0, total, 1.0)
    tl.store(mean.scale, tl.div_rn(1.0, total))


@triton.jit(do_not_specialize=["token_count"])
def _mean_scale(mean: Mean, token_count: tl.tensor, vocab: tl.tensor, MEAN: tl.constexpr) -> None:
    write_scale(mean, token_count, vocab, MEAN)


def mean_scale(mean: Mean, tokens: int, vocab: int, is_mean: bool) -> Launch:
    return Launch(_mean_scale, (1,), mean, tokens, vocab, MEAN=is_mean, num_warps=_WARPS)


@triton.jit(do_not_specialize=["token_count"])
def _total_tokens(
    totals: Totals,
    criterion: Criterion,  # read for the statistics alone
    token_count: tl.tensor,
) -> None:
    losses, z_losses = tl.zeros((_BLOCK,), tl.float32), tl.zeros((_BLOCK,), tl.float32)
    counts = tl.zeros((_BLOCK,), tl.int32)
    # The grid is one program if any sum is wanted. Otherwise the programs split the tokens.
    for start in range(tl.program_id(0) * _BLOCK, token_count, tl.num_programs(0) * _BLOCK):
        tokens = start + tl.arange(0, _BLOCK)
        present = tokens < token_count
        loss = load_wide(totals.token_loss + tokens, present)
        losses += loss
        if totals.logprobs is not None:  # not -loss, which gives ignored tokens -0.0
            tl.store(totals.logprobs + tokens, 0.0 - loss, mask=present)
        if totals.lse is not None:
            softmax = totals.softmax + 3 * tokens.to(tl.int64)
            lse = load_wide(softmax, present) + load_wide(softmax + 1, present)
            tl.store(totals.lse + tokens, lse, mask=present)
            if totals.counted is not None:
                labels = tl.load(criterion.target + tokens, present, criterion.ignore_index)
                counted = labels != criterion.ignore_index
                z_loss = tl.zeros_like(lse)
                if criterion.z_loss is not None:
                    z_loss = criterion.z_loss * (lse * lse)
                if criterion.token_weights is not None:
                    z_loss *= load_wide(criterion.token_weights + tokens, counted)
                if totals.loss is None:
                    tl.store(totals.z_loss + tokens, z_loss, mask=present)
                counts, z_losses = counts + counted.to(tl.int32), z_losses + z_loss
    if totals.counted is not None:
        tl.store(totals.counted, tl.sum(counts, 0))
    if totals.loss is not None:
        scale = 1.0
        if totals.scale is not None:
            scale = tl.load(totals.scale)
        tl.store(totals.loss, tl.sum(losses, 0) * scale)
        if totals.z_loss is not None:
            tl.store(totals.z_loss, tl.sum(z_losses, 0) * scale)


def total_tokens(totals: Totals, criterion: Criterion | None, tokens: int | Dynamic) -> Launch:
    has_sums = totals.loss is not None or totals.counted is not None
    grid = (1 if has_sums else ceil_div(len(totals.token_loss), _BLOCK.value),)
    criterion = None if totals.counted is None else criterion
    return Launch(_total_tokens, grid, totals, criterion, tokens, num_warps=_WARPS)


@triton.jit
def _smoothing_weights(
    bias: "tl.tensor | None",
    class_weight: "tl.tensor | None",
    out: tl.tensor,
    mean: tl.tensor,
    vocab: tl.tensor,
) -> None:
    share = 1.0
    if bias is not None:
        counts = tl.zeros((_BLOCK,), tl.int32)
        for start in range(0, vocab, _BLOCK):
            classes = start + tl.arange(0, _BLOCK)
            unmasked = (classes < vocab) & (load_wide(bias + classes, classes < vocab) != -INFINITY)
            counts += unmasked.to(tl.int32)
        share = tl.div_rn(1.0 * vocab, tl.sum(counts, 0).to(tl.float32))
    total = tl.zeros((_BLOCK,), tl.float32)
    for start in range(0, vocab, _BLOCK):
        classes = start + tl.arange(0, _BLOCK)
        unmasked = classes < vocab
        if bias is not None:
            unmasked &= load_wide(bias + classes, classes < vocab) != -INFINITY
        weights = tl.where(unmasked, share, 0.0)
        if class_weight is not None:
            weights *= load_wide(class_weight + classes, unmasked)
        tl.store(out + classes, weights, mask=classes < vocab)
        total += weights
    tl.store(mean, tl.div_rn(tl.sum(total, 0), 1.0 * vocab))


def smoothing_weights(bias: Array | None, criterion: Criterion) -> Launch:
    """Spread label smoothing over the classes that the bias does not mask, by class weight."""
    out, mean = criterion.smoothing_weight, criterion.mean_smoothing_weight
    assert out is not None
    arguments = (bias, criterion.class_weight, out, mean, len(out))
    return Launch(_smoothing_weights, (1,), *arguments, num_warps=_WARPS)
