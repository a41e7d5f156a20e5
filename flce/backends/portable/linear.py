"""The portable backend: PyTorch's GEMMs around a pair of row steps, on any device."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flce.backends import float16, matmul
from flce.backends.base import HeadBackend
from flce.backends.labels import assert_labels, assert_temperatures
from flce.backends.portable import cross_entropy as portable
from flce.backends.portable import softmax_parts
from flce.backends.portable.chunks import ChunkedBackend, ChunkSteps, Scratch, nan_unless_finite
from flce.backends.portable.gathered_targets import ChunkTargets, first_targets
from flce.backends.portable.row_steps import row_steps
from flce.integers import round_up
from flce.operands import Array, Criterion, TokenResults, Transform
from flce.runtime import shards
from flce.runtime.passes import PassPlan, Phase, WgradSlice
from flce.runtime.workspace import Buffer, Workspace

_FLOAT16_LIFT = 2.0**14  # of an earlier slice, whose E is at most 1
# The steps hold a few float32 copies of a block. A CPU is at full speed on small ones.
_TOKENS, _CPU_TOKENS = 1024, 256
# cuBLAS may split K in a narrow GEMM. Recomputed logits then differ from forward's in their last
# bits, which costs a confident token's float32 gradient a digit.
_RECOMPUTED_CLASSES, _CPU_RECOMPUTED_CLASSES = 4096, 1024


class Saved(NamedTuple):
    exps: Array  # (tokens, classes); in dW it lies class by class
    rows: Array  # unless wgrad runs in the same pass, and can read X


class PortableSteps(ChunkSteps):
    def load(self, index: int, places: range) -> None:
        super().load(index, places)
        self.criterion, self.transform = self.workspace.criterion, self.workspace.transform
        self.vocab = self.backend.vocab
        self.lift = _FLOAT16_LIFT if self.options.compute_dtype == torch.float16 else 1.0
        self.passed: list[softmax_parts.Part] = []
        self.shift: Tensor | None = None  # of the earlier slices' E
        targets = self.workspace.targets
        self.targets = targets and ChunkTargets(
            targets, self.tokens, self.transform, self.criterion
        )

    def _logits(self, classes: range) -> Tensor:
        scratch, phase = self.scratch, self.phase
        exps = self.workspace.saved.exps[self.tokens] if phase.saves_for_backward else scratch.exps
        exps = None if exps is None else self.block(exps, classes)
        logits: Any = exps if scratch.logits is None else self.block(scratch.logits, classes)
        self.exps = exps if phase.makes_gradients else None
        self.project(self.rows, self.head.weight, classes, logits)
        if self.targets and phase.kind == "softmax":
            self.targets.read_logits(logits, self._whole(classes), classes.start)
        return logits

    def _whole(self, classes: range) -> range:
        return range(
            self.options.first_class + classes.start, self.options.first_class + classes.stop
        )

    def _part(self, logits: Tensor, classes: range) -> softmax_parts.Part:
        results, tokens = self.workspace.results, self.tokens
        scratch = TokenResults._make(None if out is None else out[tokens] for out in results)
        return softmax_parts.part_of(
            self.row_steps, logits, self._whole(classes), self.vocab, self.criterion.target[tokens],
            self.transform.of_classes(classes).of_tokens(tokens), self.criterion, scratch,
        )  # fmt: skip

    def partial_softmax(self, classes: range) -> None:
        """E is shifted by the largest logit so far, and leaves the target out."""
        logits = self._logits(classes)
        self.passed.append(part := self._part(logits, classes))
        if not self.phase.with_dgrad:
            return
        softmax = self.input_sums.new_zeros(len(logits), 3)
        softmax[:, 0] = part["shift"] if self.shift is None else part["shift"].maximum(self.shift)
        if self.shift is not None:
            self.input_sums *= (self.shift - softmax[:, 0]).exp()[:, None]
        self.shift = softmax[:, 0]
        target, ignore_index = self.criterion.target[self.tokens], self.criterion.ignore_index
        plain = Criterion(target, ignore_index)
        grad_output = softmax.new_full((), self.lift / (self.transform.scale or 1.0))
        transform = self.transform.of_tokens(self.tokens)
        if transform.temperatures is not None:
            grad_output = grad_output * transform.temperatures
        self._gradient(logits, (0, classes), softmax, grad_output, transform, plain)

    def finish_softmax(self, classes: range) -> None:
        logits, results, tokens = self._logits(classes), self.workspace.results, self.tokens
        if self.passed or self.options.shards:
            assert_labels(self.criterion.target[tokens], self.vocab, self.criterion.ignore_index)
            whole = self._joined([self._part(logits, classes), *self.passed])
            softmax_parts.store_whole(whole, tokens, self.criterion, results)
        else:
            self.row_steps.statistics(logits, tokens.start, self.transform, self.criterion, results)
        if self.options.softcap is not None:
            poison = nan_unless_finite(self.rows)
            for values in (results.loss, results.softmax[:, 1], results.entropy):
                if values is not None:
                    values[tokens] += poison
        if self.targets:
            if self.options.shards:
                shards.add_up(self.targets.logprobs, self.options)
            self.targets.finish(results)
        self.compaction.return_results(tokens)
        if self.options.objective:
            exchange = self.compaction.given.exchange
            self.compaction.run.call_objective(self.index, exchange)
            self.compaction.run.report_error(self.index, exchange.excess_error)
            self.compaction.fetch_upstream(tokens)
        self.use_softmax(logits, classes)

    def use_softmax(self, logits: Tensor, classes: range) -> None:
        """Make the last slice's logit gradient, now that the softmax is known."""
        if self.shift is not None:
            self._turn_sums_into_gradient(self.shift, len(classes))
        if self.phase.makes_gradients:
            self._true_gradient(logits, classes)
        if self.phase.saved_at is not None:
            self.block_of_saved(self.tokens)[:] = self.exps

    def _joined(self, parts: list[softmax_parts.Part]) -> softmax_parts.Part:
        whole = parts[0]
        if len(parts) > 1:
            whole = softmax_parts.joined(
                {name: torch.stack([x[name] for x in parts]) for name in whole}
            )
        if not self.options.shards:
            return whole
        gathered = shards.gather(torch.stack([*whole.values()]), shards.group_of(self.options))
        return softmax_parts.joined(dict(zip(whole, gathered.unbind(1), strict=True)))

    def _turn_sums_into_gradient(self, earlier_shift: Tensor, last_width: int) -> None:
        """Scale the earlier slices' dgrad by the softmax, and add their targets' terms."""
        target, token_weights, rest = portable.split_criterion(self.criterion, self.tokens)
        counted, softmax = (
            (target != rest.ignore_index)[:, None],
            self.workspace.results.softmax[self.tokens],
        )
        labels = target[:, None].where(counted, 0).clamp(0, self.vocab - 1)
        transform = portable.in_columns(self.transform.of_tokens(self.tokens))
        scale, of_probability, at_target = portable.gradient_factors(
            labels,
            token_weights,
            softmax,
            self.workspace.grad_output[self.tokens],
            transform,
            rest,
        )
        shift, log_total, nll = softmax.split(1, 1)
        share = (earlier_shift[:, None] - shift - log_total).exp() / self.lift
        self.input_sums *= (scale * of_probability * share).where(counted, 0)
        if (slope := portable.softcap_slope(shift + (log_total - nll), transform)) is not None:
            at_target = at_target * slope
        rows = labels - self.options.first_class
        passed = counted & (rows >= last_width) & (rows < len(self.head.weight))
        weights = self.head.weight[rows.where(passed, 0)[:, 0]]
        self.input_sums.addcmul_(weights, (scale * at_target).where(passed, 0))

    def recompute(self, classes: range) -> None:
        self._true_gradient(self._logits(classes), classes)

    def _true_gradient(self, logits: Tensor, classes: range) -> None:
        corner, softmax = (self.tokens.start, classes), self.workspace.results.softmax
        grad_output = self.workspace.grad_output
        self._gradient(logits, corner, softmax, grad_output, self.transform, self.criterion)
        if self.targets and self.exps is not None:
            change = self.targets.scatter_gradients(
                self.exps, self._whole(classes), softmax, grad_output
            )
            self.rounding = None if self.rounding is None else self.rounding + change

    def _gradient(
        self,
        logits: Tensor,
        corner: tuple[int, range],  # the first token in the other arguments, and the classes
        softmax: Tensor,
        grad_output: Tensor,
        transform: Transform,
        criterion: Criterion,
    ) -> None:
        first_token, classes = corner
        if self.options.first_class and transform.bias is not None:  # the step looks it up by class
            transform = transform._replace(
                bias=F.pad(transform.bias, (self.options.first_class, 0))
            )
        assert self.exps is not None
        self.rounding = self.row_steps.gradient(
            logits, self.exps, (first_token, self._whole(classes).start), self.vocab, softmax,
            grad_output, transform, criterion,
        )  # fmt: skip

    def block_of_saved(self, tokens: slice) -> Tensor:
        exps = self.workspace.saved.exps
        return (exps if self.phase.saved_at is None else exps.T)[
            tokens, : len(self.phase.wgrad_classes)
        ]

    def prepare_saved(self) -> None:
        self.tokens = slice(0, len(self.compaction.chunks[0]))
        self.exps, saved_rows = self.block_of_saved(self.tokens), self.workspace.saved.rows
        if saved_rows is not None:
            weights = self.workspace.grad_output[self.tokens, None]
            self.rows = saved_rows[self.tokens].mul_(weights)
        else:  # E has the grad_output in it
            self.rows = self.counted_rows(self.head.input, self.scratch.rows)
            weights = self.rows.new_ones(len(self.rows), 1)
        if self.out.bias is not None:
            # Two 16-bit columns carry a weight's digits.
            high = weights.to(self.rows.dtype)
            both = torch.cat([high, (weights - high).to(high.dtype)], 1)
            sums = self.out.bias.new_empty(len(self.phase.wgrad_classes), 2)
            matmul.run(matmul.wgrad(self.exps, both, sums, False, self.widens))
            torch.sum(sums, 1, out=self.out.bias[: len(sums)])

    def saved_wgrad(self, part: WgradSlice) -> None:
        exps = self.exps[:, part.classes.start : part.classes.stop]
        if part.copied:
            exps = self.scratch.exps.T[: len(exps), : len(part.classes)].copy_(exps)
        matmul.run(
            matmul.wgrad(exps, self.rows, self.weight_rows(part.classes), False, self.widens)
        )


