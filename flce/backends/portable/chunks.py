"""What the backends that run in PyTorch share: buffers, costs, a chunk's rows, dgrad and wgrad."""

import abc
import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce.backends import matmul
from flce.backends.base import BYTES_A_SECOND, FLOPS, HeadBackend
from flce.backends.portable.compaction import Compaction, order_tokens
from flce.backends.portable.gathered_targets import BYTES_A_TARGET
from flce.backends.portable.row_steps import STEP_LAUNCHES, row_steps, step_bytes
from flce.backends.steps import PhaseSteps
from flce.integers import ceil_div, round_up
from flce.kernels.config import SUMMED_ROWS
from flce.operands import SAMPLED_ROWS, Array
from flce.problem import Problem
from flce.runtime.passes import BackendName, PassPlan, Phase, Run
from flce.runtime.workspace import Buffer, Workspace

_PART_LAUNCHES, _JOIN_LAUNCHES, _TARGET_LAUNCHES = 20, 60, 40  # about
# Bounds on PyTorch's small temporaries.
_BYTES_A_ROW, _BYTES_A_CLASS = 256, 32
_BYTES_A_PART = 192  # of a softmax: a slice or a shard


class Scratch(NamedTuple):
    """A phase's buffers. Logits and E are one chunk by one slice."""

    rows: Array
    accumulator: Array
    exps: Array = None  # the logit gradient
    logits: Array = None  # or else they lie where their gradient will
    input_sums: Array = None
    # Of `linear_jsd`:
    teacher_rows: Array = None
    teacher_logits: Array = None


