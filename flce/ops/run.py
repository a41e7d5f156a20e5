"""Run forward or backward of any loss: check its tokens, look up its plan, and execute that."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from flce import _compat
from flce.backends.labels import check_labels_on_cpu, check_temperatures_on_cpu
from flce.operands import GRADIENTS, Exchange, Operands, Results, Wanted
from flce.options import BaseOptions, Options
from flce.plan.ranges import plan_pass
from flce.problem import Problem
from flce.runtime import shards
from flce.runtime.passes import PassPlan, Run, execute


def run_pass(operands: Operands, wanted: Wanted, options: Any) -> Results:
    _check_tokens(operands, options)
    problem = Problem.of(operands, wanted, options)
    plan = plan_pass(problem)
    run = _with_count(plan, Run(problem.tokens, problem.tokens), operands, options)
    results = _execute(plan, operands, run, options)
    if plan.later is not None:
        return results._replace(
            saved=functools.partial(_saved_wgrad, plan.later, results.saved, run)
        )
    if problem.is_backward and wanted[0] and results.grad_input is None:  # `inplace_backward`
        torch.autograd.graph.increment_version(operands.input)  # it cannot see a kernel's writes
        return Results(grad_input=operands.input.detach())
    return results


def run_objective(
    plan: PassPlan,
    operands: Operands,
    options: Options,
    objective: Callable[[range, Exchange], None],
) -> Results:
    """The results have no gradients if the host has found that backward must make them again."""
    _check_tokens(operands, options)
    shape, verdict = operands.input.shape, _Verdict(options) if plan.waits_to_redo else None
    run = plan.run_of(shape[:-1].numel(), shape[1:-1].numel())
    run = _with_count(plan, run._replace(objective=objective, verdict=verdict), operands, options)
    results = _execute(plan, operands, run, options)
    if verdict is None or verdict.gradients_are_right():
        return results
    return results._replace(**dict.fromkeys(GRADIENTS))


def _execute(plan: PassPlan, operands: Operands, run: Run, options: BaseOptions) -> Results:
    results = execute(plan, operands, run)
    if plan.backend.compacts and options.counting == "read" and not options.traced:
        return results._replace(most_counted=run.most_counted)  # so that backward need not wait
    return results


def _saved_wgrad(plan: PassPlan, saved: Tensor, run: Run, grad_output: Tensor) -> Results:
    """Make the head's gradients. It uses `saved` up."""
    return execute(plan, Operands(saved, grad_output=grad_output), run, saved)


class _Verdict:
    """Reads an objective's `excess_error` on the host, while the last chunk's GEMMs still run."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.copied: Any = None

    def __call__(self, excess_error: Tensor) -> None:
        holds = excess_error.sum() <= 0
        if self.options.shards:  # a backward adds up dX over the ranks, so they must decide alike
            holds = shards.gather(holds[None], shards.group_of(self.options)).all()
        self.holds = holds.to("cpu", non_blocking=holds.is_cuda)
        if holds.is_cuda:
            self.copied = torch.cuda.current_stream(holds.device).record_event()

    def gradients_are_right(self) -> bool:
        if self.copied is not None:
            self.copied.synchronize()
        return bool(self.holds)


def is_capturing(device: torch.device) -> bool:
    """Return whether a CUDA graph is being recorded, in which nothing may wait."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def counted_tokens(operands: Operands, options: BaseOptions) -> Any:
    """Return whether each token counts, or None without labels."""
    if operands.labels is None:
        return None
    counted = operands.labels.long() != options.ignore_index
    return counted if operands.gather_ids is None else counted.any(-1)


def _check_tokens(operands: Operands, options: Any) -> None:
    """On a GPU the kernels check the labels and the temperatures."""
    ids: Any = operands.labels
    if operands.grad_output is not None:
        return
    has_classes = ids is not None and (isinstance(options, Options) or options.cross_entropy_weight)
    if has_classes and ids.is_cpu:
        weight = operands.linear_weight
        vocab = options.vocab or (operands.input.shape[-1] if weight is None else len(weight))
        check_labels_on_cpu(ids, vocab, options.ignore_index)
    if operands.temperatures is not None and operands.input.is_cpu:
        check_temperatures_on_cpu(operands.temperatures, counted_tokens(operands, options))
    if options.shards:
        shards.check_same_batch(ids, operands.input, options)


def _with_count(plan: PassPlan, run: Run, operands: Operands, options: BaseOptions) -> Run:
    """Hold forward to a `max_counted`, or read the count if the backend needs it."""
    if (most := options.max_counted) is not None:
        if operands.grad_output is None and most < run.tokens:
            _check_promise(plan, operands, options, most)
        return run._replace(most_counted=min(most, run.tokens))
    if not (plan.backend.compacts and run.tokens):
        return run
    if is_capturing(operands.input.device):
        raise RuntimeError(
            'max_counted="count" waits for the GPU, which a CUDA graph cannot capture; '
            "pass a number of tokens instead"
        )
    counted = counted_tokens(operands, options)
    if not (size := run.chunk_tokens):
        return run._replace(most_counted=int(counted.sum()))
    counts = F.pad(counted.flatten(), (0, -run.tokens % size)).view(-1, size).sum(1).tolist()
    return run._replace(most_counted=sum(counts), counted_by_chunk=tuple(counts))


def _check_promise(plan: PassPlan, operands: Operands, options: BaseOptions, most: int) -> None:
    on_cpu = operands.input.is_cpu
    if plan.backend.is_tiled and operands.labels is not None and not on_cpu:
        return  # its first kernel checks it
    counted = counted_tokens(operands, options)
    if counted is not None and not on_cpu:
        message = "flce: more tokens count than max_counted allows"
        _compat.assert_on_device(counted.sum() <= most, message)
    elif (
        count := operands.input.shape[:-1].numel() if counted is None else int(counted.sum())
    ) > most:
        raise ValueError(f"max_counted={most} is too small: {count} tokens count")
