"""Logits that were never computed: a tensor that follows what a model does up to its loss."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from flce import _compat
from flce.integrations.lazy_formula import Formula, Product
from flce.integrations.lazy_gradient import (
    End,
    FusionError,
    Link,
    Start,
    Valueless,
    only_aliases,
    refuse,
)

__all__ = ["FusionError", "LazyLogits", "Recording"]


@dataclasses.dataclass
class Recording:
    """What the lazy logits of one call of a model share."""

    options: Mapping[str, Any]  # of `linear_cross_entropy`
    # Inside the head, a product may turn out to be an inner layer, such as LoRA's first matrix.
    inside_head: bool = False
    computed_for: str | None = None  # the last operation that needed such a product's values
    losses: int = 0
    predictions: tuple[Tensor, Tensor] | None = None  # the first loss's argmax and target


class _NeedsValues(Exception):
    """The operation has no place in a formula. The message describes it, or is empty."""


def refuse_operation(operation: str) -> NoReturn:
    refuse(
        f"the model or a hook applies {operation} to the logits, which flce.patch never computes"
    )


class LazyLogits(Valueless):
    formula: Formula
    recording: Recording
    # Views share a count of in-place changes. One that has missed a change is out of date.
    changes: list[int]
    changes_seen: int
    successor: Tensor | None  # what stands for this tensor since such a change

    @classmethod
    def of(cls, product: Product, recording: Recording) -> "LazyLogits":
        formula = Formula((product,))
        make = functools.partial(cls._new, formula, product.hidden.dtype, formula.device, recording)
        operands = zip(product._fields, product[:3], strict=False)
        trained = {name: x for name, x in operands if x is not None and x.requires_grad}
        logits, *tied = Start.apply(make, *trained.values())
        # Aliases, because ZeRO-3 takes a parameter's memory from it when the head returns.
        (aliases,) = formula.detach().products
        logits.formula = Formula((aliases._replace(**dict(zip(trained, tied, strict=True))),))
        return logits

    @classmethod
    def _new(
        cls,
        formula: Formula,
        dtype: torch.dtype,
        device: torch.device,
        recording: Recording,
        view_of: "LazyLogits | None" = None,
    ) -> "LazyLogits":
        logits = cls(formula.shape, dtype, device)
        logits.formula, logits.recording, logits.successor = formula, recording, None
        logits.changes = [0] if view_of is None else view_of.changes
        logits.changes_seen = 0 if view_of is None else view_of.changes_seen
        return logits

    def _alias(self) -> "LazyLogits":
        """Keep the formula's graph: a wrapper's autograd Function returns this as its output."""
        return self._new(self.formula, self.dtype, self.device, self.recording, self)

    def _read(self) -> Formula:
        if self.changes_seen != self.changes[0]:
            refuse("the model changes its logits in place through one view, and reads another")
        if not (self.requires_grad and torch.is_grad_enabled()):
            return self.formula.detach()
        if not self.formula.requires_grad:
            refuse_operation("an autograd Function of its own")
        return self.formula

    def _derive(self, formula: Formula, other: Any = None) -> "LazyLogits":
        dtype = self.dtype if other is None else torch.result_type(self, other)
        make = functools.partial(self._new, formula, dtype, self.device, self.recording)
        return Link.apply(make, self, other)

    def _view(self, formula: Formula, like: Tensor | None = None) -> "LazyLogits":
        like = self if like is None else like
        make = functools.partial(self._new, formula, like.dtype, like.device, self.recording, self)
        return Link.apply(make, self)

    def _become(self, successor: Tensor) -> Tensor:
        self.changes[0] += 1
        self.successor = successor
        return successor

    def compute(self) -> Tensor:
        return End.apply(self._read().compute().to(self.device, self.dtype), self)

    @classmethod
    @_compat.disable_dynamo
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        lazy: list[LazyLogits] = []
        args = _up_to_date(args, lazy)
        kwargs = {name: _up_to_date(value, lazy) for name, value in (kwargs or {}).items()}
        if not lazy:
            return function(*args, **kwargs)
        name = getattr(function, "__name__", str(function))
        try:
            with _compat.without_subclass_functions():
                # Questions about the shape or the graph need no rule.
                return _RULES.get(name, _plainly)(function, *args, **kwargs)
        except _NeedsValues as error:
            operation = str(error) or name.strip("_")
        if not lazy[0].recording.inside_head:
            refuse_operation(operation)
        lazy[0].recording.computed_for = operation
        for logits in lazy:
            if logits.successor is None:
                logits._become(logits.compute())
        return cls.__torch_function__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if only_aliases(operator, args):
            return args[0]._alias()
        refuse_operation(operator.overloadpacket.__name__)


def latest(logits: Any) -> Any:
    while isinstance(logits, LazyLogits) and logits.successor is not None:
        logits = logits.successor
    return logits


def _up_to_date(value: Any, lazy: list[LazyLogits]) -> Any:
    """Return an argument with the latest of each tensor, and add the lazy ones to `lazy`."""
    if type(value) in (tuple, list):
        return type(value)([_up_to_date(each, lazy) for each in value])
    if isinstance(value := latest(value), LazyLogits):
        lazy.append(value)
    return value


def _plainly(function: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except FusionError:
        raise _NeedsValues from None


def _values(*_: Any, **__: Any) -> NoReturn:
    raise _NeedsValues


def _on_first(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Apply a rule only where the logits are the first argument, and no other."""

    def checked(function: Any, logits: Any = None, *args: Any, **kwargs: Any) -> Any:
        others: list[LazyLogits] = []
        _up_to_date((*args, *kwargs.values()), others)
        if others or not isinstance(logits, LazyLogits):
            raise _NeedsValues
        return rule(function, logits, *args, **kwargs)

    return checked


