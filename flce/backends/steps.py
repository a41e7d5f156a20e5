"""The two steps of cross-entropy on logits in memory, by route."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from flce.backends import portable
from flce.backends.compiled import caller_for
from flce.backends.routes import RowRoute
from flce.operands import Criterion, TokenResults, Transform


class RowSteps(NamedTuple):
    """See `kernels.row_statistics` and `kernels.row_gradient` for the arguments."""

    statistics: Callable[[Tensor, int, Transform, Criterion, TokenResults], None]
    # Where it narrows wide logits' gradient, it returns what that took from each row's sum.
    gradient: Callable[
        [Tensor, Tensor, tuple[int, int], int, Tensor, Tensor, Transform, Criterion], Tensor | None
    ]
    wide_logits: bool  # whether 16-bit products should reach the steps unrounded


@functools.cache
def row_steps(route: RowRoute) -> RowSteps:
    if route == "rowwise":
        from flce.kernels.row_gradient import row_gradient
        from flce.kernels.row_statistics import row_statistics

        return RowSteps(row_statistics, row_gradient, wide_logits=False)
    steps = portable.PortableSteps(caller_for(route))
    return RowSteps(steps.statistics, steps.gradient, wide_logits=True)
