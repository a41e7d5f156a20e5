"""Cross-entropy for callers that already hold logits."""

import dataclasses
import warnings
from typing import Any, Literal, overload

import torch
from torch import Tensor

from flce import _compat
from flce.operands import RETURNED, Operands, Results, Wanted
from flce.ops import autograd, checks
from flce.ops.autograd import Call
from flce.ops.operators import Operator
from flce.ops.reduction import LossStats, loss_or_stats
from flce.ops.run import run_pass
from flce.options import Backend, Options, Reduction


@overload
def cross_entropy(
    input: Tensor, target: Tensor, *, weight: Tensor | None = ..., reduction: Reduction = ...,
    ignore_index: int | None = ..., label_smoothing: float = ..., logit_scale: float = ...,
    softcap: float | None = ..., z_loss: float = ..., token_weights: Tensor | None = ...,
    divisor: float | Tensor | None = ..., return_stats: Literal[False] = ...,
    inplace_backward: bool = ..., backend: Backend = ...,
) -> Tensor: ...  # fmt: skip
@overload
def cross_entropy(
    input: Tensor, target: Tensor, *, weight: Tensor | None = ..., reduction: Reduction = ...,
    ignore_index: int | None = ..., label_smoothing: float = ..., logit_scale: float = ...,
    softcap: float | None = ..., z_loss: float = ..., token_weights: Tensor | None = ...,
    divisor: float | Tensor | None = ..., return_stats: Literal[True],
    inplace_backward: bool = ..., backend: Backend = ...,
) -> LossStats: ...  # fmt: skip
@overload
def cross_entropy(
    input: Tensor, target: Tensor, *, weight: Tensor | None = ..., reduction: Reduction = ...,
    ignore_index: int | None = ..., label_smoothing: float = ..., logit_scale: float = ...,
    softcap: float | None = ..., z_loss: float = ..., token_weights: Tensor | None = ...,
    divisor: float | Tensor | None = ..., return_stats: bool, inplace_backward: bool = ...,
    backend: Backend = ...,
) -> Tensor | LossStats: ...  # fmt: skip
def cross_entropy(
    input: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weights: Tensor | None = None,
    divisor: float | Tensor | None = None,
    return_stats: bool = False,
    inplace_backward: bool = False,
    backend: Backend = "auto",
) -> Tensor | LossStats:
    """Compute the cross-entropy of logits, reading them once each way.

    Args:
        input: Logits, `(..., V)`. Unlike in `F.cross_entropy`, the classes are always last.
        target: Class indices, `(...)`.
        inplace_backward: Write the gradient over the logits. Autograd then refuses any later use
            of their saved values, a second backward included.

    The other arguments, and the result, are those of `linear_cross_entropy`.
    """
    call = check(
        input, target, weight, token_weights, divisor, reduction=reduction,
        ignore_index=ignore_index, label_smoothing=label_smoothing, logit_scale=logit_scale,
        softcap=softcap, z_loss=z_loss, return_stats=return_stats,
        inplace_backward=inplace_backward, backend=backend,
    )  # fmt: skip
    return loss_or_stats(autograd.apply("cross_entropy", OPERATOR, call))


def check(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    token_weights: Tensor | None,
    divisor: float | Tensor | None,
    **values: Any,
) -> Call:
    checks.check_classes("input", input)
    checks.check_criterion(input, input.shape[-1], target, weight, token_weights)
    options = checks.make_options(Options, input.dtype, **values)
    checks.check_backend_without_head(options)
    if options.inplace_backward and _compat.in_functorch_transform():
        raise ValueError("inplace_backward must be False under torch.func's transforms, got True")
    as_tensor, as_number = checks.split_divisor(divisor, options.reduction, input.device)
    operands = Operands(input, None, None, target, weight, token_weights, as_tensor)
    return Call(operands, options, as_number)


class CrossEntropy(torch.autograd.Function):
    """Forward keeps three numbers a row, from which backward makes the gradient in one read."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, _: None, __: None, operands: Operands, wanted: Wanted,
        options: Options,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        results = run_pass(operands, wanted, options)
        CrossEntropy.save(ctx, operands, results, options)
        return results[:RETURNED]

    @staticmethod
    def save(ctx: Any, operands: Operands, results: Results, options: Options) -> None:
        if options.inplace_backward and _compat.saved_tensor_hooks() is not None:
            warnings.warn(
                "flce.cross_entropy gives the gradient a buffer of its own, despite "
                "inplace_backward: under activation checkpointing or other saved-tensor hooks, "
                "autograd would not notice that another operation's saved logits were overwritten",
                stacklevel=2,
            )
            options = dataclasses.replace(options, inplace_backward=False)
        autograd.save(ctx, operands, results, options)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        autograd.refuse_double_backward("cross_entropy")
        if grad_output is None:
            return autograd.NO_GRADIENTS
        backward = autograd.Backward(ctx, OPERATOR)
        operands = backward.operands(grad_output)
        if not (ctx.options.inplace_backward and autograd.needs_operator(operands)):
            return backward.computed(operands)
        logits = operands.input.detach()
        _OVERWRITE(operands._replace(input=logits), (True, False, False), ctx.options)
        return (logits, *autograd.NO_GRADIENTS[1:])


OPERATOR = Operator("cross_entropy", Options, CrossEntropy)
_OVERWRITE = Operator("cross_entropy_", Options, None, overwrites_input=True)
