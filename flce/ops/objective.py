"""Call a user's objective: on all scores under autograd, or on a chunk's inside a pass."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flce.operands import Exchange
from flce.ops.linear_logprobs import ScoreGradients, TokenScores, as_pass_gradients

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
    own = TokenScores._make([None if x is None else x.clone() for x in scores])
    rows = [x.view_as(x) if x is not None and x.requires_grad else x for x in per_row]
    if torch.compiler.is_compiling():  # which leaves the objective to autograd, and has no nodes
        return _checked(objective(own, *rows))
    arguments = {x.grad_fn for x in (*own, *rows) if x is not None}
    loss = _checked(objective(own, *rows))
    _refuse_other_inputs(loss, arguments)
    return loss


def _checked(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        what = loss.dtype if isinstance(loss, Tensor) else type(loss).__name__
        raise TypeError(f"objective must return a floating-point scalar tensor, got {what}")
    if loss.ndim != 0:
        raise ValueError(
            "objective must return a scalar, the sum over the rows that it is given, "
            f"got shape {tuple(loss.shape)}"
        )
    return loss


def _refuse_other_inputs(loss: Tensor, arguments: set[Any]) -> None:
    waiting: list[Any] = [loss.view_as(loss).grad_fn]  # the loss may be a leaf itself
    seen = {None, *arguments}
    while waiting:
        if (node := waiting.pop()) in seen:
            continue
        if hasattr(node, "variable"):
            raise ValueError(
                "objective uses a tensor that needs a gradient and is none of its arguments; "
                "pass it in per_row, expanded to one row each if need be, or detach it"
            )
        seen.add(node)
        waiting += [earlier for earlier, _ in node.next_functions]


class ChunkedObjective:
    """A pass calls this for each chunk. It keeps the losses, and their gradients for backward."""

    def __init__(
        self, objective: Objective, per_row: PerRow, input: Tensor, ignore_index: int
    ) -> None:
        self.objective, self.per_row, self.ignore_index = objective, per_row, ignore_index
        self.rows, self.row_shape = input.shape[0], input.shape[1:-1]
        self.losses: list[Tensor] = []
        self.gradients: list[Tensor | None] = [None] * (3 + len(per_row))  # the scores' come first
        kind = input.device.type
        casts = kind != "meta" and torch.is_autocast_enabled(kind)
        self.autocast = (kind, torch.get_autocast_dtype(kind)) if casts else None

    def __call__(self, tokens: range, exchange: Exchange) -> None:
        own, size = slice(tokens.start, tokens.stop), self.row_shape.numel()
        rows, scores = slice(own.start // size, own.stop // size), _scores_of(exchange, own)
        by_row = [None if x is None else x.view(-1, *self.row_shape, *x.shape[1:]) for x in scores]
        gradients = self._differentiate(by_row, rows)
        flat = (None if x is None else x.flatten(0, len(self.row_shape)) for x in gradients)
        picks = exchange.picks
        grad_output, factors, pick_gradient = as_pass_gradients(
            tuple(flat), scores.lse, scores.entropy, picks and picks.ids[own], self.ignore_index
        )
        exchange.grad_output[own] = grad_output
        exchange.score_factors[own] = 0 if factors is None else factors
        if picks and picks.gradient is not None and pick_gradient is not None:
            picks.gradient[own] = pick_gradient

    def _differentiate(self, scores: list[Tensor | None], rows: slice) -> ScoreGradients:
        leaves = [None if x is None else x.detach().requires_grad_() for x in scores[:3]]
        leaves += [
            None if x is None else x[rows].detach().requires_grad_(x.requires_grad)
            for x in self.per_row
        ]
        wanted = {at: x for at, x in enumerate(leaves) if x is not None and x.requires_grad}
        found: dict[int, Tensor | None] = {}
        with _own_graph():
            with torch.autocast(*self.autocast) if self.autocast else contextlib.nullcontext():
                own = TokenScores._make([*leaves[:3], scores[3]])
                loss = evaluate(self.objective, own, leaves[3:])
            if loss.requires_grad:
                gradients = torch.autograd.grad(loss, [*wanted.values()], allow_unused=True)
                found = dict(zip(wanted, gradients, strict=True))
        self.losses.append(loss.detach())
        for at, gradient in found.items():
            if gradient is not None:
                if (whole := self.gradients[at]) is None:
                    whole = self.gradients[at] = gradient.new_zeros(self.rows, *gradient.shape[1:])
                whole[rows] = gradient
        return tuple(map(found.get, range(3)))


def _scores_of(exchange: Exchange, tokens: slice) -> TokenScores:
    """They have the bits that the pass will return."""
    (loss, softmax, argmax, entropy), picks = exchange.results, exchange.picks
    assert argmax is not None
    return TokenScores(
        0 - loss[tokens] if picks is None else picks.logprobs[tokens],
        softmax[tokens, 0] + softmax[tokens, 1],
        None if entropy is None else entropy[tokens],
        argmax[tokens],
    )


@contextlib.contextmanager
def _own_graph() -> Iterator[None]:
    """Record a graph that is hidden from a checkpoint around the call, and stay on this thread."""
    with (
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        torch.autograd.set_multithreading_enabled(False),
    ):
        yield
