"""One phase's launches on the fused and cublas backends: the kernels around their three GEMMs.

Nothing here touches a tensor. It lists steps over the plan's buffers, for a `Program`.
"""

import abc
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce.backends.steps import PhaseSteps
from flce.integers import ceil_div, round_up
from flce.kernels.config import GEMM, tiles_of
from flce.kernels.gemm import gathered_targets
from flce.kernels.gemm.chunk import Chunk, TokenOrder, order_tokens
from flce.kernels.gemm.column_sums import UniformTerm, column_sums
from flce.kernels.gemm.dgrad import SplitK
from flce.kernels.gemm.finish_dgrad import Rounding, RowScales, finish_dgrad
from flce.kernels.gemm.finish_rows import RowGradient, finish_rows
from flce.kernels.gemm.gather import ChunkRows, gather_rows
from flce.kernels.gemm.join_tiles import join_shard
from flce.kernels.gemm.logits_gemm import TileStatistics
from flce.kernels.gemm.normalize import normalize_tiles
from flce.kernels.gemm.recompute_gemm import row_factors
from flce.kernels.gemm.rescale import ExpSlice, rescale_slice
from flce.kernels.gemm.scale_rows import scale_rows
from flce.kernels.gemm.score_gradients import apply_score_gradients
from flce.kernels.gemm.tiles import Exps
from flce.kernels.gemm.wgrad import SmoothingTerm
from flce.operands import Array, Head, Transform
from flce.runtime import shards
from flce.runtime.launch import RUN, Call, Dynamic, Step, TokenRange, host_call
from flce.runtime.passes import PassPlan, Phase, Run, WgradSlice
from flce.runtime.workspace import Buffer


class Projection(NamedTuple):
    """What a logits GEMM reads, and the statistics that it makes."""

    rows: ChunkRows
    weight: Array
    transform: Transform
    statistics: TileStatistics


def target_logprobs(plan: PassPlan, tokens: TokenRange) -> list[Step]:
    """List what makes the log-probabilities of K targets, once these tokens' softmax is known."""
    workspace, options = plan.workspace, plan.problem.options
    if workspace.targets is None:
        return []
    launch = gathered_targets.target_logprobs(
        workspace.targets, tokens, workspace.head, options.first_class, workspace.transform,
        workspace.criterion, workspace.results.softmax,
    )  # fmt: skip
    joining = host_call(_add_up_rows, workspace.targets.logprobs, *tokens[:2], options)
    return [launch, joining] if options.shards else [launch]


def _add_up_rows(values: Tensor, start: int, stop: int, options: Any) -> None:
    shards.add_up(values[start:stop], options)


def _chunk_bound(run: Run, index: int, which: str) -> int:
    return getattr(run.objective_chunk(index), which)


