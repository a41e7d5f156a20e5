"""What the rules for operations on lazy logits have in common.

A rule takes PyTorch's function and its arguments. It returns the result, or raises `NeedsValues`.
"""

import functools
import inspect
import numbers
from collections.abc import Callable
from typing import Any

from flce.lazy.errors import NeedsValues
from flce.lazy.logits import LazyLogits, lazy_among

Rule = Callable[..., Any]
_NUMPYS_NAMES = {"axis": "dim", "keepdims": "keepdim"}  # PyTorch accepts them too


def logits_first(rule: Rule) -> Rule:
    """Apply a rule only where the logits are the first argument, and it knows all the others."""
    signature = inspect.signature(rule)

    @functools.cache
    def takes(count: int, *names: str) -> bool:
        try:
            signature.bind(None, *range(count), **dict.fromkeys(names))
        except TypeError:
            return False
        return "out" not in names

    @functools.wraps(rule)
    def checked(function: Any, *args: Any, **kwargs: Any) -> Any:
        if not args and "input" in kwargs:
            args = (kwargs.pop("input"),)
        if not (args and isinstance(args[0], LazyLogits)):
            raise NeedsValues
        if lazy_among((*args[1:], *kwargs.values())):
            raise NeedsValues
        if not kwargs.keys().isdisjoint(_NUMPYS_NAMES):
            kwargs = {_NUMPYS_NAMES.get(name, name): value for name, value in kwargs.items()}
        if not takes(len(args), *kwargs):
            raise NeedsValues
        return rule(function, *args, **kwargs)

    return checked


def dimension(logits: LazyLogits, dim: Any) -> int:
    """Return a dimension counted from the front. Real logits raise the error for a bad one."""
    if not (isinstance(dim, numbers.Integral) and -logits.ndim <= int(dim) < logits.ndim):
        raise NeedsValues
    return int(dim) % logits.ndim


def check_along_classes(logits: LazyLogits, dim: Any) -> None:
    if dimension(logits, dim) != logits.formula.axis:
        raise NeedsValues
