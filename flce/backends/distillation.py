"""`linear_jsd` on the fused and cublas backends: both sides' float32 logits, and two passes."""

from typing import Any, NamedTuple

import torch

from flce.backends.base import BYTES_A_SECOND, MOST_ROUNDINGS
from flce.backends.cublas import CublasBackend, CublasSteps
from flce.backends.fused import FusedBackend, FusedSteps
from flce.backends.matmul import widened_bytes
from flce.backends.tiled import Scratch, TiledBackend
from flce.backends.tiled_steps import Projection, TiledSteps, in_planes
from flce.integers import ceil_div, even_size, round_up, split
from flce.kernels.config import GEMM
from flce.kernels.divergence.finish import Sides, finish_divergence
from flce.kernels.divergence.stored_logits import gradient_of_logits, sum_terms
from flce.kernels.gemm.finish_dgrad import typical_row
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.logits_gemm import TileStatistics
from flce.operands import SUMS_OF_A_CROSS_ENTROPY, SUMS_OF_A_DIVERGENCE, Array
from flce.runtime import shards
from flce.runtime.launch import Step, host_call
from flce.runtime.passes import NOTHING, PassPlan, Phase
from flce.runtime.workspace import Buffer, floats

_CHUNK_BYTES = 2**30
_OF_THE_TEACHER = TileStatistics.none()._replace(peak=True, exp_sum=True)
_LAUNCHES_A_CHUNK = 5  # beside those of a cross-entropy


class DistillationScratch(NamedTuple):
    """`Scratch.exps` holds what is stored of the teacher, and then the logit gradient."""

    teacher_rows: ChunkRows
    student: Array  # what is stored of it, unless `Scratch.shared` can hold that until dgrad
    typical_row: Array
    # Of a "softmax" phase:
    teacher_statistics: Array = None
    sums: Array = None  # see `SUMS_OF_A_DIVERGENCE`
    own_kls: Array = None  # see `kl_gemm`


