"""The schedules of the cross-entropy and the scores of a linear head."""

import functools
from collections.abc import Iterator

import torch

from flce.integers import MIB, round_up
from flce.operands import result_shapes
from flce.options import fp8_refusal
from flce.plan.in_place import in_place
from flce.plan.planner import CACHED_PLANS, Choice, HeadPlanner, OverBudget
from flce.plan.search import Phases, Search, clipped
from flce.problem import Problem
from flce.runtime.passes import NOTHING, PassPlan, Phase, Schedule

# By default, E is saved where it is a quarter of dW or less, or no larger than a recomputed slice.
_SAVED_SHARE_OF_DW, _SAVED_BYTES = 4, 128 * MIB
# Unless a call is lean enough, a leaner schedule is its default if that is estimated to be as
# quick. Slices may cost more time, since they save most of the call's whole peak.
_LEAN_ENOUGH_BYTES, _IN_PLACE_BYTES = 96 * MIB, 64 * MIB
_IN_PLACE_SHARE_OF_USUAL = 6  # if that is more, since a wide head's copy of X alone is more
_IN_PLACE_AS_QUICK, _SLICES_AS_QUICK = 1.01, 1.05
MANY_TOKENS = 2**18


@functools.lru_cache(maxsize=CACHED_PLANS)
def plan_linear(problem: Problem) -> PassPlan:
    """Return the pass of forward, or of backward if there is a grad_output."""
    if problem.options.checkpoint == "forward":  # refuse now what its second run would
        plan_linear(problem.with_options(checkpoint="recompute"))
    planner = LinearPlanner(problem)
    if planner.approximate is not None:
        planner.approximate.refuse_unserved(planner.schedule(with_budget=False) == "precompute")
    return planner.require_approximate(planner.plan())


class LinearPlanner(HeadPlanner):
    @functools.cached_property
    def approximations(self) -> list[Choice]:
        """The choices under `grad_precision` that pay, from the quickest to the leanest."""
        if self.approximate is None or not self.problem.tokens:
            return []
        stand_in, classes = self.of_the_largest_shard, self.backend.classes
        phases = stand_in.approximate.paying_phases(stand_in.backend, *stand_in.usual("precompute"))
        return [Choice("precompute", [clipped(x, 0, classes)], False, True) for x in phases]

    def require_approximate(self, plan: PassPlan) -> PassPlan:
        """Raise if a budget has made the plan drop its `grad_precision`."""
        if self.approximations and plan.backend is not self.approximate and self.options.has_budget:
            stand_in = self.of_the_largest_shard
            least = min(stand_in.build(x).scratch_bytes() for x in stand_in.approximations)
            cause = f"it needs a max_scratch of {least} bytes ({least / MIB:.1f} MiB)"
            raise OverBudget(*fp8_refusal(cause).args)
        return plan

    @property
    def _is_fixed(self) -> bool:
        """Whether an option leaves only the usual schedules."""
        return bool(
            self.options.chunk_size or self.options.recompute or self.backend.needs_recompute
        )

    @property
    def _may_save(self) -> bool:
        """Whether wgrad may wait for the E of all tokens, in forward or in backward."""
        options, backend = self.options, self.backend
        cannot = self._is_fixed or options.accum_dtype or options.has_k_targets or options.top_k
        return backend.wants_weight and backend.shares_memory and not cannot

    def by_rule(self, schedule: Schedule) -> Iterator[Choice]:
        options, backend = self.options, self.backend
        yield from self.approximations
        # Forward cannot know a float16 loss scale, and a traced call's results cannot follow N.
        may_wait = schedule != "recompute" and not options.traced and backend.dtype != torch.float16
        if self._may_save and may_wait:
            if schedule == "precompute":
                rows = round_up(backend.tokens, backend.least_tokens)
                pays = rows * _SAVED_SHARE_OF_DW <= backend.hidden
            else:
                size = backend.tokens * backend.widest_shard * backend.dtype.itemsize
                pays = size <= _SAVED_BYTES or options.has_budget
            if pays:
                yield Choice("save", self.usual("save"))
        yield Choice(schedule, self.usual(schedule))

    def usual(self, schedule: Schedule) -> Phases:
        problem, backend, with_dgrad = self.problem, self.backend, self.problem.wanted[0]
        classes = range(backend.classes)
        wgrad_classes = classes if any(problem.wanted[1:]) else NOTHING
        if schedule == "recompute":
            tokens, width = backend.recompute_block()
            phase = Phase(
                "recompute", backend.chunk(tokens), width, classes, wgrad_classes, with_dgrad
            )
            return [backend.quickest(phase)]
        if schedule == "precompute" and backend.needs_recompute:
            return self.usual("loss") + self.usual("recompute")
        if schedule == "loss":
            wgrad_classes, with_dgrad = NOTHING, False
        shapes = result_shapes(
            problem.operands, problem.wanted, self.options, schedule == "precompute"
        )
        tokens = backend.quickest_chunk(shapes.grad_weight and shapes.grad_weight.dtype)
        if self.options.recompute and (with_dgrad or not backend.is_tiled):  # it holds logits
            tokens = min(tokens, backend.lean_chunk)
        phase = Phase(
            "softmax", backend.chunk(tokens), len(classes), classes, wgrad_classes, with_dgrad
        )
        return [backend.quickest(phase._replace(saves_exps=schedule == "save"))]

    def default(self) -> PassPlan:
        usual, backend = super().default(), self.backend
        may_be_leaner = backend.has_lean_default and usual.schedule == "precompute"
        if not may_be_leaner or self.options.shards or usual.backend is not backend:
            return usual
        if (scratch := usual.scratch_bytes()) <= _LEAN_ENOUGH_BYTES:
            return usual
        if self._may_save:
            budget = max(_IN_PLACE_BYTES, scratch // _IN_PLACE_SHARE_OF_USUAL)
            search, as_quick = Search(backend, budget), _IN_PLACE_AS_QUICK
            phases = search.quickest(in_place(search, self.problem.wanted[0], whole=True))
        elif self._may_slice:
            search, as_quick = Search(backend, _LEAN_ENOUGH_BYTES), _SLICES_AS_QUICK
            phases = search.quickest(search.with_softmax(True))
        else:
            return usual
        lean = usual if phases is None else self.build(Choice("precompute", phases, True))
        return lean if lean.seconds <= as_quick * usual.seconds else usual

    @property
    def _may_slice(self) -> bool:
        """Only a head that many tokens would slice, so that a first call knows what to compile."""
        if any(self.problem.wanted[1:]) or self._is_fixed:
            return False
        many = self.problem.with_tokens(MANY_TOKENS)
        return self.problem == many or plan_linear(many).phases[0].phase.is_sliced

    def searched(self, schedule: Schedule, search: Search) -> Iterator[Phases]:
        backend, with_dgrad = self.backend, self.problem.wanted[0]
        if schedule == "loss":
            yield from search.loss_only()
        elif schedule == "recompute":
            yield from search.recomputed(with_dgrad)
        else:
            if not backend.needs_recompute:
                yield from search.with_softmax(with_dgrad)
            if backend.needs_recompute or not backend.can_slice(with_dgrad):
                yield from search.after_the_loss(with_dgrad)
            if self._may_save and not self.options.shards and not search.quick:
                yield from in_place(search, with_dgrad)
