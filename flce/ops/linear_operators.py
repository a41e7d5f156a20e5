"""The linear loss as two custom operators, and the autograd that joins them.

Forward makes the gradients too when backward will only have to scale them. Otherwise, and on any
backward after the first, the backward operator recomputes the logits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flce.backends import linear
from flce.backends.stored import float16_upstream, scale_stored, stored_dtype
from flce.operands import Criterion, GradientDtypes, Head, TokenResults
from flce.ops.checks import check_labels_on_cpu
from flce.ops.reduction import reduce
from flce.ops.schema import OPTIONS_SCHEMA, none_as_empty, option_values, refuse_double_backward
from flce.options import Options

_TENSORS = (
    "Tensor input, Tensor linear_weight, Tensor? linear_bias, Tensor target, Tensor? weight, "
    "Tensor? token_weights"
)


def gradients_to_store(head: Head, options: Options) -> list[bool]:
    """Return, for each tensor of the head, whether forward should make its gradient."""
    grad_enabled = torch.is_grad_enabled()
    needed = [grad_enabled and tensor is not None and tensor.requires_grad for tensor in head]
    # A row of dX belongs to one token, so it can still be scaled by that token's upstream value.
    only_input = not (needed[1] or needed[2])
    deferred = options.recompute or options.reduction == "none"
    return needed if only_input or not deferred else [False, False, False]


def _dtypes(head: Head, chosen: Sequence[bool], stored_for: Options | None) -> GradientDtypes:
    dtypes = [
        tensor.dtype if tensor is not None and wanted else None
        for tensor, wanted in zip(head, chosen, strict=True)
    ]
    if stored_for is not None:
        dtypes = [dtype and stored_dtype(dtype, stored_for) for dtype in dtypes]
    return GradientDtypes(*dtypes)


def _empty_gradients(head: Head, dtypes: GradientDtypes) -> list[Tensor | None]:
    return [
        None if tensor is None or dtype is None else tensor.new_empty(tensor.shape, dtype=dtype)
        for tensor, dtype in zip(head, dtypes, strict=True)
    ]


@torch.library.custom_op(
    "flce::linear_cross_entropy",
    mutates_args=(),
    schema=f"({_TENSORS}, Tensor? scale, bool[] store, {OPTIONS_SCHEMA}) -> "
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def linear_forward(*arguments: Any) -> tuple[Tensor, ...]:
    """Return the loss, softmax, argmax, the stored gradients' unit, and those three gradients."""
    head, (target, weight, token_weights, scale, store) = Head(*arguments[:3]), arguments[3:8]
    options = Options(*arguments[8:])
    criterion = Criterion.of(target, weight, token_weights, options)
    check_labels_on_cpu(criterion.target, head.weight.shape[0], options.ignore_index)
    upstream = unit = None
    if any(store):
        upstream = target.new_ones((), dtype=options.loss_dtype) if scale is None else scale
        if options.compute_dtype == torch.float16:
            lifted = float16_upstream(criterion, options)
            upstream, unit = lifted, upstream / lifted
    results, stored = linear.forward(
        head, criterion, options, upstream, _dtypes(head, store, options)
    )
    loss = reduce(results.loss, scale, options)
    return none_as_empty([loss, results.softmax, results.argmax, unit, *stored], loss)


@linear_forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    head, target, store = Head(*arguments[:3]), arguments[3], arguments[7]
    options = Options(*arguments[8:])
    results = TokenResults.empty(target, options)
    loss = reduce(results.loss, None, options)
    unit = loss.new_empty(()) if any(store) and options.compute_dtype == torch.float16 else None
    stored = _empty_gradients(head, _dtypes(head, store, options))
    return none_as_empty([loss, results.softmax, results.argmax, unit, *stored], loss)


@torch.library.custom_op(
    "flce::linear_cross_entropy_backward",
    mutates_args=(),
    schema=f"({_TENSORS}, Tensor softmax, Tensor upstream, bool[] needed, {OPTIONS_SCHEMA}) -> "
    "(Tensor, Tensor, Tensor)",
)
def linear_backward(*arguments: Any) -> tuple[Tensor, ...]:
    head, (softmax, upstream, needed) = Head(*arguments[:3]), arguments[6:9]
    target, weight, token_weights = arguments[3:6]
    options = Options(*arguments[9:])
    criterion = Criterion.of(target, weight, token_weights, options)
    wanted = _dtypes(head, needed, None)
    gradients = linear.backward(head, criterion, options, softmax.contiguous(), upstream, wanted)
    return none_as_empty(gradients, softmax)


@linear_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    head, (softmax, _upstream, needed) = Head(*arguments[:3]), arguments[6:9]
    return none_as_empty(_empty_gradients(head, _dtypes(head, needed, None)), softmax)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _loss, softmax, _argmax, unit, *stored = output
    ctx.options, ctx.argument_count = Options(*inputs[8:]), len(inputs)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[:7], softmax)
    # Not through save_for_backward: autograd clones a gradient that something else still holds.
    ctx.stored = stored if any(inputs[7]) else None
    ctx.unit, ctx.dtypes = unit, _dtypes(Head(*inputs[:3]), inputs[7], None)


def _backward(ctx: Any, upstream: Tensor | None, *_: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_double_backward("linear_cross_entropy")
    gradients: list[Tensor | None] = []
    if upstream is not None:
        gradients = (_recompute if ctx.stored is None else _scale_stored)(ctx, upstream)
    return (*gradients, *[None] * (ctx.argument_count - len(gradients)))


def _recompute(ctx: Any, upstream: Tensor) -> list[Tensor | None]:
    *tensors, scale, softmax = ctx.saved_tensors
    needed = list(ctx.needs_input_grad[:3])
    upstream = upstream if scale is None else upstream * scale
    gradients = linear_backward(*tensors, softmax, upstream, needed, *option_values(ctx.options))
    return [
        gradient if wanted else None for gradient, wanted in zip(gradients, needed, strict=True)
    ]


def _scale_stored(ctx: Any, upstream: Tensor) -> list[Tensor | None]:
    options, stored, ctx.stored = ctx.options, ctx.stored, None
    if options.reduction == "none":
        counted = ctx.saved_tensors[3] != options.ignore_index
        upstream = upstream.where(counted, 0)[:, None]
    if options.compute_dtype == torch.float16:
        upstream = upstream * ctx.unit
    gradients: list[Tensor | None] = []
    for gradient, dtype in zip(stored, ctx.dtypes, strict=True):
        if dtype is None:
            gradients.append(None)
        elif type(gradient) is Tensor:
            gradients.append(scale_stored(gradient, upstream, dtype, options))
        else:  # torch.compile is tracing, and will reuse the stored memory by itself
            gradients.append((gradient.to(upstream.dtype) * upstream).to(dtype))
    return gradients


linear_forward.register_autograd(_backward, setup_context=_setup_context)
