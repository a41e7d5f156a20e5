"""A token's loss, and the terms of its logit gradient, from its softmax.

With p the softmax and w the smoothing weights, the gradient of a token's loss is

    (nll_coeff + lse_coeff) * p  -  nll_coeff * [class is the target]  -  smoothing / V * w

Gradients of lse and of the entropy add `p * (a + b * log(p))`: see `Criterion.score_factors`.
"""

import triton
import triton.language as tl

from flce.kernels.elementwise import (
    LOG2_E,
    exp,
    finite_exponent,
    load_wide,
    log1p,
    one_minus_exp,
    tempered,
    through_softcap,
    untempered,
)
from flce.operands import Criterion, TokenResults, Transform


@triton.jit
def check_labels(labels: tl.tensor, criterion: Criterion, vocab: tl.tensor) -> tl.tensor:
    """Return which labels count. Launch the caller with `launch.WITH_ASSERTS`."""
    counted = labels != criterion.ignore_index
    in_range = (labels >= 0) & (labels < vocab)
    tl.device_assert(in_range | ~counted, "flce: a target is neither a class nor ignore_index")
    return counted & in_range


@triton.jit
def mean_smoothing_weight(criterion: Criterion) -> tl.tensor:
    if criterion.mean_smoothing_weight is not None:
        return tl.load(criterion.mean_smoothing_weight)
    else:
        return tl.full((), 1.0, tl.float32)


@triton.jit
def _nll_coeff(labels: tl.tensor, counted: tl.tensor, criterion: Criterion) -> tl.tensor:
    coeff = tl.full(labels.shape, 1.0, tl.float32)
    if criterion.class_weight is not None:
        coeff = tl.load(criterion.class_weight + labels, mask=counted, other=0.0)
    if criterion.smoothing is not None:
        coeff *= 1.0 - criterion.smoothing
    return coeff


@triton.jit
def _times_token_weight(
    values: tl.tensor, tokens: tl.tensor, counted: tl.tensor, criterion: Criterion
) -> tl.tensor:
    if criterion.token_weights is not None:
        values *= tl.load(criterion.token_weights + tokens, mask=counted, other=0.0)
    return tl.where(counted, values, 0.0)


@triton.jit
def _token_loss(
    tokens: tl.tensor,
    labels: tl.tensor,
    counted: tl.tensor,
    lse: tl.tensor,
    nll: tl.tensor,
    mean_logit: tl.tensor,  # mean(w * logits); read under label smoothing only
    criterion: Criterion,
) -> tl.tensor:
    coeff = _nll_coeff(labels, counted, criterion)
    loss = coeff * nll
    if criterion.smoothing is not None:
        loss = tl.where(coeff == 0.0, 0.0, loss)  # under a smoothing of 1 the target may be masked
        loss += criterion.smoothing * (mean_smoothing_weight(criterion) * lse - mean_logit)
    if criterion.z_loss is not None:
        loss += criterion.z_loss * lse * lse
    return _times_token_weight(loss, tokens, counted, criterion)


@triton.jit
def rebase(total: tl.tensor, moment: tl.tensor, delta: tl.tensor) -> tl.tuple:
    """Return sum(exp(x)) and sum(exp(x) * x) after adding `delta` to every x."""
    factor = exp(delta)
    return total * factor, (moment + total * finite_exponent(delta)) * factor


@triton.jit
def finish_tokens(
    results: TokenResults,
    tokens: tl.tensor,
    present: tl.tensor,
    counted: tl.tensor,
    labels: tl.tensor,
    target_logit: tl.tensor,
    shift: tl.tensor,
    rest: tl.tensor,  # sum(exp(x)) with x = logits - shift, over all classes but the target
    moment: tl.tensor,  # sum(exp(x) * x), likewise; read for the entropy only
    mean_logit: tl.tensor,
    argmax: tl.tensor,
    criterion: Criterion,
) -> tl.tensor:
    """Store the tokens' results, and return their lse."""
    gap = shift - target_logit
    target_exp = exp(-gap)
    log_total = tl.where(gap == 0.0, log1p(rest), tl.log(rest + target_exp))
    lse, nll = shift + log_total, gap + log_total
    loss = _token_loss(tokens, labels, counted, lse, nll, mean_logit, criterion)
    tl.store(results.loss + tokens, loss, mask=present)
    softmax = results.softmax + 3 * tokens
    tl.store(softmax, tl.where(counted, shift, 0.0), mask=present)
    tl.store(softmax + 1, tl.where(counted, log_total, 0.0), mask=present)
    tl.store(softmax + 2, tl.where(counted, nll, 0.0), mask=present)
    if results.argmax is not None:
        tl.store(results.argmax + tokens, tl.where(counted, argmax, -1), mask=present)
    if results.entropy is not None:
        entropy = log_total - (moment + target_exp * finite_exponent(-gap)) / (rest + target_exp)
        entropy = tl.where(~counted | (entropy < 0.0), 0.0, entropy)  # rounding can go below 0
        tl.store(results.entropy + tokens, entropy, mask=present)
    return lse


