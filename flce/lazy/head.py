"""The logits of all of a head's tokens, as operands that the fused functions accept."""

import contextlib
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flce.lazy.calls import FOR_A_FORWARD, FOR_EVERY_CALL, call
from flce.lazy.errors import NeedsValues
from flce.lazy.guard import Guard
from flce.lazy.rows import Rows
from flce.ops.linear_cross_entropy import linear_cross_entropy
from flce.ops.linear_logprobs import linear_logprobs
from flce.ops.linear_objective import linear_objective
from flce.ops.linear_topk import top_scores
from flce.ops.shard_layout import dtensor_sizes

_ROW_MULTIPLE = 8  # the fused backend's TMA loads need rows of a multiple of 16 bytes
_FOR_A_CROSS_ENTROPY = (*FOR_EVERY_CALL, "accum_dtype", "recompute")


class Shards(NamedTuple):
    """The layout of a head whose classes are spread over the ranks of a 1-D device mesh."""

    mesh: Any
    classes: int

    @property
    def sizes(self) -> list[int]:
        return dtensor_sizes(self.classes, self.mesh.size())

    def own_part(self, vector: Tensor) -> Tensor:
        return vector.split(self.sizes)[self.mesh.get_local_rank()]

    def linear(self, hidden: Tensor, weight: Tensor) -> Tensor:
        """Return the logits of all classes, from this rank's rows of the weight."""
        tensors = import_module("torch.distributed.tensor")
        whole = tensors.DTensor.from_local(hidden, self.mesh, [tensors.Replicate()])
        logits: Any = F.linear(whole, self.spread(weight))
        return logits.full_tensor()

    def spread(self, rows: Tensor) -> Any:
        tensors = import_module("torch.distributed.tensor")
        like = torch.empty(self.classes, *rows.shape[1:], device="meta")
        return tensors.DTensor.from_local(
            rows, self.mesh, [tensors.Shard(0)], shape=like.shape, stride=like.stride()
        )


