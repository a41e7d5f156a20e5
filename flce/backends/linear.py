"""The two passes of the linear loss, on whichever route serves it."""

from typing import Protocol

from torch import Tensor

from flce.backends import heads, plan
from flce.backends.routes import Route, choose_route
from flce.backends.steps import row_steps
from flce.backends.unfused import UnfusedSchedules
from flce.operands import Criterion, GradientDtypes, Gradients, Head, Problem, TokenResults
from flce.options import Options


class Schedules(Protocol):
    def forward(
        self, block: plan.Block, results: TokenResults, upstream: Tensor | None, out: Gradients
    ) -> None:
        """Fill `results`; with a scalar `upstream`, also the gradients of the summed loss."""

    def backward(
        self, block: plan.Block, softmax: Tensor, upstream: Tensor, out: Gradients
    ) -> None:
        """Make the logits again, and from them the gradients. `upstream` is a scalar or (N,)."""


def forward(
    head: Head,
    criterion: Criterion,
    options: Options,
    upstream: Tensor | None,
    wanted: GradientDtypes,
) -> tuple[TokenResults, Gradients]:
    with heads.running_on(head.input):
        problem = Problem(heads.prepare(head, options.compute_dtype), criterion, options)
        route = choose_route(problem.head.weight, options)
        results = TokenResults.empty(criterion.target, options)
        if not head.input.shape[0]:
            return results, heads.zero_gradients(head, wanted)
        block = plan.forward_block(problem, route, wanted)
        gradients = heads.empty_gradients(problem.head, block.tokens, wanted, options.accum_dtype)
        _schedules(route, problem).forward(block, results, upstream, gradients)
        if options.softcap is not None:
            counted = criterion.target != options.ignore_index
            results.loss.add_(heads.nan_unless_finite(problem.head.input).where(counted, 0))
        return results, heads.cast(gradients, wanted)


def backward(
    head: Head,
    criterion: Criterion,
    options: Options,
    softmax: Tensor,
    upstream: Tensor,
    wanted: GradientDtypes,
) -> Gradients:
    if not head.input.shape[0]:
        return heads.zero_gradients(head, wanted)
    with heads.running_on(head.input):
        problem = Problem(heads.prepare(head, options.compute_dtype), criterion, options)
        route = choose_route(problem.head.weight, options)
        block = plan.sweep_block(problem, route)
        gradients = heads.empty_gradients(problem.head, block.tokens, wanted, options.accum_dtype)
        _schedules(route, problem).backward(block, softmax, upstream, gradients)
        return heads.cast(gradients, wanted)


def _schedules(route: Route, problem: Problem) -> Schedules:
    if route == "fused":
        from flce.backends.fused import FusedSchedules

        return FusedSchedules(problem)
    return UnfusedSchedules(problem, row_steps(route))
