"""Find a call's plan. One plan serves a range of N, so that a new N costs nothing."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from flce.backends.base import MOST_ROUNDINGS
from flce.backends.rows import RowsBackend
from flce.backends.select import runs_kernels
from flce.integers import next_power_of_two, round_up
from flce.plan.divergence import plan_distillation
from flce.plan.linear import MANY_TOKENS, plan_linear
from flce.plan.objective import ObjectivePlan, passes_of, plan_objective
from flce.plan.planner import CACHED_PLANS, OverBudget
from flce.plan.sampled import plan_sampled
from flce.problem import Problem
from flce.runtime.passes import PassPlan

# The kernels pad a chunk to 128 tokens, and dgrad pads it to 256, so such steps cost nothing.
_SMALL_STEP, _STEP, _FEW_TOKENS = 128, 256, 1024
# Any other range is at most this share of its sizes, and so is the memory that it wastes.
_SHARE = 32


@functools.lru_cache(maxsize=CACHED_PLANS)
def plan_pass(problem: Problem) -> PassPlan:
    """Return the plan of any function's forward, or of its backward."""
    if problem.operands.linear_weight is None:
        return RowsBackend(problem).plan()
    planner = plan_linear if problem.operands.teacher_weight is None else plan_distillation
    if problem.is_sampled:
        planner = plan_sampled
    return _cached(planner, widened(problem)) or _cached(planner, problem)


@functools.lru_cache(maxsize=CACHED_PLANS)
def plan_with_objective(problem: Problem) -> ObjectivePlan:
    return _cached(plan_objective, widened(problem)) or _cached(plan_objective, problem)


def widened(problem: Problem) -> Problem:
    """Return the problem of the whole range that holds this one's tokens."""
    tokens, row, options = problem.tokens, problem.row_tokens, problem.options
    if not tokens:
        return problem
    if not options.chunk_size:  # which counts whole rows, as they are
        row = round_up(row, _step(row))
        tokens = tokens // problem.row_tokens * row
    step = _step(tokens)
    if runs_kernels(problem.device, options):
        step = max(step, _SMALL_STEP if tokens <= _FEW_TOKENS else _STEP)
    steps = (step, options.chunk_size or step)  # a given size must give the same number of chunks
    most = min(round_up(tokens, x) for x in steps) // row * row
    least = max(round_up(tokens, x) - x + 1 for x in steps) if row == 1 else most
    return problem._replace(tokens=most, least_tokens=least, row_tokens=row, is_exact=False)


def _step(size: int) -> int:
    return max(1, next_power_of_two(size) // (2 * _SHARE))


@functools.lru_cache(maxsize=CACHED_PLANS)
def _cached(planner: Callable[[Problem], Any], problem: Problem) -> Any:
    """Return None for a range that does not fit the budget."""
    try:
        plan = planner(problem)
    except OverBudget:
        if problem.is_exact:
            raise
        return None
    inside = plan.inside if isinstance(plan, ObjectivePlan) else plan
    if inside is None or problem.options.has_budget or not inside.backend.is_tiled:
        return plan
    if problem.is_sampled:  # it has the same kernels for any N
        return plan
    inside = dataclasses.replace(inside, relatives=functools.partial(_relatives, planner, problem))
    return plan._replace(inside=inside) if isinstance(plan, ObjectivePlan) else inside


def _relatives(planner: Callable[[Problem], Any], problem: Problem) -> Iterator[PassPlan]:
    """Yield the passes of the same call at sizes that reach each default schedule."""
    hidden, chunk = problem.operands.linear_weight.shape[1], problem.options.chunk_size
    counts = [hidden // 2 + 1, hidden, 4 * hidden + 8192, MANY_TOKENS]
    if chunk:
        counts = [2 * chunk, (MOST_ROUNDINGS + 1) * chunk]
    for other in map(problem.with_tokens, [1, 2, *counts]):
        if planner is plan_objective:
            yield from filter(None, [plan_objective(other).inside])
        else:
            yield from [planner(other)] if problem.is_backward else passes_of(other, planner)
