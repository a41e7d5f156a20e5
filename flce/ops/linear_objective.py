"""Any loss over an LM head's per-token scores, in three products and without its logits."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from flce.linear import passes
from flce.ops import autograd, linear_logprobs, tracing
from flce.ops.autograd import Call
from flce.ops.linear_logprobs import LinearLogprobs, TokenScores
from flce.ops.objective import ChunkedObjective, Objective, PerRow, check_objective, evaluate
from flce.ops.stored import StoredGradients
from flce.options import Backend, ChunkSize, GradPrecision, MaxCounted, MaxScratch
from flce.plan.objective import plan_objective
from flce.plan.passes import Pass
from flce.plan.spec import Spec


def linear_objective(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    objective: Objective,
    *per_row: Tensor | None,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    max_scratch: MaxScratch = None,
    max_counted: MaxCounted = None,
    grad_precision: GradPrecision = None,
    chunk_size: ChunkSize = None,
    backend: Backend = "auto",
) -> tuple[Tensor, TokenScores]:
    """Sum `objective(scores, *per_row)` over chunks of whole rows of dimension 0.

    Args:
        objective: Takes a chunk's `TokenScores` and its rows of `per_row`, and returns a scalar:
            a sum over those rows, never their mean. It may close over no tensor that needs a
            gradient.
        per_row: Tensors that are cut along dimension 0 like the target, and get their gradients.

    The other arguments are those of `linear_logprobs`.

    Returns:
        The loss, and the scores of all tokens, detached.
    """
    call = check(
        input, linear_weight, target, linear_bias, objective, per_row, ignore_index=ignore_index,
        logit_scale=logit_scale, softcap=softcap, temperature=temperature, entropy=entropy,
        max_scratch=max_scratch, max_counted=max_counted, grad_precision=grad_precision,
        chunk_size=chunk_size, backend=backend,
    )  # fmt: skip
    return apply("linear_objective", call, objective, per_row)


def check(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    objective: Objective,
    per_row: PerRow,
    **values: Any,
) -> Call:
    call = linear_logprobs.check(input, linear_weight, target, linear_bias, **values)
    check_objective(objective, per_row, input)
    return call


def apply(
    name: str, call: Call, objective: Objective, per_row: PerRow
) -> tuple[Tensor, TokenScores]:
    operands, options, _ = call
    tracing.refuse_other_derivatives(name, (*operands, *per_row))
    if not tracing.is_traced((*operands, *per_row)):
        spec = Spec.of(operands, autograd.wanted_gradients(operands), options)
        if (step := plan_objective(spec).step) is not None:
            arguments = (*operands[:3], call, step, objective, *per_row)
            loss, *scores = LinearObjective.apply(*arguments)
            return loss, TokenScores(*scores)
    whole = TokenScores(*autograd.apply(name, linear_logprobs.OPERATOR, call)[:4])
    detached = TokenScores._make([None if x is None else x.detach() for x in whole])
    return evaluate(objective, whole, per_row), detached


class LinearObjective(torch.autograd.Function):
    """Forward makes every gradient. A first backward scales them, and a later one sweeps."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None,
        call: Call, step: Pass, objective: Objective, *per_row: Tensor | None,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        operands, options, _ = call
        chunked = ChunkedObjective(objective, per_row, input, options.ignore_index)
        results = passes.run_objective(step, operands, options, chunked)
        LinearLogprobs.save(ctx, operands, results, options)
        ctx.mark_non_differentiable(*[x for x in results[:4] if x is not None])
        summed = dataclasses.replace(options, reduction="sum")
        ctx.stored, ctx.gradients = StoredGradients(operands, results, summed), chunked.gradients
        return torch.stack(chunked.losses).sum(), *results[:4]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        autograd.refuse_double_backward("linear_objective")
        if grad_output is None:
            return (*autograd.NO_GRADIENTS, *[None] * (len(ctx.gradients) - 3))
        grad_output = grad_output.to(ctx.options.loss_dtype)

        def scaled(gradients: list[Tensor | None]) -> tuple[Tensor | None, ...]:
            return tuple(None if x is None else x * grad_output for x in gradients)

        stored, ctx.stored = ctx.stored, None
        if stored is None:
            of_head = linear_logprobs.sweep(ctx, scaled(ctx.gradients[:3]))[:3]
        else:
            of_head = stored.times(grad_output)
        return (*of_head, None, None, None, *scaled(ctx.gradients[3:]))
