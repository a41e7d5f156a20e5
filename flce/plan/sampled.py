"""Whether `grad_precision="sampled"` samples, and the chunks of its passes."""

import functools
from collections.abc import Iterator

from flce.backends.base import FLOPS
from flce.integers import even_size
from flce.options import Options
from flce.plan.objective import passes_of
from flce.plan.planner import Choice, HeadPlanner
from flce.plan.search import Phases, Search
from flce.problem import Problem
from flce.runtime.passes import NOTHING, PassPlan, Phase, Schedule, peak_bytes

DEFAULT_SAMPLES = 128
# On an H100: the rate at which dgrad and wgrad gather rows, and the time to draw and sort a term.
_GATHERED_BYTES_A_SECOND, _SECONDS_A_TERM = 7e12, 0.35e-9
_CHUNKS_TO_TRY = 32
# With fewer tokens a chunk, the logits GEMM would wait for W. The default never goes so low.
_FEW_TOKENS = 512


def samples_to_draw(options: Options, vocab: int, hidden: int, k_targets: int) -> int | None:
    """Return None for exact GEMMs. N has no say, since a traced call's results cannot follow it."""
    if options.label_smoothing and options.softcap is not None:
        return None  # each class's smoothing has its own slope, so that term is dense
    if options.grad_samples:
        return options.grad_samples
    a_term = 4 * hidden / _GATHERED_BYTES_A_SECOND + _SECONDS_A_TERM
    pays = (1 + DEFAULT_SAMPLES + k_targets) * a_term < 4 * vocab * hidden / FLOPS
    return DEFAULT_SAMPLES if pays else None


def plan_sampled(problem: Problem) -> PassPlan:
    """Return the forward that draws the samples, or the backward over them."""
    return _SampledPlanner(problem).plan()


class _SampledPlanner(HeadPlanner):
    """A draw needs a token's whole softmax at once, so only the chunk can shrink to a budget."""

    def schedule(self, with_budget: bool) -> Schedule:
        return "sparse" if self.problem.is_backward else "loss"

    def by_rule(self, schedule: Schedule) -> Iterator[Choice]:
        phases = [self._sparse_phase()] if schedule == "sparse" else self._softmax_phases
        return (Choice(schedule, [phase]) for phase in phases)

    def searched(self, schedule: Schedule, search: Search) -> Iterator[Phases]:
        return iter(())

    @functools.cached_property
    def _softmax_phases(self) -> Phases:
        """The quickest comes first."""
        backend, classes = self.backend, range(self.backend.classes)
        usual, least = backend.quickest_chunk(None), backend.least_tokens
        sizes = [least, *(usual * part // _CHUNKS_TO_TRY for part in range(1, _CHUNKS_TO_TRY + 1))]
        chunks = {backend.chunk(even_size(backend.tokens, max(x, least), least)) for x in sizes}
        shapes = (Phase("softmax", x, len(classes), classes) for x in sorted(chunks))
        return sorted((x for shape in shapes for x in backend.variants(shape)), key=backend.seconds)

    def _sparse_phase(self) -> Phase:
        """Its buffers are used up before wgrad writes dW, so they may lie there."""
        backend, wanted, classes = self.backend, self.problem.wanted, range(self.backend.classes)
        wgrad_classes = classes if any(wanted[1:]) else NOTHING
        phase = Phase("sparse", backend.tokens, len(classes), classes, wgrad_classes, wanted[0])
        return phase._replace(free_bytes=Search(backend, 0).free_from(0))

    def default(self) -> PassPlan:
        if self.problem.is_backward:
            return super().default()
        return self.adopt(self.of_the_largest_shard._as_lean_as_exact())

    def _as_lean_as_exact(self) -> Choice:
        """Return the quickest forward that peaks no higher than the call with exact gradients."""
        tokens, choices = self.backend.tokens, list(self.by_rule("loss"))
        exact = self.problem.with_options(sampled=False, grad_samples=None)
        limit = peak_bytes(passes_of(exact), tokens)
        few = min(_FEW_TOKENS, choices[0].phases[0].tokens)
        choices = [x for x in choices if x.phases[0].tokens >= few]

        def excess(choice: Choice) -> int:
            return max(0, peak_bytes([self.build(choice)], tokens) - limit)

        return min(choices, key=excess)
