"""One backward for many questions about a head.

Each question's backward only notes its upstream gradients. The last node then makes dX and dW
once, in three GEMMs, as the gradient of the sum of all scores times their upstream gradients.
"""

import collections
import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce import _compat
from flce.lazy.draw import Draw
from flce.lazy.gradient import apply_keeping, gradients_of, keep, kept
from flce.lazy.head import Head
from flce.lazy.rows import Rows

IGNORED = -(2**31)  # no target, and unlikely to be a mistaken one


class _Request(NamedTuple):
    rows: Rows
    ids: Any  # (rows,), (rows, K) or None
    ignore_index: int
    of_losses: Any
    of_lse: Any = None
    of_entropy: Any = None


_Requests = dict[int, list[_Request]]  # by backward, since one may have ended early


class SharedBackward:
    def __init__(self, head: Head, options: Any, draw: Draw) -> None:
        self.requests: _Requests = {}
        settings = options, draw, self.requests
        self.token = apply_keeping(_Gradients, head, settings, *head.tensors())

    def attach(self, rows: Rows, ids: Tensor | None, ignore_index: int, *scores: Any) -> Any:
        """Make detached losses, lse and entropies differentiable. Any may be None."""
        return _Question.apply(self.token, (self.requests, rows, ignore_index), ids, scores)


class _Question(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, asked: Any, ids: Tensor | None, scores: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(ids)
        ctx.asked = asked
        return tuple(None if x is None else x.detach() for x in scores)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        requests, rows, ignore_index = ctx.asked
        if any(gradient is not None for gradient in upstream):
            request = _Request(rows, ctx.saved_tensors[0], ignore_index, *upstream)
            requests.setdefault(_compat.backward_id(), []).append(request)
        return None, None, None, None


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, settings: Any, *_: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.options, ctx.draw, ctx.requests = settings
        keep(ctx, head)
        return torch.empty(0, device=head.device)

    @staticmethod
    def backward(ctx: Any, _: None) -> Any:
        requests = ctx.requests.pop(_compat.backward_id(), None)
        if requests is None:
            return (None,) * len(ctx.needs_input_grad)
        with ctx.draw.again():
            gradients = gradients_of(kept(ctx), lambda head: _total(head, requests, ctx.options))
        return None, None, *gradients


def _total(head: Head, requests: list[_Request], options: Any) -> Tensor:
    """Return a sum whose gradient is the one that the requests ask for."""
    of_lse, of_entropy = (_summed(head, requests, name) for name in ("of_lse", "of_entropy"))
    tables = [_targets(head, layer) for layer in _layers(requests)]
    if others := [gradient for gradient in (of_lse, of_entropy) if gradient is not None]:
        # A token counts only if it has a target, so give it one of weight 0.
        zeros = torch.zeros_like(others[0])[:, None]
        ids, weights = tables.pop() if tables else (zeros.long() + IGNORED, zeros)
        counts = (torch.stack(others, 1) != 0).any(1, keepdim=True)
        tables.append((ids.masked_fill(counts & (ids == IGNORED), 0), weights))
    ids, weights = (torch.cat(parts, 1).squeeze(1) for parts in zip(*tables, strict=True))
    per_row = [ids, weights, of_lse, of_entropy]
    used = torch.cat([request.rows.host.flatten() for request in requests])
    if len(used) and used.max() - used.min() + 1 < head.tokens:
        take = operator.itemgetter(slice(int(used.min()), int(used.max()) + 1))
        head, per_row = head.on_tokens(take), [None if x is None else take(x) for x in per_row]
    ids, weights, of_lse, of_entropy = per_row
    if ids.ndim == 1 and of_lse is None and of_entropy is None:
        return head.cross_entropy(
            ids, options, token_weights=weights, reduction="sum", ignore_index=IGNORED
        )
    return head.objective(
        ids, _weighted_scores, -weights, of_lse, of_entropy, options=options,
        ignore_index=IGNORED, entropy=of_entropy is not None,
    )[0]  # fmt: skip


def _weighted_scores(scores: Any, *weights: Tensor | None) -> Tensor:
    pairs = zip(scores, weights, strict=False)
    first, *others = [(score * weight).sum() for score, weight in pairs if weight is not None]
    return sum(others, first)


def _summed(head: Head, requests: list[_Request], name: str) -> Any:
    total = None
    for request in requests:
        if (gradient := getattr(request, name)) is not None:
            total = gradient.new_zeros(head.tokens) if total is None else total
            total.index_add_(0, request.rows.ids.flatten(), gradient)
    return total


def _layers(requests: list[_Request]) -> list[list[_Request]]:
    """Group the requests with targets, so that those of a group are alike and share no row."""
    layers: dict[Any, list[_Request]] = {}
    taken: dict[Any, int] = collections.defaultdict(int)
    for request in (each for each in requests if each.of_losses is not None):
        keys = ((request.ids.shape[1:], request.ignore_index, at) for at in itertools.count())
        key = next(key for key in keys if not taken[key] & request.rows.bits)
        taken[key] |= request.rows.bits
        layers.setdefault(key, []).append(request)
    return list(layers.values())


def _targets(head: Head, layer: list[_Request]) -> tuple[Tensor, Tensor]:
    """Return the ids and their upstream gradients, for all of the head's tokens."""
    rows = torch.cat([request.rows.ids.flatten() for request in layer])
    ids = torch.cat([request.ids for request in layer])
    ids = ids.masked_fill(ids == layer[0].ignore_index, IGNORED)
    weights = torch.cat([request.of_losses for request in layer]).masked_fill(ids == IGNORED, 0)
    if ids.ndim == 1:
        ids, weights = ids[:, None], weights[:, None]
    shape = head.tokens, ids.shape[1]
    return (
        ids.new_full(shape, IGNORED).index_copy_(0, rows, ids),
        weights.new_zeros(shape).index_copy_(0, rows, weights),
    )