class DistillationSteps(TiledSteps):
    def __init__(self, plan: PassPlan, phase: Phase, scratch: Scratch, steps: list[Step]) -> None:
        self.own, teacher = scratch.distillation, scratch.exps
        self.distillation = plan.workspace.distillation
        if teacher is not None:
            student = self.own.student or scratch.shared
            self.stored = (student.recast(teacher.dtype, teacher.shape, teacher.strides), teacher)
            scratch = scratch._replace(exps=_over(teacher, plan.problem.options.compute_dtype))
        super().__init__(plan, phase, scratch, steps)
        self.sides = Sides(self.statistics, TileStatistics.none())
        if phase.kind == "softmax":
            teachers = in_planes(self.own.teacher_statistics, _OF_THE_TEACHER)
            self.sides = Sides(self.statistics, teachers)
        if phase.with_dgrad:
            self.rounding_rows = self.own.typical_row
            steps.append(typical_row(self.head.weight, self.rounding_rows))

    def prepare_rows(self) -> None:
        self.gather(self.head, None, self.transform, self.scratch.rows)
        self.gather(self.workspace.teacher, None, self.distillation.teacher, self.own.teacher_rows)

    def _logits(self, classes: range) -> tuple[Array, Array]:
        student, teacher = (x[: ceil_div(len(classes), GEMM.block_n)] for x in self.stored)
        given = self.own.teacher_rows, self.workspace.teacher.weight, self.distillation.teacher
        self.logits_gemm(self.projection, classes, student)
        self.logits_gemm(Projection(*given, self.sides.teacher), classes, teacher)
        return student, teacher

    def partial_softmax(self, classes: range) -> None:
        self._logits(classes)

    def finish_softmax(self, classes: range) -> None:
        """The terms need both softmaxes, so a sliced phase makes its logits twice."""
        logits, whole = self._logits(classes), self.joined()
        slices = split(self.phase.classes, self.phase.width)
        for at, part in enumerate(reversed(slices)):
            if self.phase.is_sliced:
                logits = self._logits(part)
            self.steps.append(
                sum_terms(
                    self.chunk, *logits, self._of_all_shards(part), whole, self.distillation,
                    self.own.sums, at > 0,
                )
            )  # fmt: skip
        self.finish_tokens(whole)
        if self.phase.makes_gradients:
            self._gradient(logits, classes)

    def joined(self) -> Sides:
        """Return the statistics of whole rows."""
        own = self.scratch.shard_statistics
        whole = self._in_planes(own)
        for statistics, out in zip(self.sides, whole, strict=True):
            self.join(statistics, self.options.first_class, out)
        if self.options.shards:
            by_rank = self._in_planes(self.of_all_shards(own, self.scratch.all_statistics))
            for statistics, out in zip(by_rank, whole, strict=True):
                self.join(statistics, 0, out)
        return whole

    def _in_planes(self, planes: Buffer) -> Sides:
        student, teacher = self.backend.row_statistics(self.phase)
        first = sum(map(bool, student))
        return Sides(in_planes(planes, student), in_planes(planes[first:], teacher))

    def finish_tokens(self, whole: Sides) -> None:
        workspace, sums = self.workspace, self.own.sums
        if self.options.shards:
            self.steps.append(host_call(shards.add_up, sums, self.options))
        poisons = self.scratch.rows.target_logit, self.own.teacher_rows.target_logit
        self.steps.append(
            finish_divergence(
                self.chunk, poisons, whole, sums, self.distillation, self.criterion,
                workspace.results, workspace.softmaxes,
            )
        )  # fmt: skip

    def recompute(self, classes: range) -> None:
        self._gradient(self._logits(classes), classes)

    def _gradient(self, logits: tuple[Array, Array], classes: range) -> None:
        workspace, scratch = self.workspace, self.scratch
        self.steps.append(
            gradient_of_logits(
                self.chunk, *logits, self._of_all_shards(classes), workspace.softmaxes,
                self.distillation, self.criterion, workspace.grad_output, self.exps(classes),
                scratch.row_scale, scratch.rounding, not self.is_first_slice,
                all_rows=not self.backend.reads_count,
            )
        )  # fmt: skip

    def _of_all_shards(self, classes: range) -> range:
        return self.backend.shard[classes.start : classes.stop]


def _over(stored: Buffer, dtype: torch.dtype) -> Buffer:
    """Return an E whose rows start where those of a wider array do, in the same layout."""
    (tile, row, step), ratio = stored.strides, stored.itemsize // dtype.itemsize
    return stored.recast(
        dtype, stored.shape, (tile * ratio if tile > row else tile, row * ratio, step)
    )


