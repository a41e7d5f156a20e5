"""`linear_jsd`: both heads' float32 logits for a chunk, and row steps on them."""

from typing import Any

import torch
from torch import Tensor

from flce.backends import matmul
from flce.backends.portable.chunks import ChunkedBackend, ChunkSteps, Scratch, nan_unless_finite
from flce.backends.workspaces import divergence_workspace
from flce.operands import SAVED_OF_A_CROSS_ENTROPY, SAVED_OF_A_DIVERGENCE, Head, Results
from flce.runtime.passes import Phase, Schedule
from flce.runtime.workspace import Allocator, Buffer, Workspace

_CHUNK_LOGITS, _PORTABLE_CHUNK_LOGITS, _MOST_TOKENS = 2**27, 2**25, 8192  # of each side


class DistillationSteps(ChunkSteps):
    def load(self, index: int, places: range) -> None:
        super().load(index, places)
        self.teacher_rows = self.counted_rows(
            self.workspace.teacher.input, self.scratch.teacher_rows
        )

    def _logits(self, classes: range) -> tuple[Tensor, Tensor]:
        scratch = self.scratch
        student, teacher = (
            self.block(x, classes) for x in (scratch.logits, scratch.teacher_logits)
        )
        self.project(self.rows, self.head.weight, classes, student)
        self.project(self.teacher_rows, self.workspace.teacher.weight, classes, teacher)
        if scratch.exps is not None:
            self.exps = self.block(scratch.exps, classes)
        elif self.phase.makes_gradients:
            self.exps = self.block(scratch.teacher_logits.view(self.options.compute_dtype), classes)
        return student, teacher

    def finish_softmax(self, classes: range) -> None:
        workspace, rounding = self.workspace, self.scratch.rounding
        loss, sides = workspace.results.loss, workspace.distillation
        self.rounding = None if rounding is None else rounding[: len(self.rows)]
        student, teacher = self._logits(classes)
        self.row_steps.distillation(
            student, teacher, self.exps, self.tokens.start, sides, loss, workspace.grad_output,
            self.rounding, workspace.softmaxes,
        )  # fmt: skip
        for rows, side in ((self.rows, sides.student), (self.teacher_rows, sides.teacher)):
            if side.softcap is not None:
                loss[self.tokens] += nan_unless_finite(rows)
        self.compaction.return_results(self.tokens)

    def recompute(self, classes: range) -> None:
        (student, teacher), sides = self._logits(classes), self.workspace.distillation
        sides = sides._replace(
            student=sides.student.of_classes(classes), teacher=sides.teacher.of_classes(classes)
        )
        self.row_steps.distillation_gradient(
            student, teacher, self.exps, (self.tokens.start, classes.start), sides,
            self.workspace.softmaxes, self.workspace.grad_output,
        )  # fmt: skip


class DistillationBackend(ChunkedBackend):
    """It needs both softmaxes of whole rows before any term, so it never slices or saves them."""

    steps, logits_gemms = DistillationSteps, 2

    def can_slice(self, with_dgrad: bool) -> bool:
        return False

    def quickest_chunk(self, grad_weight_dtype: torch.dtype | None) -> int:
        logits = _CHUNK_LOGITS if self.runs_kernels else _PORTABLE_CHUNK_LOGITS
        return min(max(128, logits // self.classes // 128 * 128), _MOST_TOKENS)

    def workspace(self, memory: Allocator, made: Results, schedule: Schedule) -> Workspace:
        operands, options = self.problem.operands, self.options

        def head(input: Any, weight: Any, bias: Any, dtype: torch.dtype) -> Head:
            bias = memory.dense(bias, dtype if options.autocast else None)
            return Head(memory.rows(input), memory.weight(weight, dtype), bias)

        student = head(operands.input, operands.linear_weight, operands.linear_bias, self.dtype)
        given = operands.teacher_input, operands.teacher_weight, operands.teacher_bias
        teacher = head(*given, options.teacher_dtype)
        return divergence_workspace(self.problem, memory, student, teacher, made)

    def for_search(self, workspace: Workspace, memory: Allocator) -> Workspace:
        saved = SAVED_OF_A_DIVERGENCE + SAVED_OF_A_CROSS_ENTROPY * bool(
            self.options.cross_entropy_weight
        )
        return workspace._replace(softmaxes=memory.per_token(self.wide, saved))

    def scratch(self, phase: Phase) -> Scratch:
        teacher_hidden = self.problem.operands.teacher_weight.shape[1]
        # The kernel for whole rows writes the gradient over the teacher's logits that it has read.
        has_exps = phase.makes_gradients and (phase.kind == "recompute" or not self.runs_kernels)
        is_rounded = phase.with_dgrad and self.wide != self.dtype
        return super().scratch(phase)._replace(
            teacher_rows=Buffer(self.options.teacher_dtype, (phase.tokens, teacher_hidden)),
            logits=self.block(phase, self.wide), teacher_logits=self.block(phase, self.wide),
            exps=self.block(phase, self.dtype) if has_exps else None,
            rounding=Buffer(self.wide, (phase.tokens,)) if is_rounded else None,
        )  # fmt: skip

    def temporary_bytes(self, phase: Phase) -> int:
        hidden = self.problem.operands.teacher_weight.shape[1]
        widens = self.problem.device.widens(self.options.teacher_dtype)
        widened = widens * matmul.widened_bytes(phase.tokens, hidden, phase.width)
        return super().temporary_bytes(phase) + widened
