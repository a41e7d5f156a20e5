"""A pass: one forward or backward over the logits. Its plan, its peak memory, and its execution."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from flce.integers import ceil_div
from flce.operands import (
    GRADIENTS,
    RETURNED,
    Exchange,
    Operands,
    Results,
    Shape,
    gradient_shapes,
    result_shapes,
)
from flce.problem import Problem
from flce.runtime import shards
from flce.runtime.workspace import (
    BUFFER_ALIGNMENT,
    FREE_ROWS,
    SAVED,
    Allocator,
    Buffer,
    Workspace,
    map_arrays,
)

BackendName = Literal["fused", "cublas", "torch", "compile"]  # a backend's public name
# When a pass makes its gradients:
#   "loss"        never
#   "precompute"  in forward, together with the loss
#   "recompute"   in backward, from logits that it computes again
#   "save"        dX in forward. It saves E, and a "wgrad" pass in backward makes dW from that
#   "sparse"      in backward, from the samples that a "loss" pass has drawn
Schedule = Literal["loss", "precompute", "recompute", "save", "wgrad", "sparse", "empty"]
NOTHING = range(0)


class WgradSlice(NamedTuple):
    """Some classes of a wgrad over a saved E."""

    classes: range
    copied: bool = False  # their E lies where their dW will, so it is copied out first


class Phase(NamedTuple):
    """One loop over all the tokens, in chunks, and over some classes, in slices.

    A "softmax" phase makes each token's loss. The softmax is only known at a chunk's last slice, so
    wgrad can only run on that one; it holds the first classes. A "recompute" phase knows the
    softmax, and finishes each slice at once. A "wgrad" phase is wgrad alone, over a saved E.
    A "sparse" phase is dgrad and wgrad over the samples of all tokens.
    """

    kind: Literal["softmax", "recompute", "wgrad", "sparse"]
    tokens: int  # of a chunk
    width: int  # classes of a slice
    classes: range
    wgrad_classes: range = NOTHING  # the first of those, whose dW and bias gradient it makes
    with_dgrad: bool = False
    saves_exps: bool = False  # it leaves wgrad to a "wgrad" phase
    accumulator: torch.dtype | None = None  # its dW adds up in a buffer of this dtype
    free_bytes: range = NOTHING  # of dW, for its buffers
    split_k_rows: int = 0  # of dgrad's partial sums
    logits_width: int = 0  # the most classes whose float32 logits cuBLAS stores at once
    saved_at: int | None = None  # the byte of dW at which the saved E lies, if it lies there
    slices: tuple[WgradSlice, ...] = ()

    @property
    def makes_gradients(self) -> bool:
        return self.with_dgrad or bool(self.wgrad_classes)

    @property
    def is_sliced(self) -> bool:
        return self.width < len(self.classes)

    @property
    def saves_for_backward(self) -> bool:
        return self.saves_exps and self.saved_at is None


class PlacedPhase(NamedTuple):
    phase: Phase
    scratch: Any  # the backend's own named tuple of buffers
    allocated: dict[str, Shape]  # owners that live only as long as the phase
    temporary_bytes: int  # that PyTorch's own operations take on top


class Run(NamedTuple):
    """What a plan leaves to each call."""

    tokens: int
    most_counted: int  # no more tokens count, as far as the host knows
    tensors: Any = None  # the owners of the buffers, by name
    # An objective's chunks are whole rows, and each puts its own counted tokens first.
    objective: Callable[[range, Exchange], None] | None = None
    verdict: Callable[[Tensor], None] | None = None  # takes the final `excess_error`, for the host
    chunk_tokens: int = 0
    counted_by_chunk: tuple[int, ...] = ()
    scatter: shards.ReduceScatter | None = None  # of dX, under sequence parallelism

    def objective_chunk(self, index: int) -> range:
        return range(self.tokens)[index * self.chunk_tokens :][: self.chunk_tokens]

    def call_objective(self, index: int, exchange: Exchange) -> None:
        assert self.objective is not None
        self.objective(self.objective_chunk(index), exchange)

    def report_error(self, index: int, excess_error: Tensor) -> None:
        if self.verdict is not None and self.objective_chunk(index).stop == self.tokens:
            self.verdict(excess_error)

    def send_dgrad(self, stop: int) -> None:
        """Start summing the dX of the tokens before a chunk's end.

        Counted tokens only ever move to earlier chunks, and the others' rows are zero already.
        """
        assert self.scatter is not None
        self.scatter.start(stop)

    def counted_in(self, places: range, objective_chunk: int | None = None) -> int:
        """Return how many of a chunk's first rows may count."""
        if objective_chunk is None:
            return max(0, min(self.most_counted - places.start, len(places)))
        if self.counted_by_chunk:
            return self.counted_by_chunk[objective_chunk]
        return min(self.most_counted, len(self.objective_chunk(objective_chunk)))

    def tokens_a_chunk(self, phase: Phase) -> int:
        return self.chunk_tokens if self.chunk_tokens and phase.kind == "softmax" else phase.tokens

    def view(self, buffer: Buffer) -> Tensor:
        return buffer.view(self.tensors[buffer.owner], self.tokens)

    def views(self, bundle: Any) -> Any:
        """Return a bundle with tensors for its buffers. A buffer that recurs gets one tensor."""
        known: dict[Buffer, Tensor] = {}

        def view(buffer: Buffer) -> Tensor:
            if buffer not in known:
                known[buffer] = self.view(buffer).detach()
            return known[buffer]

        return map_arrays(view, bundle)

    def entering(self, placed: PlacedPhase) -> "Run":
        """Allocate a phase's own scratch, which lives as long as the result does."""
        new = self.tensors["input"].new_empty
        own = {name: new(x.sizes, dtype=x.dtype) for name, x in placed.allocated.items()}
        return self._replace(tensors=self.tensors | own)