class ChunkedBackend(HeadBackend):
    class_multiple, least_tokens, token_multiple = matmul.ALIGNED_CLASSES, 8, 8
    host_seconds, runs_kernels = 12e-6, False
    steps: type["ChunkSteps"]

    def __init__(self, problem: Problem, name: BackendName, reason: str) -> None:
        super().__init__(problem, name, reason)
        self.wide = self.options.loss_dtype
        self.shares_memory = name != "compile"  # a compiled step must not write into a view

    def block(self, phase: Phase, dtype: torch.dtype) -> Buffer:
        return Buffer(dtype, (phase.tokens, round_up(phase.width, self.class_multiple)))

    def scratch(self, phase: Phase) -> Scratch:
        shape = (phase.tokens, self.hidden)
        has_saved_rows = phase.saved_at is None and (phase.saves_exps or phase.kind == "wgrad")
        return Scratch(
            None if has_saved_rows else Buffer(self.dtype, shape), self.accumulator(phase),
            input_sums=Buffer(self.wide, shape) if phase.with_dgrad else None,
        )  # fmt: skip

    def temporary_bytes(self, phase: Phase) -> int:
        rows, hidden, problem = phase.tokens, self.hidden, self.problem
        classes = len(phase.wgrad_classes) if phase.kind == "wgrad" else phase.width
        largest, small = 0, rows * _BYTES_A_ROW
        if phase.kind != "wgrad":
            steps = phase.kind == "softmax", phase.makes_gradients
            largest = rows * classes * step_bytes(problem, self.name, *steps)
            small += classes * _BYTES_A_CLASS
            small += rows * (problem.k_targets or self.options.top_k) * BYTES_A_TARGET
        elif self.wants_bias:
            small += classes * _BYTES_A_CLASS
        if self.wants_bias and phase.wgrad_classes:  # its partial sums
            largest = max(largest, rows // SUMMED_ROWS * classes * self.wide.itemsize)
        if self.widens:
            largest = max(largest, matmul.widened_bytes(rows, hidden, classes))
        if self.compacts:  # rows on their way from or to their tokens' places
            inputs = filter(None, [problem.operands.input, problem.operands.teacher_input])
            largest = max(largest, *(rows * x.shape[-1] * x.dtype.itemsize for x in inputs))
        if phase.with_dgrad and self.wide != self.dtype:
            small += SAMPLED_ROWS * hidden * 24
        if phase.kind == "softmax" and phase.is_sliced:
            small += rows * ceil_div(len(phase.classes), phase.width) * _BYTES_A_PART
            largest = max(largest, phase.with_dgrad * rows * hidden * 3 * self.wide.itemsize)
        if self.options.shards:
            small += rows * self.options.shards * _BYTES_A_PART + 8 * self.options.vocab
        return largest + small

    def run(self, plan: PassPlan, run: Run) -> None:
        workspace = run.views(plan.workspace)
        if plan.schedule != "wgrad":
            self.begin(plan, workspace)
            if self.compacts:
                order_tokens(plan, workspace)
        with without_autocast(run.tensors["input"]):
            for placed in plan.phases:
                scratch = run.entering(placed).views(placed.scratch)
                tokens = Compaction(plan, placed.phase, workspace, run)
                self.steps(self, placed.phase, scratch, tokens).run(tokens.chunks)
                del scratch, tokens  # they must be free before the next phase takes its own
        if workspace.totals is not None:
            row_steps(self.name).total_tokens(workspace.totals, workspace.criterion, run.tokens)

    def begin(self, plan: PassPlan, workspace: Workspace) -> None:
        """Work out what needs every token or every class."""
        if workspace.mean is not None:
            tokens, is_mean = len(workspace.head.input), self.options.reduction == "mean"
            row_steps(self.name).mean_scale(workspace.mean, tokens, self.vocab, is_mean)

    def launches(self, plan: PassPlan, run: Run) -> int:
        """An estimate: PyTorch's operations launch what they like."""
        around = bool(plan.workspace.totals) + bool(plan.workspace.mean)
        return around + sum(self.estimated_launches(x.phase) for x in plan.phases)

    def estimated_launches(self, phase: Phase) -> int:
        if phase.kind == "wgrad":
            return 4 + sum(1 + each.copied for each in phase.slices)
        slices = ceil_div(len(phase.classes), phase.width)
        gemms = ceil_div(phase.width, matmul.classes_at_once(phase.width, self.widens))
        steps = 1 + (phase.kind == "softmax" and phase.makes_gradients)
        a_slice = gemms * (self.logits_gemms + phase.with_dgrad) + steps * STEP_LAUNCHES[self.name]
        a_chunk = 4 + slices * (a_slice + _TARGET_LAUNCHES * bool(self.problem.k_targets))
        a_wgrad = gemms * self.wants_weight + 2 * self.wants_bias
        a_chunk += ceil_div(len(phase.wgrad_classes), phase.width) * a_wgrad
        if phase.kind == "softmax" and phase.is_sliced:
            a_chunk += slices * _PART_LAUNCHES + _JOIN_LAUNCHES
        return self.chunks(phase) * a_chunk

    def gpu_seconds(self, phase: Phase) -> float:
        tokens, hidden, itemsize = self.tokens, self.hidden, self.dtype.itemsize
        classes, chunks, own = (
            self.gemms(phase) * self.classes,
            self.chunks(phase),
            len(phase.wgrad_classes),
        )
        computing = 2 * tokens * hidden * classes / FLOPS * (itemsize / 2) ** 3
        # Each chunk reads the head again, and each slice the chunk.
        width = own / len(phase.slices) if phase.kind == "wgrad" else phase.width
        moved = classes * (chunks * hidden + tokens + tokens * hidden / width) * itemsize
        moved += own * hidden * chunks * (phase.accumulator or self.weight_dtype).itemsize
        if phase.kind != "wgrad":
            passes = 20 if self.name == "torch" else 3
            moved += passes * tokens * len(phase.classes) * self.wide.itemsize
        if phase.saved_at is not None:
            moved += 3 * tokens * own * itemsize
        return computing + moved / BYTES_A_SECOND + self.estimated_launches(phase) * 3e-6


@contextlib.contextmanager
def without_autocast(tensor: Tensor) -> Iterator[None]:
    """Autocast would narrow the float32 GEMMs."""
    kind = tensor.device.type
    is_on = torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if is_on else contextlib.nullcontext():
        yield


class ChunkSteps(PhaseSteps, abc.ABC):
    """Runs one phase. A subclass leaves each slice's logit gradient in `exps`."""

    exps: Any = None
    rounding: Tensor | None = None  # what rounding took from the sum of each row of `exps`

    def __init__(
        self, backend: ChunkedBackend, phase: Phase, scratch: Scratch, tokens: Compaction
    ) -> None:
        self.backend, self.phase, self.scratch, self.compaction = backend, phase, scratch, tokens
        self.workspace, self.options, self.widens = (
            tokens.workspace,
            backend.options,
            backend.widens,
        )
        self.head, self.out = self.workspace.head, self.workspace.gradients
        self.row_steps = row_steps(backend.name)

    def load(self, index: int, places: range) -> None:
        self.index, self.tokens, self.is_first_slice = index, slice(places.start, places.stop), True
        saves = self.phase.saves_for_backward
        out = self.workspace.saved.rows[self.tokens] if saves else self.scratch.rows
        self.rows = self.counted_rows(self.head.input, out)
        if self.phase.with_dgrad:
            self.input_sums = self.scratch.input_sums[: len(places)]

    def counted_rows(self, input: Tensor, out: Tensor) -> Tensor:
        """Zero the ignored rows: a NaN in one would reach dW even through a zero gradient."""
        rows, target = input[self.compaction.tokens_at(self.tokens)], self.workspace.target
        if target is None:
            return rows if rows.dtype == out.dtype else out[: len(rows)].copy_(rows)
        ignored = target[self.tokens, None] == self.options.ignore_index
        return out[: len(rows)].copy_(rows).masked_fill_(ignored, 0)

    def block(self, buffer: Tensor, classes: range) -> Tensor:
        return buffer[: len(self.rows), : len(classes)]

    def project(self, rows: Tensor, weight: Tensor, classes: range, out: Tensor) -> None:
        widens = self.backend.problem.device.widens(rows.dtype)
        matmul.run(matmul.logits(rows, weight[classes.start : classes.stop], out, widens))

    @functools.cached_property
    def typical_row(self) -> Tensor:
        """See `SAMPLED_ROWS`."""
        rows = self.head.weight[:: ceil_div(len(self.head.weight), SAMPLED_ROWS)].float()
        return rows.sort(0).values[len(rows) // 2]

    def dgrad(self, classes: range) -> None:
        weight, add = self.head.weight[classes.start : classes.stop], not self.is_first_slice
        matmul.run(matmul.dgrad(self.exps, weight, self.input_sums, add, self.widens))
        self.is_first_slice = False
        if self.rounding is not None:
            self.input_sums.addr_(self.rounding, self.typical_row)

    def finish_dgrad(self) -> None:
        if self.phase.with_dgrad:
            out, tokens = self.out.input, self.compaction.tokens_at(self.tokens)
            out[tokens] = (
                self.input_sums if tokens is self.tokens else self.input_sums.to(out.dtype)
            )

    def send_dgrad(self) -> None:
        if self.phase is self.compaction.plan.sending_phase:
            self.compaction.run.send_dgrad(self.tokens.stop)

    def wgrad(self, classes: range) -> None:
        exps, add = self.exps[:, : len(classes)], self.tokens.start > 0
        if self.out.weight is not None:
            matmul.run(matmul.wgrad(exps, self.rows, self.weight_rows(classes), add, self.widens))
        if self.out.bias is not None:
            out = self.out.bias[classes.start : classes.stop]
            _sum_columns(exps, out, add)

    def copy(self, out: Tensor, source: Tensor) -> None:
        out.copy_(source)


def nan_unless_finite(inputs: Tensor) -> Tensor:
    """Return 0 or NaN for each row. A softcap would turn an infinite one into a plausible loss."""
    return inputs.sum(1, dtype=torch.promote_types(inputs.dtype, torch.float32)) * 0


def _sum_columns(gradient: Tensor, out: Tensor, add: bool) -> None:
    """On a GPU, PyTorch's sum over long columns takes about 100 MB that no plan has counted."""
    groups = len(gradient) // SUMMED_ROWS
    grouped, rest = gradient.tensor_split([groups * SUMMED_ROWS])
    sums = grouped.unflatten(0, (groups, SUMMED_ROWS)).sum(1, dtype=out.dtype).sum(0)
    sums += rest.sum(0, dtype=out.dtype)
    out.copy_(out + sums if add else sums)
