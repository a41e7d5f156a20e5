"""`linear_jsd` in PyTorch: both heads' wide logits for a chunk, and three steps on them."""

import torch
from torch import Tensor

from flce.backends import matmul
from flce.backends.labels import assert_labels
from flce.backends.portable import divergence
from flce.backends.portable.chunks import ChunkedBackend, ChunkSteps, Scratch, nan_unless_finite
from flce.backends.portable.compiled import caller_for
from flce.backends.portable.cross_entropy import store
from flce.operands import Distillation, TokenResults
from flce.runtime import shards
from flce.runtime.passes import Phase
from flce.runtime.workspace import Buffer

_CHUNK_LOGITS = 2**25  # of each side


class DistillationSteps(ChunkSteps):
    def load(self, index: int, places: range) -> None:
        super().load(index, places)
        workspace, self.call = self.workspace, caller_for(self.backend.name)
        self.teacher_rows = self.counted_rows(workspace.teacher.input, self.scratch.teacher_rows)
        self.saved, target = workspace.softmaxes[self.tokens], workspace.target
        self.counted = divergence.counted_in(
            self.saved, self.tokens, workspace.distillation.mixture
        )
        self.labels = target[self.tokens] if self.options.cross_entropy_weight else None

    def _of_classes(self, classes: range) -> tuple[Distillation, Tensor | None]:
        """Return the options of a slice, with nothing of size N, and the labels as its columns."""
        student, teacher, *_ = sides = self.workspace.distillation
        sides = sides._replace(
            student=student.of_classes(classes), teacher=teacher.of_classes(classes),
            mixture=sides.mixture._replace(target=None),
        )  # fmt: skip
        first_class = self.options.first_class + classes.start
        return sides, None if self.labels is None else self.labels - first_class

    def _logits(self, classes: range, sides: Distillation) -> tuple[Tensor, Tensor]:
        scratch = self.scratch
        student, teacher = (
            self.block(x, classes) for x in (scratch.logits, scratch.teacher_logits)
        )
        self.project(self.rows, self.head.weight, classes, student)
        self.project(self.teacher_rows, self.workspace.teacher.weight, classes, teacher)
        for logits, transform in ((student, sides.student), (teacher, sides.teacher)):
            if any(x is not None for x in transform):
                self.call(divergence.transform_in_place, (logits,), (transform,), 0)
        return student, teacher

    def _softmax(self, logits: Tensor, out: Tensor, with_argmax: bool) -> Tensor | None:
        """Write each row's largest logit and log-total, over all shards."""
        peak, total, argmax = self.call(divergence.softmax_of, (logits,), (with_argmax,), None)
        if self.options.shards:
            group = shards.group_of(self.options)
            peaks, totals = shards.gather(torch.stack([peak, total]), group).unbind(1)
            peak, rank = peaks.max(0)
            total = (totals * (peaks - peak).exp()).sum(0)
            if with_argmax:
                argmax = shards.gather(argmax + self.options.first_class, group)
                argmax = argmax.gather(0, rank[None])[0]
        out[:, 0], out[:, 1] = peak, total.log()
        return argmax

    def finish_softmax(self, classes: range) -> None:
        results, saved, (sides, labels) = (
            self.workspace.results,
            self.saved,
            self._of_classes(classes),
        )
        if self.labels is not None:
            assert_labels(self.labels, self.backend.vocab, self.options.ignore_index)
        (student, teacher), has_stats = self._logits(classes, sides), results.argmax is not None
        argmax = self._softmax(student, saved[:, :2], has_stats)
        self._softmax(teacher, saved[:, 2:4], False)
        by_row = (student, teacher, saved, labels)
        (sums,) = self.call(divergence.sum_terms, by_row, (sides, has_stats), None)
        if self.options.shards:
            shards.add_up(sums, self.options)
        for rows, side in ((self.rows, sides.student), (self.teacher_rows, sides.teacher)):
            if side.softcap is not None:
                sums[:, 0] += nan_unless_finite(rows)
        loss = self._weighted(divergence.finish_tokens(sums, saved, sides))
        values = TokenResults(loss.where(self.counted, 0), None)
        if argmax is not None:
            own, entropy = (sums[:, at].where(self.counted, 0) for at in (0, -1))
            values = TokenResults(values.loss, None, argmax.where(self.counted, -1), entropy, own)
        store(values, results, self.tokens)
        self.compaction.return_results(self.tokens)
        if self.phase.makes_gradients:
            self._gradient((student, teacher), classes, sides, labels)

    def _weighted(self, values: Tensor) -> Tensor:
        weights = self.workspace.criterion.token_weights
        return values if weights is None else values * weights[self.tokens]

    def recompute(self, classes: range) -> None:
        sides, labels = self._of_classes(classes)
        self._gradient(self._logits(classes, sides), classes, sides, labels)

    def _gradient(
        self, logits: tuple[Tensor, Tensor], classes: range, sides: Distillation,
        labels: Tensor | None,
    ) -> None:  # fmt: skip
        self.exps = self.block(self.scratch.exps, classes)
        scale = self._weighted(self.workspace.grad_output[self.tokens])
        by_row = (*logits, self.exps, self.saved, labels, self.counted, scale)
        (self.rounding,) = self.call(divergence.gradient_of_logits, by_row, (sides,), 2)


class PortableDistillation(ChunkedBackend):
    """It needs both softmaxes of whole rows before any term, so it never slices or saves them."""

    steps, logits_gemms = DistillationSteps, 2

    def can_slice(self, with_dgrad: bool) -> bool:
        return False

    def quickest_chunk(self, grad_weight_dtype: torch.dtype | None) -> int:
        return self.tokens_for_logits(_CHUNK_LOGITS)

    def scratch(self, phase: Phase) -> Scratch:
        teacher_hidden = self.problem.operands.teacher_weight.shape[1]
        return super().scratch(phase)._replace(
            teacher_rows=Buffer(self.options.teacher_dtype, (phase.tokens, teacher_hidden)),
            logits=self.block(phase, self.wide), teacher_logits=self.block(phase, self.wide),
            exps=self.block(phase, self.dtype) if phase.makes_gradients else None,
        )  # fmt: skip

    def temporary_bytes(self, phase: Phase) -> int:
        hidden = self.problem.operands.teacher_weight.shape[1]
        widens = self.problem.device.widens(self.options.teacher_dtype)
        widened = widens * matmul.widened_bytes(phase.tokens, hidden, phase.width)
        return super().temporary_bytes(phase) + widened
