"""The logits as a formula of the head's operands, in a shape that the fused loss accepts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flce.lazy.weight_guard import WeightGuard
from flce.ops.checks import dtype_under_autocast
from flce.ops.linear_cross_entropy import linear_cross_entropy

_ROW_MULTIPLE = 8  # the fused backend's TMA loads need rows of a multiple of 16 bytes


class LinearTerm(NamedTuple):
    """`factor * F.linear(hidden, weight, bias)`. The bias may have a wider dtype."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    factor: float = 1.0  # positive
    guard: WeightGuard | None = None  # set if `weight` is not a copy of the head's weight

    @classmethod
    def of(
        cls, input: Tensor, weight: Tensor, bias: Tensor | None, copy_weight: bool = False
    ) -> "LinearTerm":
        """Return `F.linear` of the operands as they are now, whatever happens to them later."""
        hidden = input.to(
            dtype_under_autocast(input), copy=True, memory_format=torch.contiguous_format
        )
        bias = None if bias is None else bias.to(dtype_under_autocast(bias), copy=True)
        cast = weight.to(dtype_under_autocast(weight), copy=copy_weight)
        return cls(hidden, cast, bias, guard=WeightGuard(weight) if cast is weight else None)

    def times(self, factor: float) -> "LinearTerm":
        if factor == 0:
            return self.scaled(torch.mul, self.weight.new_zeros(1))
        if factor > 0:
            return self._replace(factor=self.factor * factor)
        bias = None if self.bias is None else -self.bias
        return self._replace(hidden=-self.hidden, bias=bias).times(-factor)

    def scaled(self, operation: Callable[[Tensor, Tensor], Tensor], by: Tensor) -> "LinearTerm":
        """Multiply or divide by a tensor of shape (1,) or (V,)."""
        dtype, wide = self.weight.dtype, self.widened(by)
        bias = None if self.bias is None else operation(self.widened(self.bias), wide)
        by = by if by.dtype == dtype else wide  # avoids a float32 copy of the weight
        if len(by) == 1:
            return self._replace(hidden=operation(self.hidden, by).to(dtype), bias=bias)
        weight = operation(self.checked().weight, by[:, None]).to(dtype)
        return LinearTerm(self.hidden, weight, bias, self.factor)

    def plus(self, bias: Tensor) -> "LinearTerm":
        bias = self.widened(bias).expand(len(self.weight)) / self.factor
        return self._replace(bias=bias if self.bias is None else self.bias + bias)

    def checked(self) -> "LinearTerm":
        """Call this before reading the weight's values."""
        if self.guard is not None:
            self.guard.check()
        return self

    def compute(self) -> Tensor:
        hidden, weight, bias, factor, _ = self.checked()
        if bias is None or bias.dtype == weight.dtype:
            logits = F.linear(hidden, weight, bias)
        else:
            logits = F.linear(hidden, weight) + bias
        return logits if factor == 1 else logits * factor

    def widened(self, operand: Tensor) -> Tensor:
        """Cast to at least float32, since a narrower dtype could round or overflow."""
        return operand.to(torch.promote_types(self.weight.dtype, torch.float32))


class Formula(NamedTuple):
    """The sum of the terms, or `cap * tanh(that sum)`. A LoRA adapter is a second term."""

    terms: tuple[LinearTerm, ...]
    cap: float | None = None

    @property
    def shape(self) -> torch.Size:
        hidden, weight, *_ = self.terms[0]
        return torch.Size((*hidden.shape[:-1], len(weight)))

    @property
    def device(self) -> torch.device:
        return self.terms[0].hidden.device

    @property
    def requires_grad(self) -> bool:
        return any(x is not None and x.requires_grad for each in self.terms for x in each[:3])

    def each(self, change: Callable[[LinearTerm], LinearTerm]) -> "Formula":
        return self._replace(terms=tuple(map(change, self.terms)))

    def on_tokens(self, change: Callable[[Tensor], Tensor]) -> "Formula":
        return self.each(lambda term: term._replace(hidden=change(term.hidden)))

    def on_classes(self, change: Callable[[Tensor], Tensor]) -> "Formula":
        def changed(term: LinearTerm) -> LinearTerm:
            bias = None if term.bias is None else change(term.bias)
            return term._replace(weight=change(term.weight), bias=bias)

        return self.each(changed)

    def detach(self) -> "Formula":
        return self.on_tokens(Tensor.detach).on_classes(Tensor.detach)

    def compute(self) -> Tensor:
        """Materialize the logits."""
        with torch.autocast(self.device.type, enabled=False):
            first, *others = (term.compute() for term in self.terms)
            logits = sum(others, first)
            return logits if self.cap is None else logits.tanh() * self.cap

    def cross_entropy(self, target: Tensor, **options: Any) -> Any:
        hidden, weight, bias, factor, _ = self.each(LinearTerm.checked)._concatenated()
        if bias is not None and self.cap is not None:
            # The model's tanh maps a bias of -inf to -cap, but flce's softcap would keep it -inf.
            bias = bias.clamp_min(torch.finfo(bias.dtype).min)
        with torch.autocast(self.device.type, enabled=False):  # the operands are already cast
            return linear_cross_entropy(
                hidden, weight, target, linear_bias=bias, logit_scale=factor * (self.cap or 1.0),
                softcap=self.cap, **options,
            )  # fmt: skip

    def _concatenated(self) -> LinearTerm:
        """Concatenate the terms along H. Adding their weights would round a small adapter away."""
        main, *others = sorted(self.terms, key=lambda term: -term.weight.shape[1])
        if not others:
            return main
        hiddens, weights, dtype = [main.hidden], [main.weight], main.weight.dtype
        for hidden, weight, bias, factor, _ in others:
            hiddens.append((hidden * (factor / main.factor)).to(dtype))
            weights.append(weight.to(dtype))
            main = main if bias is None else main.plus(main.widened(bias) * factor)
        padding = -sum(weight.shape[1] for weight in weights) % _ROW_MULTIPLE
        hidden, weight = (
            torch.cat([*parts, parts[0].new_zeros(*parts[0].shape[:-1], padding)], -1)
            for parts in (hiddens, weights)
        )
        return main._replace(hidden=hidden, weight=weight)