class Backend(Protocol):
    """What runs a pass. `backends.base.HeadBackend` adds what the planner asks about a head."""

    name: BackendName
    reason: str  # why it serves the call
    is_tiled: bool  # its GEMMs and kernels are one recorded program, on whole tiles
    reads_count: bool  # on the device, so that ignored tokens are free and a redo needs no wait
    compacts: bool  # the host leaves ignored tokens out of the GEMMs, by `max_counted`

    def run(self, plan: "PassPlan", run: Run) -> None: ...

    def launches(self, plan: "PassPlan", run: Run) -> int: ...

    def remarks(self) -> Iterable[str]:
        """Yield what else `explain` should say."""


@dataclasses.dataclass(frozen=True, eq=False)
class PassPlan:
    problem: Problem
    backend: Backend
    schedule: Schedule
    memory: Allocator
    workspace: Any = None  # a `Workspace`, unless there are no tokens
    phases: tuple[PlacedPhase, ...] = ()
    temporary_bytes: int = 0  # that PyTorch's own operations take around the phases
    gemms: float = 0.0  # of the head's size
    seconds: float = 0.0  # an estimate, only to rank plans by
    may_redo: bool = False  # its gradients may turn out wrong or inexact, and be made again
    later: "PassPlan | None" = None  # the backward of a pass that saves E
    # Plans that another N or backward would need. A first call compiles their kernels too.
    relatives: Callable[[], Iterable["PassPlan"]] = tuple

    @property
    def waits_to_redo(self) -> bool:
        """Whether the host decides on a redo, because the backend cannot do so on the device.

        Nor can it once an objective's dX is on its way to other ranks.
        """
        options = self.problem.options
        sends = options.sequence_parallel and options.objective and not options.fp8
        return self.may_redo and (sends or not self.backend.reads_count)

    @functools.cached_property
    def sending_phase(self) -> Phase | None:
        """The phase that sends each chunk's dX to its owners at once, if nothing rewrites it."""
        options = self.problem.options
        may_rewrite = options.fp8 or (self.may_redo and not self.waits_to_redo)
        if not options.sequence_parallel or may_rewrite or self.schedule == "sparse":
            return None
        return next((x.phase for x in reversed(self.phases) if x.phase.with_dgrad), None)

    @classmethod
    def empty(cls, problem: Problem, backend: Backend) -> "PassPlan":
        """Without tokens, every result is zero."""
        memory = Allocator(problem)
        memory.results(result_shapes(problem.operands, problem.wanted, problem.options))
        return cls(problem, backend, "empty", memory)

    @functools.cached_property
    def borrows_dw(self) -> bool:
        return any(x.phase.free_bytes or x.phase.saved_at is not None for x in self.phases)

    @property
    def has_gradient_outputs(self) -> bool:
        return not self.memory.outputs.keys().isdisjoint(GRADIENTS)

    @property
    def makes_gradients(self) -> bool:
        return self.has_gradient_outputs or self.later is not None

    def with_backward(self, recomputing: Callable[[], "PassPlan"]) -> list["PassPlan"]:
        """Return this forward, and the pass that a first backward runs if it needs one."""
        if any(self.problem.wanted) and not self.makes_gradients:
            return [self, recomputing()]
        return [self] if self.later is None else [self, self.later]

    def run_of(self, tokens: int, row_tokens: int = 1) -> Run:
        """Return the run of a call in which every token may count."""
        if not self.problem.options.objective:
            return Run(tokens, tokens)
        rows = self.phases[0].phase.tokens // self.problem.row_tokens
        return Run(tokens, tokens, chunk_tokens=rows * row_tokens)

    def chunks(self, run: Run) -> int:
        return ceil_div(run.tokens, run.tokens_a_chunk(self.phases[0].phase))

    def launches(self, run: Run) -> int:
        if self.schedule == "empty":
            return sum(x.nbytes(0) > 0 for x in self.memory.outputs.values())
        around = len(self.memory.copies) + len(self.memory.rounded) + bool(self.sending_phase)
        return around + self.backend.launches(self, run)

    @property
    def working_bytes(self) -> int:
        of_phases = (bytes_of(x.allocated.values(), 0) + x.temporary_bytes for x in self.phases)
        own = bytes_of(self.memory.scratch.values(), 0) + self.temporary_bytes
        return own + max(of_phases, default=0)

    def output_bytes(self, tokens: int) -> int:
        """Count the few numbers a token that only backward reads for the plan's most tokens."""
        seen = {*Results._fields[:RETURNED], *GRADIENTS}
        outputs = self.memory.outputs.items()
        return sum(x.nbytes(tokens if name in seen else self.problem.tokens) for name, x in outputs)

    def returned_bytes(self, tokens: int) -> int:
        return bytes_of(map(self.memory.outputs.get, Results._fields[:RETURNED]), tokens)

    def scratch_bytes(self, before_phases: bool = False) -> int:
        """Return the most scratch of a head's pass, and of its backward if it saves E for one.

        `before_phases` gives what the buffers of its phases will come on top of.
        """
        problem, tokens, earlier = self.problem, self.problem.tokens, 0
        passes = [self] if self.later is None else [self, self.later]
        if problem.is_backward:  # the softmax, the samples and the scale of forward
            kept = filter(None, (problem.operands.softmax, problem.operands.samples))
            numbers = tokens * sum(math.prod(x.shape) for x in kept) + 1
            earlier = numbers * problem.options.loss_dtype.itemsize
        if before_phases:
            peak = self.output_bytes(tokens) + self.working_bytes
        else:
            peak = peak_bytes(passes, tokens)
        own = self.gradient_bytes(passes, made=True) + self.gradient_bytes(passes, made=False)
        return earlier + peak - self.returned_bytes(tokens) - own

    def gradient_bytes(self, passes: Sequence["PassPlan"], made: bool) -> int:
        """Return the size of the gradients that these passes make, or of those that come later.

        A pass may use the memory of the latter. Shards may not, since theirs differ in size.
        """
        problem, names = self.problem, {name for x in passes for name in x.memory.outputs}
        if problem.options.shards and not made:
            return 0
        shapes = gradient_shapes(problem.operands, problem.wanted)._asdict()
        chosen = [shapes[name] for name in GRADIENTS if (name in names) == made]
        return bytes_of(chosen, problem.tokens if made else problem.least_tokens)