class PortableBackend(ChunkedBackend):
    steps = PortableSteps

    def can_slice(self, with_dgrad: bool) -> bool:
        return super().can_slice(with_dgrad) and not (with_dgrad and self.options.label_smoothing)

    def quickest_chunk(self, grad_weight_dtype: torch.dtype | None) -> int:
        return _CPU_TOKENS if self.problem.device.kind == "cpu" else _TOKENS

    def recompute_block(self) -> tuple[int, int]:
        on_cpu = self.problem.device.kind == "cpu"
        classes = _CPU_RECOMPUTED_CLASSES if on_cpu else _RECOMPUTED_CLASSES
        return super().recompute_block()[0], min(self.classes, classes)

    def saved(self, phase: Phase) -> Saved:
        classes, tokens = len(phase.wgrad_classes), self.tokens
        if phase.saved_at is not None:
            return Saved(Buffer(self.dtype, (classes, round_up(tokens, self.class_multiple))), None)
        exps = Buffer(self.dtype, (tokens, round_up(classes, self.class_multiple)))
        return Saved(exps, Buffer(self.dtype, (tokens, self.hidden)))

    def scratch(self, phase: Phase) -> Scratch:
        scratch = super().scratch(phase)
        if phase.kind == "wgrad":
            shape = (phase.width, round_up(phase.tokens, self.class_multiple))
            return scratch._replace(exps=Buffer(self.dtype, shape) if phase.width else None)
        is_narrow = self.wide != self.dtype
        has_exps = (phase.makes_gradients or not is_narrow) and not phase.saves_for_backward
        return scratch._replace(
            logits=self.block(phase, self.wide) if is_narrow else None,
            exps=self.block(phase, self.dtype) if has_exps else None,
        )

    def begin(self, plan: PassPlan, workspace: Workspace) -> None:
        criterion, temperatures = workspace.criterion, workspace.transform.temperatures
        complete_criterion(self, workspace)
        if temperatures is not None:
            assert_temperatures(temperatures, criterion.target != criterion.ignore_index)
        super().begin(plan, workspace)
        if workspace.unit is not None:
            float16.lift(*float16.lift_arguments(workspace, self.options))
        if plan.may_redo:
            workspace.excess_error.zero_()


def complete_criterion(backend: HeadBackend, workspace: Workspace) -> None:
    """Make the smoothing weights, and pick the first of K targets."""
    criterion, bias = workspace.criterion, workspace.head.bias
    if criterion.smoothing_weight is not None:
        if workspace.whole_bias is not None:
            shards.join_classes(bias, bias := workspace.whole_bias, backend.options)
        row_steps(backend.name).smoothing_weights(bias, criterion)
    if workspace.targets is not None:
        first_targets(workspace.targets, criterion, backend.vocab)
