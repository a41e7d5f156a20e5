"""The portable routes: PyTorch's matrix products around a pair of row steps."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flce.linear import compaction, float16, schedules, shards, softmax_parts
from flce.linear.compaction import Compaction
from flce.linear.counting import BOUND, Bound
from flce.linear.engines import matmul, products
from flce.linear.picks import ChunkPicks, lead_targets
from flce.memory import Memory, stage_views, views, without_autocast
from flce.operands import (
    OBJECTIVE,
    Criterion,
    Exchange,
    Head,
    Parts,
    Picks,
    TokenResults,
    Transform,
)
from flce.plan.passes import Pass
from flce.plan.stages import Cut, Stage
from flce.rowwise import portable
from flce.rowwise.labels import assert_labels, assert_temperatures
from flce.rowwise.passes import scale_step, totals_step
from flce.rowwise.steps import row_steps

_FLOAT16_LIFT = 2.0**14  # of a passing slice, whose E is at most 1


def run(step: Pass, memory: Memory) -> None:
    parts: dict[str, Any] = views(step.buffers, memory) | {OBJECTIVE: memory.get(OBJECTIVE)}
    if step.schedule != "weights":
        _begin(step, parts)
    with without_autocast(memory["input"]):
        for placed in step.stages:
            _run_stage(step, placed.stage, stage_views(placed, memory, parts), memory[BOUND])
    if "token_loss" in parts:
        list(totals_step(step, parts, row_steps(step.route), Criterion.of(parts, step.options)))


def _run_stage(step: Pass, stage: Stage, parts: Parts, bound: Bound) -> None:
    tokens = Compaction(step, stage, parts, bound)
    if stage.kind == "weights":
        schedules.run_weights(_Weights(step, stage, tokens))
    else:
        schedules.run_chunks(_Chunks(step, stage, tokens), tokens.chunks)


def _begin(step: Pass, parts: Parts) -> None:
    """Work out what needs every token or every class."""
    options, steps = step.options, row_steps(step.route)
    head, criterion = Head.of(parts), Criterion.of(parts, options)
    if criterion.smoothing_weight is not None:
        bias = parts.get("whole_bias", head.bias)
        if head.bias is not None and bias is not None and bias is not head.bias:
            shards.join_classes(head.bias, bias, options)
        steps.smoothing_weights(bias, criterion)
    vocab, temperatures = options.vocab or len(head.weight), parts.get("temperatures")
    if (picks := Picks.of(parts)) is not None:
        lead_targets(picks, criterion, vocab)
    if temperatures is not None:
        assert_temperatures(temperatures, criterion.target != criterion.ignore_index)
    list(scale_step(step, parts, steps, vocab))
    if "unit" in parts:
        float16.lift(*float16.lift_arguments(parts, options))
    if step.may_redo:
        parts["excess_error"].zero_()
    compaction.begin(step, parts)


class _Weights:
    def __init__(self, step: Pass, stage: Stage, tokens: Compaction) -> None:
        self.step, self.stage, self.compaction, self.parts = step, stage, tokens, tokens.parts
        self.exps = products.kept_exps(self.parts, stage, len(tokens.chunks[0]))

    def weigh_tokens(self) -> None:
        parts, tokens = self.parts, slice(0, len(self.exps))
        if self.stage.kept_at is None:
            weights = parts["grad_output"][tokens, None]
            self.rows = parts["kept_rows"][tokens].mul_(weights)
        else:  # E has the grad_output in it
            self.rows = products.counted_rows(
                self.step, self.compaction, "input", tokens, parts["rows"]
            )
            weights = self.rows.new_ones(len(self.rows), 1)
        if "grad_bias" in parts:
            # Two 16-bit columns carry a weight's digits.
            high = weights.to(self.rows.dtype)
            both = torch.cat([high, (weights - high).to(high.dtype)], 1)
            sums = parts["grad_bias"].new_empty(len(self.stage.trained), 2)
            matmul.run(matmul.multiply_rows(self.exps.T, both, sums, add=False))
            torch.sum(sums, 1, out=parts["grad_bias"][: len(sums)])

    def kept_product(self, part: Cut) -> None:
        classes = slice(part.classes.start, part.classes.stop)
        exps = self.exps[:, classes]
        if part.moved:
            exps = self.parts["exps"].T[: len(exps), : len(part.classes)].copy_(exps)
        matmul.run(
            matmul.multiply_rows(exps.T, self.rows, self.parts["grad_weight"][classes], add=False)
        )


class _Chunks(products.Products):
    def __init__(self, step: Pass, stage: Stage, tokens: Compaction) -> None:
        super().__init__(step, stage, tokens)
        self.criterion = Criterion.of(self.parts, self.options)
        self.transform = Transform.of_head(self.parts, self.options)
        self.vocab = self.options.vocab or len(self.head.weight)
        self.lift = _FLOAT16_LIFT if self.options.compute_dtype == torch.float16 else 1.0

    def load(self, tokens: range) -> None:
        super().load(tokens)
        self.passed: list[softmax_parts.Part] = []
        self.shift: Tensor | None = None  # of the passing slices' E
        picks = Picks.of(self.parts)
        self.picks = picks and ChunkPicks(picks, self.tokens, self.transform, self.criterion)

    def _logits(self, classes: range) -> Tensor:
        self.exps = self.block("exps", classes) if self.stage.makes_gradients else None
        name = "logits" if "logits" in self.parts else "exps"
        logits = (
            self.exps if name == "exps" and self.exps is not None else self.block(name, classes)
        )
        products.project(self.rows, self.head.weight, classes, logits)
        if self.picks and self.stage.kind == "softmax":
            self.picks.read_logits(logits, self._whole(classes), classes.start)
        return logits

    def _whole(self, classes: range) -> range:
        return range(
            self.options.first_class + classes.start, self.options.first_class + classes.stop
        )

    def _part(self, logits: Tensor, classes: range) -> softmax_parts.Part:
        results, tokens = TokenResults.of(self.parts), self.tokens
        scratch = TokenResults._make(None if out is None else out[tokens] for out in results)
        return softmax_parts.part_of(
            self.steps, logits, self._whole(classes), self.vocab, self.criterion.target[tokens],
            self.transform.of_classes(classes).of_tokens(tokens), self.criterion, scratch,
        )  # fmt: skip

    def pass_through(self, classes: range) -> None:
        """E is shifted by the largest logit so far, and leaves the target out."""
        logits = self._logits(classes)
        self.passed.append(part := self._part(logits, classes))
        if not self.stage.with_input:
            return
        softmax = self.input_sums.new_zeros(len(logits), 3)
        softmax[:, 0] = part["shift"] if self.shift is None else part["shift"].maximum(self.shift)
        if self.shift is not None:
            self.input_sums *= (self.shift - softmax[:, 0]).exp()[:, None]
        self.shift = softmax[:, 0]
        target, ignore_index = self.criterion.target[self.tokens], self.criterion.ignore_index
        plain = Criterion(target, ignore_index, None, None, None, None, None, None)
        grad_output = softmax.new_full((), self.lift / (self.transform.scale or 1.0))
        transform = self.transform.of_tokens(self.tokens)
        if transform.temperatures is not None:
            grad_output = grad_output * transform.temperatures
        self._gradient(logits, (0, classes), softmax, grad_output, transform, plain)

    def finish_softmax(self, classes: range) -> None:
        logits, results, tokens = self._logits(classes), TokenResults.of(self.parts), self.tokens
        if self.passed or self.options.shards:
            assert_labels(self.criterion.target[tokens], self.vocab, self.criterion.ignore_index)
            whole = self._joined([self._part(logits, classes), *self.passed])
            softmax_parts.store_whole(whole, tokens, self.criterion, results)
        else:
            self.steps.statistics(logits, tokens.start, self.transform, self.criterion, results)
        if self.options.softcap is not None:
            poison = products.nan_unless_finite(self.rows)
            for values in (results.loss, results.softmax[:, 1], results.entropy):
                if values is not None:
                    values[tokens] += poison
        if self.picks:
            if self.options.shards:
                shards.add_up(self.picks.logprobs, self.options)
            self.picks.finish(results)
        self.compaction.return_results(tokens)
        if self.options.objective:
            whole_chunk = range(self.step.tokens)[tokens.start :][: self.stage.tokens]
            self.parts[OBJECTIVE](whole_chunk, Exchange.of(self.compaction.given))
            self.compaction.fetch_gradients(tokens)
        if self.shift is not None:
            self._turn_sums_into_gradient(self.shift, len(classes))
        if self.stage.makes_gradients:
            self._true_gradient(logits, classes)
        if self.stage.kept_at is not None and self.exps is not None:
            products.kept_exps(self.parts, self.stage, self.step.tokens)[tokens] = self.exps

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

    def _turn_sums_into_gradient(self, passing_shift: Tensor, held: int) -> None:
        """Scale the passing slices' product 2 by the softmax, and add their targets' terms."""
        target, token_weights, rest = portable.split_criterion(self.criterion, self.tokens)
        counted, softmax = (
            (target != rest.ignore_index)[:, None],
            self.parts["softmax"][self.tokens],
        )
        labels = target[:, None].where(counted, 0).clamp(0, self.vocab - 1)
        transform = portable.in_columns(self.transform.of_tokens(self.tokens))
        scale, of_probability, at_target = portable.gradient_factors(
            labels,
            token_weights,
            softmax,
            self.parts["grad_output"][self.tokens],
            transform,
            rest,
        )
        shift, log_total, nll = softmax.split(1, 1)
        share = (passing_shift[:, None] - shift - log_total).exp() / self.lift
        self.input_sums *= (scale * of_probability * share).where(counted, 0)
        if (slope := portable.softcap_slope(shift + (log_total - nll), transform)) is not None:
            at_target = at_target * slope
        rows = labels - self.options.first_class
        passed = counted & (rows >= held) & (rows < len(self.head.weight))
        weights = self.head.weight[rows.where(passed, 0)[:, 0]]
        self.input_sums.addcmul_(weights, (scale * at_target).where(passed, 0))

    def logit_gradient(self, classes: range) -> None:
        self._true_gradient(self._logits(classes), classes)

    def _true_gradient(self, logits: Tensor, classes: range) -> None:
        corner, softmax = (self.tokens.start, classes), self.parts["softmax"]
        grad_output = self.parts["grad_output"]
        self._gradient(logits, corner, softmax, grad_output, self.transform, self.criterion)
        if self.picks and self.exps is not None:
            change = self.picks.mend(self.exps, self._whole(classes), softmax, grad_output)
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
        self.rounding = self.steps.gradient(
            logits, self.exps, (first_token, self._whole(classes).start), self.vocab, softmax,
            grad_output, transform, criterion,
        )  # fmt: skip