@_on_first
def _cast(function: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> LazyLogits:
    probe = function(torch.empty(0, dtype=logits.dtype, device=logits.device), *args, **kwargs)
    if not probe.is_floating_point() or probe.itemsize < 2:
        raise _NeedsValues(f"a cast to {probe.dtype}")
    return logits._view(logits._read(), probe)


def _reshape(function: Any, logits: Any = None, *args: Any, **kwargs: Any) -> LazyLogits:
    if not isinstance(logits, LazyLogits):
        raise _NeedsValues
    probe = function(torch.empty(logits.shape, dtype=logits.dtype, device="meta"), *args, **kwargs)
    shape = probe.shape
    if shape[-1:] != logits.shape[-1:] or probe.dtype != logits.dtype:
        raise _NeedsValues(f"a reshape of {tuple(logits.shape)} to {tuple(shape)}")
    if shape == logits.shape and not torch.is_grad_enabled():
        return logits._alias()
    return logits._view(logits._read().on_tokens(lambda x: x.reshape(*shape[:-1], x.shape[-1])))


@_on_first
def _index(_: Any, logits: LazyLogits, index: Any) -> LazyLogits:
    parts, classes = list(index) if isinstance(index, tuple) else [index], logits.shape[-1]
    masks = [part for part in parts if isinstance(part, Tensor) and part.dtype == torch.bool]
    indexed = sum(part is not None for part in parts) + sum(mask.ndim - 1 for mask in masks)
    last = slice(None)
    reaches_the_classes = indexed == logits.ndim or any(part is ... for part in parts)
    if parts and parts[-1] is not ... and reaches_the_classes:
        last = parts.pop()
    if not isinstance(last, slice) or last.indices(classes)[::2] != (0, 1):
        raise _NeedsValues(f"the class index {last!r}")
    formula = logits._read().on_tokens(lambda hidden: hidden[(*parts, slice(None))])
    if last.indices(classes)[1] != classes:  # a model may slice off its head's padding
        formula = formula.on_classes(lambda rows: rows[last])
    return logits._view(formula)


def _by_class(logits: LazyLogits, operand: Any, operation: str) -> Tensor:
    """Return an operand that is the same for every token, with the shape (1,) or (V,)."""
    if logits.formula.cap is not None:
        raise _NeedsValues(f"{operation} after tanh")
    if not isinstance(operand, Tensor):
        return torch.full((1,), operand, dtype=torch.float64, device=logits.formula.device)
    fits = operand.shape[-1:] in ((), (1,), logits.shape[-1:]) and operand.ndim <= logits.ndim
    if isinstance(operand, LazyLogits) or not fits or operand.shape[:-1].numel() != 1:
        raise _NeedsValues(f"{operation} with a tensor of shape {tuple(operand.shape)}")
    return operand.reshape(-1).to(logits.formula.device)


def _multiply(left: Any, right: Any) -> LazyLogits:
    logits, factor = (left, right) if isinstance(left, LazyLogits) else (right, left)
    formula, is_number = logits._read(), not isinstance(factor, Tensor)
    if formula.cap is not None and is_number and factor > 0:
        return logits._derive(formula._replace(cap=formula.cap * factor))
    plain = is_number and formula.cap is None
    by_class = factor if plain else _by_class(logits, factor, "a product")
    return logits._derive(formula.each(lambda product: product.times(by_class)), factor)


def _add(left: Any, right: Any) -> LazyLogits:
    logits, term = (left, right) if isinstance(left, LazyLogits) else (right, left)
    (first, *others), cap = logits._read()
    alike = isinstance(term, LazyLogits) and term.shape == logits.shape
    if alike and cap is None and term.formula.cap is None:
        return logits._derive(Formula((first, *others, *term._read().products)), term)
    bias = _by_class(logits, term, "an addition")
    return logits._derive(Formula((first.plus(bias), *others)), term)


def _subtract(left: Any, right: Any) -> LazyLogits:
    return _add(left, _multiply(right, -1) if isinstance(right, LazyLogits) else -right)


def _divide(left: Any, right: Any) -> LazyLogits:
    if isinstance(right, LazyLogits):
        raise _NeedsValues
    return _multiply(left, 1 / right)


def _tanh(logits: LazyLogits) -> LazyLogits:
    if logits.formula.cap is not None:
        raise _NeedsValues("a second tanh")
    return logits._derive(logits._read()._replace(cap=1.0))


def _arithmetic(rule: Callable[..., LazyLogits], operands: int, in_place: bool) -> Any:
    def apply(_: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != operands or (in_place and not isinstance(args[0], LazyLogits)):
            raise _NeedsValues
        result = rule(*args)
        return args[0]._become(_cast(Tensor.to, result, args[0].dtype)) if in_place else result

    return apply


@_on_first
def _cross_entropy(
    _: Any,
    logits: LazyLogits,
    target: Tensor,
    size_average: Any = None,
    reduce: Any = None,
    **own: Any,
) -> Tensor:
    if logits.ndim != 2 or size_average is not None or reduce is not None:
        raise _NeedsValues(f"a cross_entropy not over the last dimension of {tuple(logits.shape)}")
    if target.is_floating_point():
        raise _NeedsValues("a cross_entropy with class probabilities")
    formula, recording = logits._read(), logits.recording
    smoothings = {own["label_smoothing"], recording.options["label_smoothing"]} - {0}
    if len(smoothings) > 1:
        raise FusionError(
            f"the model smooths its labels by {own['label_smoothing']}; "
            "leave out flce.patch's label_smoothing"
        )
    options = {**own, **recording.options, "label_smoothing": sum(smoothings)}
    if own["weight"] is not None:
        options["weight"] = own["weight"].to(formula.device)
    target = target.to(formula.device)
    loss = formula.cross_entropy(target, **options)
    if options["return_stats"]:
        loss, recording.predictions = loss.loss, recording.predictions or (loss.argmax, target)
    recording.losses += 1
    return End.apply(loss.to(logits.device), logits)


_ARITHMETIC: dict[str, tuple[Callable[..., LazyLogits], int]] = {
    "add": (_add, 2),
    "sub": (_subtract, 2),
    "mul": (_multiply, 2),
    "div": (_divide, 2),
    "true_divide": (_divide, 2),
    "tanh": (_tanh, 1),
}
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["to", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"], _cast),
    **dict.fromkeys(["view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze"], _reshape),
    **dict.fromkeys(["contiguous", "clone"], _reshape),
    **dict.fromkeys(["data_ptr", "untyped_storage", "tolist", "numpy", "__array__"], _values),
    **{name: _arithmetic(*rule, in_place=False) for name, rule in _ARITHMETIC.items()},
    **{f"{name}_": _arithmetic(*rule, in_place=True) for name, rule in _ARITHMETIC.items()},
    "__getitem__": _index,
    "cross_entropy": _cross_entropy,
}
