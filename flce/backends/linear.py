"""The two passes of the linear loss, on whichever route serves it."""

import contextlib
from collections.abc import Iterator
from typing import Protocol

import torch
from torch import Tensor

from flce.backends import plan
from flce.backends.routes import Route, choose_route
from flce.backends.steps import row_steps
from flce.backends.unfused import UnfusedSchedules
from flce.integers import ceil_div
from flce.operands import Criterion, GradientDtypes, Gradients, Head, Problem, TokenResults
from flce.options import Options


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
    head: Head,
    criterion: Criterion,
    options: Options,
    upstream: Tensor | None,
    wanted: GradientDtypes,
) -> tuple[TokenResults, Gradients]:
    with _running_on(head.input.device):
        problem = Problem(_prepare(head, options.compute_dtype), criterion, options)
        route = choose_route(problem.head.weight, options)
        results = TokenResults.empty(criterion.target, options)
        if not head.input.shape[0]:
            return results, _zero_gradients(head, wanted)
        block = plan.forward_block(problem, route, wanted)
        gradients = _empty_gradients(problem, block, wanted)
        _schedules(route, problem).forward(block, results, upstream, gradients)
        if options.softcap is not None:
            # The cap would turn an infinite input into a plausible loss.
            zero_or_nan = problem.head.input.sum(1, dtype=options.loss_dtype) * 0
            results.loss.add_(zero_or_nan.where(criterion.target != options.ignore_index, 0))
        return results, _cast(gradients, wanted)


def backward(
    head: Head,
    criterion: Criterion,
    options: Options,
    softmax: Tensor,
    upstream: Tensor,
    wanted: GradientDtypes,
) -> Gradients:
    if not head.input.shape[0]:
        return _zero_gradients(head, wanted)
    with _running_on(head.input.device):
        problem = Problem(_prepare(head, options.compute_dtype), criterion, options)
        route = choose_route(problem.head.weight, options)
        block = plan.sweep_block(problem)
        gradients = _empty_gradients(problem, block, wanted)
        _schedules(route, problem).backward(block, softmax, upstream, gradients)
        return _cast(gradients, wanted)


def _schedules(route: Route, problem: Problem) -> Schedules:
    if route == "fused":
        from flce.backends.fused import FusedSchedules

        return FusedSchedules(problem)
    return UnfusedSchedules(problem, row_steps(route))


@contextlib.contextmanager
def _running_on(device: torch.device) -> Iterator[None]:
    """Triton launches on the current device, and autocast would narrow the wide products."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def _prepare(head: Head, dtype: torch.dtype) -> Head:
    """Cast as autocast would, and copy only what the products cannot read in place."""
    inputs, weight = head.input.to(dtype), head.weight.to(dtype)
    if inputs.stride(1) != 1:
        inputs = inputs.clone(memory_format=torch.contiguous_format)
    if 1 not in weight.stride() or 0 in weight.stride():
        weight = weight.contiguous()
    return Head(inputs, weight, None if head.bias is None else head.bias.to(dtype).contiguous())


def _empty_gradients(problem: Problem, block: plan.Block, wanted: GradientDtypes) -> Gradients:
    (inputs, weight, _), options = problem.head, problem.options
    grad_input = grad_weight = grad_bias = None
    if wanted.input is not None:
        grad_input = inputs.new_empty(inputs.shape, dtype=wanted.input)
    if wanted.weight is not None:
        chunks = ceil_div(inputs.shape[0], block.tokens)
        dtype = plan.weight_sum_dtype(wanted.weight, chunks, options)
        grad_weight = weight.new_empty(weight.shape, dtype=dtype)
    if wanted.bias is not None:
        grad_bias = weight.new_zeros(weight.shape[0], dtype=options.loss_dtype)
    return Gradients(grad_input, grad_weight, grad_bias)


def _zero_gradients(head: Head, wanted: GradientDtypes) -> Gradients:
    return Gradients._make(
        None if tensor is None or dtype is None else tensor.new_zeros(tensor.shape, dtype=dtype)
        for tensor, dtype in zip(head, wanted, strict=True)
    )


def _cast(gradients: Gradients, wanted: GradientDtypes) -> Gradients:
    return Gradients._make(
        None if gradient is None else gradient.to(dtype)
        for gradient, dtype in zip(gradients, wanted, strict=True)
    )