def bytes_of(shapes: Iterable[Shape | None], tokens: int) -> int:
    return sum(shape.nbytes(tokens) for shape in shapes if shape is not None)


def peak_bytes(passes: Sequence[PassPlan], tokens: int) -> int:
    """Return the peak of passes that run in turn, and of scaling their precomputed gradients."""
    peak = allocated = 0
    for plan in passes:
        allocated += plan.output_bytes(tokens)
        peak = max(peak, allocated + plan.working_bytes)
        for name, dtype in plan.memory.rounded.items():
            summed = plan.memory.outputs[name]
            rounded = summed._replace(dtype=dtype).nbytes(tokens)
            peak = max(peak, allocated + rounded + plan.temporary_bytes)
            allocated += rounded - summed.nbytes(tokens)
    problem, workspace = passes[0].problem, passes[0].workspace
    if isinstance(workspace, Workspace) and workspace.unit:  # they cannot be scaled in place
        final = gradient_shapes(problem.operands, problem.wanted)[-3:]
        pairs = zip(final, workspace.gradients, strict=True)
        narrowed = [x for x, made in pairs if x and x.dtype != made.dtype]
        peak = max(peak, allocated + bytes_of(narrowed, tokens) + passes[0].temporary_bytes)
    return peak


def execute(plan: PassPlan, operands: Operands, run: Run, saved: Tensor | None = None) -> Results:
    """Allocate a pass's memory and run it. No two calls ever share scratch."""
    memory, new, token_shape = plan.memory, operands.input.new_empty, operands.input.shape[:-1]
    made = {name: new(x.whole(token_shape), dtype=x.dtype) for name, x in memory.outputs.items()}
    if plan.schedule == "empty":
        return Results(**{name: tensor.zero_() for name, tensor in made.items()})
    tensors: dict[str, Any] = dict(zip(Operands._fields, operands, strict=True))
    tensors.update({SAVED: saved}, **made)
    for name, shape in memory.scratch.items():
        tensors[name] = new(shape.sizes, dtype=shape.dtype)
    if plan.borrows_dw:
        free = made["grad_weight"].view(-1).view(torch.uint8)
        tensors[FREE_ROWS] = free[: len(free) - len(free) % BUFFER_ALIGNMENT]
        del free
    run = Run(run.tokens, run.most_counted, tensors, *run[3:])
    for name, buffer in memory.copies.items():
        run.view(buffer).view(tensors[name].shape).copy_(tensors[name])
    options = plan.problem.options
    if options.sequence_parallel and "grad_input" in made:
        run = run._replace(scatter=shards.ReduceScatter(made["grad_input"], options))
        if plan.sending_phase:
            made["grad_input"].zero_()
    plan.backend.run(plan, run)
    tensors.clear()
    if run.scatter is not None:
        run.scatter.finish()
        del run  # it would keep dX beside its rounded copy
    elif options.shards and "grad_input" in made:
        shards.add_up(made["grad_input"], options)
    for name, dtype in memory.rounded.items():
        made[name] = made[name].to(dtype)
    return Results(**made)
