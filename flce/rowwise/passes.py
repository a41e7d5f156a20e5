"""The passes of `cross_entropy` and `jsd`, over rows that the caller holds.

Each schedule is written once. Over tensors and portable steps it runs as it goes; over the plan's
buffers and the kernels' launchers it yields a program.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flce.memory import Memory, carry_out, views
from flce.operands import (
    Criterion,
    Mean,
    Mixture,
    Operands,
    Parts,
    Results,
    TokenResults,
    Totals,
    Transform,
    Wanted,
)
from flce.options import DivergenceOptions, Options
from flce.plan.divergence import plan_divergence
from flce.plan.passes import CACHED_PLANS, Pass
from flce.plan.rowwise import plan_cross_entropy
from flce.plan.spec import Spec
from flce.rowwise.labels import check_labels_on_cpu
from flce.rowwise.steps import RowSteps, kernel_steps, row_steps

Schedule = Callable[[Pass, Parts, RowSteps], Iterator[Any]]


def cross_entropy(operands: Operands, wanted: Wanted, options: Options) -> Results:
    logits = operands.input
    if operands.grad_output is None and operands.target is not None:
        check_labels_on_cpu(operands.target, logits.shape[-1], options.ignore_index)
    (step,) = plan_cross_entropy(Spec.of(operands, wanted, options))
    results = carry_out(step, operands, _run_pass)
    if step.schedule != "sweep" or results.grad_input is not None:
        return results
    torch.autograd.graph.increment_version(logits)  # autograd cannot see a kernel's writes
    return Results(grad_input=logits.detach())


def jsd(operands: Operands, wanted: Wanted, options: DivergenceOptions) -> Results:
    return carry_out(*plan_divergence(Spec.of(operands, wanted, options)), operands, _run_pass)


def _run_pass(step: Pass, memory: Memory) -> None:
    if step.route == "fused":
        program(step).run(memory)
    else:
        list(_schedule_of(step)(step, views(step.buffers, memory), row_steps(step.route)))


@functools.lru_cache(maxsize=CACHED_PLANS)
def program(step: Pass) -> Any:
    from flce.kernels.program import Program
    from flce.kernels.rows.scale import scaling_after

    launches = _schedule_of(step)(step, step.buffers, kernel_steps())
    return Program(launches, functools.partial(scaling_after, step))


def _schedule_of(step: Pass) -> Schedule:
    return _jsd if isinstance(step.options, DivergenceOptions) else _cross_entropy


def chunks_of(step: Pass) -> list[slice]:
    size = step.block.tokens
    return [slice(start, min(start + size, step.tokens)) for start in range(0, step.tokens, size)]


def scale_step(step: Pass, parts: Parts, steps: RowSteps, vocab: int) -> Iterator[Any]:
    if "scale" in parts:
        mean, is_mean = Mean.of(parts, step.options), step.options.reduction == "mean"
        yield steps.mean_scale(mean, step.tokens, vocab, is_mean)


def totals_step(
    step: Pass, parts: Parts, steps: RowSteps, criterion: Criterion | None
) -> Iterator[Any]:
    if step.schedule != "sweep" and (totals := Totals.of(parts, step.options)).is_wanted:
        yield steps.total_tokens(totals, criterion, step.tokens)


def _cross_entropy(step: Pass, parts: Parts, steps: RowSteps) -> Iterator[Any]:
    options, logits, vocab = step.options, parts["input"], step.block.classes
    transform = Transform.of(None, *options.scale_and_cap)
    criterion = Criterion.of(parts, options)
    if criterion.smoothing_weight is not None:
        yield steps.smoothing_weights(None, criterion)
    yield from scale_step(step, parts, steps, vocab)
    for tokens in chunks_of(step):
        rows = logits[tokens]
        if step.schedule == "loss":
            yield steps.statistics(rows, tokens.start, transform, criterion, TokenResults.of(parts))
            continue
        out = rows if parts["grad_input"] is logits else parts["grad_input"][tokens]
        yield steps.gradient(
            rows, out, (tokens.start, 0), vocab, parts["softmax"], parts["grad_output"], transform,
            criterion,
        )  # fmt: skip
    yield from totals_step(step, parts, steps, criterion)


def grad_output_of(step: Pass, parts: Parts) -> Any:
    """Return what multiplies each token's gradient, or None if the pass makes none."""
    if step.schedule == "loss":
        return None
    return parts["scale" if step.schedule == "stored" else "grad_output"]


def _jsd(step: Pass, parts: Parts, steps: RowSteps) -> Iterator[Any]:
    mixture, gradient = Mixture.of(parts, step.options), parts.get("grad_input")
    yield from scale_step(step, parts, steps, step.block.classes)
    for tokens in chunks_of(step):
        yield steps.divergence(
            parts["input"][tokens], parts["teacher_input"][tokens],
            None if gradient is None else gradient[tokens], tokens.start, mixture,
            parts["token_loss"], grad_output_of(step, parts),
        )  # fmt: skip
    yield from totals_step(step, parts, steps, None)
