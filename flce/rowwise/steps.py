"""The steps on blocks of logits in memory, by route: Triton's row kernels, or plain PyTorch."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from flce.operands import Criterion, Mean, TokenResults, Totals, Transform
from flce.plan.routes import Route
from flce.rowwise import portable, portable_divergence, portable_totals
from flce.rowwise.compiled import caller_for


class RowSteps(NamedTuple):
    """See the launchers of the same names in `kernels` for the arguments."""

    statistics: Callable[[Tensor, int, Transform, Criterion, TokenResults], None]
    # Where it narrows wide logits' gradient, it returns what that took from each row's sum.
    gradient: Callable[
        [Tensor, Tensor, tuple[int, int], int, Tensor, Tensor, Transform, Criterion], Tensor | None
    ]
    divergence: Callable[..., None]
    distillation: Callable[..., None]
    distillation_gradient: Callable[..., None]
    mean_scale: Callable[[Mean, int, int, bool], None]
    total_tokens: Callable[[Totals, Criterion | None, int], None]
    smoothing_weights: Callable[[Tensor | None, Criterion], None]


@functools.cache
def row_steps(route: Route) -> RowSteps:
    if route in ("fused", "cublas"):
        return RowSteps._make(map(_running, kernel_steps()))
    call = caller_for(route)
    steps = portable.PortableSteps(call)
    return RowSteps(
        steps.statistics,
        steps.gradient,
        functools.partial(portable_divergence.divergence_rows, call),
        functools.partial(portable_divergence.distillation_rows, call),
        functools.partial(portable_divergence.distillation_gradient, call),
        portable_totals.mean_scale,
        portable_totals.total_tokens,
        portable_totals.smoothing_weights,
    )


@functools.cache
def kernel_steps() -> Any:
    """Return `RowSteps` that run nothing, and return their launches. It imports Triton."""
    from flce.kernels.divergence.distillation import distillation_gradient, distillation_rows
    from flce.kernels.divergence.rows import divergence_rows
    from flce.kernels.rows import totals
    from flce.kernels.rows.gradient import row_gradient
    from flce.kernels.rows.statistics import row_statistics

    launchers: list[Any] = [row_statistics, row_gradient, divergence_rows, distillation_rows]
    launchers += [distillation_gradient]
    launchers += [totals.mean_scale, totals.total_tokens, totals.smoothing_weights]
    return RowSteps._make(launchers)


def _running(launcher: Callable[..., Any]) -> Any:
    from flce.kernels.launch import run_now

    return lambda *arguments: run_now(launcher(*arguments))