@triton.jit
def load_softmax(softmax: tl.tensor, tokens: tl.tensor, counted: tl.tensor) -> tl.tuple:
    """Return the shift, log-total and nll that `finish_tokens` wrote."""
    softmax += 3 * tokens
    return (
        tl.load(softmax, mask=counted, other=0.0),
        tl.load(softmax + 1, mask=counted, other=0.0),
        tl.load(softmax + 2, mask=counted, other=0.0),
    )


@triton.jit
def gradient_terms(
    labels: tl.tensor, counted: tl.tensor, lse: tl.tensor, criterion: Criterion
) -> tl.tuple:
    """Return `nll_coeff` and `lse_coeff`: the loss's derivatives in the nll and in the lse."""
    lse_coeff = tl.zeros(lse.shape, tl.float32)
    if criterion.smoothing is not None:
        lse_coeff += criterion.smoothing * mean_smoothing_weight(criterion)
    if criterion.z_loss is not None:
        lse_coeff += 2.0 * criterion.z_loss * lse
    return _nll_coeff(labels, counted, criterion), lse_coeff


@triton.jit
def gradient_scale(
    grad_output: tl.tensor,
    tokens: tl.tensor,
    counted: tl.tensor,
    criterion: Criterion,
    transform: Transform,
) -> tl.tensor:
    """Return the scale of a token's whole logit gradient. It is 0 for an ignored token."""
    scale = tl.load(grad_output, mask=counted, other=0.0)
    if transform.scale is not None:
        scale *= transform.scale
    scale = tempered(scale, transform, tokens, counted)
    return _times_token_weight(scale, tokens, counted, criterion)


@triton.jit
def gradient_factors(
    softmax: tl.tensor,
    grad_output: tl.tensor,  # each token's own pointer
    tokens: tl.tensor,
    labels: tl.tensor,
    readable: tl.tensor,  # the tokens to load: at least the counted ones
    counted: tl.tensor,
    vocab: tl.tensor,
    criterion: Criterion,
    transform: Transform,
) -> tl.tuple:
    """Return the per-token factors of `logit_gradient`.

    Away from the target, the gradient is p * (p_coeff + log_coeff * log(p)). At the target it is
    `target_grad`. Label smoothing subtracts `uniform` * w from both.
    """
    shift, log_total, nll = load_softmax(softmax, tokens, readable)
    scale = gradient_scale(grad_output, tokens, readable, criterion, transform)
    nll_coeff, lse_coeff = gradient_terms(labels, counted, shift + log_total, criterion)
    p_coeff = scale * (nll_coeff + lse_coeff)
    target_grad = scale * (lse_coeff * exp(-nll) - nll_coeff * one_minus_exp(-nll))
    uniform, log_coeff = tl.zeros_like(scale), tl.zeros_like(scale)
    if criterion.smoothing is not None:
        uniform = scale * criterion.smoothing / vocab
    if criterion.score_factors is not None:
        constant = load_wide(criterion.score_factors + 2 * tokens, readable)
        log_coeff = load_wide(criterion.score_factors + 2 * tokens + 1, readable)
        if transform.scale is not None:
            constant, log_coeff = constant * transform.scale, log_coeff * transform.scale
        constant = tempered(constant, transform, tokens, readable)
        log_coeff = tempered(log_coeff, transform, tokens, readable)
        p_coeff += constant
        target_grad += exp(-nll) * (constant + log_coeff * finite_exponent(-nll))
    return shift, log_total, p_coeff, log_coeff, target_grad, uniform


@triton.jit
def logit_gradient(
    logits: tl.tensor,  # (rows, classes), transformed
    tokens: tl.tensor,
    present: tl.tensor,
    classes: tl.tensor,
    labels: tl.tensor,
    factors: tl.tuple,  # from `gradient_factors`
    criterion: Criterion,
    transform: Transform,
    vocab: tl.tensor,
) -> tl.tensor:
    """Return the gradient of a block of raw logits, as they were before the transform."""
    shift, log_total, p_coeff, log_coeff, target_grad, uniform = factors
    log2_probability = (logits - shift[:, None]) * LOG2_E - (log_total * LOG2_E)[:, None]
    factor = p_coeff[:, None]
    if criterion.score_factors is not None:
        factor += (log_coeff * (1.0 / LOG2_E))[:, None] * finite_exponent(log2_probability)
    gradient = factor * tl.exp2(log2_probability)
    gradient = tl.where(classes[None, :] == labels[:, None], target_grad[:, None], gradient)
    if criterion.smoothing is not None:
        uniform = uniform[:, None]
        if criterion.smoothing_weight is not None:
            uniform *= smoothing_weights(classes, criterion, vocab)[None, :]
        gradient -= uniform
    return through_softcap(gradient, untempered(logits, transform, tokens, present), transform)


@triton.jit
def smoothing_weights(classes: tl.tensor, criterion: Criterion, vocab: tl.tensor) -> tl.tensor:
    return load_wide(criterion.smoothing_weight + classes, classes < vocab)
