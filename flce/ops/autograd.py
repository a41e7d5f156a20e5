"""What the autograd Functions of all the losses share.

Each takes the three tensors that can get a gradient, and then `(operands, wanted, options)`. Each
returns the first `RETURNED` members of `Results`.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce.operands import Operands, Results, Wanted
from flce.ops import tracing
from flce.ops.operators import Operator
from flce.ops.sharded_heads import check_whole
from flce.ops.stored import StoredGradients
from flce.options import BaseOptions

RETURNED = 6
NO_GRADIENTS = (None,) * 6  # one for each argument of a Function
_SOFTMAX = Operands._fields.index("softmax")  # the first operand of backward
_HEAD_PARAMETERS = ("linear_weight", "linear_bias", "teacher_weight", "teacher_bias")


class Call(NamedTuple):
    """A public function's arguments, checked."""

    operands: Operands
    options: Any
    divisor: float | None = None  # one that is no tensor yet


def wanted_gradients(operands: Operands) -> Wanted:
    if not torch.is_grad_enabled():
        return (False, False, False)
    input, weight, bias = operands[:3]
    return (
        input.requires_grad,
        weight is not None and weight.requires_grad,
        bias is not None and bias.requires_grad,
    )


def apply(name: str, operator: Operator, call: Call) -> Any:
    """Run forward by the shortest way that leaves no one blind. Return its `Results`."""
    operands, options, divisor = call
    if divisor is not None:  # as a tensor it may change without a new plan or a new graph
        one = operands.input.new_ones((), dtype=options.loss_dtype)
        operands = operands._replace(divisor=one * divisor)
    wanted = wanted_gradients(operands)
    tracing.refuse_other_derivatives(name, operands)
    if tracing.is_traced(operands):
        return operator(operands, wanted, options)
    if True in wanted:
        return Results(*operator.autograd.apply(*operands[:3], operands, wanted, options))
    return operator.run(operands, wanted, options)


def save(
    ctx: Any,
    operands: Operands,
    results: Results,
    options: BaseOptions,
    differentiable: int = 1,  # how many of the results are
    more: tuple[Tensor | None, ...] = (),
) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*operands[:_SOFTMAX], results.softmax, results.scale, *more)
    ctx.mark_non_differentiable(*[x for x in results[differentiable:] if isinstance(x, Tensor)])
    ctx.options, ctx.stored = options, None
    if results.most_counted is not None:
        ctx.options = dataclasses.replace(options, max_counted=results.most_counted)
    # An exported graph stores the gradients that the inputs needed when it was traced.
    for gradient, needed in zip(results[-3:], ctx.needs_input_grad, strict=False):
        if needed and gradient is None and results.kept is None:
            return
    # Not through save_for_backward: autograd clones a gradient that something else holds.
    ctx.stored = StoredGradients(operands, results, options)


def refuse_double_backward(name: str) -> None:
    # `once_differentiable` would stay silent when grad_output is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(f"flce.{name} does not support double backward, got create_graph=True")


def load(ctx: Any, grad_output: Tensor) -> Operands:
    """Return the operands of a backward pass that makes the gradients."""
    return load_with_more(ctx, grad_output)[0]


def load_with_more(ctx: Any, grad_output: Tensor | None = None) -> tuple[Operands, Any]:
    """Also return what else was saved. A checkpoint lets a backward read all this only once."""
    saved = ctx.saved_tensors
    scale, *more = saved[_SOFTMAX + 1 :]
    if ctx.options.reduction == "mean":
        grad_output = grad_output * scale
    operands = Operands(*saved[: _SOFTMAX + 1])._replace(grad_output=grad_output)
    if operands.linear_weight is not None:
        for name in _HEAD_PARAMETERS:  # a sharding wrapper may have freed them since
            if (parameter := getattr(operands, name)) is not None:
                check_whole(name, parameter)
    return operands, more


def needs_operator(operands: Operands) -> bool:
    """Whether a backward must go through the custom operator: it is traced, or its forward was."""
    return tracing.is_traced(operands) or operands.floats is not None


def compute_gradients(ctx: Any, operator: Operator, operands: Operands) -> tuple[Any, ...]:
    run = operator if needs_operator(operands) else operator.run
    return (*run(operands, tuple(ctx.needs_input_grad[:3]), ctx.options)[-3:], None, None, None)


def can_use_stored(ctx: Any, grad_output: Tensor) -> bool:
    """A tracer cannot follow a pass over a kept E, which is no operator."""
    if ctx.stored is not None and ctx.stored.kept is not None and tracing.is_traced((grad_output,)):
        ctx.stored = None
    return ctx.stored is not None


def scale_stored(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
    stored, ctx.stored = ctx.stored, None  # a second backward computes them
    if ctx.options.reduction == "none":  # only dX is stored, and perhaps E
        target = Operands(*ctx.saved_tensors[:_SOFTMAX]).target
        assert target is not None
        grad_output = grad_output.where(target.long() != ctx.options.ignore_index, 0)[..., None]
    return (*stored.times(grad_output), None, None, None)
