"""The row steps in plain PyTorch. `kernels.rows.token_terms` holds the same formulas for Triton."""

from typing import Any

import torch
from torch import Tensor

from flce.backends.labels import assert_labels
from flce.backends.portable.compiled import Caller
from flce.operands import FLOAT16_UNDERFLOW, Criterion, TokenResults, Transform


class PortableSteps:
    def __init__(self, call: Caller) -> None:
        self._call = call

    def statistics(
        self,
        logits: Tensor,
        first_token: int,
        transform: Transform,
        criterion: Criterion,
        results: TokenResults,
    ) -> None:
        tokens = slice(first_token, first_token + logits.shape[0])
        target, token_weights, rest = split_criterion(criterion, tokens)
        assert_labels(target, logits.shape[1], criterion.ignore_index)
        transform, temperatures = split_transform(transform, tokens)
        by_row = (logits, target, token_weights, temperatures)
        wanted = (results.argmax is not None, results.entropy is not None)
        store(self._call(_statistics, by_row, (transform, rest, *wanted), None), results, tokens)

    def gradient(
        self,
        logits: Tensor,
        out: Tensor,
        corner: tuple[int, int],
        vocab: int,
        softmax: Tensor,
        grad_output: Tensor,
        transform: Transform,
        criterion: Criterion,
    ) -> Tensor | None:
        (rows, width), (first_token, first_class) = logits.shape, corner
        tokens = slice(first_token, first_token + rows)
        target, token_weights, rest = split_criterion(criterion, tokens)
        classes = torch.arange(first_class, first_class + width, device=logits.device)
        grad_output = grad_output.expand(softmax.shape[0])[tokens]
        separate_out = None if out is logits else out
        factors = None if criterion.score_factors is None else criterion.score_factors[tokens]
        transform, temperatures = split_transform(transform, tokens)
        by_row = (
            logits, separate_out, target, token_weights, temperatures, factors, softmax[tokens],
            grad_output,
        )  # fmt: skip
        shared = (classes, vocab, transform, rest)
        return self._call(_gradient, by_row, shared, 0 if out is logits else 1)[0]


def store(values: TokenResults, results: TokenResults, tokens: slice) -> None:
    for out, value in zip(results, values, strict=True):
        if out is not None and value is not None:
            out[tokens] = value


def split_criterion(criterion: Criterion, tokens: slice) -> tuple[Tensor, Tensor | None, Criterion]:
    """Return a chunk's targets and token weights, and the criterion with nothing of size N."""
    target, token_weights = criterion.target, criterion.token_weights
    rest = criterion._replace(target=target.new_empty(0), token_weights=None, score_factors=None)
    return target[tokens], None if token_weights is None else token_weights[tokens], rest


def split_transform(transform: Transform, tokens: slice) -> tuple[Transform, Tensor | None]:
    return transform._replace(temperatures=None), transform.of_tokens(tokens).temperatures


def in_columns(transform: Transform) -> Transform:
    """Fold a chunk's temperatures into the scale and the cap, as `Options.scale_and_cap` does."""
    if transform.temperatures is None:
        return transform
    inverse: Any = transform.temperatures[:, None].reciprocal()
    softcap = None if transform.softcap is None else inverse * transform.softcap
    return Transform(transform.bias, inverse * given(transform.scale, 1.0), softcap)


def transformed(logits: Tensor, classes: Tensor, transform: Transform) -> Tensor:
    """Return a wide copy, which the caller may overwrite."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32), copy=True)
    if transform.bias is not None:
        logits += transform.bias[classes]
    if transform.scale is not None:
        logits *= transform.scale
    if transform.softcap is not None:
        logits.masked_fill_(logits.isposinf(), torch.nan)  # the cap must not hide an overflow
        logits.div_(transform.softcap).tanh_().mul_(transform.softcap)
        if transform.bias is not None:  # a masked class stays masked
            logits += transform.bias[classes].where(transform.bias[classes].isneginf(), 0)
    return logits


def softcap_slope(capped: Tensor, transform: Transform) -> Tensor | None:
    if transform.softcap is None:
        return None
    return (capped / transform.softcap).square_().neg_().add_(1).clamp_min_(0)


def given(number: float | None, otherwise: float) -> float:
    """Not `or`: a compiled step gets its floats as tensors."""
    return otherwise if number is None else number


def store_gradient(out: Tensor, gradient: Tensor, with_rounding: bool) -> Tensor | None:
    """Write a wide gradient, and use it up to find what rounding took from each row's sum."""
    out.copy_(gradient)
    if not with_rounding:
        return None
    lost = gradient.sub_(out)
    if out.dtype == torch.float16:
        torch.hardshrink(lost, FLOAT16_UNDERFLOW, out=lost)
    return lost.sum(1)


def _target_share(labels: Tensor, criterion: Criterion) -> Tensor | float:
    share = 1.0 - given(criterion.smoothing, 0.0)
    return share if criterion.class_weight is None else share * criterion.class_weight[labels]


def _mean_smoothing_weight(criterion: Criterion) -> Tensor | float:
    return 1.0 if criterion.mean_smoothing_weight is None else criterion.mean_smoothing_weight


