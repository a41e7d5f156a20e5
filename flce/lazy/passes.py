"""Answer questions about a head's tokens in few passes, by keeping what each pass finds.

The first question about a head is an ordinary fused call. Later ones reuse its lse and argmax, and
find a target's logit by a dot product. They share one backward, and so do the pieces of a split.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flce.lazy.draw import Draw
from flce.lazy.formula import Formula
from flce.lazy.guard import Waiting
from flce.lazy.head import Head, LinearTerm, place
from flce.lazy.rows import Rows
from flce.lazy.shared_backward import IGNORED, SharedBackward
from flce.ops.linear_logprobs import TokenScores

_MOST_ORDINARY_CALLS = 2  # each may hold a dW until backward; a model may have a second loss
_MOST_DOT_PRODUCTS = 4  # a token; more targets take a pass
_DOT_ROWS = 2048  # bounds the float32 products


class _Found:
    """The detached results of earlier passes. The argmax is -1 where there are none."""

    def __init__(self, head: Head) -> None:
        self.operands = head.tensors()  # so that no other tensor gets their addresses
        self.lse = self.entropy = torch.zeros(
            head.tokens, dtype=head.terms[0].wide_dtype, device=head.device
        )
        self.argmax = torch.full((head.tokens,), -1, device=head.device)
        # A pass may ignore some of the rows that it has seen, and the host cannot tell which.
        self.seen = self.known = self.has_entropy = 0  # as `Rows.bits`
        self.copy: Head | None = None  # for many dot products
        self.draw: Draw | None = None  # for the shared backward

    @functools.cached_property
    def zero(self) -> Tensor:
        """A number in its place would cost `where` a launch."""
        return self.lse.new_zeros(())

    def add(self, rows: Rows, results: Any, is_whole: bool) -> None:
        lse, argmax = results.lse.detach(), results.argmax
        if self.seen:
            lse = lse.where(argmax >= 0, rows.take(self.lse))
            argmax = argmax.where(argmax >= 0, rows.take(self.argmax))
        self.lse, self.argmax = rows.put(self.lse, lse), rows.put(self.argmax, argmax)
        self.seen |= rows.bits
        if is_whole:
            self.known |= rows.bits
        if is_whole and getattr(results, "entropy", None) is not None:
            self.entropy = rows.put(self.entropy, results.entropy.detach())
            self.has_entropy |= rows.bits


@dataclasses.dataclass
class _Graph:
    """The differentiable results for one head."""

    head: Head
    shared: SharedBackward | None = None
    ordinary: tuple[Rows, TokenScores] | None = None  # those of an ordinary call
    sums: list[Tensor] | None = None  # of each weight's rows


class Passes:
    """Every tensor that a method returns is flat, and must not be changed in place."""

    def __init__(self, options: Mapping[str, Any], waiting: Waiting, alone: bool = False) -> None:
        self.options, self.waiting = options, waiting
        self.alone = alone  # no other question will come
        self.ordinary_calls = 0
        self._found: dict[Any, _Found] = {}
        self._graphs: dict[Any, _Graph] = {}
        self._calls: dict[Any, list[LinearTerm]] = {}  # of the head, by weight, until merged
        self._merged: dict[Any, tuple[LinearTerm, Tensor, int]] = {}  # by each call's input
        # The pieces of a split have one head, and so are spared its keys.
        self._latest_found: tuple[Any, Any] = None, None
        self._latest_graph: tuple[Any, Any] = None, None

    def note_call(self, term: LinearTerm) -> None:
        self._calls.setdefault(place(term.weight), []).append(term)

    def cross_entropy(self, formula: Formula, target: Tensor, keeps: bool, **own: Any) -> Any:
        """Return the loss and the argmax from an ordinary call, or None where scores are better.

        Without `keeps`, the call finds no lse and no argmax.
        """
        has_no_scores = own["label_smoothing"] and own["weight"] is not None
        if formula.is_piece and not (self.alone or has_no_scores):
            return None
        head, rows, is_piece = self._located(formula)
        found = self._found_for(head)
        if not (self._takes_ordinary_call(head, found, is_piece) or has_no_scores):
            return None
        own |= {"return_stats": keeps, "max_counted": self.options.get("max_counted")}
        result = head.on_tokens(rows.take).cross_entropy(target, self.options, **own)
        if keeps:
            found.add(rows, result, is_whole=False)
            return result.loss, result.argmax
        found.seen |= rows.bits
        return result, None

    def losses(self, formula: Formula, target: Tensor, ignore_index: int) -> Tensor:
        """Return each token's cross-entropy, or 0 if it is ignored.

        This runs for each piece of a split, in seven launches and none in backward. With more, 128
        pieces would overflow CUDA's queue, and the GPU would wait for the host.
        """
        head, rows, is_piece = self._located(formula)
        found = self._found_for(head)
        with torch.no_grad():
            self._find(head, rows, found, is_piece, entropy=False)
            losses = self._losses(head, rows, found, target, ignore_index)
        if not _is_trained(head):
            return losses
        return self._shared(head, found).attach(rows, target, ignore_index, losses)[0]

    def scores(
        self,
        formula: Formula,
        ids: Tensor | None = None,  # (rows,) or (rows, K)
        ignore_index: int = IGNORED,
        entropy: bool = False,
    ) -> Any:
        """Return `TokenScores`. An ignored id has a log-probability of 0."""
        head, rows, is_piece = self._located(formula)
        found, is_trained = self._found_for(head), _is_trained(head)
        is_whole = ignore_index == IGNORED
        if ids is not None and is_whole and self._takes_ordinary_call(head, found, is_piece):
            scores = self._pass(head, rows, ids, entropy=entropy)
            found.add(rows, scores, is_whole=True)
            if is_trained:
                self._graph_for(head).ordinary = rows, scores
            return scores
        with torch.no_grad():
            self._find(head, rows, found, is_piece, entropy)
            lse, argmax = rows.take(found.lse), rows.take(found.argmax)
            entropies = rows.take(found.entropy) if entropy else None
            losses = None if ids is None else self._losses(head, rows, found, ids, ignore_index)
        if is_trained:
            ordinary = self._graph_for(head).ordinary
            if ids is None and not entropy and ordinary and rows.are_in(ordinary[0].bits):
                lse = rows.take(ordinary[0].put(found.lse, ordinary[1].lse))
            else:
                attach = self._shared(head, found).attach
                losses, lse, entropies = attach(rows, ids, ignore_index, losses, lse, entropies)
        logprobs: Any = None if losses is None else 0 - losses
        return TokenScores(logprobs, lse, entropies, argmax)

    def top(self, formula: Formula, k: int) -> tuple[TokenScores, Tensor]:
        """Return the scores of each token's k likeliest classes, and those classes."""
        head, rows, _ = self._located(formula)
        found = self._found_for(head)
        found.draw = found.draw or Draw(head, self.options)
        results = head.on_tokens(rows.take).top_scores(k, self.options)
        ids = results.argmax
        scores = TokenScores(results.loss, results.lse, None, ids[:, 0].contiguous())
        found.add(rows, scores, is_whole=True)
        if _is_trained(head):
            attach = self._shared(head, found).attach
            losses, lse = attach(rows, ids, IGNORED, 0 - scores.logprobs, scores.lse)
            scores = scores._replace(logprobs=0 - losses, lse=lse)
        return scores, ids

    def sum_of_logits(self, formula: Formula) -> Tensor:
        head, rows, _ = self._located(formula)
        if head.cap is not None or head.shards is not None:
            # Against uniform labels, the loss is lse minus the mean logit.
            target = rows.ids.new_zeros(rows.count)
            loss = head.on_tokens(rows.take).cross_entropy(
                target, self.options, label_smoothing=1.0, reduction="none"
            )
            return (self.scores(formula).lse - loss) * head.classes
        graph, total = self._graph_for(head) if _is_trained(head) else _Graph(head), []
        dtype = head.terms[0].wide_dtype
        graph.sums = graph.sums or [x.checked_weight().sum(0, dtype=dtype) for x in head.terms]
        with head.without_autocast():
            for term, row in zip(head.terms, graph.sums, strict=True):
                logits = rows.take(term.checked_hidden()).to(dtype) @ row
                bias = 0 if term.bias is None else term.bias.sum(dtype=dtype)
                total.append((logits + bias) * term.factor)
        return sum(total[1:], total[0])

    def _takes_ordinary_call(self, head: Head, found: _Found, is_piece: bool) -> bool:
        if self.alone:
            return True
        if is_piece or found.seen:
            return False
        self.ordinary_calls += _is_trained(head)
        return not _is_trained(head) or self.ordinary_calls <= _MOST_ORDINARY_CALLS

    def _pass(self, head: Head, rows: Rows, ids: Tensor, **own: Any) -> Any:
        own.setdefault("ignore_index", IGNORED)
        target = ids.squeeze(1) if ids.ndim == 2 else ids
        scores = head.on_tokens(rows.take).logprobs(target, self.options, **own)
        return scores._replace(logprobs=scores.logprobs.view(ids.shape))

    def _find(self, head: Head, rows: Rows, found: _Found, is_piece: bool, entropy: bool) -> None:
        """Run a pass, unless the rows have their results already."""
        found.draw = found.draw or Draw(head, self.options)
        have = found.has_entropy if entropy else found.known
        if rows.are_in(have):
            return
        may_wait = self.waiting.is_allowed(found.argmax)
        if may_wait and not entropy and (rows.take(found.argmax) >= 0).all():
            found.known |= rows.bits
            return
        if not self.alone and (is_piece or (found.seen and not rows.are_in(found.seen))):
            rows = Rows.first((head.tokens,), head.device)  # the others are likely to follow
            found.copy = found.copy or head.each(_copied)
        target, own = rows.ids.new_zeros(rows.count), {}
        if found.seen and not entropy:
            target = target.masked_fill(rows.take(found.argmax) >= 0, IGNORED)
            own = {"max_counted": "count"} if may_wait else {}
        found.add(rows, self._pass(head, rows, target, entropy=entropy, **own), True)

    def _losses(
        self, head: Head, rows: Rows, found: _Found, ids: Tensor, ignore_index: int
    ) -> Tensor:
        """Return minus the log-probabilities of `ids`, which has the shape (rows,) or (rows, K)."""
        is_many = ids.numel() > _MOST_DOT_PRODUCTS * rows.count
        if head.shards is not None or is_many or not rows.count:
            return 0 - self._pass(head, rows, ids, ignore_index=ignore_index).logprobs
        own = found.copy or head.each(lambda term: term.with_hidden(term.checked_hidden()))
        lse = rows.take(found.lse)
        lse = lse[:, None] if ids.ndim == 2 else lse
        if ignore_index == IGNORED:
            return lse - _logits_at(own, rows, ids)
        counted = ids != ignore_index
        return (lse - _logits_at(own, rows, ids * counted)).where(counted, found.zero)

    def _located(self, formula: Formula) -> tuple[Head, Rows, bool]:
        """Treat many calls of one head as the pieces of a single call."""
        head, rows = formula.head, formula.rows
        term, *others = head.terms
        calls = self._calls.get(place(term.weight), [])
        if len(calls) > _MOST_ORDINARY_CALLS:
            with torch.enable_grad():
                joined, start = torch.cat([call.checked_hidden() for call in calls]), 0
            for call in self._calls.pop(place(term.weight)):
                self._merged[place(call.hidden), call.hidden_guard] = call, joined, start
                start += len(call.hidden)
        if others or not self._merged:
            return head, rows, formula.is_piece
        if (key := (place(term.hidden), term.hidden_guard)) not in self._merged:
            return head, rows, formula.is_piece
        call, joined, start = self._merged[key]
        if term.hidden.requires_grad and term.hidden is not call.hidden:
            return head, rows, formula.is_piece
        term = term.with_hidden(joined if term.hidden.requires_grad else joined.detach())
        return head._replace(terms=(term,)), rows.changed(lambda own: own + start), True

    def _found_for(self, head: Head) -> _Found:
        if self._latest_found[0] is not head:
            if (key := head.values_key()) not in self._found:
                self._found[key] = _Found(head)
            self._latest_found = head, self._found[key]
        return self._latest_found[1]

    def _graph_for(self, head: Head) -> _Graph:
        if self._latest_graph[0] is not head:
            self._latest_graph = head, self._graphs.setdefault(head.graph_key(), _Graph(head))
        return self._latest_graph[1]

    def _shared(self, head: Head, found: _Found) -> SharedBackward:
        graph = self._graph_for(head)
        assert found.draw is not None
        graph.shared = graph.shared or SharedBackward(head, self.options, found.draw)
        return graph.shared


def _copied(term: LinearTerm) -> LinearTerm:
    """Copies spare each piece its checks. The weight's is made only if the logits are larger."""
    hidden, (tokens, width) = term.checked_hidden(), term.hidden.shape
    term = term.with_hidden(hidden.to(term.wide_dtype, copy=True))
    is_worth_it = term.weight_guard is not None and tokens > width
    return term.with_weight(term.checked_weight().clone()) if is_worth_it else term


def _is_trained(head: Head) -> bool:
    return torch.is_grad_enabled() and head.requires_grad


def _logits_at(head: Head, rows: Rows, ids: Tensor) -> Tensor:
    if ids.ndim == 2:
        columns = [_logits_at(head, rows, column) for column in ids.unbind(1)]
        return torch.stack(columns, 1) if len(columns) > 1 else columns[0][:, None]
    if rows.count <= _DOT_ROWS:
        return head.logits_at(rows, ids)
    parts = zip(*(x.flatten().split(_DOT_ROWS) for x in (rows.host, rows.ids, ids)), strict=True)
    return torch.cat([head.logits_at(Rows(host, own, rows.arange), x) for host, own, x in parts])
