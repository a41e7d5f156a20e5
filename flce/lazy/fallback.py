"""Compute real logits for an operation that needs their values.

An operation that only reads gets the values of its own operand, which stays lazy for later ones.
One that writes, or returns a view or a pointer, must share memory with every other view. So the
tensor that they all come from is computed, and it replaces them from then on.
"""

from typing import Any

import torch
from torch import Tensor

from flce import _compat
from flce.lazy.errors import FusionError
from flce.lazy.gradient import ThroughOwnNode
from flce.lazy.logits import LazyLogits, Memory, dense_like, lazy_among, with_each_lazy

_SHARING = frozenset({
    "__setitem__", "__set__", "__array__", "__cuda_array_interface__", "__dlpack__", "data_ptr",
    "numpy", "storage", "untyped_storage", "register_hook", "retain_grad",
    "__iadd__", "__isub__", "__imul__", "__idiv__",
    "__itruediv__", "__ipow__", "__imod__", "__ifloordiv__",
})  # fmt: skip
_OUTDATED = (
    "lazy logits were changed in place through real values or another view, and then given to an "
    "autograd Function; make that change out of place"
)


def current(logits: Any) -> Any:
    """Return the real tensor that has replaced a lazy one, or else the argument."""
    if not isinstance(logits, LazyLogits):
        return logits
    with _compat.without_subclass_functions():
        if logits.memory.real is None and logits.changes_seen != logits.memory.changes:
            _replace(logits, "a change in place through another view")
        if logits.has_foreign_node:
            _leave_memory(logits)
        memory = logits.memory
        if memory.real is None:
            return logits
        # A Function has already chosen the lazy tensor's node, which knows nothing of the change.
        is_changed = memory.real.grad_fn is not memory.node or logits.changes_seen != memory.changes
        if is_changed and logits.requires_grad and _compat.in_function_forward():
            raise FusionError(_OUTDATED)
        return _real_view(logits)


def as_real(logits: LazyLogits) -> Tensor:
    """Return real logits that the caller has asked for, so without a warning."""
    with _compat.without_subclass_functions():
        if logits.memory.real is None and logits.changes_seen == logits.memory.changes:
            values = values_of(logits)
            return ThroughOwnNode.apply(logits, values) if logits.has_foreign_node else values
        if logits.memory.real is None:
            _replace(logits, None)
    return current(logits)


def _leave_memory(logits: LazyLogits) -> None:
    """Its values must get their gradient through its own node, not as a view of its parent's."""
    memory = logits.memory
    if logits.parent is None and (memory.real is None or memory.lazy_node is logits.grad_fn):
        return
    values = None if memory.real is None else _real_view(logits, with_own_node=False).detach()
    logits.parent, logits.memory, logits.changes_seen = None, Memory(), 0
    if values is not None:
        _take_as_real(logits, values)


def _take_as_real(root: LazyLogits, real: Any) -> None:
    # A leaf's node refers back to the leaf, so keeping its real tensor's graph would leak both.
    if root.has_foreign_node and not root.is_leaf:
        with torch.enable_grad():
            real = ThroughOwnNode.apply(root, real)
    root.memory.real, root.computed = real, real
    root.memory.node, root.memory.lazy_node = real.grad_fn, root.grad_fn


def _real_view(logits: LazyLogits, with_own_node: bool = True) -> Tensor:
    if logits.parent is None:
        real: Any = logits.memory.real
        is_leaf = with_own_node and logits.requires_grad and logits.is_leaf
        return ThroughOwnNode.apply(logits, real) if is_leaf else real
    if logits.real_view is None:
        with torch.enable_grad():
            logits.real_view = logits.step()(_real_view(logits.parent[0]))
    return logits.real_view


def values_of(logits: LazyLogits, *sources: LazyLogits) -> Tensor:
    """Compute the values, once, with a graph that any later use can differentiate."""
    if logits.computed is None:
        has_graph = logits.requires_grad and not logits.has_foreign_node
        formula = logits.formula if has_graph else logits.formula.detach()
        with torch.enable_grad(), _compat.without_saved_tensor_hooks():
            values = formula.compute(logits.dtype).to(logits.device)
            strides = dense_like(logits.meta).stride()
            pairs = zip(values.shape, values.stride(), strides, strict=True)
            if any(size > 1 and own != wanted for size, own, wanted in pairs):
                values = values.new_empty_strided(values.shape, strides).copy_(values)
            logits.computed = values
    with torch.enable_grad():
        return logits.answer(logits.computed, sources)


def _read(logits: LazyLogits, operation: str) -> Tensor:
    if logits.computed is None:
        logits.state.policy.report_operation(operation, logits)
    return as_real(logits)


def _replace(logits: LazyLogits, operation: str | None) -> None:
    """Replace a tensor and all that shares its memory by real ones."""
    members = logits.ancestry()
    root, state = members.pop(), logits.state
    if state.inside_head:
        state.materialized_for = operation
    elif operation is not None:
        if root.requires_grad:
            _check_options(logits, operation)
        if root.computed is None:
            state.policy.report_operation(operation, root)
    # A wrapper's hook may be on any of the views.
    real = values_of(root, *members)
    with torch.enable_grad():
        for steps, contents in root.memory.writes:
            view = real
            for step in steps:
                view = step(view)
            view.copy_(values_of(contents))
    root.memory.writes.clear()
    _take_as_real(root, real)


def _check_options(logits: LazyLogits, operation: str) -> None:
    if (policy := logits.state.policy).loss_options:
        raise FusionError(policy.dropped(f"{operation} differentiates real logits"))


def run_on_values(function: Any, name: str, operation: str, args: Any, kwargs: Any) -> Any:
    lazy = lazy_among((args, kwargs))
    with _compat.without_subclass_functions():
        written = lazy if lazy[0].state.inside_head else _written(function, name, args, kwargs)
        for logits in written:
            if logits.memory.real is None:
                _replace(logits, operation)
        read = {id(x): _read(x, operation) for x in lazy if x.memory.real is None}
    given = with_each_lazy((args, kwargs), lambda x: read[id(x)] if id(x) in read else current(x))
    result = function(*given[0], **given[1])
    outputs = result if isinstance(result, tuple | list) else [result]
    outputs = [x for x in outputs if type(x) is Tensor]
    with _compat.without_subclass_functions():
        for logits in (x for x in lazy if id(x) in read):
            if logits.requires_grad and any(x.requires_grad for x in outputs):
                _check_options(logits, operation)
        viewed = [
            x for x in lazy
            if id(x) in read and any(_compat.is_view_of(each, read[id(x)]) for each in outputs)
        ]  # fmt: skip
        for logits in viewed:
            if logits.memory.real is None:
                _replace(logits, operation)
    if not viewed:
        return result
    given = with_each_lazy((args, kwargs), current)
    return function(*given[0], **given[1])


def _written(function: Any, name: str, args: Any, kwargs: Any) -> list[LazyLogits]:
    """Return the lazy arguments that the function may write to, now or through a pointer."""
    is_collective = (getattr(function, "__module__", None) or "").startswith("torch.distributed")
    if is_collective or _compat.may_write(function) or name == "__set__":
        return lazy_among((args, kwargs))
    is_in_place = name in _SHARING or (name.endswith("_") and not name.endswith("__"))
    first = args[:1] or tuple(kwargs.values())[:1]
    return lazy_among((first if is_in_place or kwargs.get("inplace") else (), kwargs.get("out")))
