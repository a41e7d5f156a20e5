"""What a model has made of its logits so far, as a formula whose cross-entropy flce can take."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flce.lazy.weight_guard import WeightGuard
from flce.ops.checks import dtype_under_autocast
from flce.ops.linear_cross_entropy import linear_cross_entropy

_ROW_MULTIPLE = 8  # the fused route reads rows of whole 16 bytes


class Product(NamedTuple):
    """`factor * F.linear(hidden, weight, bias)`. The bias may be wider than the other two."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    factor: float = 1.0  # positive
    guard: WeightGuard | None = None  # while the weight's memory is the head's own

    @classmethod
    def of(
        cls, input: Tensor, weight: Tensor, bias: Tensor | None, copy_weight: bool = False
    ) -> "Product":
        """Return `F.linear` of the operands as they are now, whatever happens to them later."""
        hidden = input.to(
            dtype_under_autocast(input), copy=True, memory_format=torch.contiguous_format
        )
        bias = None if bias is None else bias.to(dtype_under_autocast(bias), copy=True)
        cast = weight.to(dtype_under_autocast(weight), copy=copy_weight)
        return cls(hidden, cast, bias, guard=WeightGuard(weight) if cast is weight else None)

    def times(self, factor: float) -> "Product":
        if factor == 0:
            return self.scaled(torch.mul, self.weight.new_zeros(1))
        if factor > 0:
            return self._replace(factor=self.factor * factor)
        bias = None if self.bias is None else -self.bias
        return self._replace(hidden=-self.hidden, bias=bias).times(-factor)

    def scaled(self, operation: Callable[[Tensor, Tensor], Tensor], by: Tensor) -> "Product":
        """Multiply or divide by a tensor of shape (1,) or (V,)."""
        dtype, wide = self.weight.dtype, self.widened(by)
        bias = None if self.bias is None else operation(self.widened(self.bias), wide)
        by = by if by.dtype == dtype else wide  # the same result, with no wide copy of the weight
        if len(by) == 1:
            return self._replace(hidden=operation(self.hidden, by).to(dtype), bias=bias)
        weight = operation(self.checked().weight, by[:, None]).to(dtype)
        return Product(self.hidden, weight, bias, self.factor)

    def plus(self, bias: Tensor) -> "Product":
        bias = self.widened(bias).expand(len(self.weight)) / self.factor
        return self._replace(bias=bias if self.bias is None else self.bias + bias)

    def checked(self) -> "Product":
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
        """Arithmetic in an operand's own dtype would round it, or wrap it around."""
        return operand.to(torch.promote_types(self.weight.dtype, torch.float32))


class Formula(NamedTuple):
    """The sum of the products, or `cap * tanh(that sum)`. An adapter is a second product."""

    products: tuple[Product, ...]
    cap: float | None = None

    @property
    def shape(self) -> torch.Size:
        hidden, weight, *_ = self.products[0]
        return torch.Size((*hidden.shape[:-1], len(weight)))

    @property
    def device(self) -> torch.device:
        return self.products[0].hidden.device

    @property
    def requires_grad(self) -> bool:
        return any(x is not None and x.requires_grad for each in self.products for x in each[:3])

    def each(self, change: Callable[[Product], Product]) -> "Formula":
        return self._replace(products=tuple(map(change, self.products)))

    def on_tokens(self, change: Callable[[Tensor], Tensor]) -> "Formula":
        return self.each(lambda product: product._replace(hidden=change(product.hidden)))

    def on_classes(self, change: Callable[[Tensor], Tensor]) -> "Formula":
        def changed(product: Product) -> Product:
            bias = None if product.bias is None else change(product.bias)
            return product._replace(weight=change(product.weight), bias=bias)

        return self.each(changed)

    def detach(self) -> "Formula":
        return self.on_tokens(Tensor.detach).on_classes(Tensor.detach)

    def compute(self) -> Tensor:
        """Return the logits after all."""
        with torch.autocast(self.device.type, enabled=False):
            first, *others = (product.compute() for product in self.products)
            logits = sum(others, first)
            return logits if self.cap is None else logits.tanh() * self.cap

    def cross_entropy(self, target: Tensor, **options: Any) -> Any:
        hidden, weight, bias, factor, _ = self.each(Product.checked)._as_one_product()
        if bias is not None and self.cap is not None:
            # The model's own tanh lifts a masked class to -cap, where flce's would keep it masked.
            bias = bias.clamp_min(torch.finfo(bias.dtype).min)
        with torch.autocast(self.device.type, enabled=False):  # the head's own region has cast
            return linear_cross_entropy(
                hidden, weight, target, linear_bias=bias, logit_scale=factor * (self.cap or 1.0),
                softcap=self.cap, **options,
            )  # fmt: skip

    def _as_one_product(self) -> Product:
        """Lay the products side by side. Merging their weights would round a small adapter away."""
        main, *others = sorted(self.products, key=lambda product: -product.weight.shape[1])
        if not others:
            return main
        hiddens, weights, dtype = [main.hidden], [main.weight], main.weight.dtype
        for hidden, weight, bias, factor, _ in others:
            hiddens.append((hidden * (factor / main.factor)).to(dtype))
            weights.append(weight.to(dtype))
            main = main if bias is None else main.plus(main.widened(bias) * factor)
        spare = -sum(weight.shape[1] for weight in weights) % _ROW_MULTIPLE
        hidden, weight = (
            torch.cat([*parts, parts[0].new_zeros(*parts[0].shape[:-1], spare)], -1)
            for parts in (hiddens, weights)
        )
        return main._replace(hidden=hidden, weight=weight)
