"""The steps on blocks of logits in memory, by backend: Triton's row kernels, or plain PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from flce.backends.portable import cross_entropy, divergence, totals
from flce.backends.portable.compiled import caller_for
from flce.operands import Criterion, Mean, TokenResults, Totals, Transform
from flce.options import DivergenceOptions
from flce.problem import Problem
from flce.runtime.passes import BackendName

STEP_LAUNCHES = {"fused": 1, "torch": 35, "compile": 4}  # the last two are rough


class RowSteps(NamedTuple):
    """See the launchers of the same names in `kernels` for the arguments."""

    statistics: Callable[[Tensor, int, Transform, Criterion, TokenResults], None]
    # Where it narrows wide logits' gradient, it returns what that took from each row's sum.
    gradient: Callable[
        [Tensor, Tensor, tuple[int, int], int, Tensor, Tensor, Transform, Criterion], Tensor | None
    ]
    divergence: Callable[..., None]
    mean_scale: Callable[[Mean, int, int, bool], None]
    total_tokens: Callable[[Totals, Criterion | None, int], None]
    smoothing_weights: Callable[[Tensor | None, Criterion], None]


@functools.cache
def row_steps(backend: BackendName) -> RowSteps:
    if backend == "fused":
        return RowSteps._make(map(_running, kernel_steps()))
    call = caller_for(backend)
    steps = cross_entropy.PortableSteps(call)
    return RowSteps(
        steps.statistics,
        steps.gradient,
        functools.partial(divergence.divergence_rows, call),
        totals.mean_scale,
        totals.total_tokens,
        totals.smoothing_weights,
    )


@functools.cache
def kernel_steps() -> Any:
    """Return `RowSteps` that run nothing, and return their launches. It imports Triton."""
    from flce.kernels.divergence.rows import divergence_rows
    from flce.kernels.rows.gradient import row_gradient
    from flce.kernels.rows.statistics import row_statistics
    from flce.kernels.rows.totals import mean_scale, smoothing_weights, total_tokens

    launchers: list[Any] = [row_statistics, row_gradient, divergence_rows]
    launchers += [mean_scale, total_tokens, smoothing_weights]
    return RowSteps._make(launchers)


def _running(launcher: Callable[..., Any]) -> Any:
    from flce.runtime.launch import run_now

    return lambda *arguments: run_now(launcher(*arguments))


def step_bytes(problem: Problem, backend: BackendName, statistics: bool, gradient: bool) -> int:
    """Return what these steps hold for each logit in plain PyTorch: wide copies and masks."""
    options, operands, wide = problem.options, problem.operands, problem.options.loss_dtype.itemsize
    # What the compiler takes is unknown, so a budget allows it as much as the plain step.
    if backend != "torch" and not (backend == "compile" and options.has_budget):
        return 0
    is_narrow, has_head = options.compute_dtype.itemsize < wide, operands.linear_weight is not None
    if isinstance(options, DivergenceOptions):
        is_kl = options.beta in (0, 1)
        if has_head:
            return 9 * wide if is_kl else 14 * wide + 1
        return ((4 if is_kl else 10) + 2 * is_narrow) * wide + 1
    if options.top_k:
        return 2 * wide + 14
    has_weights = options.label_smoothing and (operands.class_weight or operands.linear_bias)
    in_statistics = 3 * wide if has_weights else (1 + options.entropy) * wide + 1
    # A CPU widens the rounded gradient, to find what rounding took.
    widens = is_narrow and problem.device.kind == "cpu" and has_head
    copies = 1 + bool(options.softcap) + (operands.score_factors is not None)
    return max(statistics * in_statistics, gradient * (copies * wide + (wide if widens else 1)))
