"""What every backend of an LM head has: what the planner may ask it, and its memory's layout."""

import abc
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from flce.backends.workspaces import cross_entropy_workspace, divergence_workspace
from flce.integers import ceil_div, round_up
from flce.kernels.config import GEMM
from flce.operands import (
    Array,
    Gradients,
    Head,
    Results,
    TokenResults,
    gradient_shapes,
    result_shapes,
)
from flce.problem import ALIGNMENT, HOPPER_SMS, Problem
from flce.runtime.passes import BackendName, PassPlan, Phase, PlacedPhase, Run, Schedule, WgradSlice
from flce.runtime.workspace import (
    FREE_ROWS,
    SAVED,
    SCRATCH,
    Allocator,
    Buffer,
    Workspace,
    buffers_of,
)

# An H100's rates. Estimates of time only rank phases against each other.
FLOPS, BYTES_A_SECOND = 700e12, 2.5e12
# Each chunk rounds a 16-bit dW once more. Eight roundings keep the error under 5e-3.
MOST_ROUNDINGS = 8
_RECOMPUTED_TOKENS, _RECOMPUTED_LOGITS = 8192, 2**26  # at once: long chunks against narrow slices
# Bounds on what PyTorch allocates around a pass: scalars, and a few numbers a token.
_SCALAR_BYTES, _BYTES_A_TOKEN = 4096, 32
_NUMBERS_A_TARGET, _NUMBERS_OF_AN_OBJECTIVE, _NUMBERS_TO_COMPACT = 6, 16, 32


