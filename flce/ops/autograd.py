"""What the autograd Functions of all the losses share.

Each takes the three tensors that can get a gradient, and then `(operands, wanted, options)`. Each
returns the first `RETURNED` members of `Results`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce.operands import Operands, Results, Wanted
from flce.ops import checkpoint, tracing
from flce.ops.operators import Operator
from flce.ops.precomputed import Precomputed, take
from flce.ops.run import run_pass
from flce.ops.sharded_heads import check_whole
from flce.options import BaseOptions

NO_GRADIENTS = (None,) * 6  # one for each argument of a Function
_SOFTMAX = Operands._fields.index("softmax")  # the first operand of backward
_SAVED = Operands._fields.index("grad_output")  # so many operands of backward come from forward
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
    if options.grad_samples:
        # Also without gradients: both runs of a checkpoint must advance the generator alike.
        input = operands.input
        offsets = torch.rand(input.shape[:-1], dtype=options.loss_dtype, device=input.device)
        operands = operands._replace(offsets=offsets if True in wanted else None)
    if True in wanted:
        options = checkpoint.noted_in(options)
    if tracing.is_traced(operands):
        return operator(operands, wanted, options)
    if True in wanted:
        return Results(*operator.autograd.apply(*operands[:3], operands, wanted, options))
    return run_pass(operands, wanted, options)


def save(
    ctx: Any,
    operands: Operands,
    results: Results,
    options: BaseOptions,
    differentiable: int = 1,  # how many of the results are
    more: tuple[Tensor | None, ...] = (),
) -> None:
    precomputed: Any = checkpoint.NOTHING_PRECOMPUTED
    if options.checkpoint:
        shapes = checkpoint.precomputed_shapes(operands, ctx.needs_input_grad[:3], options)
        precomputed = checkpoint.to_save(results, shapes, operands.input)
    scale = results.scale if options.reduction == "mean" else None
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(
        *operands[:_SOFTMAX], results.softmax, results.samples, scale, *precomputed, *more
    )
    ctx.mark_non_differentiable(*[x for x in results[differentiable:] if isinstance(x, Tensor)])
    ctx.options, ctx.precomputed = with_count(options, results), None
    # An exported graph stores the gradients that the inputs needed when it was traced.
    for gradient, needed in zip(results[-3:], ctx.needs_input_grad, strict=False):
        if needed and gradient is None and results.saved is None:
            return
    # Not through save_for_backward: autograd clones a gradient that something else holds.
    if not options.checkpoint:
        ctx.precomputed = Precomputed(operands, results, options)


def with_count(options: Any, results: Results) -> Any:
    """Hand backward the count that forward has read, so that it need not wait again."""
    if results.most_counted is None:
        return options
    return dataclasses.replace(options, max_counted=results.most_counted)


def refuse_double_backward(name: str) -> None:
    # `once_differentiable` would stay silent when grad_output is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(f"flce.{name} does not support double backward, got create_graph=True")


def needs_operator(operands: Operands) -> bool:
    """Whether a backward must go through the custom operator: it is traced, or its forward was."""
    return tracing.is_traced(operands) or operands.floats is not None


class Saved(NamedTuple):
    operands: Operands
    scale: Any
    recomputed: Results | None
    more: Any


class Backward:
    """One backward through what `save` has saved."""

    def __init__(self, ctx: Any, operator: Operator) -> None:
        self.ctx, self.operator = ctx, operator

    @functools.cached_property
    def saved(self) -> Saved:
        """A checkpoint lets a backward read the saved tensors only once."""
        tensors = self.ctx.saved_tensors
        (scale, *rest), count = tensors[_SAVED:], len(checkpoint.NOTHING_PRECOMPUTED)
        operands = Operands(*tensors[:_SAVED])
        return Saved(operands, scale, checkpoint.recomputed(rest[:count]), rest[count:])

    def gradients(self, grad_output: Tensor) -> tuple[Any, ...]:
        return self.from_precomputed(grad_output) or self.computed(self.operands(grad_output))

    def from_precomputed(self, grad_output: Tensor) -> tuple[Any, ...] | None:
        """Scale the gradients that forward has made, if it has. Each can be taken only once."""
        options, precomputed = self.ctx.options, take(self.ctx)
        if options.checkpoint and self.saved.recomputed is not None:
            precomputed = Precomputed(self.saved.operands, self.saved.recomputed, options)
        # A tracer cannot follow a pass over a saved E, which is no operator.
        if precomputed is None or (
            precomputed.saved is not None and tracing.is_traced((grad_output,))
        ):
            return None
        if options.reduction == "none":  # only dX is precomputed, and perhaps E
            target = self.saved.operands.target
            assert target is not None
            grad_output = grad_output.where(target.long() != options.ignore_index, 0)[..., None]
        return (*precomputed.times(grad_output), None, None, None)

    def operands(self, grad_output: Tensor | None = None) -> Operands:
        """Return the operands of a pass that makes the gradients."""
        if self.ctx.options.reduction == "mean":
            grad_output = grad_output * self.saved.scale
        operands = self.saved.operands._replace(grad_output=grad_output)
        if operands.linear_weight is not None:
            for name in _HEAD_PARAMETERS:  # a sharding wrapper may have freed them since
                if (parameter := getattr(operands, name)) is not None:
                    check_whole(name, parameter)
        return operands

    def computed(self, operands: Operands) -> tuple[Any, ...]:
        self.ctx.precomputed = None
        run = self.operator if needs_operator(operands) else run_pass
        results = run(operands, tuple(self.ctx.needs_input_grad[:3]), self.ctx.options)
        return (*results[-3:], None, None, None)
