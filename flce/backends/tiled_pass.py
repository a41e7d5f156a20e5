"""The launches of a whole pass on the fused and cublas backends: its phases, and those around."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from flce.backends import float16
from flce.backends.tiled_steps import target_logprobs
from flce.integers import split
from flce.kernels.gemm import gathered_targets
from flce.kernels.gemm.chunk import TokenOrder, order_tokens
from flce.kernels.gemm.sort_targets import sort_targets
from flce.kernels.rows.totals import smoothing_weights, total_tokens
from flce.runtime import shards
from flce.runtime.launch import TOKENS, Call, Dynamic, Step, TokenRange, host_call
from flce.runtime.passes import PassPlan, Phase, PlacedPhase, Run


class Chunking(NamedTuple):
    """How many chunks a call needs of a phase. The first `evened` take only `size` tokens."""

    chunks: int
    evened: int = 0
    size: int = 1

    def of(self, tokens: int, phase: Phase) -> list[range]:
        first = min(self.evened * self.size, tokens)
        stop = min(tokens, first + (self.chunks - self.evened) * phase.tokens)
        return [*split(range(first), self.size), *split(range(first, stop), phase.tokens)]


def record_pass(plan: PassPlan, chunkings: Sequence[Chunking]) -> list[Step]:
    """Without any chunking, this lists only the steps before and after the phases."""
    backend: Any = plan.backend
    workspace, steps = plan.workspace, [] if plan.schedule == "wgrad" else list(_begin(plan))
    for placed, chunking in zip(plan.phases, chunkings, strict=False):
        steps += record_phase(plan, placed, chunking)
    if plan.schedule == "loss":
        steps += target_logprobs(plan, TokenRange(0, TOKENS, plan.problem.tokens))
    if workspace.totals is not None:
        steps.append(total_tokens(workspace.totals, workspace.criterion, TOKENS))
    return backend.steps.finished(steps)


def record_phase(plan: PassPlan, placed: PlacedPhase, chunking: Chunking) -> list[Step]:
    backend: Any = plan.backend
    recorder = backend.steps(plan, placed.phase, placed.scratch, [])
    recorder.run(chunking.of(plan.problem.tokens, placed.phase))
    return recorder.steps


def complete_criterion(plan: PassPlan) -> Iterator[Step]:
    """Yield what makes the smoothing weights, and picks the first of K targets."""
    workspace, options = plan.workspace, plan.problem.options
    criterion, bias = workspace.criterion, workspace.head.bias
    if criterion.smoothing_weight is not None:
        if workspace.whole_bias is not None:
            yield host_call(shards.join_classes, bias, workspace.whole_bias, options)
        yield smoothing_weights(workspace.whole_bias or bias, criterion)
    if workspace.targets is not None:
        everyone = TokenRange(0, TOKENS, plan.problem.tokens)
        vocab = options.vocab or len(workspace.head.weight)
        yield gathered_targets.first_targets(workspace.targets, criterion, everyone, vocab)


def _begin(plan: PassPlan) -> Iterator[Step]:
    """Yield what needs every token or every class."""
    workspace, options = plan.workspace, plan.problem.options
    backend: Any = plan.backend
    criterion, vocab = workspace.criterion, backend.vocab if backend.checks_labels else None
    everyone = TokenRange(0, TOKENS, plan.problem.tokens)
    yield from complete_criterion(plan)
    if (keys := workspace.own.sorted_targets) is not None:
        yield sort_targets(workspace.targets.ids, everyone, options.ignore_index, keys)
    order = TokenOrder(workspace.order, workspace.own.counts)
    yield order_tokens(
        criterion, workspace.transform.temperatures, order, everyone, vocab, workspace.mean,
        options.reduction == "mean",
        Dynamic(_most_counted) if options.counting == "promised" else TOKENS,
    )  # fmt: skip
    if plan.may_redo:
        yield Call(Tensor.zero_, (workspace.excess_error,))
    if workspace.unit is not None:
        yield Call(float16.lift, float16.lift_arguments(workspace, options))


def _most_counted(run: Run) -> int:
    return run.most_counted
