"""Sampled gradients in plain PyTorch: the definition of the method.

Forward estimates each token's softmax by systematic sampling. It lays evenly spaced points, with
one random offset, along the running sum of the probabilities of all classes but the target. A
class is kept if a point falls in it. One that is larger than the spacing always is, and keeps its
probability. A smaller one is kept in proportion to its size, and gets the spacing as its estimate.
So every estimate is right on average.

The logit gradient is linear in the probabilities, so backward's is right on average too.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flce.backends.portable import cross_entropy as portable
from flce.backends.portable.chunks import without_autocast
from flce.backends.portable.linear import PortableBackend, PortableSteps, complete_criterion
from flce.backends.sampled.base import SparseBackend, add_k_targets, join_corrections
from flce.backends.workspaces import cross_entropy_workspace
from flce.integers import ceil_div
from flce.operands import Head, Results, SparseGradient
from flce.runtime.passes import PassPlan, Phase, Run, Schedule
from flce.runtime.workspace import Allocator, Workspace

_COLUMNS = 64  # of X or W, that are widened at once
# Bounds on PyTorch's temporaries.
_NUMBERS_A_POINT, _BYTES_A_SLOT, _BYTES_A_ROW = 24, 96, 256
_DRAW_LAUNCHES, _SPARSE_LAUNCHES, _STRIP_LAUNCHES = 40, 50, 6  # about


def draw(
    logprobs: Tensor,  # (tokens, this rank's classes); it is overwritten
    target: Tensor,  # (tokens, 1): its column, or -1 on another rank
    rest: Tensor,  # (tokens, 1): the probability of all other classes, on all ranks
    offsets: Tensor,  # (tokens, 1), in [0, 1)
    count: int,
) -> Tensor:
    """Return the slots of the samples: (tokens, 3, count). See `samples_shape`."""
    classes = torch.arange(logprobs.shape[1], device=logprobs.device)
    running = logprobs.masked_fill_(classes == target, -torch.inf).exp().cumsum_(1)
    spacing = rest.maximum(running[:, -1:]) / count
    points = (torch.arange(count, device=logprobs.device) + offsets) * spacing
    drawn = torch.searchsorted(running, points, right=True)
    own = logprobs.gather(1, drawn.clamp_max(len(classes) - 1))
    is_new = drawn != F.pad(drawn[:, :-1], (1, 0), value=-1)
    kept = is_new & (drawn < len(classes)) & (own > -torch.inf)
    estimates = own.exp().maximum(spacing)
    return torch.stack([drawn.where(kept, -1), estimates.where(kept, 0), own.where(kept, 0)], 1)


def sparse_gradient(workspace: Workspace, vocab: int, k_targets: int) -> SparseGradient:
    """Fill every slot but those of K targets."""
    criterion, softmax = workspace.criterion, workspace.results.softmax
    transform = portable.in_columns(workspace.transform)
    shift, log_total, nll = softmax.split(1, 1)
    classes, terms, *logprobs = workspace.samples.unbind(1)
    counted = criterion.target != criterion.ignore_index
    scale, of_probability, at_target = portable.gradient_factors(
        criterion.target.where(counted, 0)[:, None], criterion.token_weights, softmax,
        workspace.grad_output, transform, criterion,
    )  # fmt: skip
    factor, at_target = scale * of_probability, scale * at_target
    if criterion.score_factors is not None:
        score_factors = criterion.score_factors * portable.given(transform.scale, 1.0)
        constant, of_log = score_factors.split(1, 1)
        factor = factor + constant + (of_log * logprobs[0].nan_to_num(neginf=0) if logprobs else 0)
        at_target = at_target + (-nll).exp() * (constant - of_log * nll.nan_to_num(posinf=0))
    if (slope := portable.softcap_slope(shift + (log_total - nll), transform)) is not None:
        slopes: Any = portable.softcap_slope(logprobs[0] + (shift + log_total), transform)
        factor, at_target = factor * slopes, at_target * slope
    terms = terms * factor
    if not k_targets:
        terms[:, :1] += at_target
    terms.masked_fill_(classes < 0, 0)
    uniform = criterion.smoothing and (scale[:, 0] * criterion.smoothing / vocab).where(counted, 0)
    classes, terms = (
        torch.cat([F.pad(x[:, :1], (0, k_targets)), x[:, 1:]], 1) for x in (classes, terms)
    )
    return SparseGradient(classes.int(), terms, uniform)


class _DrawSteps(PortableSteps):
    def use_softmax(self, logits: Tensor, classes: range) -> None:
        workspace, tokens = self.workspace, self.compaction.tokens_at(self.tokens)
        shift, log_total, nll = workspace.results.softmax[self.tokens].split(1, 1)
        transform = portable.in_columns(self.transform.of_tokens(self.tokens))
        columns = torch.arange(len(classes), device=logits.device)
        logprobs = portable.transformed(logits, columns, transform).sub_(shift).sub_(log_total)
        target, rest = self.criterion.target[self.tokens, None], -(-nll).expm1()
        counted, row = target != self.criterion.ignore_index, target - self.options.first_class
        has_target = counted & (row >= 0) & (row < len(classes))
        row, offsets = row.where(has_target, -1), workspace.offsets[tokens][:, None]
        logprobs.masked_fill_(~counted, -torch.inf)
        drawn = draw(logprobs, row, rest, offsets, self.options.grad_samples)
        missing = rest.where(has_target, 0) - drawn[:, 1].sum(1, keepdim=True)
        # At the mean log-probability, the correction adds nothing to the entropy's gradient.
        entropy = workspace.results.entropy
        logprob = -nll if entropy is None else -entropy[self.tokens, None]
        samples = torch.cat([torch.stack([row, missing, logprob], 1), drawn], 2)
        workspace.samples[tokens] = samples[:, : workspace.samples.shape[1]]


class PortableDraw(PortableBackend):
    """Its plans have one "softmax" phase, over the whole vocabulary."""

    steps = _DrawSteps

    def begin(self, plan: PassPlan, workspace: Workspace) -> None:
        super().begin(plan, workspace)
        if self.compacts:  # no chunk may hold an ignored token
            workspace.samples.zero_()[:, 0] = -1

    def run(self, plan: PassPlan, run: Run) -> None:
        super().run(plan, run)
        if self.options.shards:
            join_corrections(run.view(plan.workspace.samples), self.options)

    def temporary_bytes(self, phase: Phase) -> int:
        """The draw holds two wide copies of the logits, and a mask."""
        wide, points = self.wide.itemsize, _NUMBERS_A_POINT * (1 + self.options.grad_samples)
        of_draw = phase.tokens * (self.classes * (2 * wide + 1) + points * wide + _BYTES_A_ROW)
        return max(super().temporary_bytes(phase), of_draw + 32 * self.classes)

    def estimated_launches(self, phase: Phase) -> int:
        return super().estimated_launches(phase) + _DRAW_LAUNCHES * self.chunks(phase)


class PortableSparse(SparseBackend):
    """dgrad and wgrad are weighted sums of rows, which is what `embedding_bag` makes."""

    runs_kernels = shares_memory = False

    def workspace(self, memory: Allocator, made: Results, schedule: Schedule) -> Workspace:
        """It casts X and W strip by strip."""
        input, weight, bias = self.problem.operands[:3]
        bias = memory.dense(bias, self.dtype if self.options.autocast else None)
        head = Head(memory.rows(input), memory.in_place(weight), bias)
        return cross_entropy_workspace(self.problem, memory, head, made)

    def scratch(self, phase: Phase) -> tuple[()]:
        return ()

    def temporary_bytes(self, phase: Phase) -> int:
        wide, rows = self.options.loss_dtype.itemsize, self.tokens + self.classes
        strips = rows * (
            min(_COLUMNS, self.hidden) * (2 * wide + self.dtype.itemsize) + _BYTES_A_SLOT
        )
        return self.tokens * (self.slots * _BYTES_A_SLOT + _BYTES_A_ROW) + max(
            strips, self.target_bytes
        )

    def estimated_launches(self, phase: Phase) -> int:
        strips = ceil_div(self.hidden, _COLUMNS) * (phase.with_dgrad + self.wants_weight)
        return _SPARSE_LAUNCHES + _STRIP_LAUNCHES * (strips + self.wants_bias)

    def launches(self, plan: PassPlan, run: Run) -> int:
        return self.estimated_launches(plan.phases[0].phase)

    def run(self, plan: PassPlan, run: Run) -> None:
        workspace = run.views(plan.workspace)
        with without_autocast(run.tensors["input"]):
            complete_criterion(self, workspace)
            gradient = sparse_gradient(workspace, self.vocab, self.problem.k_targets)
            if workspace.targets is not None:
                add_k_targets(workspace, gradient, self.shard)
            weights = workspace.criterion.of_classes(self.shard).smoothing_weight
            if weights is None:
                weights = gradient.terms.new_ones(self.classes)
            ignored = workspace.target[:, None] == self.options.ignore_index
            if workspace.gradients.input is not None:
                self._dgrad(workspace, gradient, weights)
                workspace.gradients.input.masked_fill_(ignored, 0)
            if self.wants_weight or self.wants_bias:
                self._wgrad(workspace, gradient, weights, ignored)

    def _strips(self, matrix: Tensor, out: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield wide copies of some columns, as the GEMMs would read them, and their results'."""
        for strip, result in zip(matrix.split(_COLUMNS, 1), out.split(_COLUMNS, 1), strict=True):
            wide = torch.empty(strip.shape, dtype=self.options.loss_dtype, device=strip.device)
            yield wide.copy_(strip.to(self.dtype)), result

    def _dgrad(self, workspace: Workspace, gradient: SparseGradient, weights: Tensor) -> None:
        classes = gradient.classes.clamp_min(0)
        for rows, out in self._strips(workspace.head.weight, workspace.gradients.input):
            sums = F.embedding_bag(classes, rows, mode="sum", per_sample_weights=gradient.terms)
            if gradient.uniform is not None:
                sums.addr_(gradient.uniform, weights @ rows, alpha=-1)
            out.copy_(sums)
            del rows, sums

    def _wgrad(
        self, workspace: Workspace, gradient: SparseGradient, weights: Tensor, ignored: Tensor
    ) -> None:
        out, count = workspace.gradients, len(ignored)
        # Unused slots go to spare bags, one for each token, so that no bag gets long.
        bags = torch.arange(self.classes + count, device=ignored.device)
        keys = gradient.classes.where(gradient.terms != 0, bags[self.classes :, None])
        keys, order = keys.flatten().sort(stable=True)
        starts, terms = torch.searchsorted(keys, bags), gradient.terms.flatten()[order]
        tokens = order.floor_divide_(self.slots)
        operands = [] if out.weight is None else [(workspace.head.input, out.weight)]
        if out.bias is not None:
            operands.append((terms.new_ones(count, 1), out.bias[:, None]))
        for rows, result in (strip for pair in operands for strip in self._strips(*pair)):
            rows.masked_fill_(ignored, 0)
            sums = F.embedding_bag(tokens, rows, starts, mode="sum", per_sample_weights=terms)
            if gradient.uniform is not None:
                sums[: self.classes].addr_(weights, gradient.uniform @ rows, alpha=-1)
            result.copy_(sums[: self.classes])
            del rows, sums
