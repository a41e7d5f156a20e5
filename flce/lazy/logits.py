"""Lazy logits: a tensor without values, which follows a formula through PyTorch's operations."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from flce import _compat
from flce.lazy.errors import NeedsValues
from flce.lazy.formula import Formula
from flce.lazy.gradient import End, Link, Port, Valueless, apply_keeping, layout
from flce.lazy.state import CallState

Step = Callable[[Tensor], Tensor]  # a view, to repeat on real logits
_CONTAINERS = frozenset({tuple, list, dict})

# The nodes of autograd Functions that hand a gradient on as it is. Wrappers use them as hooks.
_PASSING_ON = frozenset({
    "_DDPSinkBackward", "BackwardHookFunctionBackward", "RegisterPostBackwardFunctionBackward",
    "PreBackwardFunctionForModuleBackward", "PostBackwardFunctionModuleBackward",
})  # fmt: skip


@dataclasses.dataclass
class Memory:
    """Stands for the storage that a lazy tensor shares with its views."""

    changes: int = 0  # in place; a view that has missed one is stale
    # Each change through a view: the steps to that view, and its new contents.
    writes: list[tuple[list[Step], "LazyLogits"]] = dataclasses.field(default_factory=list)
    real: Tensor | None = None  # once set, it replaces the lazy tensor and its views
    node: Any = None  # the grad_fn that `real` started with
    lazy_node: Any = None  # that of the tensor which it replaced
    was_read: bool = False  # whether a gradient may come that will not pass through `real`


class LazyLogits(Valueless):
    formula: Formula
    state: CallState
    meta: Tensor  # has the strides that real logits would have
    port: Port | None  # None if no gradient flows through the formula
    memory: Memory
    changes_seen: int
    parent: "tuple[LazyLogits, Step] | None"  # what it is a view of
    computed: Tensor | None  # its values, once something has needed them
    real_view: Tensor | None = None  # what replaces it, if it is a view of replaced memory

    @classmethod
    def of(
        cls,
        formula: Formula,
        state: CallState,
        meta: Tensor,
        device: torch.device,
        parent: "tuple[LazyLogits, Step] | None" = None,
    ) -> "LazyLogits":
        """Return a tensor that has no node yet."""
        logits = cls(
            meta.shape, meta.dtype, device, strides=meta.stride(),
            storage_offset=meta.storage_offset(),
        )  # fmt: skip
        _compat.refuse_pointer(logits)
        logits.formula, logits.state, logits.meta, logits.parent = formula, state, meta, parent
        logits.memory = Memory() if parent is None else parent[0].memory
        logits.changes_seen, logits.port, logits.computed = logits.memory.changes, None, None
        return logits

    def linked(self, *sources: "LazyLogits") -> "LazyLogits":
        """Give the tensor a node for its present formula, after the nodes of its sources."""
        return linked_together([self], *sources)[0]

    @property
    def has_foreign_node(self) -> bool:
        """Whether its gradient must have values: it is a leaf, or some Function's output."""
        if not self.requires_grad:
            return False
        name = type(self.grad_fn).__name__
        is_own = name == "LinkBackward" and _compat.function_of(self.grad_fn) is Link
        return self.port is None or not (is_own or name in _PASSING_ON)

    @property
    def is_differentiated(self) -> bool:
        return self.requires_grad and torch.is_grad_enabled()

    def read(self) -> Formula:
        if not self.is_differentiated:
            return self.formula.detach()
        if self.has_foreign_node:
            name = type(self.grad_fn).__name__.removesuffix("Backward")
            raise NeedsValues("a leaf's gradient" if self.is_leaf else f"the backward of {name}")
        return self.formula

    def derive(self, formula: Formula, dtype: torch.dtype, *others: Any) -> "LazyLogits":
        """Return a new tensor, as an elementwise operation does."""
        sources = [x for x in (self, *others) if isinstance(x, LazyLogits)]
        meta = dense_like(self.meta, dtype)
        return LazyLogits.of(formula, self.state, meta, self.device).linked(*sources)

    def view_with(self, formula: Formula, meta: Tensor, step: Step | None) -> "LazyLogits":
        """Return a view, or without a step a copy."""
        parent = None if step is None else (self, step)
        return LazyLogits.of(formula, self.state, meta, self.device, parent).linked(self)

    def alias(self, copy: bool = False) -> "LazyLogits":
        """Return the same values without a node. A wrapper's Function may then give it its own."""
        meta, parent = (dense_like(self.meta), None) if copy else (self.meta, (self, _whole))
        alias = LazyLogits.of(self.formula, self.state, meta, self.device, parent)
        if self.requires_grad and not (torch.is_grad_enabled() or self.has_foreign_node):
            alias.port = self.port
        return alias

    def overwrite(self, new: "LazyLogits") -> "LazyLogits":
        """Take the values of `new`, as an operation in place does."""
        if self.requires_grad and not torch.is_grad_enabled():
            raise NeedsValues("a change in place under no_grad")  # the gradient ignores it
        if self.requires_grad and self.is_leaf:
            raise NeedsValues
        self.formula, self.computed = new.formula, None
        self.memory.changes += 1
        self.changes_seen = self.memory.changes
        if self.parent is not None:
            steps = [view.step() for view in reversed(self.ancestry()[:-1])]
            self.memory.writes.append((steps, new))
        return self.linked(self, new)

    def ancestry(self) -> "list[LazyLogits]":
        """Return the tensor, the one that it is a view of, and so on."""
        return [self] if self.parent is None else [self, *self.parent[0].ancestry()]

    def step(self) -> Step:
        """Return what makes this view from real values of its parent."""
        assert self.parent is not None
        step = self.parent[1]
        # Decided only now, since a wrapper's Function gives a detached view a node again.
        return step if self.requires_grad else lambda real: step(real).detach()

    def answer(self, value: Tensor, others: Sequence["LazyLogits"] = ()) -> Tensor:
        """Return a real tensor that was computed from the formula, so that the hooks will fire."""
        self.state.was_used = True
        sources = [x for x in (self, *others) if x.requires_grad and x.port is not None]
        if not (value.requires_grad and sources):
            return value
        self.memory.was_read = True
        self.state.was_differentiated |= not self.state.inside_head
        return End.apply(value, [x.port for x in sources], *sources)

    def like_itself(self, real: Tensor) -> Tensor:
        """Return its real values as the kind of tensor that it stands for."""
        return real

    @classmethod
    @_compat.disable_dynamo
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _dispatch().run_function(function, args, kwargs or {})

    @classmethod
    @_compat.disable_dynamo
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return _dispatch().run_operator(operator, args, kwargs or {})


