"""Lazy logits: a tensor without values that records the operations between head and loss."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor

from flce import _compat
from flce.lazy.formula import Formula, LinearTerm
from flce.lazy.gradient import (
    End,
    FusionError,
    Link,
    NeedsValues,
    Start,
    Valueless,
    only_aliases,
    refuse,
)
from flce.lazy.indexing import makes_a_copy, split_index


@dataclasses.dataclass
class CallState:
    """What the lazy logits of one call of a model share."""

    options: Mapping[str, Any]  # of `linear_cross_entropy`
    # The caller's target and divisor, for forwards that do not pass them on to the loss.
    target: Tensor | None = None
    divisor: Tensor | float | None = None
    # Inside the head, an `F.linear` may turn out to be an inner layer, such as LoRA's first matrix.
    inside_head: bool = False
    materialized_for: str | None = None  # the last operation that needed such a layer's values
    losses: int = 0
    predictions: tuple[Tensor, Tensor] | None = None  # the first loss's argmax and target


def refuse_operation(operation: str) -> NoReturn:
    refuse(
        f"the model or a hook applies {operation} to the logits, which flce.patch never computes"
    )


class LazyLogits(Valueless):
    formula: Formula
    state: CallState
    # Views share a counter of in-place changes. A view that has missed a change is stale.
    changes: list[int]
    changes_seen: int
    successor: Tensor | None  # the tensor that replaces this one after an in-place change

    @classmethod
    def of(cls, term: LinearTerm, state: CallState) -> "LazyLogits":
        formula = Formula((term,))
        make = functools.partial(cls._new, formula, term.hidden.dtype, formula.device, state)
        operands = zip(term._fields, term[:3], strict=False)
        differentiable = {name: x for name, x in operands if x is not None and x.requires_grad}
        logits, *tied = Start.apply(make, *differentiable.values())
        # Keep aliases, because ZeRO-3 swaps out a parameter's data when the head returns.
        (aliases,) = formula.detach().terms
        logits.formula = Formula(
            (aliases._replace(**dict(zip(differentiable, tied, strict=True))),)
        )
        return logits

    @classmethod
    def _new(
        cls,
        formula: Formula,
        dtype: torch.dtype,
        device: torch.device,
        state: CallState,
        view_of: "LazyLogits | None" = None,
    ) -> "LazyLogits":
        logits = cls(formula.shape, dtype, device)
        logits.formula, logits.state, logits.successor = formula, state, None
        logits.changes = [0] if view_of is None else view_of.changes
        logits.changes_seen = 0 if view_of is None else view_of.changes_seen
        return logits

    def _alias(self) -> "LazyLogits":
        """Return a view with the formula's graph, for a wrapper's autograd Function to output."""
        return self._new(self.formula, self.dtype, self.device, self.state, self)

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
        make = functools.partial(self._new, formula, dtype, self.device, self.state)
        return Link.apply(make, self, other)

    def _view(
        self, formula: Formula, like: Tensor | None = None, copy: bool = False
    ) -> "LazyLogits":
        like, base = self if like is None else like, None if copy else self
        make = functools.partial(self._new, formula, like.dtype, like.device, self.state, base)
        return Link.apply(make, self)

    def _replace_with(self, successor: Tensor) -> Tensor:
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
                return _RULES.get(name, _default_rule)(function, *args, **kwargs)
        except NeedsValues as error:
            operation = str(error) or name.strip("_")
        if not lazy[0].state.inside_head:
            refuse_operation(operation)
        lazy[0].state.materialized_for = operation
        for logits in lazy:
            if logits.successor is None:
                with torch.enable_grad():  # later operations may need their gradient
                    logits._replace_with(logits.compute())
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
    """Replace each tensor in `value` by its successor, and add the lazy ones to `lazy`."""
    if type(value) in (tuple, list):
        return type(value)([_up_to_date(each, lazy) for each in value])
    if isinstance(value := latest(value), LazyLogits):
        lazy.append(value)
    return value


def _default_rule(function: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except FusionError:
        raise NeedsValues from None


def _needs_values(*_: Any, **__: Any) -> NoReturn:
    raise NeedsValues


def _logits_first(rule: Callable[..., Any]) -> Callable[..., Any]:
    """Apply a rule only where the logits are the first argument, and no other."""

    def checked(function: Any, logits: Any = None, *args: Any, **kwargs: Any) -> Any:
        others: list[LazyLogits] = []
        _up_to_date((*args, *kwargs.values()), others)
        if others or not isinstance(logits, LazyLogits):
            raise NeedsValues
        return rule(function, logits, *args, **kwargs)

    return checked


@_logits_first
def _cast(function: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> LazyLogits:
    empty = torch.empty((0,) * logits.ndim, dtype=logits.dtype, device=logits.device)
    probe = function(empty, *args, **kwargs)
    if not probe.is_floating_point() or probe.itemsize < 2:
        raise NeedsValues(f"a cast to {probe.dtype}")
    return logits if probe is empty else logits._view(logits._read(), probe, copy=True)


def _reshape(function: Any, logits: Any = None, *args: Any, **kwargs: Any) -> LazyLogits:
    if not isinstance(logits, LazyLogits):
        raise NeedsValues
    probe = function(torch.empty(logits.shape, dtype=logits.dtype, device="meta"), *args, **kwargs)
    shape = probe.shape
    if shape[-1:] != logits.shape[-1:] or probe.dtype != logits.dtype:
        raise NeedsValues(f"a reshape of {tuple(logits.shape)} to {tuple(shape)}")
    if shape == logits.shape and not torch.is_grad_enabled():
        return logits._alias()
    return logits._view(logits._read().on_tokens(lambda x: x.reshape(*shape[:-1], x.shape[-1])))


@_logits_first
def _index(_: Any, logits: LazyLogits, index: Any) -> LazyLogits:
    parts, classes = split_index(index, logits.shape, logits.formula.device)
    formula = logits._read().on_tokens(lambda hidden: hidden[(*parts, slice(None))])
    if classes != logits.shape[-1]:  # a model may slice off its head's padding
        formula = formula.on_classes(lambda rows: rows[:classes])
    return logits._view(formula, copy=makes_a_copy(parts))


def _set(function: Any, *args: Any) -> Any:
    """An assignment to `.data` bypasses `__torch_dispatch__`, so the formula would be stale."""
    if function.__self__.__name__ == "data":
        raise NeedsValues("an assignment to .data")
    return _default_rule(function, *args)


def _plain_operand(operand: Any) -> Any:
    """Convert scalars to float, since NumPy's would force their dtype on the formula's factors."""
    if isinstance(operand, numbers.Real):
        return float(operand)
    if not isinstance(operand, Tensor) or operand.is_complex():
        raise NeedsValues
    return operand


def _per_class(logits: LazyLogits, operand: Any, operation: str) -> Tensor:
    """Return an operand that is the same for every token, with the shape (1,) or (V,)."""
    if logits.formula.cap is not None:
        raise NeedsValues(f"{operation} after tanh")
    if not isinstance(operand, Tensor):
        return torch.full((1,), operand, dtype=torch.float64, device=logits.formula.device)
    fits = operand.shape[-1:] in ((), (1,), logits.shape[-1:]) and operand.ndim <= logits.ndim
    if isinstance(operand, LazyLogits) or not fits or operand.shape[:-1].numel() != 1:
        raise NeedsValues(f"{operation} with a tensor of shape {tuple(operand.shape)}")
    return operand.reshape(-1).to(logits.formula.device)


def _scale(logits: LazyLogits, operation: Callable[..., Tensor], operand: Tensor) -> LazyLogits:
    by = _per_class(logits, operand, "a product")
    formula = logits._read().each(lambda term: term.scaled(operation, by))
    return logits._derive(formula, operand)


def _multiply(left: Any, right: Any) -> LazyLogits:
    logits, factor = (left, right) if isinstance(left, LazyLogits) else (right, left)
    if isinstance(factor, Tensor):
        return _scale(logits, torch.mul, factor)
    formula = logits._read()
    if not math.isfinite(factor):
        raise NeedsValues(f"a product with {factor}")
    if formula.cap is None:
        return logits._derive(formula.each(lambda term: term.times(factor)))
    if factor <= 0:
        raise NeedsValues("a product after tanh")
    return logits._derive(formula._replace(cap=formula.cap * factor))


def _divide(left: Any, right: Any) -> LazyLogits:
    if isinstance(right, LazyLogits):
        raise NeedsValues
    if isinstance(right, Tensor):
        return _scale(left, torch.div, right)
    return _multiply(left, 1 / right if right else math.inf)


def _add(left: Any, right: Any, subtract: bool = False) -> LazyLogits:
    logits, term = (left, right) if isinstance(left, LazyLogits) else (right, left)
    (first, *others), cap = logits._read()
    alike = isinstance(term, LazyLogits) and term.shape == logits.shape
    if alike and cap is None and term.formula.cap is None:
        return logits._derive(Formula((first, *others, *term._read().terms)), term)
    bias = first.widened(_per_class(logits, term, "an addition"))
    return logits._derive(Formula((first.plus(-bias if subtract else bias), *others)), term)


def _subtract(left: Any, right: Any) -> LazyLogits:
    if isinstance(right, LazyLogits):
        return _add(left, _multiply(right, -1.0))
    return _add(left, right, subtract=True)


def _tanh(logits: LazyLogits) -> LazyLogits:
    if logits.formula.cap is not None:
        raise NeedsValues("a second tanh")
    return logits._derive(logits._read()._replace(cap=1.0))


def _arithmetic(rule: Callable[..., LazyLogits], operands: int, in_place: bool) -> Any:
    def apply(_: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != operands or (in_place and not isinstance(args[0], LazyLogits)):
            raise NeedsValues
        if in_place and args[0].requires_grad and not torch.is_grad_enabled():
            raise NeedsValues("a change in place under no_grad")  # the gradient would ignore it
        result = rule(*map(_plain_operand, args))
        return (
            args[0]._replace_with(_cast(Tensor.to, result, args[0].dtype)) if in_place else result
        )

    return apply


@_logits_first
def _cross_entropy(
    _: Any,
    logits: LazyLogits,
    target: Tensor,
    size_average: Any = None,
    reduce: Any = None,
    **own: Any,
) -> Tensor:
    if logits.ndim != 2 or size_average is not None or reduce is not None:
        raise NeedsValues(f"a cross_entropy not over the last dimension of {tuple(logits.shape)}")
    if target.is_floating_point():
        raise NeedsValues("a cross_entropy with class probabilities")
    formula, state = logits._read(), logits.state
    smoothings = {own["label_smoothing"], state.options["label_smoothing"]} - {0}
    if len(smoothings) > 1:
        raise FusionError(
            f"the model smooths its labels by {own['label_smoothing']}; "
            "leave out flce.patch's label_smoothing"
        )
    options = {**own, **state.options, "label_smoothing": sum(smoothings)}
    if own["weight"] is not None:
        options["weight"] = own["weight"].to(formula.device)
    if state.target is not None and state.target.numel() == len(target):
        target = state.target.flatten()
    if state.divisor is not None and own["reduction"] == "mean":
        options["divisor"] = divisor = state.divisor
        if isinstance(divisor, Tensor):  # DataParallel gives it a dimension
            options["divisor"] = divisor.reshape(()).to(formula.device)
    target = target.to(formula.device)
    loss = formula.cross_entropy(target, **options)
    if options["return_stats"]:
        state.predictions = state.predictions or (loss.argmax, target.clone())
        loss = loss.loss
    state.losses += 1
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
    "contiguous": _reshape,
    "clone": _cast,
    **dict.fromkeys(["data_ptr", "untyped_storage", "tolist", "numpy", "__array__"], _needs_values),
    **{name: _arithmetic(*rule, in_place=False) for name, rule in _ARITHMETIC.items()},
    **{f"{name}_": _arithmetic(*rule, in_place=True) for name, rule in _ARITHMETIC.items()},
    "__getitem__": _index,
    "__set__": _set,
    "cross_entropy": _cross_entropy,
}
