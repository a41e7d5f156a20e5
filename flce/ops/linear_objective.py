"""Any loss over an LM head's per-token scores, in three GEMMs and without its logits."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from flce.operands import Operands, Results, gradient_shapes
from flce.ops import autograd, checkpoint, linear_logprobs, tracing
from flce.ops.autograd import Call
from flce.ops.chunked_objective import ChunkedObjective
from flce.ops.linear_logprobs import LinearLogprobs, TokenScores
from flce.ops.objective import (
    Differentiator,
    Evaluation,
    Objective,
    PerRow,
    check_objective,
    evaluate,
)
from flce.ops.precomputed import Precomputed, take
from flce.ops.run import is_capturing, run_objective, run_pass
from flce.options import Backend, ChunkSize, GradPrecision, MaxCounted, MaxScratch
from flce.plan.ranges import plan_with_objective
from flce.problem import Problem
from flce.runtime.passes import PassPlan

_ROUNDINGS = 8  # by which two orders of multiplying a gradient may differ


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
    grad_samples: int | None = None,
    chunk_size: ChunkSize = None,
    backend: Backend = "auto",
) -> tuple[Tensor, TokenScores]:
    """Compute `objective(linear_logprobs(...), *per_row)`, with one GEMM less.

    That saving needs each row of dimension 0 to have a gradient that does not depend on the other
    rows' scores. Any other objective gets the same result, more slowly than from `linear_logprobs`.

    Args:
        input: Hidden states, `(..., H)`.
        linear_weight: The head, `(V, H)`.
        target: Class indices, `(...)`, or K of them a token, `(..., K)`.
        objective: Takes the `TokenScores` of all rows, and `per_row`, and returns a scalar. It is
            called once for each chunk, and only the last call has the true scores in every row.
            So it should have no side effects: take metrics from the returned scores.
        per_row: Tensors with the target's rows in dimension 0, which get their gradients.

    The other arguments are those of `linear_logprobs`.

    Returns:
        The loss, and the scores of all tokens, detached.
    """
    call = check(
        input, linear_weight, target, linear_bias, objective, per_row, ignore_index=ignore_index,
        logit_scale=logit_scale, softcap=softcap, temperature=temperature, entropy=entropy,
        max_scratch=max_scratch, max_counted=max_counted, grad_precision=grad_precision,
        grad_samples=grad_samples, chunk_size=chunk_size, backend=backend,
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
        problem = Problem.of(operands, autograd.wanted_gradients(operands), options)
        plan = plan_with_objective(with_rows(problem, operands.input)).inside
        if plan is not None and not (plan.waits_to_redo and is_capturing(operands.input.device)):
            return _inside_the_pass(plan, call, objective, per_row)
    whole = TokenScores(*autograd.apply(name, linear_logprobs.OPERATOR, call)[:4])
    detached = TokenScores._make([None if x is None else x.detach() for x in whole])
    return evaluate(objective, whole, per_row), detached


def with_rows(problem: Problem, input: Tensor) -> Problem:
    return problem._replace(row_tokens=max(1, input.shape[1:-1].numel()))


def _inside_the_pass(
    plan: PassPlan, call: Call, objective: Objective, per_row: PerRow
) -> tuple[Tensor, TokenScores]:
    operands, options, _ = call
    differentiate, noted = (
        Differentiator(objective, operands.input.device),
        checkpoint.noted_in(options),
    )

    def attach(results: Results) -> TokenScores:
        with torch.enable_grad():
            return TokenScores(*_Scores.apply(*operands[:3], operands, results, options))

    if noted.checkpoint == "forward":
        wanted = autograd.wanted_gradients(operands)
        with torch.no_grad():
            results = run_pass(operands, wanted, dataclasses.replace(noted, fp8=False))
        evaluation = differentiate(attach(results), per_row)
    else:
        chunked = ChunkedObjective(differentiate, per_row, call, attach)
        with torch.no_grad():
            results = run_objective(plan, operands, options, chunked)
        evaluation = chunked.evaluation
    loss = evaluation.loss if evaluation.uses_others else evaluation.loss.detach()
    arguments = (*operands[:3], loss, evaluation, results, noted, *evaluation.arguments)
    return _Loss.apply(*arguments), TokenScores._make(results[:4])


class _Scores(torch.autograd.Function):
    """`linear_logprobs` on results that are made already. Its backward makes the logits again.

    A first backward of the loss does not get here. A second one does, and so does a term that the
    caller has taken out of the objective.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None,
        operands: Operands, results: Results, options: Any,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        scores = [None if x is None else x.detach() for x in results[:4]]
        LinearLogprobs.save(ctx, operands, Results._make([*scores, *results[4:]]), options)
        ctx.offer = None
        return tuple(scores)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        autograd.refuse_double_backward("linear_objective")
        offer, ctx.offer = ctx.offer, None
        if offer is not None:
            precomputed, grad_output, expected = offer
            if not is_capturing(grad_output.device) and all(map(_agree, expected, gradients)):
                return (*precomputed.times(grad_output), None, None, None)
            del precomputed, offer  # before the recompute takes a dW of its own
        return LinearLogprobs.backward(ctx, *gradients)


