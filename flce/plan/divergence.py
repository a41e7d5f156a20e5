"""The schedules of `linear_jsd`. Its backward is forward's pass with another grad_output."""

from collections.abc import Iterator

from flce.plan.planner import Choice, HeadPlanner
from flce.plan.search import Phases, Search
from flce.problem import Problem
from flce.runtime.passes import NOTHING, PassPlan, Phase, Schedule


def plan_distillation(problem: Problem) -> PassPlan:
    return _DistillationPlanner(problem).plan()


class _DistillationPlanner(HeadPlanner):
    def by_rule(self, schedule: Schedule) -> Iterator[Choice]:
        backend, (with_dgrad, *head) = self.backend, self.problem.wanted
        summed = backend.weight_dtype if backend.wants_weight and schedule != "loss" else None
        classes, tokens = range(backend.classes), backend.chunk(backend.quickest_chunk(summed))
        phase = Phase("softmax", tokens, len(classes), classes)
        if schedule != "loss":
            phase = phase._replace(
                wgrad_classes=classes if any(head) else NOTHING, with_dgrad=with_dgrad
            )
        yield Choice(schedule, [backend.quickest(phase)])

    def searched(self, schedule: Schedule, search: Search) -> Iterator[Phases]:
        if schedule == "loss":
            yield from search.loss_only()
            return
        with_dgrad = self.problem.wanted[0]
        yield from search.with_softmax(with_dgrad)
        yield from search.after_the_loss(with_dgrad)