class LinearTerm(NamedTuple):
    """`factor * F.linear(hidden, weight, bias)`, with flat tokens. The bias may be wider."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    factor: float = 1.0  # positive
    # An operand has a guard unless it is a copy. Read its values through the next two methods.
    hidden_guard: Guard | None = None
    weight_guard: Guard | None = None

    def checked_hidden(self) -> Tensor:
        if self.hidden_guard is not None:
            self.hidden_guard.check()
        return self.hidden

    def checked_weight(self) -> Tensor:
        if self.weight_guard is not None:
            self.weight_guard.check()
        return self.weight

    def with_hidden(self, copy: Tensor) -> "LinearTerm":
        return self._replace(hidden=copy, hidden_guard=None)

    def with_weight(self, copy: Tensor) -> "LinearTerm":
        return self._replace(weight=copy, weight_guard=None)

    def times(self, factor: float) -> "LinearTerm":
        if factor == 0:
            return self.scaled(torch.mul, self.weight.new_zeros(1))
        if factor > 0:
            return self._replace(factor=self.factor * factor)
        bias = None if self.bias is None else -self.bias
        return self.with_hidden(-self.checked_hidden())._replace(bias=bias).times(-factor)

    def scaled(self, operation: Callable[[Tensor, Tensor], Tensor], by: Tensor) -> "LinearTerm":
        """Multiply or divide by a tensor of shape (1,) or (V,)."""
        dtype, wide = self.weight.dtype, self.widened(by)
        bias = None if self.bias is None else operation(self.widened(self.bias), wide)
        term = self._replace(bias=bias)
        by = by if by.dtype == dtype else wide  # avoids a float32 copy of the weight
        if len(by) == 1:
            return term.with_hidden(operation(self.checked_hidden(), by).to(dtype))
        return term.with_weight(operation(self.checked_weight(), by[:, None]).to(dtype))

    def plus(self, bias: Tensor) -> "LinearTerm":
        bias = self.widened(bias).expand(len(self.weight)) / self.factor
        return self._replace(bias=bias if self.bias is None else self.bias + bias)

    def without(self, classes: Tensor) -> "LinearTerm":
        """Return the term with zeros for the classes in a mask, which then get no gradient."""
        bias = None if self.bias is None else self.bias.masked_fill(classes, 0)
        weight = self.checked_weight().masked_fill(classes[:, None], 0)
        return self.with_weight(weight)._replace(bias=bias)

    def compute(self, shards: Shards | None) -> Tensor:
        hidden, weight, bias = self.checked_hidden(), self.checked_weight(), self.bias
        if shards is not None:
            logits = shards.linear(hidden, weight)
            logits = logits if bias is None else logits + shards.spread(bias).full_tensor()
        elif bias is None or bias.dtype == weight.dtype:
            logits = F.linear(hidden, weight, bias)
        else:
            logits = F.linear(hidden, weight) + bias
        return logits if self.factor == 1 else logits * self.factor

    def logits_at(self, tokens: Rows, ids: Tensor) -> Tensor:
        """Return the logit of one class for each token, from a dot product."""
        if self.weight_guard is None:
            rows = self.weight.index_select(0, ids)
        else:
            rows = self.weight_guard.checked_rows(self.weight, ids)
        logits = (self.widened(tokens.take(self.hidden)) * rows).sum(1)
        logits = logits if self.bias is None else logits + self.bias.index_select(0, ids)
        return logits if self.factor == 1 else logits * self.factor

    @property
    def wide_dtype(self) -> torch.dtype:
        """At least float32, since a narrower dtype could round or overflow."""
        return torch.float64 if self.weight.dtype == torch.float64 else torch.float32

    def widened(self, operand: Tensor) -> Tensor:
        return operand if operand.dtype == self.wide_dtype else operand.to(self.wide_dtype)


class Head(NamedTuple):
    """The sum of the terms, or `cap * tanh(that sum)`. A LoRA adapter is a second term."""

    terms: tuple[LinearTerm, ...]
    cap: float | None = None
    shards: Shards | None = None  # if set, the weights and biases are this rank's rows

    @property
    def tokens(self) -> int:
        return len(self.terms[0].hidden)

    @property
    def classes(self) -> int:
        return len(self.terms[0].weight) if self.shards is None else self.shards.classes

    @property
    def device(self) -> torch.device:
        return self.terms[0].hidden.device

    @property
    def requires_grad(self) -> bool:
        return any(x.requires_grad for x in self.tensors())

    def tensors(self) -> list[Tensor]:
        operands = [(term.hidden, term.weight, term.bias) for term in self.terms]
        return [x for three in operands for x in three if x is not None]

    def values_key(self) -> Any:
        """Return a key that heads with the same values share. Keep the head with it."""
        return self._key(place, with_hidden=True)

    def graph_key(self, with_hidden: bool = True) -> Any:
        """Return a key that heads share if their gradients go to the same tensors too."""
        return self._key(lambda x: id(x) if x.requires_grad else place(x), with_hidden)

    def _key(self, name: Callable[[Tensor], Any], with_hidden: bool) -> Any:
        # The guards tell apart two calls between which an operand was changed in place.
        key: list[Any] = [self.cap]
        for hidden, weight, bias, factor, hidden_guard, weight_guard in self.terms:
            key += [factor, name(weight), weight_guard, None if bias is None else name(bias)]
            key += [name(hidden), hidden_guard] if with_hidden else []
        return tuple(key)

    def each(self, change: Callable[[LinearTerm], LinearTerm]) -> "Head":
        return self._replace(terms=tuple(map(change, self.terms)))

    def aliased(self, alias: Callable[[Tensor], Tensor]) -> "Head":
        """Replace each tensor, in the order of `tensors`, by one over the same memory."""

        def change(term: LinearTerm) -> LinearTerm:
            hidden, weight = alias(term.hidden), alias(term.weight)
            bias = None if term.bias is None else alias(term.bias)
            return term._replace(hidden=hidden, weight=weight, bias=bias)

        return self.each(change)

    def as_leaves(self) -> "Head":
        return self.aliased(lambda x: x.detach().requires_grad_(x.requires_grad))

    def on_tokens(self, take: Callable[[Tensor], Tensor]) -> "Head":
        """Select tokens. A guard goes on watching the whole, since `take` may return a view."""
        for term in self.terms:
            if term.hidden_guard is not None:
                term.hidden_guard.check_version()  # before a freed storage is read
        return self.each(lambda term: term._replace(hidden=take(term.hidden)))

    def on_classes(self, classes: slice) -> "Head":
        if self.shards is not None:
            raise NeedsValues("a slice of a sharded head's classes")

        def change(term: LinearTerm) -> LinearTerm:
            bias = None if term.bias is None else term.bias[classes]
            return term._replace(weight=term.weight[classes], bias=bias)

        return self.each(change)

    def own_classes(self, vector: Tensor) -> Tensor:
        """Return this rank's part of a tensor of shape (1,) or (V,)."""
        if self.shards is not None and vector.requires_grad and torch.is_grad_enabled():
            raise NeedsValues("arithmetic of a sharded head with a trained tensor")
        return vector if self.shards is None or len(vector) == 1 else self.shards.own_part(vector)

    def compute(self) -> Tensor:
        """Materialize the logits."""
        with self.without_autocast():
            first, *others = (term.compute(self.shards) for term in self.terms)
            return self._capped(sum(others, first))

    def logits_at(self, tokens: Rows, ids: Tensor) -> Tensor:
        """The caller checks the hidden states."""
        first, *others = [term.logits_at(tokens, ids) for term in self.terms]
        return self._capped(sum(others, first))

    def cross_entropy(self, target: Tensor, options: Mapping[str, Any], **own: Any) -> Any:
        given = _among(options, _FOR_A_CROSS_ENTROPY)
        return self._call(linear_cross_entropy, target, **given | own)

    def logprobs(self, target: Tensor, options: Mapping[str, Any], **own: Any) -> Any:
        return self._call(linear_logprobs, target, **_among(options, FOR_EVERY_CALL) | own)

    def objective(self, *args: Any, options: Mapping[str, Any], **own: Any) -> Any:
        return self._call(linear_objective, *args, **_among(options, FOR_EVERY_CALL) | own)

    def top_scores(self, k: int, options: Mapping[str, Any]) -> Any:
        """The results are detached, since `linear_topk` has no options for its gradients."""
        with torch.no_grad():
            return self._call(top_scores, k, **_among(options, FOR_A_FORWARD))

    def without_autocast(self) -> Any:
        """The operands are already cast."""
        if not torch.amp.is_autocast_available(self.device.type):
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, enabled=False)

    def _capped(self, logits: Tensor) -> Tensor:
        return logits if self.cap is None else logits.tanh() * self.cap

    def _call(self, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        for term in self.terms:
            term.checked_hidden(), term.checked_weight()
        if self.shards is not None:
            group, sizes = self.shards.mesh.get_group(), self.shards.sizes
            options |= {"group": group, "shard_sizes": sizes, "whole_gradient": True}
        with self.without_autocast():
            hidden, weight, bias, factor, *_ = self._concatenated()
            if bias is not None and self.cap is not None:
                # The model's tanh maps a bias of -inf to -cap, but flce's softcap keeps it -inf.
                bias = bias.clamp_min(torch.finfo(bias.dtype).min)
            return call(
                function, hidden, weight, *args, linear_bias=bias,
                logit_scale=factor * (self.cap or 1.0), softcap=self.cap, **options,
            )  # fmt: skip

    def _concatenated(self) -> LinearTerm:
        """Concatenate the terms along H. Adding their weights would round a small adapter away."""
        main, *others = sorted(self.terms, key=lambda term: -term.weight.shape[1])
        if not others:
            return main
        hiddens, weights, dtype = [main.hidden], [main.weight], main.weight.dtype
        for hidden, weight, bias, factor, *_ in others:
            hiddens.append((hidden * (factor / main.factor)).to(dtype))
            weights.append(weight.to(dtype))
            main = main if bias is None else main.plus(main.widened(bias) * factor)
        padding = -sum(weight.shape[1] for weight in weights) % _ROW_MULTIPLE
        hidden, weight = (
            torch.cat([*parts, parts[0].new_zeros(len(parts[0]), padding)], 1)
            for parts in (hiddens, weights)
        )
        return main._replace(hidden=hidden, weight=weight)


def _among(options: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}


def place(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that aliases share. Whoever keeps it must keep the tensor too."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
