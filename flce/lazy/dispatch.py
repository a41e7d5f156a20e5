"""Send each operation on lazy logits to its rule, or else to real values."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flce import _compat
from flce.lazy import arithmetic, losses, questions, views
from flce.lazy.errors import NeedsValues
from flce.lazy.fallback import current, run_on_values
from flce.lazy.gradient import only_aliases
from flce.lazy.logits import LazyLogits, lazy_among, with_each_lazy


class _Trying(threading.local):
    is_on = False


_trying = _Trying()
# Their hooks only learn that backward has begun.
_WRAPPERS = ("torch.", "deepspeed.", "lightning.", "lightning_fabric.")
# These read only the layout of the logits, or belong to the very object that the caller holds.
_WITHOUT_VALUES = frozenset({
    "shape", "dtype", "device", "ndim", "size", "dim", "numel", "stride", "is_cuda", "__len__",
    "__hash__", "own grad", "requires_grad_",
})  # fmt: skip


def run_function(function: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", None) or str(function)
    if name == "__get__":
        name = getattr(function.__self__, "__name__", None) or function.__self__.fget.__name__
        name = "own grad" if name == "grad" else name  # not torch.autograd.grad
    with _compat.without_subclass_functions():
        lazy = lazy_among((*args, *kwargs.values()))
        if not lazy or (name in _WITHOUT_VALUES and lazy[0].memory.real is None):
            return function(*args, **kwargs)
        if name in ("own grad", "requires_grad_") and lazy[0].is_leaf:
            return function(*args, **kwargs)
        leaves_inference = torch.is_inference_mode_enabled() and not lazy[0].is_inference()
    if leaves_inference:  # what is kept for later operations must be fit for autograd
        with torch.inference_mode(False), torch.no_grad():
            return run_function(function, args, kwargs)
    stays_lazy = all(current(logits) is logits for logits in lazy)
    if not stays_lazy:
        args, kwargs = with_each_lazy((args, kwargs), current)
        stays_lazy = bool(lazy_among((args, kwargs)))
    result = _by_rule(function, name, args, kwargs) if stays_lazy else function(*args, **kwargs)
    # An autograd Function that works in place must return the very object that it was given.
    is_in_place = name.endswith("_") and not torch.is_grad_enabled()
    return lazy[0] if is_in_place and result is current(lazy[0]) else result


def _by_rule(function: Any, name: str, args: Any, kwargs: Any) -> Any:
    try:
        # Another library's function or operator may have the name of a rule.
        if _compat.is_operator(function) or not _is_pytorchs(function):
            raise NeedsValues
        with _compat.without_subclass_functions():
            return _RULES.get(name, _as_it_is)(function, *args, **kwargs)
    except NeedsValues as error:
        operation = str(error) or name.strip("_")
    return run_on_values(function, name, operation, args, kwargs)


def run_operator(operator: Any, args: Any, kwargs: Any) -> Any:
    """Reached from C++, or where `__torch_function__` is off. Autograd has done its part."""
    with _compat.without_subclass_functions():
        if only_aliases(operator, args):
            return args[0].alias()
    if _trying.is_on:
        raise NeedsValues
    name = operator.overloadpacket.__name__
    with torch.no_grad():
        args, kwargs = with_each_lazy((args, kwargs), current)
        if not lazy_among((args, kwargs)):
            return operator(*args, **kwargs)
        return run_on_values(operator, name, name, args, kwargs)


def _is_pytorchs(function: Any) -> bool:
    package, *modules = (getattr(function, "__module__", None) or "torch").split(".")
    return package == "torch" and "distributed" not in modules


def _as_it_is(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Questions about the layout or the graph need no rule, since they reach no operator."""
    before, _trying.is_on = _trying.is_on, True
    try:
        return function(*args, **kwargs)
    finally:
        _trying.is_on = before


def _set(function: Any, *args: Any) -> Any:
    if function.__self__.__name__ == "data":  # it would bypass `__torch_dispatch__`
        raise NeedsValues("an assignment to .data")
    return _as_it_is(function, *args)


def _watch_gradient(function: Any, logits: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    """Give real logits to whoever may read their gradient, unless a part of it would be missing."""
    hook = next(iter((*args, *kwargs.values())), None)
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    if module.startswith(_WRAPPERS) or logits.is_leaf or logits.memory.was_read:
        return _as_it_is(function, logits, *args, **kwargs)
    raise NeedsValues


def _needs_values(*_: Any, **__: Any) -> Any:
    raise NeedsValues


def _format(_: Any, logits: LazyLogits, spec: str) -> str:
    return format(repr(logits), spec)


def _like(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    def stand_in(logits: LazyLogits) -> Tensor:
        return torch.empty((), dtype=logits.dtype, device=logits.device).expand(logits.shape)

    return function(*with_each_lazy(args, stand_in), **with_each_lazy(kwargs, stand_in))


def _or_like(rule: Callable[..., Any]) -> Callable[..., Any]:
    """For methods such as `type_as`, which may get lazy logits as their second argument."""

    def either(function: Any, tensor: Any = None, *args: Any, **kwargs: Any) -> Any:
        if isinstance(tensor, LazyLogits):
            return rule(function, tensor, *_like(lambda *given: given, *args), **kwargs)
        if tensor is None:
            raise NeedsValues
        return _like(function, tensor, *args, **kwargs)

    return either


_RULES: dict[str, Callable[..., Any]] = (
    views.RULES | arithmetic.RULES | questions.RULES | losses.RULES
)
_RULES |= {
    **{
        name: _or_like(_RULES.get(name, _as_it_is))
        for name in ("to", "type_as", "view_as", "reshape_as", "expand_as")
    },
    **{f"new_{kind}": _like for kind in ("zeros", "ones", "empty", "full")},
    **{f"{kind}_like": _like for kind in ("zeros", "ones", "empty", "full")},
    **dict.fromkeys([
        "data_ptr", "untyped_storage", "storage", "tolist", "numpy", "__array__", "__dlpack__",
        "__cuda_array_interface__", "__reduce_ex__", "__deepcopy__",
    ], _needs_values),
    **dict.fromkeys(["register_hook", "retain_grad"], _watch_gradient),
    # Not by trial, since a backward must never start twice.
    **dict.fromkeys(["backward", "grad"], lambda function, *args, **own: function(*args, **own)),
    "new_tensor": _like,
    "__format__": _format,
    "__set__": _set,
}  # fmt: skip
