"""The quickest pass over a head within a budget, or the least budget that would do.

`max_scratch` is one budget. Without it, the default has a cap, and `chunk_size="auto"` a lower one.
"""

import abc
import bisect
import functools
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import torch

from flce.backends.select import approximate_backend, head_backend
from flce.integers import MIB, round_up
from flce.operands import precomputes, samples_shape
from flce.plan.search import Phases, Search, clipped
from flce.problem import Layout, Problem
from flce.runtime.passes import PassPlan, Schedule

CACHED_PLANS = 256  # of each kind
# What "least" may take beside the copies of operands: in all, and for its phases in any case.
# Below this, each MiB saved costs a large head much time.
_LEAST_BYTES, _LEAST_PHASE_BYTES = 32 * MIB, 29 * MIB
_LEAST_SHARE_OF_LOGITS = 8
# What the default may take beside those copies. Real heads stay under it, even in float32.
DEFAULT_CAP = 16 * 2**30

_Planner = TypeVar("_Planner", bound="HeadPlanner")


class OverBudget(ValueError):
    """Every rank of a sharded head raises it alike."""


class Choice(NamedTuple):
    schedule: Schedule
    phases: Phases
    is_searched: bool = False
    is_approximate: bool = False  # it runs on the backend that `grad_precision` asks for