def linked_together(made: Sequence[LazyLogits], *sources: LazyLogits) -> tuple[LazyLogits, ...]:
    """Give one node to tensors that share their head and their memory, as a split's pieces do."""
    if not (made and torch.is_grad_enabled() and (first := made[0]).formula.head.requires_grad):
        return tuple(made)
    sources, policy = tuple(x for x in sources if x.requires_grad), first.state.policy
    for source in sources:
        source.memory.was_read |= source.memory is not first.memory
    ports, cause = [x.port for x in sources], "an autograd Function takes the logits' gradient"
    refusal = policy.dropped(cause) if policy.loss_options else None
    for logits in made:
        logits.port = Port(layout(logits), refusal)
    return apply_keeping(Link, made, ports, *sources, *first.formula.head.tensors())


@functools.cache
def _dispatch() -> Any:
    return import_module("flce.lazy.dispatch")  # its rules import this module


def _whole(tensor: Tensor) -> Tensor:
    return tensor[...]


def dense_like(meta: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if meta.is_contiguous():
        return torch.empty(meta.shape, dtype=dtype or meta.dtype, device="meta")
    return torch.empty_like(meta, dtype=dtype)


def lazy_among(value: Any) -> list[LazyLogits]:
    """Return the lazy tensors in nested tuples, lists and dicts."""
    if isinstance(value, LazyLogits):
        return [value]
    found: list[LazyLogits] = []
    if type(value) in _CONTAINERS:
        for each in value.values() if type(value) is dict else value:
            if (kind := type(each)) in _CONTAINERS:
                found += lazy_among(each)
            elif issubclass(kind, LazyLogits):
                found.append(each)
    return found


def with_each_lazy(value: Any, change: Callable[[LazyLogits], Any]) -> Any:
    if isinstance(value, LazyLogits):
        return change(value)
    if type(value) is dict:
        return {name: with_each_lazy(each, change) for name, each in value.items()}
    if type(value) in (tuple, list):
        return type(value)([with_each_lazy(each, change) for each in value])
    return value
