"""The quickest pass within a budget, or the least budget that would do.

`max_scratch` is one budget. Without it, the default has a cap, and `chunk_size="auto"` a lower one.
"""

import abc
import bisect
import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeVar

from flce.integers import round_up
from flce.plan import footprint
from flce.plan.costs import Costs
from flce.plan.passes import Pass
from flce.plan.results import gradient_shapes, result_shapes, stores_gradients
from flce.plan.search import Search, Stages, clipped
from flce.plan.spec import Layout, Spec

MIB = 2**20
# What "least" may take beside the copies of operands: in all, and for its stages in any case.
# Below this, each MiB saved costs a large head much time.
_LEAST_BYTES, _LEAST_STAGE_BYTES = 32 * MIB, 29 * MIB
_LEAST_SHARE_OF_LOGITS = 8
# What the default may take beside those copies. Real heads stay under it, even in float32.
DEFAULT_CAP = 16 * 2**30

Timing = Literal["loss", "stored", "kept", "sweep"]  # as in `Schedule`
_Planner = TypeVar("_Planner", bound="HeadPlanner")


class Choice(NamedTuple):
    timing: Timing
    stages: Stages
    is_searched: bool = False  # then any wide sums of dW are its stages' own


class HeadPlanner(abc.ABC):
    """Chooses the stages of one pass over a head."""

    def __init__(self, spec: Spec) -> None:
        self.spec, self.options = spec, spec.options
        self.first = self.start()

    @abc.abstractmethod
    def start(self) -> Pass:
        """Return a new pass that has its route and its operands."""

    @abc.abstractmethod
    def costs(self, step: Pass) -> Costs: ...

    @abc.abstractmethod
    def build(self, choice: Choice) -> Pass:
        """Lay a choice out. Without stages, this is all that any stages would come on top of."""

    @abc.abstractmethod
    def by_rule(self, timing: Timing) -> Iterator[Choice]:
        """Yield the choices that need no search, the preferred one first."""

    @abc.abstractmethod
    def searched(self, timing: Timing, search: Search) -> Iterator[Stages]: ...

    def default(self) -> Pass:
        return self.build(next(self.by_rule(self.timing(with_budget=False))))

    def timing(self, with_budget: bool) -> Timing:
        if "grad_output" in self.first.layouts:
            return "sweep"
        stores = stores_gradients(True, self.spec.wanted, self.options, with_budget)
        return "stored" if stores else "loss"

    def plan(self) -> Pass:
        if not self.first.tokens:
            step = self.first
            return step.do_nothing(result_shapes(step.layouts, self.spec.wanted, self.options))
        stand_in = self.of_the_largest_shard()
        choice = stand_in._choose() if self.options.has_budget else stand_in._within_cap()
        return self.uncapped if choice is None else self.lay_out(choice)

    @functools.cached_property
    def uncapped(self) -> Pass:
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
        scratch = footprint.scratch_bytes(self.uncapped)
        if options.chunk_size or (scratch <= DEFAULT_CAP and not options.least_memory):
            return None
        cap = max(self._fixed_bytes, footprint.scratch_bytes(self._bare)) + DEFAULT_CAP
        if options.least_memory:
            cap = min(cap, self._lean_budget())
        return cap if scratch > cap else None

    def _within_cap(self) -> Choice | None:
        """Return None where the default is within its cap, or nothing is leaner."""
        if self.budget is None:
            return None
        choice = self._in_smaller_chunks(self.budget) if self._must_store else self._choose()
        capped, uncapped = map(footprint.scratch_bytes, (self.build(choice), self.uncapped))
        return choice if capped < uncapped else None

    @property
    def _must_store(self) -> bool:
        """A traced float16 call without `max_scratch` has promised its float32 gradients."""
        is_promised = self.options.traced and not self.options.has_budget
        return is_promised and self.timing(with_budget=False) != self.timing(with_budget=True)

    def _in_smaller_chunks(self, budget: int) -> Choice:
        choice, costs = next(self.by_rule("stored")), self.costs(self.first)
        while footprint.scratch_bytes(self.build(choice), before_stages=True) > budget:
            (stage,) = choice.stages
            if stage.tokens <= costs.least_tokens:
                break
            tokens = round_up(stage.tokens // 2, costs.least_tokens)
            choice = choice._replace(stages=[costs.quickest(stage._replace(tokens=tokens))])
        return choice

    def lay_out(self, choice: Choice) -> Pass:
        """Build what was chosen within the budget, perhaps for another shard."""
        vocab = self.first.layouts["linear_weight"].shape[0]
        if self.options.shards:
            stages = [clipped(stage, 0, vocab) for stage in choice.stages]
            choice = choice._replace(stages=[stage for stage in stages if stage.classes])
        step = self.build(choice)
        needed = footprint.scratch_bytes(step)
        if self._may_refuse and needed > self.options.max_scratch:  # a shard that needs a copy
            raise _too_small(self.options.max_scratch, needed)
        return step

    @property
    def _may_refuse(self) -> bool:
        """Forward refuses for backward too, before anything has run."""
        return self.options.max_scratch is not None and "grad_output" not in self.first.layouts

    def _choose(self) -> Choice:
        budget, planners = self.budget, [self]
        assert budget is not None
        if self._may_refuse and any(self.spec.wanted):
            planners.append(type(self)(backward_spec(self.spec, with_scores=True)))

        def all_fit(budget: int) -> bool:
            return all(planner.fitting(budget, quick=True) for planner in planners)

        if not all_fit(budget):
            enough = max(1, 2 * budget, MIB)
            while not all_fit(enough):
                enough *= 4
            least = bisect.bisect(range(enough), False, lo=max(budget, 0), key=all_fit)
            if self._may_refuse and least > self.options.max_scratch:
                raise _too_small(self.options.max_scratch, least, self)
            budget = least
        choice = self.fitting(budget, quick=False) or self.fitting(budget, quick=True)
        assert choice is not None
        return choice

    @functools.cached_property
    def _bare(self) -> Pass:
        return self.build(Choice(self.timing(with_budget=not self._must_store), [], True))

    @functools.cached_property
    def _fixed_bytes(self) -> int:
        """What no schedule avoids, and the gradients' memory where forward may use it."""
        bare = self._bare
        gradients = gradient_shapes(bare.layouts, self.spec.wanted)
        later = {name: shape for name, shape in gradients.items() if name not in bare.outputs}
        fixed = footprint.scratch_bytes(bare, before_stages=True)
        return fixed + (0 if self.options.shards else footprint.bytes_of(later))

    def _lean_budget(self) -> int:
        tokens, hidden, _ = self.costs(self.first).sizes
        of_input = tokens * hidden * self.options.compute_dtype.itemsize
        return max(self._least_budget(), self._fixed_bytes + min(of_input, DEFAULT_CAP))

    def _least_budget(self) -> int:
        bare, fixed = self._bare, self._fixed_bytes
        tokens, _, vocab = self.costs(bare).sizes
        logits = tokens * vocab * self.options.compute_dtype.itemsize
        for_stages = _LEAST_STAGE_BYTES
        if bare.is_tiled:  # whose last few MiB fill whole waves of tiles
            numbers = fixed - sum(bare.buffers[name].nbytes for name in bare.copies)
            for_stages = max(_LEAST_BYTES - numbers, for_stages)
        return fixed + min(for_stages, logits // _LEAST_SHARE_OF_LOGITS)

    def fitting(self, budget: int, quick: bool) -> Choice | None:
        timing = self.timing(with_budget=True)
        # A traced call's results must not depend on N.
        for choice in self.by_rule(self.timing(with_budget=self.options.traced)):
            if footprint.scratch_bytes(step := self.build(choice)) > budget:
                continue
            # The usual sweep is sized to be lean, where the other rules are sized for speed.
            if choice.timing == "sweep" and not quick and (found := self.search(timing, budget)):
                return found if self.build(found).seconds < step.seconds else choice
            return choice
        return self.search(timing, budget, quick)

    def search(self, timing: Timing, budget: int, quick: bool = False) -> Choice | None:
        bare = self.build(Choice(timing, [], True))
        if footprint.scratch_bytes(bare) > budget:
            return None
        search = Search(self.costs(bare), budget - footprint.scratch_bytes(bare, True), quick)
        stages = search.quickest(self.searched(timing, search))
        return None if stages is None else Choice(timing, stages, True)

    def of_the_largest_shard(self: _Planner) -> _Planner:
        """Ranks meet in every chunk, so each takes the plan of one stand-in."""
        if not (classes := self.options.largest_shard):
            return self
        layouts = {
            name: Layout.dense(layout.dtype, classes, *layout.shape[1:])
            for name in ("linear_weight", "linear_bias")
            if (layout := self.first.layouts.get(name)) is not None
        }
        return type(self)(self.spec.with_layouts(**layouts))


def backward_spec(spec: Spec, with_scores: bool = False) -> Spec:
    """Return the spec of a backward that makes the gradients, for a dense grad_output."""
    options, wide = spec.options, spec.options.loss_dtype
    results = result_shapes(spec.by_name(), spec.wanted, options)
    shape, layouts = results["loss"][0], {}
    if options.has_picks:
        layouts = dict.fromkeys(("picked", "pick_gradient"), Layout.dense(wide, *shape))
        shape = shape[:-1]
    layouts["grad_output"] = Layout.dense(wide, *shape)
    if "softmax" in results:
        layouts["softmax"] = Layout.dense(wide, *results["softmax"][0])
    if with_scores and getattr(options, "scores", False):
        layouts["score_factors"] = Layout.dense(wide, *shape, 2)
    return spec.with_layouts(**layouts)


def _too_small(budget: int, least: int, planner: HeadPlanner | None = None) -> ValueError:
    message = (
        f"max_scratch={budget} is too small: this call needs at least {least} bytes "
        f"({least / MIB:.1f} MiB)"
    )
    if planner is not None:
        step, options = planner.first, planner.options
        if options.chunk_size:
            message += f" with chunk_size={options.chunk_size}"
        copied = [name for name in step.copies if name.endswith(("input", "weight"))]
        if copied:
            message += f", which includes a copy of {' and of '.join(copied)}"
    return ValueError(message)
