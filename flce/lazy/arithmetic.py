"""Rules for the operations that turn lazy logits into other lazy values."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flce.lazy import indexing
from flce.lazy.errors import NeedsValues
from flce.lazy.formula import Form, Formula
from flce.lazy.head import Head, LinearTerm
from flce.lazy.logits import LazyLogits
from flce.lazy.rules import Rule, check_along_classes, logits_first

_PRODUCTS = {
    frozenset({Form.PROBS, Form.LOG_PROBS}): Form.PROBS_TIMES_LOG_PROBS,
    frozenset({Form.PROBS, Form.LOGITS}): Form.PROBS_TIMES_LOGITS,
}


def _derive(logits: LazyLogits, formula: Formula, head: Head, other: Any = None) -> LazyLogits:
    dtype = logits.dtype if other is None else torch.result_type(logits, other)
    return logits.derive(formula._replace(head=head), dtype, other)


def _linear(logits: LazyLogits, operation: str) -> Formula:
    """Return the formula of logits that are still a sum of linear terms."""
    formula = logits.read()
    if formula.form is not Form.LOGITS:
        raise NeedsValues(f"{operation} after {formula.form.value}")
    if formula.head.cap is not None:
        raise NeedsValues(f"{operation} after tanh")
    return formula


def _plain_operand(operand: Any) -> Any:
    """Convert scalars to float, since NumPy's would force their dtype on the formula's factors."""
    if isinstance(operand, numbers.Real):
        return float(operand)
    if not isinstance(operand, Tensor) or operand.is_complex():
        raise NeedsValues
    return operand


def _per_class(logits: LazyLogits, operand: Any, operation: str) -> Tensor:
    """Return an operand that is the same for every token, with the shape (1,) or (V,)."""
    head, axis = logits.formula.head, logits.formula.axis
    if not isinstance(operand, Tensor):
        return torch.full((1,), operand, dtype=torch.float64, device=head.device)
    shape = (1,) * (logits.ndim - operand.ndim) + tuple(operand.shape)
    fits = len(shape) == logits.ndim and operand.numel() == shape[axis] in (1, head.classes)
    if not fits or type(operand) not in (Tensor, torch.nn.Parameter):
        raise NeedsValues(f"{operation} with a tensor of shape {tuple(operand.shape)}")
    return head.own_classes(operand.reshape(-1).to(head.device))


def _scale(logits: LazyLogits, operation: Callable[..., Tensor], operand: Tensor) -> LazyLogits:
    by, formula = _per_class(logits, operand, "a product"), _linear(logits, "a product").compact()
    return _derive(logits, formula, formula.head.each(lambda x: x.scaled(operation, by)), operand)


def _multiply(left: Any, right: Any) -> LazyLogits:
    logits, factor = (left, right) if isinstance(left, LazyLogits) else (right, left)
    if isinstance(factor, LazyLogits):
        return _weighted(logits, factor)
    if isinstance(factor, Tensor):
        return _scale(logits, torch.mul, factor)
    formula = logits.read()
    if not math.isfinite(factor):
        raise NeedsValues(f"a product with {factor}")
    if formula.form is not Form.LOGITS:
        return logits.derive(formula._replace(gain=formula.gain * factor), logits.dtype)
    if formula.head.cap is not None and factor > 0:
        return _derive(logits, formula, formula.head._replace(cap=formula.head.cap * factor))
    if factor <= 0:  # this changes the hidden states
        formula = _linear(logits, "a product").compact()
    return _derive(logits, formula, formula.head.each(lambda term: term.times(factor)))


def _weighted(left: LazyLogits, right: LazyLogits) -> LazyLogits:
    """Multiply probabilities by their own logarithms or logits, on the way to an entropy."""
    one, other = left.read(), right.read()
    form = _PRODUCTS.get(frozenset({one.form, other.form}))
    is_same = one.head.graph_key() == other.head.graph_key() and one.axis == other.axis
    if form is None or not (is_same and torch.equal(one.rows.host, other.rows.host)):
        raise NeedsValues("a product of two lazy tensors")
    return _derive(left, one._replace(form=form, gain=one.gain * other.gain), one.head, right)


def _divide(left: Any, right: Any) -> LazyLogits:
    if isinstance(right, LazyLogits):
        raise NeedsValues
    if isinstance(right, Tensor):
        return _scale(left, torch.div, right)
    return _multiply(left, 1 / right if right else math.inf)


def _add(left: Any, right: Any, subtract: bool = False) -> LazyLogits:
    logits, term = (left, right) if isinstance(left, LazyLogits) else (right, left)
    formula = _linear(logits, "an addition")
    if isinstance(term, LazyLogits) and term.shape == logits.shape:
        formula, other = formula.compact(), _linear(term, "an addition").compact()
        is_alike = (formula.axis, formula.head.shards) == (other.axis, other.head.shards)
        if not is_alike or term.state.policy.options != logits.state.policy.options:
            raise NeedsValues("an addition of different heads")
        terms = (*formula.head.terms, *other.head.terms)
    else:
        first, *others = formula.head.terms
        bias = first.widened(_per_class(logits, term, "an addition"))
        terms = (first.plus(-bias if subtract else bias), *others)
    return _derive(logits, formula, formula.head._replace(terms=terms), term)


def _subtract(left: Any, right: Any) -> LazyLogits:
    if isinstance(right, LazyLogits):
        return _add(left, _multiply(right, -1.0))
    return _add(left, right, subtract=True)


def _tanh(logits: LazyLogits) -> LazyLogits:
    formula = _linear(logits, "tanh")
    return _derive(logits, formula, formula.head._replace(cap=1.0))


def _converting(old: Form, new: Form) -> Callable[[LazyLogits], LazyLogits]:
    def convert(logits: LazyLogits) -> LazyLogits:
        if (logits.formula.form, logits.formula.gain) != (old, 1):
            raise NeedsValues
        return logits.derive(logits.read()._replace(form=new), logits.dtype)

    return convert


def _elementwise(rule: Callable[..., LazyLogits], operands: int, in_place: bool) -> Rule:
    def apply(_: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs or len(args) != operands or (in_place and not isinstance(args[0], LazyLogits)):
            raise NeedsValues
        result = rule(*map(_plain_operand, args))
        return args[0].overwrite(result) if in_place else result

    return apply


@logits_first
def _softmax(
    function: Any, logits: LazyLogits, dim: Any = None, dtype: Any = None, _stacklevel: int = 0
) -> LazyLogits:
    check_along_classes(logits, dim)
    formula = logits.read()
    if formula.form not in (Form.LOGITS, Form.LOG_PROBS) or formula.gain != 1:
        raise NeedsValues
    form = Form.LOG_PROBS if "log" in function.__name__ else Form.PROBS
    empty = torch.empty((0, 1), dtype=logits.dtype, device=logits.device)
    dtype = function(empty, 1, dtype=dtype).dtype  # autocast may widen it
    return logits.derive(formula._replace(form=form), dtype)


def _filled(logits: LazyLogits, classes: Tensor, value: Any) -> LazyLogits:
    """Give a constant to the classes in a mask."""
    if isinstance(value, Tensor) and (value.numel() > 1 or value.requires_grad):
        raise NeedsValues("an assignment of a tensor")
    formula = _linear(logits, "an assignment")
    first, *others = formula.head.each(lambda term: term.without(classes)).terms
    constant = torch.empty(len(first.weight), dtype=logits.dtype, device=formula.head.device)
    constant[:] = value
    terms: tuple[LinearTerm, ...] = (first.plus(constant.where(classes, 0)), *others)
    return _derive(logits, formula, formula.head._replace(terms=terms))


@logits_first
def _assign(_: Any, logits: LazyLogits, index: Any, value: Any) -> None:
    head = logits.formula.head
    part = indexing.assigned_classes(index, logits.shape, logits.formula.axis)
    classes = torch.zeros(head.classes, dtype=torch.bool, device=head.device)
    classes[indexing.moved(part, head.device)] = True
    logits.overwrite(_filled(logits, head.own_classes(classes), value))


@logits_first
def _masked_fill(function: Any, logits: LazyLogits, mask: Tensor, value: Any) -> LazyLogits:
    if mask.dtype != torch.bool:
        raise NeedsValues
    result = _filled(logits, _per_class(logits, mask, "masked_fill"), value)
    return logits.overwrite(result) if function.__name__.endswith("_") else result


_ELEMENTWISE: dict[str, tuple[Callable[..., LazyLogits], int]] = {
    "add": (_add, 2),
    "sub": (_subtract, 2),
    "mul": (_multiply, 2),
    "div": (_divide, 2),
    "true_divide": (_divide, 2),
    "neg": (lambda logits: _multiply(logits, -1.0), 1),
    "tanh": (_tanh, 1),
    "exp": (_converting(Form.LOG_PROBS, Form.PROBS), 1),
    "log": (_converting(Form.PROBS, Form.LOG_PROBS), 1),
}
RULES: dict[str, Rule] = {
    **{name: _elementwise(*rule, in_place=False) for name, rule in _ELEMENTWISE.items()},
    **{f"{name}_": _elementwise(*rule, in_place=True) for name, rule in _ELEMENTWISE.items()},
    "__rsub__": _elementwise(lambda logits, other: _subtract(other, logits), 2, in_place=False),
    **dict.fromkeys(["softmax", "log_softmax"], _softmax),
    **dict.fromkeys(["masked_fill", "masked_fill_"], _masked_fill),
    "__setitem__": _assign,
}