def _statistics(
    logits: Tensor,
    target: Tensor,
    token_weights: Tensor | None,
    temperatures: Tensor | None,
    transform: Transform,
    criterion: Criterion,
    with_argmax: bool,
    with_entropy: bool,
) -> TokenResults:
    labels = target.where(target != criterion.ignore_index, 0)
    classes = torch.arange(logits.shape[1], device=logits.device)
    logits = transformed(logits, classes, in_columns(transform._replace(temperatures=temperatures)))
    argmax = logits.argmax(1) if with_argmax else None

    peak = finite(logits.amax(1))  # a whole shard of the vocabulary may be masked
    logits -= peak[:, None]
    gap = -logits.gather(1, labels[:, None])[:, 0]
    if criterion.smoothing is not None:
        weight = criterion.smoothing_weight
        mean_logit = (logits if weight is None else logits.where(weight != 0, 0) * weight).mean(1)
    exponents = finite(logits) if with_entropy else None
    terms = logits.exp_()
    moment = None if exponents is None else exponents.mul_(terms).sum(1)
    # The target is left out of the sum, so that 1 - p[target] keeps its digits.
    rest = terms.masked_fill_(classes == labels[:, None], 0).sum(1)
    log_total = torch.where(gap == 0, rest.log1p(), (rest + (-gap).exp()).log())

    uniform_nll = None
    if criterion.smoothing is not None:
        uniform_nll = _mean_smoothing_weight(criterion) * log_total - mean_logit
    entropy = None if moment is None else log_total - moment * (-log_total).exp()
    softmax = torch.stack([peak, log_total, gap + log_total], 1)
    return token_results(softmax, uniform_nll, argmax, entropy, target, token_weights, criterion)


def finite(exponents: Tensor) -> Tensor:
    """Lift -inf, so that exp(x) * x is 0 for a masked logit, not NaN."""
    return exponents.clamp_min(torch.finfo(exponents.dtype).min)


def token_results(
    softmax: Tensor,
    uniform_nll: Tensor | None,  # mean(-smoothing weights * log(p)), under label smoothing
    argmax: Tensor | None,
    entropy: Tensor | None,
    target: Tensor,
    token_weights: Tensor | None,
    criterion: Criterion,
) -> TokenResults:
    counted, (shift, log_total, nll) = target != criterion.ignore_index, softmax.unbind(1)
    share = _target_share(target.where(counted, 0), criterion)
    loss = share * nll
    if uniform_nll is not None:  # under a smoothing of 1 the target may be masked
        loss = loss.where(share + torch.zeros_like(loss) != 0, 0)
        loss = loss + uniform_nll * given(criterion.smoothing, 0.0)
    if criterion.z_loss is not None:
        loss = loss + criterion.z_loss * (shift + log_total).square()
    if token_weights is not None:
        loss = loss * token_weights
    return TokenResults(
        loss.where(counted, 0),
        softmax.where(counted[:, None], 0),
        None if argmax is None else argmax.where(counted, -1),
        None if entropy is None else entropy.where(counted, 0),
    )


def gradient_factors(
    labels: Tensor,  # (rows, 1), each a class
    token_weights: Tensor | None,
    softmax: Tensor,
    grad_output: Tensor,
    transform: Transform,
    criterion: Criterion,
) -> tuple[Tensor, Tensor | float, Tensor]:
    """Return each row's scale and, before it, the factor of p and the gradient at the target."""
    shift, log_total, nll = softmax.split(1, 1)
    scale = grad_output if token_weights is None else grad_output * token_weights
    on_target = _target_share(labels, criterion)
    everywhere = given(criterion.smoothing, 0.0) * _mean_smoothing_weight(criterion)
    if criterion.z_loss is not None:
        everywhere = everywhere + 2 * criterion.z_loss * (shift + log_total)
    at_target = everywhere * (-nll).exp() + on_target * (-nll).expm1()
    return scale[:, None] * given(transform.scale, 1.0), on_target + everywhere, at_target


def _gradient(
    products: Tensor,
    out: Tensor | None,  # None overwrites `products`
    target: Tensor,
    token_weights: Tensor | None,
    temperatures: Tensor | None,
    score_factors: Tensor | None,
    softmax: Tensor,
    grad_output: Tensor,
    classes: Tensor,
    vocab: int,
    transform: Transform,
    criterion: Criterion,
) -> tuple[Tensor | None]:
    counted = (target != criterion.ignore_index)[:, None]
    labels = target[:, None].where(counted, 0)
    transform = in_columns(transform._replace(temperatures=temperatures))
    shift, log_total, _ = softmax.split(1, 1)
    scale, of_probability, at_target = gradient_factors(
        labels, token_weights, softmax, grad_output, transform, criterion
    )
    logits = transformed(products, classes, transform)
    slope = softcap_slope(logits, transform)
    log_probability = logits.sub_(shift).sub_(log_total)
    exponents = None if score_factors is None else finite(log_probability)
    probability, of_scores = log_probability.exp_(), None
    if score_factors is not None and exponents is not None:
        constant, of_log = (score_factors * given(transform.scale, 1.0)).split(1, 1)
        of_scores = exponents.mul_(probability).mul_(of_log).addcmul_(probability, constant)
    gradient = probability.mul_(of_probability)
    torch.where(classes == labels, at_target, gradient, out=gradient)
    if criterion.smoothing is not None:
        weight = 1.0 if criterion.smoothing_weight is None else criterion.smoothing_weight[classes]
        gradient -= criterion.smoothing / vocab * weight
    gradient *= scale
    if of_scores is not None:
        gradient += of_scores
    if slope is not None:
        gradient *= slope
    out = products if out is None else out
    return (store_gradient(out, gradient.masked_fill_(~counted, 0), out.dtype != products.dtype),)
