"""`cross_entropy` and `jsd`: row steps over logits that the caller holds.

Each pass is written once. Over tensors and PyTorch's steps it runs as it goes. Over the plan's
buffers and the kernels' launchers it yields a program.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from flce.backends.portable.row_steps import (
    STEP_LAUNCHES,
    RowSteps,
    kernel_steps,
    row_steps,
    step_bytes,
)
from flce.backends.select import row_backend
from flce.backends.workspaces import cross_entropy_workspace, divergence_workspace
from flce.integers import split
from flce.operands import Head, result_shapes
from flce.problem import Problem
from flce.runtime.passes import PassPlan, Phase, PlacedPhase, Run, Schedule
from flce.runtime.workspace import Allocator, Workspace

_PORTABLE_CHUNK_LOGITS = 2**25  # a step in PyTorch holds a few float32 copies of its chunk


class RowsBackend:
    is_tiled, reads_count, compacts = False, True, False

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.name, self.reason = row_backend(problem.device, problem.options)

    def remarks(self) -> Iterable[str]:
        return ()

    def plan(self) -> PassPlan:
        """There is nothing to choose, so this needs no planner."""
        problem, memory = self.problem, Allocator(self.problem, self.name != "compile")
        if not problem.tokens:
            return PassPlan.empty(problem, self)
        workspace, (vocab,) = self._workspace(memory), problem.operands.input.shape
        has_gradient = workspace.gradients.input is not None
        schedule: Schedule = "precompute" if has_gradient else "loss"
        schedule = "recompute" if problem.is_backward else schedule
        most = problem.tokens if self.name == "fused" else max(1, _PORTABLE_CHUNK_LOGITS // vocab)
        phase = Phase("softmax", min(problem.tokens, most), vocab, range(vocab))
        a_logit = step_bytes(problem, self.name, not problem.is_backward, has_gradient)
        placed = PlacedPhase(phase, None, {}, phase.tokens * vocab * a_logit)
        return PassPlan(problem, self, schedule, memory, workspace, (placed,))

    def _workspace(self, memory: Allocator) -> Workspace:
        problem, operands, options = self.problem, self.problem.operands, self.problem.options
        shapes = result_shapes(operands, problem.wanted, options)
        if operands.teacher_input is not None:
            student, teacher = (
                Head(memory.rows(x)) for x in (operands.input, operands.teacher_input)
            )
            return divergence_workspace(problem, memory, student, teacher, memory.results(shapes))
        if not problem.is_backward:
            head = Head(memory.rows(operands.input))
            return cross_entropy_workspace(problem, memory, head, memory.results(shapes))
        logits = memory.rows_in_place(operands.input)
        if logits is not None and options.inplace_backward:
            made = shapes._replace(grad_input=logits)
        else:
            made = memory.results(shapes)
        if logits is None:  # the gradient's memory takes the copy
            logits = memory.copies[operands.input.name] = made.grad_input
        return cross_entropy_workspace(problem, memory, Head(logits), made)

    def run(self, plan: PassPlan, run: Run) -> None:
        if self.name == "fused":
            from flce.runtime.program import PROGRAMS

            PROGRAMS.get(_record, plan).run(run)
        else:
            list(_steps(plan, run.views(plan.workspace), row_steps(self.name)))

    def launches(self, plan: PassPlan, run: Run) -> int:
        stand_ins = RowSteps._make([lambda *_: 1] * len(RowSteps._fields))
        steps = sum(_steps(plan, plan.workspace, stand_ins))
        return steps + plan.chunks(run) * (STEP_LAUNCHES[self.name] - 1)


def _record(plan: PassPlan) -> Any:
    from flce.kernels.rows.scale import scaling_after
    from flce.runtime.program import Program

    launches = _steps(plan, plan.workspace, kernel_steps())
    return Program(launches, functools.partial(scaling_after, plan))


def _steps(plan: PassPlan, workspace: Workspace, steps: RowSteps) -> Iterator[Any]:
    phase, total, criterion = plan.phases[0].phase, plan.problem.tokens, workspace.criterion
    logits, gradient, results = workspace.head.input, workspace.gradients.input, workspace.results
    if criterion is not None and criterion.smoothing_weight is not None:
        yield steps.smoothing_weights(None, criterion)
    if workspace.mean is not None:
        is_mean = plan.problem.options.reduction == "mean"
        yield steps.mean_scale(workspace.mean, total, phase.width, is_mean)
    for chunk in split(range(total), phase.tokens):
        tokens = slice(chunk.start, chunk.stop)
        rows = logits[tokens]
        out = rows if gradient is logits else None if gradient is None else gradient[tokens]
        if criterion is None:
            yield steps.divergence(
                rows, workspace.teacher.input[tokens], out, chunk.start,
                workspace.distillation.mixture, results.loss, workspace.grad_output,
            )  # fmt: skip
        elif out is None:
            yield steps.statistics(rows, chunk.start, workspace.transform, criterion, results)
        else:
            yield steps.gradient(
                rows, out, (chunk.start, 0), phase.width, results.softmax, workspace.grad_output,
                workspace.transform, criterion,
            )  # fmt: skip
    if workspace.totals is not None:
        yield steps.total_tokens(workspace.totals, criterion, total)