class HeadBackend(abc.ABC):
    """One backend, for one problem. The planner chooses phases by its sizes and its costs."""

    class_multiple: int  # a slice starts at a multiple of so many classes
    least_tokens: int  # of a chunk
    token_multiple: int
    host_seconds: float  # of a launch
    logits_gemms = 1
    roundings_a_chunk = 1  # of dW
    is_tiled = reads_count = False
    runs_kernels = True  # or else every step is plain PyTorch
    shares_memory = True  # buffers may be views of one tensor, or of dW
    has_lean_default = False  # schedules with less scratch can be as quick as the usual one
    needs_recompute = False  # a "softmax" phase cannot make this problem's gradients

    def __init__(self, problem: Problem, name: BackendName, reason: str) -> None:
        self.problem, self.options, self.name, self.reason = problem, problem.options, name, reason
        self.tokens, (self.classes, self.hidden) = problem.tokens, problem.operands[1].shape
        self.dtype, self.weight_dtype = self.options.compute_dtype, problem.operands[1].dtype
        self.vocab = self.options.vocab or self.classes  # of all shards
        self.shard = range(self.options.first_class, self.options.first_class + self.classes)
        self.widest_shard = (
            self.options.largest_shard or self.classes
        )  # it sets every rank's chunks
        self.widens = problem.device.widens(self.dtype)
        _, self.wants_weight, self.wants_bias = problem.wanted
        # Ranks must cut the same chunks, even on cards with different numbers of SMs.
        is_shared = self.options.shards and problem.device.kind == "cuda"
        self.sms = HOPPER_SMS if is_shared else problem.device.sms
        self.has_labels = problem.operands.target is not None or problem.k_targets > 0
        self.compacts = bool(self.options.counting) and self.has_labels and not self.reads_count
        self.given_chunk = self.options.chunk_size and min(self.tokens, self.options.chunk_size)
        # A later backward recomputes in bfloat16, and a checkpoint's forward makes no gradient.
        is_first = not problem.is_backward and self.options.checkpoint != "forward"
        self.asks_for_fp8 = self.options.fp8 and is_first and any(problem.wanted[:2])

    # Buffers

    @abc.abstractmethod
    def scratch(self, phase: Phase) -> Any:
        """Return a named tuple of the phase's buffers, which have no place yet."""

    def saved(self, phase: Phase) -> Any:
        """Likewise, what a phase that saves E leaves for wgrad. E is the first member."""
        raise NotImplementedError

    def temporary_bytes(self, phase: Phase) -> int:
        """Return a bound on what PyTorch's own operations allocate during a phase."""
        return 0

    # Launches

    @abc.abstractmethod
    def run(self, plan: PassPlan, run: Run) -> None: ...

    @abc.abstractmethod
    def launches(self, plan: PassPlan, run: Run) -> int: ...

    # Costs

    @abc.abstractmethod
    def estimated_launches(self, phase: Phase) -> int: ...

    @abc.abstractmethod
    def gpu_seconds(self, phase: Phase) -> float: ...

    def seconds(self, phase: Phase) -> float:
        return max(self.gpu_seconds(phase), self.estimated_launches(phase) * self.host_seconds)

    def chunks(self, phase: Phase) -> int:
        return ceil_div(self.tokens, phase.tokens)

    def gemms(self, phase: Phase) -> float:
        classes = len(phase.wgrad_classes) * (self.wants_weight and not phase.saves_exps)
        if phase.kind != "wgrad":
            classes += len(phase.classes) * (self.logits_gemms + phase.with_dgrad)
        return classes / self.classes

    # Sizes that suit it

    @abc.abstractmethod
    def quickest_chunk(self, grad_weight_dtype: torch.dtype | None) -> int:
        """Return the tokens of a chunk over the whole vocabulary. None means no wgrad."""

    def chunk(self, tokens: int) -> int:
        """Return so many tokens, unless `chunk_size` says otherwise or there are fewer."""
        return self.given_chunk or min(self.tokens, tokens)

    @property
    def lean_chunk(self) -> int:
        """The tokens of a chunk whose logits take as much as a recomputed slice."""
        return max(1, round(_RECOMPUTED_LOGITS / self.widest_shard / GEMM.block_n)) * GEMM.block_n

    def recompute_block(self) -> tuple[int, int]:
        """Return the tokens and the classes that a "recompute" phase takes at once."""
        # A slice of dW, and if it can a chunk of dX, should be whole waves of tiles.
        wave, tile = HOPPER_SMS * GEMM.block_n // ceil_div(self.hidden, GEMM.block_m), GEMM.block_n
        fits = _RECOMPUTED_TOKENS // 2 <= wave <= _RECOMPUTED_TOKENS
        tokens = wave // tile * tile if fits else _RECOMPUTED_TOKENS
        classes = max(1, round(_RECOMPUTED_LOGITS / tokens / wave)) * wave
        width = min(self.classes, max(1, classes // tile) * tile)
        return max(tokens, self.chunk_of_few_roundings), width

    def can_slice(self, with_dgrad: bool) -> bool:
        """Return whether a "softmax" phase can take the vocabulary in slices."""
        return not self.options.objective  # its gradient is unknown until the last slice

    def may_redo(self, phase: Phase) -> bool:
        """Return whether a phase's gradients may turn out wrong or inexact, and be made again."""
        return phase.kind == "softmax" and self.options.objective and self.chunks(phase) > 1

    def tokens_for_logits(self, most_logits: int) -> int:
        """Return the tokens of a chunk that holds at most so many logits, if it can."""
        multiple = GEMM.block_n if self.is_tiled else GEMM.block_m
        tokens = most_logits // self.widest_shard
        return min(max(GEMM.block_m, tokens - tokens % multiple), _RECOMPUTED_TOKENS)

    def softmax_chunks(self, choices: Iterable[int]) -> Iterable[int]:
        """Return the numbers of tokens near these that a "softmax" phase can take."""
        if not self.options.objective:
            return choices
        row = self.problem.row_tokens
        near = {row * rows for x in choices for rows in (x // row, ceil_div(x, row))}
        return sorted(x for x in near if 0 < x <= (self.given_chunk or self.tokens))

    def variants(self, phase: Phase) -> Iterable[Phase]:
        """Return the phase with each of the backend's own settings, the quickest first."""
        return (phase,)

    def quickest(self, phase: Phase) -> Phase:
        """Return the variant that a call without a budget takes."""
        return next(iter(self.variants(phase)))

    def good_chunks(self) -> Iterable[int]:
        """Return numbers of tokens that a search should try, beside the round ones."""
        return ()

    def widths_near(self, width: int) -> Iterable[int]:
        """Return the widths, up to this one, that may be quickest."""
        return (width,)

    def accumulator_dtype(self, dtype: torch.dtype, chunks: int) -> torch.dtype:
        """Return the dtype in which to add up a dW that is wanted in `dtype`."""
        is_few = chunks * self.roundings_a_chunk <= MOST_ROUNDINGS
        wide = torch.promote_types(dtype, torch.float32)
        return self.options.accum_dtype or (dtype if is_few else wide)

    def accumulator(self, phase: Phase) -> Array:
        return phase.accumulator and Buffer(
            phase.accumulator, (len(phase.wgrad_classes), self.hidden)
        )

    @property
    def chunk_of_few_roundings(self) -> int:
        return round_up(ceil_div(self.tokens, MOST_ROUNDINGS), 1024)

    def remarks(self) -> Iterator[str]:
        if self.asks_for_fp8 and self.tokens:
            yield self.fp8_remark()
        if self.options.sampled and not self.options.grad_samples and any(self.problem.wanted):
            cause = "sampling would not pay at this size"
            if self.options.label_smoothing and self.options.softcap:
                cause = "label smoothing under a softcap has no sparse form"
            yield f"the gradients are exact, since {cause}"
        if not self.has_labels:
            return
        if self.reads_count:
            if self.options.counting == "read":
                yield "it reads the count on the device, so nothing waits"
        elif self.options.counting == "read":
            yield "it waits once for the count, and multiplies only the counted tokens"
        elif self.options.counting:
            yield "it multiplies at most max_counted tokens"
        else:
            yield 'it multiplies ignored tokens too, so max_counted="count" pays if a tenth are'

    def fp8_remark(self) -> str:
        cause = (
            "is too coarse for K targets"
            if self.problem.k_targets
            else "would not pay at this size"
        )
        return f"the gradient GEMMs stay in bfloat16, since FP8 {cause}"

    # The memory of a whole pass

    @staticmethod
    def read_weight(problem: Problem, memory: Allocator, of_teacher: bool = False) -> Buffer:
        """A shard's place in memory must not send its rank to another backend than the others."""
        operands, options = problem.operands, problem.options
        if of_teacher:
            return memory.weight(
                operands.teacher_weight, options.teacher_dtype, bool(options.shards)
            )
        return memory.weight(operands.linear_weight, options.compute_dtype, bool(options.shards))

    def read_head(self, memory: Allocator, of_teacher: bool = False) -> Head:
        operands, weight = self.problem.operands, self.read_weight(self.problem, memory, of_teacher)
        input, bias = operands.input, operands.linear_bias
        if of_teacher:
            input, bias = operands.teacher_input, operands.teacher_bias
        can_align = weight.shape[1] * input.dtype.itemsize % ALIGNMENT == 0
        rows = memory.rows(input, realign=self.is_tiled and can_align)
        return Head(
            rows, weight, memory.dense(bias, weight.dtype if self.options.autocast else None)
        )

    def workspace(self, memory: Allocator, made: Results, schedule: Schedule) -> Workspace:
        owner = SAVED if schedule == "save" and self.is_tiled else SCRATCH
        head = self.read_head(memory)
        if self.problem.operands.teacher_weight is not None:
            teacher = self.read_head(memory, of_teacher=True)
            return divergence_workspace(self.problem, memory, head, teacher, made)
        workspace = cross_entropy_workspace(self.problem, memory, head, made, owner)
        terms = self.error_terms
        return workspace._replace(excess_error=memory.new(torch.float32, terms) if terms else None)

    @property
    def error_terms(self) -> int:
        """The length of `excess_error`."""
        return self.tokens * self.options.objective

    def sums_in_float16(self, chunks: int) -> bool:
        """Return whether forward adds up dW in float16, at a scale that it chooses itself."""
        return False

    def lay_out(self, schedule: Schedule, phases: Sequence[Phase], is_searched: bool) -> PassPlan:
        """Without phases, this gives all that any phases would come on top of.

        The phases of a search bring their own accumulators for dW.
        """
        problem, memory = self.problem, Allocator(self.problem, self.shares_memory)
        shapes = result_shapes(problem.operands, problem.wanted, self.options, schedule != "loss")
        if schedule == "save":
            shapes = shapes._replace(grad_weight=None, grad_bias=None)
        if shapes.unit and phases and self.sums_in_float16(self.chunks(phases[0])):
            shapes = shapes._replace(grad_weight=shapes.grad_weight._replace(dtype=torch.float16))
        made = memory.results(shapes, self._accumulators(shapes, None if is_searched else phases))
        workspace = self.workspace(memory, made, schedule)
        if self.is_tiled or self.compacts:
            order = memory.per_token(torch.int64, owner=SAVED if schedule == "save" else SCRATCH)
            workspace = workspace._replace(order=order)
        if saving := next((x for x in phases if x.saves_exps), None):
            workspace = workspace._replace(saved=self._place_saved(memory, saving))
        later = self._wgrad_pass(workspace) if schedule == "save" else None
        return self._with_phases(schedule, memory, workspace, phases, later)

    def _accumulators(self, shapes: Results, phases: Sequence[Phase] | None) -> Results:
        weight = None
        if shapes.grad_weight and phases:
            weight = self.accumulator_dtype(shapes.grad_weight.dtype, self.chunks(phases[-1]))
        return Results(
            # The shards' parts of dX can nearly cancel.
            grad_input=self.options.loss_dtype if self.options.shards else None,
            grad_weight=weight,
            grad_bias=shapes.grad_bias
            and torch.promote_types(shapes.grad_bias.dtype, torch.float32),
        )

    def _place_saved(self, memory: Allocator, phase: Phase) -> Any:
        saved = self.saved(phase)
        for buffer in buffers_of(saved):
            if phase.saved_at is not None and buffer is saved[0]:
                buffer.owner, buffer.offset = FREE_ROWS, phase.saved_at
            else:
                memory.place(buffer, SAVED if phase.saved_at is None else SCRATCH)
        return saved

    def _wgrad_pass(self, forward: Workspace) -> PassPlan:
        """Plan the backward of a pass that saves E. It reads nothing but that and grad_output."""
        memory, classes = Allocator(self.problem), range(self.classes)
        phase = Phase("wgrad", self.tokens, 0, classes, classes, slices=(WgradSlice(classes),))
        shapes = gradient_shapes(self.problem.operands, (False, *self.problem.wanted[1:]))
        made = memory.results(shapes, self._accumulators(shapes, [phase]))
        stride = (int(self.options.reduction == "none"),)
        grad_output = Buffer(self.options.loss_dtype, (self.tokens,), stride, "grad_output")
        grad_output.by_token = True
        workspace = Workspace(
            Head(None), None, TokenResults(None, None), Gradients(*made[-3:]), grad_output,
            order=forward.order, saved=forward.saved, own=forward.own,
        )  # fmt: skip
        return self._with_phases("wgrad", memory, self.for_wgrad(workspace, forward), [phase], None)

    def for_wgrad(self, workspace: Workspace, forward: Workspace) -> Workspace:
        return workspace

    def _with_phases(
        self, schedule: Schedule, memory: Allocator, workspace: Workspace, phases: Sequence[Phase],
        later: PassPlan | None,
    ) -> PassPlan:  # fmt: skip
        # A program takes all its addresses at once. Elsewhere a phase's scratch ends with it.
        start, placed = memory.used[SCRATCH] if self.is_tiled else None, []
        for phase in phases:
            own = memory.place_phase(scratch := self.scratch(phase), phase.free_bytes, start)
            placed.append(PlacedPhase(phase, scratch, own, self.temporary_bytes(phase)))
        return PassPlan(
            self.problem, self, schedule, memory, workspace, tuple(placed),
            self._temporary_bytes_of_pass(workspace), sum(map(self.gemms, phases)),
            sum(map(self.seconds, phases)), any(map(self.may_redo, phases)), later,
        )  # fmt: skip

    def _temporary_bytes_of_pass(self, workspace: Workspace) -> int:
        problem, options = self.problem, self.options
        has_vectors = (
            not self.runs_kernels
            or problem.device.kind == "cpu"
            or bool(workspace.unit or options.shards or self.compacts)
            or (options.reduction == "none" and any(problem.wanted))
        )
        of_targets = (problem.k_targets or options.top_k) * _NUMBERS_A_TARGET
        numbers = of_targets + options.objective * _NUMBERS_OF_AN_OBJECTIVE
        if self.compacts and not self.is_tiled:
            numbers += _NUMBERS_TO_COMPACT + of_targets
        a_token = has_vectors * _BYTES_A_TOKEN + numbers * options.loss_dtype.itemsize
        weights = (
            not self.runs_kernels and workspace.criterion and workspace.criterion.smoothing_weight
        )
        a_token += bool(options.grad_samples) * options.loss_dtype.itemsize  # its random offset
        return _SCALAR_BYTES + a_token * self.tokens + (3 * weights.nbytes if weights else 0)
