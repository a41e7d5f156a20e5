"""The two passes of the linear loss, on whichever route serves it."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from flce.backends import heads, plan
from flce.backends.routes import Route, choose_route
from flce.backends.sharded_steps import sharded_steps
from flce.backends.shards import Shard, alike_on_every_rank
from flce.backends.steps import row_steps
from flce.backends.stored import float16_upstream
from flce.backends.unfused import UnfusedSchedules
from flce.operands import GradientDtypes, Gradients, Problem, TokenResults
from flce.options import ShardedOptions


class Schedules(Protocol):
    def forward(
        self, block: plan.Block, results: TokenResults, upstream: Tensor | None, out: Gradients
    ) -> None:
        """Fill `results`; with a scalar `upstream`, also the gradients of the summed loss."""

    def backward(
        self, block: plan.Block, softmax: Tensor, upstream: Tensor, out: Gradients
    ) -> None:
        """Make the logits again, and from them the gradients. `upstream` is a scalar or (N,)."""


def forward(
    problem: Problem, upstream: Tensor | None, wanted: GradientDtypes
) -> tuple[TokenResults, Gradients, Tensor | None]:
    """Also return, in float16, the unit that the gradients are multiples of."""
    head, criterion, options = problem
    with heads.running_on(head.input):
        problem, shard = _prepare(problem)
        route = choose_route(problem.head.weight, options)
        results = TokenResults.empty(criterion.target, options)
        if shard is not None:
            shard.check_same_batch(criterion)
        unit = None
        if upstream is not None and options.compute_dtype == torch.float16:
            lifted = float16_upstream(problem.criterion, options)
            upstream, unit = lifted, upstream / lifted
        if not head.input.shape[0]:
            return results, heads.zero_gradients(head, wanted), unit
        schedules = _schedules(route, problem, shard)
        if upstream is not None and plan.sweeps_in_forward(route, options):
            block = plan.forward_block(problem, route, GradientDtypes())
            schedules.forward(block, results, None, Gradients(None, None, None))
            block = plan.sweep_block(problem, route)
            with _making_gradients(problem, shard, block, wanted) as gradients:
                schedules.backward(block, results.softmax, upstream, gradients)
        else:
            block = plan.forward_block(problem, route, wanted)
            with _making_gradients(problem, shard, block, wanted) as gradients:
                schedules.forward(block, results, upstream, gradients)
        if options.softcap is not None:
            counted = criterion.target != options.ignore_index
            poison = heads.nan_unless_finite(problem.head.input).where(counted, 0)
            for values in (results.loss, results.softmax[:, 1], results.entropy):
                if values is not None:
                    values.add_(poison)
        return results, heads.cast(gradients, wanted), unit


def backward(
    problem: Problem, softmax: Tensor, upstream: Tensor, wanted: GradientDtypes
) -> Gradients:
    if not problem.head.input.shape[0]:
        return heads.zero_gradients(problem.head, wanted)
    with heads.running_on(problem.head.input):
        problem, shard = _prepare(problem)
        route = choose_route(problem.head.weight, problem.options)
        block = plan.sweep_block(problem, route)
        with _making_gradients(problem, shard, block, wanted) as gradients:
            _schedules(route, problem, shard).backward(block, softmax, upstream, gradients)
        return heads.cast(gradients, wanted)


def _prepare(problem: Problem) -> tuple[Problem, Shard | None]:
    head, criterion, options = problem
    head, shard = heads.prepare(head, options.compute_dtype), None
    if isinstance(options, ShardedOptions):
        head, shard = alike_on_every_rank(head), Shard(head.weight.shape[0], options)
    if criterion.smoothing is not None and head.bias is not None:
        unmasked = (head.bias != -torch.inf).to(options.loss_dtype)
        criterion = criterion.smoothing_over(shard.of_all_classes(unmasked) if shard else unmasked)
    return Problem(head, criterion, options), shard


@contextlib.contextmanager
def _making_gradients(
    problem: Problem, shard: Shard | None, block: plan.Block, wanted: GradientDtypes
) -> Iterator[Gradients]:
    if shard is not None and wanted.input is not None:
        # The shards' parts of dX can nearly cancel, so they are rounded only after their sum.
        wanted = wanted._replace(input=problem.options.loss_dtype)
    out = heads.empty_gradients(problem.head, block.tokens, wanted, problem.options)
    yield out
    if shard is not None and out.input is not None:
        shard.add_up(out.input)


def _schedules(route: Route, problem: Problem, shard: Shard | None) -> Schedules:
    if route == "fused":
        from flce.backends.fused import FusedSchedules

        return FusedSchedules(problem, shard)
    steps = row_steps(route)
    return UnfusedSchedules(problem, steps if shard is None else sharded_steps(steps, shard))
