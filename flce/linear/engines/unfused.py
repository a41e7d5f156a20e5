"""The cublas and portable routes: PyTorch's matrix products around a pair of row steps."""

import functools

import torch
from torch import Tensor

from flce.linear import shards
from flce.linear.engines import products
from flce.linear.engines.sharded_steps import sharded_steps
from flce.memory import Memory, views, without_autocast
from flce.operands import Criterion, Gradients, Head, Parts, TokenResults, Transform
from flce.options import Options
from flce.plan.passes import Pass
from flce.rowwise.passes import chunks_of, grad_output_of, scale_step, totals_step
from flce.rowwise.steps import RowSteps, row_steps

_FLOAT16_MAX = torch.finfo(torch.float16).max


def run(step: Pass, memory: Memory) -> None:
    parts, options, steps = views(step, memory), step.options, row_steps(step.route)
    head, criterion = Head.of(parts), Criterion.of(parts, options)
    if options.shards:
        steps = sharded_steps(steps, len(head.weight), options)
    if criterion.smoothing_weight is not None:
        bias = parts.get("whole_bias", head.bias)
        if head.bias is not None and bias is not None and bias is not head.bias:
            shards.join_classes(head.bias, bias, options)
        steps.smoothing_weights(bias, criterion)
    list(scale_step(step, parts, steps, options.vocab or len(head.weight)))
    grad_output = grad_output_of(step, parts)
    if "unit" in parts:
        lifted = _float16_grad_output(criterion, options)
        parts["unit"].copy_(grad_output / lifted)
        grad_output = lifted
    with without_autocast(head.input):
        _run_chunks(step, parts, steps, criterion, grad_output)
    if options.softcap is not None and step.schedule != "sweep":
        counted, results = criterion.target != options.ignore_index, TokenResults.of(parts)
        poison = products.nan_unless_finite(head.input).where(counted, 0)
        for values in (results.loss, results.softmax[:, 1], results.entropy):
            if values is not None:
                values.add_(poison)
    list(totals_step(step, parts, steps, criterion))


def _run_chunks(
    step: Pass, parts: Parts, steps: RowSteps, criterion: Criterion, grad_output: Tensor | None
) -> None:
    head, out, options = Head.of(parts), Gradients.of(parts), step.options
    transform, vocab = (
        Transform.of(head.bias, *options.scale_and_cap),
        len(head.weight),
    )
    typical_row = functools.cache(lambda: products.typical_row(head.weight))
    for tokens in chunks_of(step):
        inputs = products.counted_rows(head.input, criterion, tokens, parts["counted_input"])
        with products.summing_input_gradient(out, tokens, parts.get("input_sums")) as sums:
            for first in range(0, vocab, step.block.classes):
                area, corner = (slice(len(inputs)), slice(vocab - first)), (tokens.start, first)
                logits = parts["logits"][area]
                products.project(inputs, head.weight, first, logits)
                if step.schedule != "sweep":  # then a block is as wide as the vocabulary
                    steps.statistics(
                        logits, tokens.start, transform, criterion, TokenResults.of(parts)
                    )
                if grad_output is None:
                    continue
                in_place = parts["logit_gradient"] is parts["logits"]
                gradient = logits if in_place else parts["logit_gradient"][area]
                rounding = steps.gradient(
                    logits, gradient, corner, vocab, parts["softmax"], grad_output, transform,
                    criterion,
                )  # fmt: skip
                products.add_gradients(
                    gradient, corner, inputs, head.weight, sums, parts.get("column_sums")
                )
                if rounding is not None and sums.input is not None:
                    sums.input.addr_(rounding, typical_row())


def _float16_grad_output(criterion: Criterion, options: Options) -> Tensor:
    """Return the value that lifts the logit gradient high in float16's range.

    Made with 1/N instead, most of that gradient would underflow before the loss scale arrives.
    """
    target, smoothing = criterion.target, criterion.smoothing or 0.0
    logit_scale, _ = options.scale_and_cap
    bounds = torch.ones_like(target, dtype=torch.float32)  # of each token's logit gradient
    if criterion.class_weight is not None:  # only those of the targets: others may be far larger
        weights = criterion.class_weight[target.clamp(0, len(criterion.class_weight) - 1)]
        bounds = weights.abs() * (1 - smoothing)
    if criterion.smoothing_weight is not None:
        bounds = bounds + smoothing * criterion.smoothing_weight.abs().mean()
    if options.z_loss:
        bounds = bounds + 2 * options.z_loss * _FLOAT16_MAX * max(1.0, logit_scale)
    if criterion.token_weights is not None:
        bounds = bounds * criterion.token_weights.abs()
    bound = bounds.where(target != criterion.ignore_index, 0).max()
    return _FLOAT16_MAX / 4 / (bound * logit_scale).clamp_min(1e-20)
