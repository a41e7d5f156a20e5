"""What the autograd Functions of all the losses share.

Each takes the three tensors that can get a gradient, and then `(operands, wanted, options)`. Each
returns the first `RETURNED` members of `Results`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce.operands import GRADIENTS, Operands, Results, Wanted
from flce.ops import tracing
from flce.ops.operators import Operator
from flce.ops.sharded_heads import check_whole
from flce.options import BaseOptions
from flce.plan.devices import describe
from flce.plan.routes import choose_row_route

RETURNED = 6
NO_GRADIENTS = (None,) * 6  # one for each argument of a Function
_HEAD_PARAMETERS = ("linear_weight", "linear_bias", "teacher_weight", "teacher_bias")
_SCALED = tuple(f"scaled_{name}" for name in GRADIENTS)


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
    more: Tensor | None = None,
) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*operands[:-3], results.softmax, results.scale, more)
    ctx.mark_non_differentiable(*[x for x in results[differentiable:] if x is not None])
    # An exported graph stores the gradients that the inputs needed when it was traced.
    pairs = zip(results[-3:], ctx.needs_input_grad, strict=False)
    is_whole = all(gradient is not None or not needed for gradient, needed in pairs)
    # Not through save_for_backward: autograd clones a gradient that something else holds.
    ctx.stored = _Stored(results[-3:], results.unit, operands[:3]) if is_whole else None
    ctx.options = options


class _Stored:
    def __init__(self, gradients: Any, unit: Tensor | None, trained: Any) -> None:
        self.gradients, self.unit = gradients, unit
        self.dtypes = [None if tensor is None else tensor.dtype for tensor in trained]


def refuse_double_backward(name: str) -> None:
    # `once_differentiable` would stay silent when grad_output is a constant.
    if torch.is_grad_enabled():
        raise RuntimeError(f"flce.{name} does not support double backward, got create_graph=True")


def load(ctx: Any, grad_output: Tensor) -> Operands:
    """Return the operands of a backward pass that makes the gradients."""
    *saved, scale, _ = ctx.saved_tensors
    if ctx.options.reduction == "mean":
        grad_output = grad_output * scale
    operands = Operands(*saved)._replace(divisor=None, grad_output=grad_output)
    for name in _HEAD_PARAMETERS:  # a sharding wrapper may have freed them since
        if (parameter := getattr(operands, name)) is not None:
            check_whole(name, parameter)
    return operands


def compute_gradients(ctx: Any, operator: Operator, operands: Operands) -> tuple[Any, ...]:
    run = operator if tracing.is_traced(operands) or operands.floats is not None else operator.run
    return (*run(operands, tuple(ctx.needs_input_grad[:3]), ctx.options)[-3:], None, None, None)


def scale_stored(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
    """Return forward's gradients times grad_output, in their own memory where the dtype allows."""
    options, stored, ctx.stored = ctx.options, ctx.stored, None  # a second backward computes them
    pairs = list(zip(stored.gradients, stored.dtypes, strict=True))
    is_traced = tracing.is_traced((grad_output, *stored.gradients))
    if options.reduction == "none":  # only dX is stored
        target = Operands(*ctx.saved_tensors[:-2]).target
        assert target is not None
        grad_output = grad_output.where(target.long() != options.ignore_index, 0)[..., None]
    elif not is_traced:
        device = describe(grad_output.device, options.backend)
        if choose_row_route(device, options)[0] == "fused":
            return (
                *_scale_in_triton(pairs, grad_output, stored.unit, device.sms),
                None,
                None,
                None,
            )
    # PyTorch would round a factor without dimensions to the 16 bits of the other operand.
    factor = torch.atleast_1d(grad_output if stored.unit is None else grad_output * stored.unit)
    scaled = [
        None if gradient is None
        else (gradient.to(factor.dtype) * factor).to(dtype) if is_traced  # which reuses the memory
        else torch.mul(gradient, factor, out=_room_for(gradient, dtype))
        for gradient, dtype in pairs
    ]  # fmt: skip
    return (*scaled, None, None, None)


def _room_for(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)


def _scale_in_triton(
    pairs: list[tuple[Any, Any]], grad_output: Tensor, unit: Tensor | None, sms: int
) -> list[Tensor | None]:
    from flce.kernels.rows.scale import scaling

    scaled = [None if x is None else _room_for(x, dtype) for x, dtype in pairs]
    memory = {"grad_output": grad_output, "unit": unit, **dict(zip(_SCALED, scaled, strict=True))}
    memory.update(zip(GRADIENTS, [gradient for gradient, _ in pairs], strict=True))
    kinds = tuple([None if x is None else (x.numel(), x.dtype, dtype) for x, dtype in pairs])
    scaling(kinds, unit is not None, sms).run(memory)
    return scaled
