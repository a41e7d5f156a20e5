"""Whether an objective can run inside the pass over a head, and that pass."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from flce.integers import ceil_div
from flce.plan import chunks, fp8
from flce.plan.budget import Choice, Timing
from flce.plan.call import Plan, plan_call
from flce.plan.linear import LinearPlanner, plan_linear
from flce.plan.passes import CACHED_PLANS, Pass
from flce.plan.search import Search, Stages
from flce.plan.spec import Spec

_MOST_CHUNKS_A_ROW = 4  # without a budget, so many of the usual size


class ObjectivePlan(NamedTuple):
    """Without a pass, the objective follows `linear_logprobs` and takes all rows at once."""

    step: Pass | None
    why_not: str = ""


@functools.lru_cache(maxsize=CACHED_PLANS)
def plan_objective(spec: Spec) -> ObjectivePlan:
    """It takes the spec of `linear_logprobs` on the same operands."""
    options = dataclasses.replace(spec.options, objective=True)
    planner = _ObjectivePlanner(spec._replace(options=options))
    if not any(spec.wanted) or not planner.first.tokens:
        return ObjectivePlan(None, "the head has no gradient to make")
    if not planner.first.asks_for_fp8:
        return _plan(spec, planner)
    fp8.refuse_unserved(planner.first, stores=True)
    without = spec._replace(options=dataclasses.replace(spec.options, fp8=False))
    step, why_not = plan = _plan(without, planner)
    if step is not None:
        planner.hold_fp8_to_the_budget(step)
    elif any(spec.wanted[1:]) or options.has_picks:  # else `linear_logprobs` serves it in FP8
        raise fp8.refusal(f"the objective must run inside the pass, but {why_not}")
    return plan


def _plan(spec: Spec, planner: "_ObjectivePlanner") -> ObjectivePlan:
    stand_in, options = planner.of_the_largest_shard(), planner.options
    if options.compute_dtype == torch.float16:
        return ObjectivePlan(None, "float16 needs the loss scale")
    row = planner.first.row_tokens
    if row > (chunks.given_tokens(stand_in.costs(stand_in.first).sizes, options) or row):
        return ObjectivePlan(None, f"a row of {row} tokens outgrows chunk_size")
    if spec.is_sparse and planner.first.compacts and planner.first.tokens > stand_in.usual_tokens:
        return ObjectivePlan(None, "a number for max_counted says nothing of each chunk")
    if not options.has_budget and row > _MOST_CHUNKS_A_ROW * stand_in.usual_tokens:
        return ObjectivePlan(None, f"a row of {row} tokens outgrows the default's memory")
    if stand_in.budget is None:
        return ObjectivePlan(planner.uncapped)
    limit = "max_scratch" if options.has_budget else "the cap on scratch"
    # This also refuses a budget that is too small for a second backward.
    after = plan_call(plan_linear, stand_in.spec._replace(options=spec.options))
    if (choice := stand_in.fitting(stand_in.budget, quick=False)) is None:
        return ObjectivePlan(None, f"the logits of a row of {row} tokens outgrow {limit}")
    if choice.is_searched and stand_in.build(choice).seconds > sum(x.seconds for x in after.passes):
        return ObjectivePlan(None, f"chunks of whole rows would be slower within {limit}")
    return ObjectivePlan(planner.lay_out(choice))


def plan_objective_call(spec: Spec) -> Plan:
    step, why_not = plan_objective(spec)
    if step is not None:
        return plan_call(lambda _: (step,), spec)
    plan = plan_call(plan_linear, spec)
    reason = f"{plan.reason[:-1]}; the objective takes all rows at once, since {why_not}."
    return dataclasses.replace(plan, reason=reason)


class _ObjectivePlanner(LinearPlanner):
    def timing(self, with_budget: bool) -> Timing:
        return "stored"

    @property
    def usual_tokens(self) -> int:
        return self._usual("stored")[0].tokens

    def by_rule(self, timing: Timing) -> Iterator[Choice]:
        """Round the usual chunk down to whole rows, or up where that keeps dW in 16 bits."""
        yield from self.in_fp8
        (stage,), costs = self._usual(timing), self.costs(self.first)
        sizes = list(costs.softmax_chunks([stage.tokens]))
        is_few = [ceil_div(self.first.tokens, x) <= chunks.MOST_NARROW_CHUNKS for x in sizes]
        tokens = sizes[-1] if self.spec.wanted[1] and is_few == [False, True] else sizes[0]
        yield Choice(timing, [costs.quickest(stage._replace(tokens=tokens))])

    def searched(self, timing: Timing, search: Search) -> Iterator[Stages]:
        return search.with_softmax(self.spec.wanted[0])

    def default(self) -> Pass:
        return self.build(next(self.by_rule("stored")))