class DistillationBackend(TiledBackend):
    stored, gradient_mode, logits_gemms = "logits", "from logits", 2
    needs_recompute = has_lean_default = False
    stored_bytes: float = 8  # of each logit
    passed_bytes = 18  # likewise, read or written by the passes

    @property
    def checks_labels(self) -> bool:  # type: ignore[override]
        return bool(self.options.cross_entropy_weight)

    @property
    def teacher_hidden(self) -> int:
        return self.problem.operands.teacher_weight.shape[1]

    def statistics(self, phase: Phase) -> TileStatistics:
        wanted = self.options.return_stats and not self.problem.is_backward
        return TileStatistics(True, True, False, wanted, wanted, False, False)

    def row_statistics(self, phase: Phase) -> Sides:
        return Sides(self.shard_statistics(phase), _OF_THE_TEACHER._replace(shift=True))

    def scratch(self, phase: Phase) -> Scratch:
        scratch = super().scratch(phase)
        rows, is_softmax = len(scratch.rows.labels), phase.kind == "softmax"
        inputs = Buffer(self.options.teacher_dtype, (rows, self.teacher_hidden))
        teacher_rows = ChunkRows(inputs, Buffer(torch.int32, (rows,)), floats(rows), None)
        stored = self.stored_of_a_side(phase, rows)
        size = stored.nbytes // 4 if stored else 0
        own = DistillationScratch(
            teacher_rows, floats(size, when=not is_softmax),
            floats(1, self.hidden, when=phase.with_dgrad),
        )  # fmt: skip
        scratch = scratch._replace(
            exps=stored, row_factors=None, rounding=floats(1, rows, when=phase.with_dgrad)
        )
        if not is_softmax:
            return scratch._replace(distillation=own)
        tiles, ranks = ceil_div(self.classes, self.tile_classes), self.options.shards
        sums = SUMS_OF_A_DIVERGENCE + SUMS_OF_A_CROSS_ENTROPY * self.checks_labels
        own = own._replace(teacher_statistics=floats(2, tiles, rows), sums=floats(sums, rows))
        planes = sum(bool(x) for side in self.row_statistics(phase) for x in side)
        shared = max(len(scratch.shared), size) if size else 0
        return scratch._replace(
            shared=floats(shared, when=shared), distillation=own,
            statistics=floats(self.statistics(phase).count(True), tiles, rows),
            shard_statistics=floats(planes, rows),
            all_statistics=floats(ranks, planes, rows, when=ranks),
        )  # fmt: skip

    def stored_of_a_side(self, phase: Phase, rows: int) -> Array:
        return self.stored_logits(phase.width, rows)

    def sweeps(self, phase: Phase) -> int:
        """Return how often a phase makes each logit."""
        return 1 + (phase.kind == "softmax" and phase.is_sliced)

    def gemms(self, phase: Phase) -> float:
        again = (self.sweeps(phase) - 1) * self.logits_gemms * len(phase.classes) / self.classes
        return super().gemms(phase) + again

    def estimated_launches(self, phase: Phase) -> int:
        slices = ceil_div(len(phase.classes), phase.width)
        a_slice = (2 * self.sweeps(phase) - 1) * self._logits_launches(phase, phase.width) + 1
        own = _LAUNCHES_A_CHUNK * (phase.kind == "softmax") + slices * a_slice
        return super().estimated_launches(phase) + self.chunks(phase) * own

    def _slice_seconds(self, phase: Phase, classes: int) -> float:
        own: Any = super()._slice_seconds  # type: ignore[safe-super]
        logits = own(phase._replace(with_dgrad=False, wgrad_classes=NOTHING), classes)
        more = self.sweeps(phase) * (1 + self.teacher_hidden / self.hidden) - 1
        moved = self.passed_bytes * phase.tokens * classes
        return own(phase, classes) + more * logits + moved / BYTES_A_SECOND

    def quickest_chunk(self, grad_weight_dtype: torch.dtype | None) -> int:
        tokens = self.tokens_for_logits(int(_CHUNK_BYTES / self.stored_bytes))
        if grad_weight_dtype and self.accumulator_dtype(grad_weight_dtype, 1).itemsize == 2:
            # Larger chunks are quicker than a float32 dW, and up to here leaner too.
            few = round_up(ceil_div(self.tokens, MOST_ROUNDINGS), GEMM.block_n)
            if 0 < (few - tokens) * self.stored_bytes <= 2 * self.hidden:
                tokens = few
        return min(tokens, even_size(self.tokens, tokens, GEMM.block_n))


class _FusedSteps(DistillationSteps, FusedSteps):
    pass


class _CublasSteps(DistillationSteps, CublasSteps):
    pass


class FusedDistillation(DistillationBackend, FusedBackend):
    steps: type[TiledSteps] = _FusedSteps


class CublasDistillation(DistillationBackend, CublasBackend):
    steps = _CublasSteps

    def temporary_bytes(self, phase: Phase) -> int:
        device, rows = self.problem.device, round_up(phase.tokens, GEMM.block_m)
        widens = device.widens(self.options.teacher_dtype) and not device.interpreted
        of_teacher = widens * widened_bytes(rows, self.teacher_hidden, phase.width)
        return max(super().temporary_bytes(phase), of_teacher)