class TiledSteps(PhaseSteps):
    """Records one phase. A subclass adds the three GEMMs."""

    backend: Any
    zeroes_ignored = True  # tokens' rows of dX

    def __init__(self, plan: PassPlan, phase: Phase, scratch: Any, steps: list[Step]) -> None:
        self.plan, self.phase, self.scratch, self.steps = plan, phase, scratch, steps
        self.backend = plan.backend
        self.workspace, self.options = plan.workspace, plan.problem.options
        workspace, classes, hidden = self.workspace, self.backend.classes, self.backend.hidden
        self.head, self.out, self.sms = workspace.head, workspace.gradients, plan.problem.device.sms
        self.transform, self.criterion = workspace.transform, workspace.criterion
        self.order = TokenOrder(workspace.order, workspace.own.counts)
        self.vocab, self.adds = self.backend.vocab, False  # to earlier chunks' dW
        self.has_objective = self.options.objective and phase.kind == "softmax"
        # The GEMMs number the classes by the rows of the weight that they read.
        self.shard_criterion = self.criterion.of_classes(self.backend.shard)
        if phase.with_dgrad:
            partials = scratch.shared.recast(torch.float32, (phase.split_k_rows, hidden))
            self.split_k = SplitK(partials, self.chosen_splits())
        self.statistics, self.rounding_rows = TileStatistics.none(), self.head.weight
        if phase.kind == "softmax":
            needed, tiles = (
                self.backend.statistics(phase),
                ceil_div(classes, self.backend.tile_classes),
            )
            shape = (sum(needed), tiles, len(scratch.rows.labels))
            planes = (scratch.statistics or scratch.shared).recast(torch.float32, shape)
            self.statistics = in_planes(planes, needed)
        if scratch.weight_sum is not None:
            weights = self.shard_criterion.smoothing_weight
            steps += column_sums(self.head.weight, weights, scratch.shared, scratch.weight_sum)

    # What a subclass supplies

    @abc.abstractmethod
    def logits_gemm(self, projection: Projection, classes: range, out: Array) -> None:
        """Make a slice's statistics, and store what the backend stores unless `out` is None."""

    @abc.abstractmethod
    def recompute_gemm(self, classes: range, out: Array) -> None: ...

    @abc.abstractmethod
    def dgrad_gemm(self, exps: Array, weight: Array) -> None: ...

    @abc.abstractmethod
    def wgrad_gemm(self, exps: Array, out: Array, smoothing: SmoothingTerm | None) -> None: ...

    def chosen_splits(self) -> Array:
        return None

    def finish_gradient(self, classes: range) -> None:
        """Make the last slice's logit gradient, where that is not E times a scale."""
        scratch = self.scratch
        self.row_factors(None)
        self.steps.append(
            normalize_tiles(
                self.chunk, scratch.rows, scratch.row_factors, self.statistics, classes,
                self.transform, self.shard_criterion, self.exps(classes), scratch.rounding,
            )
        )  # fmt: skip

    @staticmethod
    def finished(steps: list[Step]) -> list[Step]:
        return steps

    # The steps of a chunk

    def load(self, index: int, places: range) -> None:
        """A chunk of ignored tokens alone has steps too: they write its tokens' zeros."""
        self.index, self.places, self.is_first_slice, self.adds = index, places, True, index > 0
        self.chunk = Chunk(self.order, places.start, len(places))
        if self.has_objective:  # it takes neighbouring tokens, so the chunk orders its own
            start, stop = (Dynamic(_chunk_bound, (index, which)) for which in ("start", "stop"))
            self.tokens, order = TokenRange(start, stop, len(places)), self.scratch.order
            self.steps.append(order_tokens(self.criterion, None, order, self.tokens, self.vocab))
            self.chunk = Chunk(order, 0, len(places))
        if self.phase.saves_exps:
            self._use_saved(slice(places.start, round_up(places.stop, GEMM.block_m)))
        self.prepare_rows()

    def gather(self, head: Head, target: Array, transform: Transform, out: ChunkRows) -> None:
        first_class, all_rows = self.options.first_class, not self.backend.reads_count
        self.steps.append(
            gather_rows(self.chunk, head, target, first_class, transform, out, all_rows)
        )

    def prepare_rows(self) -> None:
        self.gather(self.head, self.criterion.target, self.transform, self.scratch.rows)
        if self.phase.kind == "recompute":
            self.row_factors(self.scratch.rounding)
        elif self.options.shards:
            self.steps.append(
                host_call(shards.add_up, self.scratch.rows.target_logit, self.options)
            )

    def _use_saved(self, rows: slice) -> None:
        exps, row_scale, uniform, inputs = self.workspace.saved
        gathered = self.scratch.rows._replace(inputs=inputs[rows]) if inputs else self.scratch.rows
        self.scratch = self.scratch._replace(
            rows=gathered, exps=exps[:, rows], row_scale=row_scale[rows],
            uniform=uniform and uniform[rows],
        )  # fmt: skip

    def row_factors(self, rounding: Array) -> None:
        workspace, scratch = self.workspace, self.scratch
        self.steps.append(
            row_factors(
                self.chunk, workspace.results.softmax, workspace.grad_output, self.vocab,
                self.transform, self.criterion, scratch.row_factors, rounding, scratch.row_scale,
            )
        )  # fmt: skip

    @property
    def projection(self) -> Projection:
        return Projection(self.scratch.rows, self.head.weight, self.transform, self.statistics)

    def exps(self, classes: range) -> Array:
        return self.scratch.exps[: ceil_div(len(classes), GEMM.block_n)]

    def _exponentiate(self, classes: range, keeps_exps: bool) -> ExpSlice | None:
        exps, scratch = self.exps(classes) if keeps_exps else None, self.scratch
        self.logits_gemm(self.projection, classes, exps)
        if exps is None or not self.backend.has_row_scale:
            return None
        own = self.statistics.of_classes(classes)
        split_k = self.split_k if scratch.carried else (None, None)
        sums = own.capped_sum or own.exp_sum
        return ExpSlice(*Exps.of(exps), own.peak, sums, scratch.rounding, scratch.carried, *split_k)

    def partial_softmax(self, classes: range) -> None:
        if (exps := self._exponentiate(classes, self.phase.with_dgrad)) is not None:
            own, rows = self.statistics.of_classes(classes), self.scratch.rows
            self.steps.append(rescale_slice(self.chunk, rows, own, exps, self.is_first_slice))

    def finish_softmax(self, classes: range) -> None:
        scratch, exps = self.scratch, self._exponentiate(classes, self.phase.makes_gradients)
        whole = self._join_the_shards() if self.options.shards else self.statistics
        gradient = None
        if exps is not None and not self.has_objective:
            gradient = RowGradient(self.workspace.grad_output, scratch.row_scale, scratch.uniform)
        self.steps.append(
            finish_rows(
                self.chunk, scratch.rows, whole, self.vocab, self.transform, self.criterion,
                self.workspace.results, gradient, exps,
            )
        )  # fmt: skip
        if self.has_objective:
            self._objective(classes)
        elif self.phase.makes_gradients and not self.backend.has_row_scale:
            self.finish_gradient(classes)

    def _join_the_shards(self) -> TileStatistics:
        needed, own = self.backend.shard_statistics(self.phase), self.scratch.shard_statistics
        self.join(self.statistics, self.options.first_class, in_planes(own, needed))
        return in_planes(self.of_all_shards(own, self.scratch.all_statistics), needed)

    def join(self, statistics: TileStatistics, first_class: int, out: TileStatistics) -> None:
        self.steps.append(join_shard(self.chunk, self.scratch.rows, statistics, first_class, out))

    def of_all_shards(self, own: Buffer, everyone: Buffer) -> Buffer:
        """Return planes of statistics in which each rank stands as one tile."""
        self.steps.append(host_call(shards.gather_into, own, everyone, self.options))
        ranks, planes, size = everyone.shape
        return everyone.recast(torch.float32, (planes, ranks, size), (size, planes * size, 1))

    def _objective(self, classes: range) -> None:
        workspace, scratch = self.workspace, self.scratch
        self.steps += target_logprobs(self.plan, self.tokens)
        self.steps.append(host_call(Run.call_objective, RUN, self.index, workspace.exchange))
        self.steps.append(
            apply_score_gradients(
                self.chunk, scratch.rows, self.statistics, workspace.results.softmax,
                workspace.grad_output, self.transform, self.criterion, self.exps(classes),
                scratch.rounding, scratch.row_scale,
                workspace.excess_error if self.backend.takes_log_of_exps else None,
                unscaled=workspace.targets is not None,
            )
        )  # fmt: skip
        self._scatter_gradients(classes)
        if self.plan.waits_to_redo:
            self.steps.append(host_call(Run.report_error, RUN, self.index, workspace.excess_error))

    def recompute(self, classes: range) -> None:
        self.recompute_gemm(classes, self.exps(classes))
        self._scatter_gradients(classes)

    def _scatter_gradients(self, classes: range) -> None:
        workspace, first = self.workspace, self.options.first_class
        if workspace.targets is not None:
            self.steps.append(
                gathered_targets.scatter_gradients(
                    self.chunk, workspace.targets, workspace.own.sorted_targets,
                    workspace.results.softmax, workspace.grad_output, self.transform,
                    self.criterion, self.exps(classes),
                    range(first + classes.start, first + classes.stop), self.scratch.rounding,
                )
            )  # fmt: skip

    def dgrad(self, classes: range) -> None:
        self.dgrad_gemm(self.exps(classes), self.head.weight[classes.start : classes.stop])
        self.is_first_slice = False

    def finish_dgrad(self) -> None:
        """Where E has a scale for each row, this also applies it to X, for wgrad."""
        phase, scratch, scales = self.phase, self.scratch, None
        has_wgrad = bool(phase.wgrad_classes and self.out.weight) and not phase.saves_exps
        is_scaled = phase.kind == "softmax" and self.backend.has_row_scale
        if not phase.with_dgrad and not (has_wgrad and is_scaled):
            return
        if is_scaled:
            inputs = scratch.rows.inputs if has_wgrad else None
            scales = RowScales(scratch.row_scale, scratch.uniform, scratch.weight_sum, inputs)
        if scratch.input_sum is not None:
            rows, groups = scratch.rows.inputs[: self.chunk.size], scratch.input_sum_groups
            self.steps += column_sums(rows, scratch.uniform, groups, scratch.input_sum)
        sums = rounding = out = None
        if phase.with_dgrad:
            rounding = Rounding(scratch.rounding, scratch.rows.labels, self.rounding_rows)
            sums, out = self.dgrad_sums(), self.out.input
        self.steps.append(
            finish_dgrad(
                self.chunk, self.backend.hidden, sums, rounding, out, scales, self.zeroes_ignored
            )
        )

    def send_dgrad(self) -> None:
        if self.phase is self.plan.sending_phase:
            stop = self.tokens.stop if self.has_objective else self.places.stop
            self.steps.append(host_call(Run.send_dgrad, RUN, stop))

    def dgrad_sums(self) -> SplitK:
        """Return where dgrad has left its result."""
        return self.split_k

    def wgrad(self, classes: range) -> None:
        self.bias_gradient(exps := self.exps(classes), classes)
        if self.out.weight is not None:
            self.wgrad_gemm(exps, self.weight_rows(classes), self.smoothing_term(classes))

    def smoothing_term(self, classes: range) -> SmoothingTerm | None:
        weights = self.shard_criterion.of_classes(classes).smoothing_weight
        return self.scratch.input_sum and SmoothingTerm(weights, self.scratch.input_sum)

    def bias_gradient(self, exps: Array, classes: range) -> None:
        if self.out.bias is None:
            return
        scratch, weights = self.scratch, self.shard_criterion.smoothing_weight
        term = UniformTerm(scratch.uniform, weights) if scratch.uniform else UniformTerm()
        self.steps += column_sums(
            exps[:, : self.chunk.size], scratch.row_scale, scratch.column_sums or scratch.shared,
            self.out.bias[classes.start : classes.stop], self.adds, term,
        )  # fmt: skip

    def copy(self, out: Array, source: Array) -> None:
        self.steps.append(Call(Tensor.copy_, (out, source)))

    # The steps of a "wgrad" phase

    def prepare_saved(self) -> None:
        saved, scratch, inputs = self.workspace.saved, self.scratch, self.scratch.rows.inputs
        self.index, self.places = 0, range(self.backend.tokens)
        self.chunk = Chunk(self.order, 0, len(self.places))
        source = saved.inputs or self.head.input
        grad_output = saved.inputs and self.workspace.grad_output  # forward's is already in E
        if saved.uniform is not None:
            self.steps.append(
                scale_rows(self.order, source, saved.uniform, grad_output, inputs, scratch.uniform)
            )
            self.steps += column_sums(inputs, None, scratch.column_sums, scratch.input_sum)
        self.steps.append(
            scale_rows(self.order, source, saved.row_scale, grad_output, inputs, scratch.row_scale)
        )
        self.bias_gradient(saved.exps, self.phase.wgrad_classes)

    def saved_wgrad(self, part: WgradSlice) -> None:
        exps, classes = self.workspace.saved.exps[tiles_of(part.classes)], part.classes
        if part.copied:
            self.copy(self.scratch.exps[: len(exps)], exps)
            exps = self.scratch.exps[: len(exps)]
        self.wgrad_gemm(exps, self.weight_rows(classes), self.smoothing_term(classes))


def in_planes(planes: Buffer, needed: TileStatistics) -> TileStatistics:
    """Give each statistic that is needed one plane of floats."""
    free = (planes[at] for at in range(len(planes)))
    statistics = TileStatistics._make([next(free) if is_needed else None for is_needed in needed])
    if (argmax := statistics.argmax) is None:
        return statistics
    return statistics._replace(argmax=argmax.recast(torch.int32, argmax.shape, argmax.strides))
