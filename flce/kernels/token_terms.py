"""A token's loss, and the terms of its logit gradient, from its softmax.

With p the softmax and w the class weights, the gradient of a token's loss is

    (on_target + everywhere) * p  -  on_target * [class is the target]  -  smoothing / V * w
"""

import triton
import triton.language as tl

from flce.kernels.elementwise import LOG2_E, exp, load_wide, one_minus_exp, through_softcap
from flce.operands import Criterion, TokenResults, Transform


@triton.jit
def check_labels(labels: tl.tensor, criterion: Criterion, vocab: tl.tensor) -> tl.tensor:
    """Return which labels count. Launch the caller with `launch.WITH_ASSERTS`."""
    counted = labels != criterion.ignore_index
    in_range = (labels >= 0) & (labels < vocab)
    tl.device_assert(in_range | ~counted, "flce: a target is neither a class nor ignore_index")
    return counted & in_range


@triton.jit
def _mean_class_weight(criterion: Criterion) -> tl.tensor:
    if criterion.mean_class_weight is not None:
        return tl.load(criterion.mean_class_weight)
    else:
        return tl.full((), 1.0, tl.float32)


@triton.jit
def _target_share(labels: tl.tensor, counted: tl.tensor, criterion: Criterion) -> tl.tensor:
    share = tl.full(labels.shape, 1.0, tl.float32)
    if criterion.class_weight is not None:
        share = tl.load(criterion.class_weight + labels, mask=counted, other=0.0)
    if criterion.smoothing is not None:
        share *= 1.0 - criterion.smoothing
    return share


@triton.jit
def _times_token_weight(
    values: tl.tensor, tokens: tl.tensor, counted: tl.tensor, criterion: Criterion
) -> tl.tensor:
    if criterion.token_weights is not None:
        values *= tl.load(criterion.token_weights + tokens, mask=counted, other=0.0)
    return tl.where(counted, values, 0.0)


@triton.jit
def token_loss(
    tokens: tl.tensor,
    labels: tl.tensor,
    counted: tl.tensor,
    lse: tl.tensor,
    nll: tl.tensor,
    mean_logit: tl.tensor,  # mean(w * logits); read under label smoothing only
    criterion: Criterion,
) -> tl.tensor:
    loss = _target_share(labels, counted, criterion) * nll
    if criterion.smoothing is not None:
        loss += criterion.smoothing * (_mean_class_weight(criterion) * lse - mean_logit)
    if criterion.z_loss is not None:
        loss += criterion.z_loss * lse * lse
    return _times_token_weight(loss, tokens, counted, criterion)


@triton.jit
def store_results(
    results: TokenResults,
    tokens: tl.tensor,
    present: tl.tensor,
    counted: tl.tensor,
    loss: tl.tensor,
    shift: tl.tensor,
    log_total: tl.tensor,
    nll: tl.tensor,
    argmax: tl.tensor,
) -> None:
    tl.store(results.loss + tokens, loss, mask=present)
    softmax = results.softmax + 3 * tokens
    tl.store(softmax, tl.where(counted, shift, 0.0), mask=present)
    tl.store(softmax + 1, tl.where(counted, log_total, 0.0), mask=present)
    tl.store(softmax + 2, tl.where(counted, nll, 0.0), mask=present)
    if results.argmax is not None:
        tl.store(results.argmax + tokens, tl.where(counted, argmax, -1), mask=present)


@triton.jit
def load_softmax(softmax: tl.tensor, tokens: tl.tensor, counted: tl.tensor) -> tl.tuple:
    """Return the shift, log-total and nll that `store_results` wrote."""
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
    """Return `on_target` and `everywhere`."""
    everywhere = tl.zeros(lse.shape, tl.float32)
    if criterion.smoothing is not None:
        everywhere += criterion.smoothing * _mean_class_weight(criterion)
    if criterion.z_loss is not None:
        everywhere += 2.0 * criterion.z_loss * lse
    return _target_share(labels, counted, criterion), everywhere


@triton.jit
def gradient_scale(
    upstream: tl.tensor,
    tokens: tl.tensor,
    counted: tl.tensor,
    criterion: Criterion,
    transform: Transform,
) -> tl.tensor:
    """Return what multiplies a token's whole logit gradient: 0 for an ignored one."""
    scale = tl.load(upstream, mask=counted, other=0.0)
    if transform.scale is not None:
        scale *= transform.scale
    return _times_token_weight(scale, tokens, counted, criterion)


@triton.jit
def gradient_factors(
    scale: tl.tensor,
    labels: tl.tensor,
    counted: tl.tensor,
    lse: tl.tensor,
    nll: tl.tensor,
    criterion: Criterion,
) -> tl.tuple:
    """Return the factor of p, and the gradient at the target, for `logit_gradient`."""
    on_target, everywhere = gradient_terms(labels, counted, lse, criterion)
    at_target = everywhere * exp(-nll) - on_target * one_minus_exp(-nll)
    return scale * (on_target + everywhere), scale * at_target


@triton.jit
def logit_gradient(
    logits: tl.tensor,  # (rows, classes), transformed
    classes: tl.tensor,
    labels: tl.tensor,
    shift: tl.tensor,
    log_total: tl.tensor,
    scale: tl.tensor,
    of_probability: tl.tensor,
    at_target: tl.tensor,
    criterion: Criterion,
    transform: Transform,
    vocab: tl.tensor,
) -> tl.tensor:
    """Return the gradient of a block of bare products, given their rows' softmax."""
    probability = tl.exp2((logits - shift[:, None]) * LOG2_E - (log_total * LOG2_E)[:, None])
    gradient = of_probability[:, None] * probability
    gradient = tl.where(classes[None, :] == labels[:, None], at_target[:, None], gradient)
    if criterion.smoothing is not None:
        uniform = (scale * criterion.smoothing / vocab)[:, None]
        gradient -= times_class_weight(uniform, classes, criterion, vocab)
    return through_softcap(gradient, logits, transform)


@triton.jit
def times_class_weight(
    values: tl.tensor, classes: tl.tensor, criterion: Criterion, vocab: tl.tensor
) -> tl.tensor:
    if criterion.class_weight is not None:
        values *= load_wide(criterion.class_weight + classes, classes < vocab)[None, :]
    return values
