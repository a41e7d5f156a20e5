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
        classes, tokens = range(backend.classes), backend.chunk(backend.quickest_chunk(None))
        phase = Phase("softmax", tokens, len(classes), classes)
        if schedule != "loss":
            phase = phase._replace(
                wgrad_classes=classes if any(head) else NOTHING, with_dgrad=with_dgrad
            )
        yield Choice(schedule, [phase])

    def searched(self, schedule: Schedule, search: Search) -> Iterator[Phases]:
        return (
            search.loss_only()
            if schedule == "loss"
            else search.with_softmax(self.problem.wanted[0])
        )
