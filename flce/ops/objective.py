"""Check a user's objective, call it on all rows, and differentiate it by the scores."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce import _compat
from flce.ops.linear_logprobs import TokenScores

Objective = Callable[..., Tensor]
PerRow = Sequence[Tensor | None]


def check_objective(objective: Any, per_row: PerRow, input: Tensor) -> None:
    if not callable(objective):
        raise TypeError(f"objective must be a function, got {type(objective).__name__}")
    if input.ndim < 2:
        raise ValueError(f"input must have rows to cut, shape (rows, ..., H), got {input.shape[:]}")
    for at, tensor in enumerate(per_row):
        if tensor is not None and not isinstance(tensor, Tensor):
            raise TypeError(
                f"per_row[{at}] must be a tensor or None, got {type(tensor).__name__}; "
                "let the objective close over anything else"
            )
        if tensor is not None and (tensor.ndim == 0 or tensor.shape[0] != input.shape[0]):
            raise ValueError(
                f"per_row[{at}] must have the target's {input.shape[0]} rows in dimension 0, "
                f"got shape {tuple(tensor.shape)}"
            )


def evaluate(objective: Objective, scores: TokenScores, per_row: PerRow) -> Tensor:
    """The objective gets copies of the scores, which it may overwrite."""
    loss = objective(
        TokenScores._make([None if x is None else x.clone() for x in scores]), *per_row
    )
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        what = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"objective must return a floating-point scalar tensor, got {what}")
    if loss.ndim != 0:
        raise ValueError(f"objective must return a scalar, got shape {tuple(loss.shape)}")
    if loss.is_cpu and not scores.lse.is_cpu:  # a copy would wait for the GPU
        return scores.lse.new_zeros((), dtype=loss.dtype) + loss
    return loss.to(scores.lse.device)


class Evaluation(NamedTuple):
    loss: Tensor  # with its graph, from which the caller may have taken other terms
    arguments: list[Tensor | None]  # the log-probabilities, lse, the entropy, and `per_row`
    gradients: list[Tensor | None]  # of those
    uses_others: bool  # tensors that need a gradient, and are none of the arguments


class Differentiator:
    """Runs an objective as its caller would have, from inside a pass."""

    def __init__(self, objective: Objective, device: torch.device) -> None:
        self.objective = objective
        casts = device.type != "meta" and torch.is_autocast_enabled(device.type)
        self.autocast = (device.type, torch.get_autocast_dtype(device.type)) if casts else None

    def __call__(self, scores: TokenScores, per_row: PerRow) -> Evaluation:
        with _own_graph():
            arguments = [*scores[:3], *map(_own_view, per_row)]
            wanted = {at: x for at, x in enumerate(arguments) if x is not None and x.requires_grad}
            ends = {x.grad_fn for x in wanted.values()}
            with torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext():
                loss = evaluate(self.objective, scores, arguments[3:])
            found: dict[int, Tensor | None] = {}
            if loss.requires_grad:
                found = dict(zip(wanted, _gradients(loss, [*wanted.values()]), strict=True))
            uses_others = _reaches_a_leaf(loss, ends)
        return Evaluation(loss, arguments, [*map(found.get, range(len(arguments)))], uses_others)


def _gradients(loss: Tensor, inputs: list[Tensor]) -> Sequence[Tensor | None]:
    """Retain the graph, for terms that are taken out of it. A compiled objective may refuse to."""
    try:
        return torch.autograd.grad(loss, inputs, retain_graph=True, allow_unused=True)
    except RuntimeError as error:
        if "donated buffers" not in str(error):
            raise
    return torch.autograd.grad(loss, inputs, allow_unused=True)


def _own_view(tensor: Tensor | None) -> Tensor | None:
    return tensor.view_as(tensor) if tensor is not None and tensor.requires_grad else tensor


def _reaches_a_leaf(loss: Tensor, ends: set[Any]) -> bool:
    waiting: list[Any] = [loss.view_as(loss).grad_fn]  # the loss may be a leaf itself
    seen = {None, *ends}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        if hasattr(node, "variable"):
            return True
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]
    return False


@contextlib.contextmanager
def _own_graph() -> Iterator[None]:
    """Record a graph that is hidden from a checkpoint around the call, and stay on this thread."""
    with (
        torch.enable_grad(),
        _compat.without_saved_tensor_hooks(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
