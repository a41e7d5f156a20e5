"""`max_scratch`: the quickest pass within a budget, or the least budget that would do."""

import abc
import bisect
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeVar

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
        if not self.options.has_budget:
            return self.default()
        return self.lay_out(self.of_the_largest_shard()._choose())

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
        budget, planners = self.options.max_scratch, [self]
        if budget is None:
            budget = self._least_budget()
        elif self._may_refuse and any(self.spec.wanted):
            planners.append(type(self)(backward_spec(self.spec, with_scores=True)))

        def all_fit(budget: int) -> bool:
            return all(planner._fitting(budget, quick=True) for planner in planners)

        if not all_fit(budget):
            enough = max(1, 2 * budget, MIB)
            while not all_fit(enough):
                enough *= 4
            least = bisect.bisect(range(enough), False, lo=max(budget, 0), key=all_fit)
            if self._may_refuse:
                raise _too_small(budget, least, self)
            budget = least
        choice = self._fitting(budget, quick=False) or self._fitting(budget, quick=True)
        assert choice is not None
        return choice

    def _least_budget(self) -> int:
        bare = self.build(Choice(self.timing(with_budget=True), [], True))
        tokens, _, vocab = self.costs(bare).sizes
        gradients = gradient_shapes(bare.layouts, self.spec.wanted)
        later = {name: shape for name, shape in gradients.items() if name not in bare.outputs}
        fixed = footprint.scratch_bytes(bare, before_stages=True)
        fixed += 0 if self.options.shards else footprint.bytes_of(later)
        logits = tokens * vocab * self.options.compute_dtype.itemsize
        for_stages = _LEAST_STAGE_BYTES
        if bare.is_tiled:  # whose last few MiB fill whole waves of tiles
            numbers = fixed - sum(bare.buffers[name].nbytes for name in bare.copies)
            for_stages = max(_LEAST_BYTES - numbers, for_stages)
        return fixed + min(for_stages, logits // _LEAST_SHARE_OF_LOGITS)

    def _fitting(self, budget: int, quick: bool) -> Choice | None:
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
        if options.chunk_size or options.least_memory:
            message += f" with chunk_size={options.chunk_size or 'auto'!r}"
        copied = [name for name in step.copies if name.endswith(("input", "weight"))]
        if copied:
            message += f", which includes a copy of {' and of '.join(copied)}"
    return ValueError(message)