class HeadPlanner(abc.ABC):
    """Chooses the phases of one pass."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.options, self.backend = problem, problem.options, head_backend(problem)
        self.approximate = approximate_backend(self.backend)

    @abc.abstractmethod
    def by_rule(self, schedule: Schedule) -> Iterator[Choice]:
        """Yield the choices that need no search, the preferred one first."""

    @abc.abstractmethod
    def searched(self, schedule: Schedule, search: Search) -> Iterator[Phases]: ...

    def default(self) -> PassPlan:
        return self.build(next(self.by_rule(self.schedule(with_budget=False))))

    def schedule(self, with_budget: bool) -> Schedule:
        if (problem := self.problem).is_backward:
            return "recompute"
        makes_gradients = precomputes(problem.operands, problem.wanted, self.options, with_budget)
        return "precompute" if makes_gradients else "loss"

    def plan(self) -> PassPlan:
        if not self.problem.tokens:
            return PassPlan.empty(self.problem, self.backend)
        stand_in = self.of_the_largest_shard
        choice = stand_in._choose() if self.options.has_budget else stand_in._within_cap()
        return self.uncapped if choice is None else self.adopt(choice)

    def build(self, choice: Choice) -> PassPlan:
        backend = self.approximate if choice.is_approximate else self.backend
        return backend.lay_out(choice.schedule, choice.phases, choice.is_searched)

    def adopt(self, choice: Choice) -> PassPlan:
        """Build what was chosen within the budget, perhaps for another shard."""
        if self.options.shards:
            phases = [clipped(phase, 0, self.backend.classes) for phase in choice.phases]
            choice = choice._replace(phases=[phase for phase in phases if phase.classes])
        plan = self.build(choice)
        if self._may_refuse and (needed := plan.scratch_bytes()) > self.options.max_scratch:
            raise ValueError(self._too_small(needed))  # this shard needs a copy
        return plan

    @functools.cached_property
    def of_the_largest_shard(self: _Planner) -> _Planner:
        """Ranks meet in every chunk, so each takes the plan of one stand-in."""
        if not (classes := self.options.largest_shard):
            return self
        head = filter(None, self.problem.operands[1:3])
        layouts = (Layout.dense(x.name, x.dtype, classes, *x.shape[1:]) for x in head)
        return type(self)(self.problem.with_operands(*layouts))

    @functools.cached_property
    def uncapped(self) -> PassPlan:
        return self.default()

    @functools.cached_property
    def budget(self) -> int | None:
        """The bytes of scratch to keep to, or None if the default needs no limit."""
        options = self.options
        if options.least_scratch:
            return self._least_budget()
        if options.max_scratch is not None:
            is_lean = options.least_memory
            return min(options.max_scratch, self._lean_budget()) if is_lean else options.max_scratch
        scratch = self.uncapped.scratch_bytes()
        if options.chunk_size or (scratch <= DEFAULT_CAP and not options.least_memory):
            return None
        cap = max(self._fixed_bytes, self._bare.scratch_bytes()) + DEFAULT_CAP
        if options.least_memory:
            cap = min(cap, self._lean_budget())
        return cap if scratch > cap else None

    @functools.cached_property
    def _bare(self) -> PassPlan:
        return self.build(Choice(self.schedule(with_budget=not self._must_precompute), [], True))

    @functools.cached_property
    def _fixed_bytes(self) -> int:
        """What no schedule avoids. Where forward may use the gradients' memory, that is added."""
        later = self._bare.gradient_bytes([self._bare], made=False)
        return self._bare.scratch_bytes(before_phases=True) + later

    def _lean_budget(self) -> int:
        of_input = self.backend.tokens * self.backend.hidden * self.backend.dtype.itemsize
        return max(self._least_budget(), self._fixed_bytes + min(of_input, DEFAULT_CAP))

    def _least_budget(self) -> int:
        backend, for_phases = self.backend, _LEAST_PHASE_BYTES
        if backend.is_tiled:  # a few more MiB fill whole waves of tiles
            numbers = self._fixed_bytes - sum(x.nbytes for x in self._bare.memory.copies.values())
            for_phases = max(_LEAST_BYTES - numbers, for_phases)
        logits = backend.tokens * backend.classes * backend.dtype.itemsize
        return self._fixed_bytes + min(for_phases, logits // _LEAST_SHARE_OF_LOGITS)

    def _within_cap(self) -> Choice | None:
        """Return None where the default is within its cap, or nothing is leaner."""
        if self.budget is None:
            return None
        choice = self._in_smaller_chunks(self.budget) if self._must_precompute else self._choose()
        return (
            choice if self.build(choice).scratch_bytes() < self.uncapped.scratch_bytes() else None
        )

    @property
    def _must_precompute(self) -> bool:
        """A traced float16 call without `max_scratch` has promised its float32 gradients."""
        is_promised = self.options.traced and not self.options.has_budget
        return is_promised and self.schedule(with_budget=False) != self.schedule(with_budget=True)

    def _in_smaller_chunks(self, budget: int) -> Choice:
        choice, backend = next(self.by_rule("precompute")), self.backend
        while self.build(choice).scratch_bytes(before_phases=True) > budget:
            (phase,) = choice.phases
            if phase.tokens <= backend.least_tokens:
                break
            tokens = round_up(phase.tokens // 2, backend.least_tokens)
            choice = choice._replace(phases=[backend.quickest(phase._replace(tokens=tokens))])
        return choice

    @property
    def _may_refuse(self) -> bool:
        """Forward refuses for backward too, before anything has run."""
        return self.options.max_scratch is not None and not self.problem.is_backward

    def _choose(self) -> Choice:
        budget, planners, problem = self.budget, [self], self.problem
        assert budget is not None
        if self._may_refuse and any(problem.wanted):
            planners.append(type(self)(backward_problem(problem, with_scores=True)))

        def all_fit(budget: int) -> bool:
            return all(planner.fitting(budget, quick=True) for planner in planners)

        if not all_fit(budget):
            if self.options.max_scratch is not None and not problem.is_exact:
                raise OverBudget  # the call's own N may still fit
            enough = max(1, 2 * budget, MIB)
            while not all_fit(enough):
                enough *= 4
            budget = bisect.bisect(range(enough), False, lo=max(budget, 0), key=all_fit)
            if self._may_refuse and budget > self.options.max_scratch:
                raise OverBudget(self._too_small(budget))
        choice = self.fitting(budget, quick=False) or self.fitting(budget, quick=True)
        assert choice is not None
        return choice

    def fitting(self, budget: int, quick: bool) -> Choice | None:
        schedule = self.schedule(with_budget=True)
        # A traced call's results must not depend on N.
        for choice in self.by_rule(self.schedule(with_budget=self.options.traced)):
            if (plan := self.build(choice)).scratch_bytes() > budget:
                continue
            # The usual recompute is sized to be lean, where the other rules are sized for speed.
            is_lean = choice.schedule == "recompute"
            if is_lean and not quick and (found := self._search(schedule, budget, quick)):
                return found if self.build(found).seconds < plan.seconds else choice
            return choice
        return self._search(schedule, budget, quick)

    def _search(self, schedule: Schedule, budget: int, quick: bool) -> Choice | None:
        bare = self.build(Choice(schedule, [], True))
        if bare.scratch_bytes() > budget:
            return None
        search = Search(self.backend, budget - bare.scratch_bytes(before_phases=True), quick)
        phases = search.quickest(self.searched(schedule, search))
        return None if phases is None else Choice(schedule, phases, True)

    def _too_small(self, least: int) -> str:
        message = (
            f"max_scratch={self.options.max_scratch} is too small: this call needs at least "
            f"{least} bytes ({least / MIB:.1f} MiB)"
        )
        if self.options.chunk_size:
            message += f" with chunk_size={self.options.chunk_size}"
        if copied := [x for x in self._bare.memory.copies if x.endswith(("input", "weight"))]:
            message += f", which includes a copy of {' and of '.join(copied)}"
        return message


def backward_problem(problem: Problem, with_scores: bool = False) -> Problem:
    """Return the problem of a backward that makes the gradients, for a dense grad_output."""
    if k := problem.options.top_k:  # the classes that forward has picked are its K targets
        problem = problem.with_operands(Layout.dense("gather_ids", torch.int64, k))
        problem = problem.with_options(top_k=0, has_k_targets=True)
    options, wide, k = problem.options, problem.options.loss_dtype, problem.k_targets
    is_scalar = options.reduction != "none"
    layouts = [Layout.dense("grad_output", wide)._replace(token_stride=0 if is_scalar else 1)]
    if k:
        layouts += [Layout.dense(name, wide, k) for name in ("gather_logprobs", "gather_gradient")]
    if problem.is_sampled:
        layouts.append(Layout.dense("samples", wide, *samples_shape(options).sizes))
    if problem.operands.teacher_input is None:
        layouts.append(Layout.dense("softmax", wide, 3))
        if with_scores and options.scores:
            layouts.append(Layout.dense("score_factors", wide, 2))
    return problem.with_operands(*layouts)
