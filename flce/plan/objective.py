"""Whether an objective can run inside the pass over a head, and that pass."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from flce.backends.base import MOST_ROUNDINGS
from flce.integers import ceil_div
from flce.options import fp8_refusal
from flce.plan.linear import LinearPlanner, plan_linear
from flce.plan.planner import Choice, backward_problem
from flce.plan.search import Phases, Search
from flce.problem import Problem
from flce.runtime.passes import PassPlan, Schedule

_MOST_CHUNKS_A_ROW = 4  # without a budget, so many of the usual size


class ObjectivePlan(NamedTuple):
    """Without a pass, the objective follows `linear_logprobs`."""

    inside: PassPlan | None
    why_not: str = ""


def plan_objective(problem: Problem) -> ObjectivePlan:
    """It takes the problem of `linear_logprobs` on the same operands, with its `row_tokens`."""
    if problem.is_sampled:
        return ObjectivePlan(None, "sampled gradients cost the same for any objective")
    planner = _ObjectivePlanner(problem.with_options(objective=True))
    if not any(problem.wanted) or not problem.tokens:
        return ObjectivePlan(None, "the head has no gradient to make")
    if planner.approximate is not None:
        planner.approximate.refuse_unserved(precomputes=True)
    plan = planner.plan_inside()
    if plan.inside is not None:
        planner.require_approximate(plan.inside)
    elif planner.approximate and (any(problem.wanted[1:]) or problem.k_targets):
        # With a frozen head, `linear_logprobs` serves it in FP8.
        raise fp8_refusal(f"the objective must run inside the pass, but {plan.why_not}")
    return plan


class _ObjectivePlanner(LinearPlanner):
    def plan_inside(self) -> ObjectivePlan:
        problem, options, stand_in = self.problem, self.options, self.of_the_largest_shard
        row, usual = problem.row_tokens, stand_in.usual("precompute")[0].tokens
        if options.compute_dtype == torch.float16:
            return ObjectivePlan(None, "float16 needs the loss scale")
        if row > (self.backend.given_chunk or row):
            return ObjectivePlan(None, "a row outgrows chunk_size")
        if problem.is_sparse and self.backend.compacts and problem.tokens > usual:
            return ObjectivePlan(None, "a number for max_counted says nothing of each chunk")
        if not options.has_budget and row > _MOST_CHUNKS_A_ROW * usual:
            return ObjectivePlan(None, "a row outgrows the default's memory")
        if stand_in.budget is None:
            return ObjectivePlan(self.uncapped)
        limit = "max_scratch" if options.has_budget else "the cap on scratch"
        # This also refuses a budget that is too small for a second backward.
        outside = passes_of(stand_in.problem.with_options(objective=False, fp8=False))
        if (choice := stand_in.fitting(stand_in.budget, quick=False)) is None:
            return ObjectivePlan(None, f"the logits of a row outgrow {limit}")
        if choice.is_searched and stand_in.build(choice).seconds > sum(x.seconds for x in outside):
            return ObjectivePlan(None, f"chunks of whole rows would be slower within {limit}")
        return ObjectivePlan(self.adopt(choice))

    def schedule(self, with_budget: bool) -> Schedule:
        return "precompute"

    def default(self) -> PassPlan:
        return self.build(next(self.by_rule("precompute")))

    def by_rule(self, schedule: Schedule) -> Iterator[Choice]:
        """Round the usual chunk down to whole rows, or up where that keeps dW in 16 bits."""
        yield from self.approximations
        (phase,), backend = self.usual(schedule), self.backend
        sizes = list(backend.softmax_chunks([phase.tokens]))
        is_few = [ceil_div(backend.tokens, x) <= MOST_ROUNDINGS for x in sizes]
        tokens = sizes[-1] if backend.wants_weight and is_few == [False, True] else sizes[0]
        yield Choice(schedule, [backend.quickest(phase._replace(tokens=tokens))])

    def searched(self, schedule: Schedule, search: Search) -> Iterator[Phases]:
        return search.with_softmax(self.problem.wanted[0])


def passes_of(
    problem: Problem, planner: Callable[[Problem], PassPlan] = plan_linear
) -> list[PassPlan]:
    return planner(problem).with_backward(lambda: planner(backward_problem(problem)))