def _agree(expected: Tensor | None, given: Tensor | None) -> bool:
    """This waits for the device."""
    if expected is None or given is None:
        return expected is given
    allowed = _ROUNDINGS * torch.finfo(expected.dtype).eps * expected.abs().max()
    return bool((given - expected).abs().max() <= allowed)


class _Loss(torch.autograd.Function):
    """The objective's value. A first backward only scales the gradients that forward has made."""

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, loss: Tensor,
        evaluation: Evaluation, results: Results, options: Any, *arguments: Tensor | None,
    ) -> Tensor:  # fmt: skip
        head = Operands(input, linear_weight, linear_bias)
        ctx.set_materialize_grads(False)
        ctx.options, ctx.precomputed = dataclasses.replace(options, reduction="sum"), None
        ctx.gradients, ctx.uses_others = evaluation.gradients, evaluation.uses_others
        assert arguments[0] is not None
        ctx.scores = arguments[0].grad_fn  # the context of `_Scores`
        ctx.scores.options = autograd.with_count(ctx.scores.options, results)
        if options.checkpoint:
            shapes = gradient_shapes(head, ctx.needs_input_grad[:3])
            ctx.save_for_backward(*head[:3], *checkpoint.to_save(results, shapes, input))
        elif any(x is not None for x in results[-3:]):
            ctx.precomputed = Precomputed(head, results, ctx.options)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor | None) -> tuple[Tensor | None, ...]:
        autograd.refuse_double_backward("linear_objective")
        nothing = (None,) * 3
        if of_loss is None:
            return (None,) * len(ctx.needs_input_grad)
        grad_output, precomputed = of_loss.to(ctx.options.loss_dtype), take(ctx)
        if ctx.options.checkpoint:
            saved = ctx.saved_tensors
            if (results := checkpoint.recomputed(saved[3:])) is not None:
                precomputed = Precomputed(Operands(*saved[:3]), results, ctx.options)

        def scaled(gradients: list[Tensor | None]) -> list[Tensor | None]:
            return [None if x is None else x * grad_output for x in gradients]

        if ctx.uses_others:  # only autograd reaches them, so the scores get a gradient as well
            ctx.scores.offer = precomputed and (precomputed, grad_output, scaled(ctx.gradients[:3]))
            return (*nothing, of_loss, *nothing, *[None] * len(ctx.gradients))
        if precomputed is None:
            return (*nothing, None, *nothing, *scaled(ctx.gradients))
        of_per_row = scaled(ctx.gradients[3:])
        return (*precomputed.times(grad_output), None, *nothing, *nothing, *of_per_row)
