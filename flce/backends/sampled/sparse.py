"""Backward after the fused or the cublas backend's draw. Its kernels run on any GPU."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flce.backends.sampled.base import SparseBackend, add_k_targets
from flce.backends.tiled import MOST_ROUNDED_SMOOTHING
from flce.backends.tiled_pass import complete_criterion
from flce.backends.workspaces import cross_entropy_workspace
from flce.integers import MIB, ceil_div
from flce.kernels.config import SUMMED_ROWS
from flce.kernels.gemm.column_sums import column_sums
from flce.kernels.gemm.wgrad import SmoothingTerm
from flce.kernels.sparse.dgrad import sparse_dgrad
from flce.kernels.sparse.gradient import sparse_gradient
from flce.kernels.sparse.sort import BLOCK_CLASSES, SortedTerms, SortScratch, sort_terms
from flce.kernels.sparse.wgrad import LEAST_WINDOW, sparse_wgrad
from flce.operands import Array, Head, Results, SparseGradient
from flce.runtime.launch import Call, Step
from flce.runtime.passes import PassPlan, Phase, Run, Schedule
from flce.runtime.program import PROGRAMS, Program
from flce.runtime.workspace import Allocator, Buffer, Workspace, floats

_WINDOW_BYTES, _MOST_WINDOWS = 16 * MIB, 256  # of wgrad's partial sums
# Beside a copy of its keys, PyTorch's sort takes two int64 for each key, and some counters.
_SORT_BYTES_A_SLOT, _SORT_BYTES = 17, MIB


class Scratch(NamedTuple):
    """These are used up before wgrad writes dW."""

    gradient: SparseGradient
    sorting: SortScratch | None
    # Under label smoothing:
    groups: Array  # of a column sum
    weight_sum: Array


class WgradBuffers(NamedTuple):
    terms: SortedTerms
    window_sums: Array
    input_sum: Array  # under label smoothing


class TritonSparse(SparseBackend):
    is_tiled = True

    @property
    def _blocks(self) -> int:
        return ceil_div(self.classes, BLOCK_CLASSES.value)

    @property
    def _key_dtype(self) -> torch.dtype:
        """A radix sort takes one pass for each byte of its keys."""
        return torch.int16 if self._blocks <= torch.iinfo(torch.int16).max else torch.int32

    @property
    def _precision(self) -> str:
        """What wgrad rounds the terms to."""
        device = self.problem.device
        has_tensor_cores = device.interpreted or not device.widens(torch.bfloat16)
        if self.options.label_smoothing > MOST_ROUNDED_SMOOTHING or not has_tensor_cores:
            return "ieee"
        if self.dtype == torch.float16 and not device.architecture.startswith("gfx"):
            return "tf32"  # it has float16's digits, and does not underflow
        return "bfloat16" if self.dtype == torch.bfloat16 else "ieee"

    # Buffers

    def workspace(self, memory: Allocator, made: Results, schedule: Schedule) -> Workspace:
        """dgrad gathers rows of W, and wgrad rows of X, so those must be dense and cast."""
        input, weight, bias = self.problem.operands[:3]
        inputs = memory.rows_in_place(input) if input.dtype == self.dtype else None
        if self.wants_weight and inputs is None:
            inputs = memory.copy(input, self.dtype)
        is_usable = weight.dtype == self.dtype and weight.strides[1] == 1
        must_copy = self.problem.wanted[0] and not is_usable
        weights = memory.copy(weight, self.dtype) if must_copy else memory.in_place(weight)
        head = Head(
            inputs, weights, memory.dense(bias, self.dtype if self.options.autocast else None)
        )
        workspace = cross_entropy_workspace(self.problem, memory, head, made)
        if not (self.wants_weight or self.wants_bias):
            return workspace
        slots, width = self.tokens * self.slots, self.hidden if self.wants_weight else 1
        terms = SortedTerms(
            memory.new(torch.int32, slots), memory.new(torch.float32, slots),
            memory.new(torch.int32, self._blocks + 1),
        )  # fmt: skip
        fitting = ceil_div(_WINDOW_BYTES, 4 * BLOCK_CLASSES.value * width)
        windows = min(fitting, _MOST_WINDOWS, ceil_div(slots, LEAST_WINDOW.value))
        sums = memory.new(torch.float32, windows, BLOCK_CLASSES.value, width)
        input_sum = memory.new(torch.float32, width) if self.options.label_smoothing else None
        return workspace._replace(own=WgradBuffers(terms, sums, input_sum))

    def scratch(self, phase: Phase) -> Scratch:
        shape, smooths, sorting = (self.tokens, self.slots), self.options.label_smoothing, None
        gradient = SparseGradient(
            Buffer(torch.int32, shape), floats(*shape), floats(self.tokens, when=smooths),
            Buffer(torch.int32, shape[:1]),
        )  # fmt: skip
        if phase.wgrad_classes:
            dtypes = (self._key_dtype, self._key_dtype, torch.int64)
            sorting = SortScratch._make(Buffer(x, (self.tokens * self.slots,)) for x in dtypes)
        summed = max(self.classes * phase.with_dgrad, self.tokens)
        groups = floats(ceil_div(summed, SUMMED_ROWS), self.hidden, when=smooths)
        return Scratch(
            gradient, sorting, groups, floats(self.hidden, when=smooths and phase.with_dgrad)
        )

    def temporary_bytes(self, phase: Phase) -> int:
        a_slot = _SORT_BYTES_A_SLOT + self._key_dtype.itemsize
        of_sort = _SORT_BYTES + self.tokens * self.slots * a_slot + 4 * self._blocks
        return max(self.target_bytes, of_sort if phase.wgrad_classes else 0)

    # Launches

    def program(self, plan: PassPlan, run: Run) -> Program:
        return PROGRAMS.get(_record, plan)

    def run(self, plan: PassPlan, run: Run) -> None:
        self.program(plan, run).run(run)

    def launches(self, plan: PassPlan, run: Run) -> int:
        return sum(step.is_launch for step in self.steps(plan))

    def estimated_launches(self, phase: Phase) -> int:
        return 0

    def steps(self, plan: PassPlan) -> Iterator[Step]:
        workspace, scratch = plan.workspace, plan.phases[0].scratch
        head, out, gradient = workspace.head, workspace.gradients, scratch.gradient
        weights = workspace.criterion.of_classes(self.shard).smoothing_weight
        yield from complete_criterion(plan)
        yield sparse_gradient(
            workspace.samples, workspace.results.softmax, workspace.grad_output, self.vocab,
            workspace.transform, workspace.criterion, gradient,
        )  # fmt: skip
        if workspace.targets is not None:
            yield Call(add_k_targets, (workspace._replace(own=None), gradient, self.shard))
        if scratch.weight_sum is not None:
            yield from column_sums(head.weight, weights, scratch.groups, scratch.weight_sum)
        if out.input is not None:
            yield sparse_dgrad(gradient, head.weight, scratch.weight_sum, out.input)
        if scratch.sorting is None:
            return
        terms, sums, input_sum = workspace.own
        yield from sort_terms(gradient, scratch.sorting, terms)
        # dW comes last, since the scratch may lie in it.
        for inputs, result in (None, out.bias), (head.input, out.weight):
            if result is None:
                continue
            if input_sum is not None and inputs is None:
                yield Call(_sum_into, (gradient.uniform, input_sum[0]))
            elif input_sum is not None:
                yield from column_sums(inputs, gradient.uniform, scratch.groups, input_sum)
            smoothing = input_sum and SmoothingTerm(weights, input_sum)
            blocks = scratch.sorting.sorted_blocks
            yield from sparse_wgrad(terms, blocks, inputs, sums, smoothing, result, self._precision)


def _sum_into(values: Tensor, out: Tensor) -> None:
    torch.sum(values, 0, out=out)


def _record(plan: PassPlan) -> Program:
    assert isinstance(plan.backend, TritonSparse)
    return Program(plan.backend.steps(plan))
