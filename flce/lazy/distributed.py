"""Lazy logits of a head whose operands are DTensors, as under tensor parallelism."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from flce import _compat
from flce.lazy.errors import NeedsValues
from flce.lazy.fallback import current, run_on_values
from flce.lazy.head import Shards
from flce.lazy.logits import LazyLogits, lazy_among, with_each_lazy
from flce.lazy.projection import project
from flce.lazy.state import CallState
from flce.ops.sharded_heads import is_dtensor


def _tensors() -> Any:
    return import_module("torch.distributed.tensor")  # importing it takes about a second


def project_any(
    input: Any, weight: Any, bias: Any, state: CallState, copy_weight: bool
) -> LazyLogits:
    """`project`, for plain tensors or DTensors."""
    operands = [x for x in (input, weight, bias) if x is not None]
    if not any(map(is_dtensor, operands)):
        return project(input, weight, bias, state, copy_weight)
    if not all(is_dtensor(x) and x.device_mesh == weight.device_mesh for x in operands):
        raise NeedsValues("only some of its operands are DTensors on one mesh")
    mesh, placements, shards = weight.device_mesh, weight.placements, None
    if mesh.ndim == 1 and placements[0].is_shard(0):
        shards = Shards(mesh, len(weight))
    is_known = shards is not None or all(each.is_replicate() for each in placements)
    is_known &= bias is None or bias.placements == placements
    if not (is_known and all(each.is_replicate() for each in input.placements)):
        raise NeedsValues(f"its weight is placed as {placements}, its input as {input.placements}")
    if shards is not None and min(shards.sizes) == 0:
        raise NeedsValues("a rank holds none of its classes")
    local: list[Any] = [None if x is None else x.to_local() for x in (input, weight, bias)]
    logits = project(local[0], local[1], local[2], state, copy_weight, shards)
    return _distributed(logits, mesh, is_sharded=shards is not None)


def _distributed(whole: Any, mesh: Any, is_sharded: bool) -> Any:
    with _compat.without_subclass_functions():
        formula, parent = whole.read(), (whole, torch.ops.aten.alias)
        logits: Any = DistributedLogits.of(formula, whole.state, whole.meta, whole.device, parent)
        logits.device_mesh, logits.is_sharded = mesh, is_sharded
        return logits.linked(whole)


class DistributedLogits(LazyLogits):
    """Stands for a DTensor that is replicated, or sharded along the classes."""

    device_mesh: Any
    is_sharded: bool

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """Parallel styles ask `isinstance` before they redistribute a module's output."""
        return _tensors().DTensor if _compat.has_subclass_functions() else type(self)

    @property
    def placements(self) -> tuple[Any, ...]:
        if self.is_sharded:
            return (_tensors().Shard(self.formula.axis),)
        return (_tensors().Replicate(),) * self.device_mesh.ndim

    @_compat.disable_dynamo
    def redistribute(self, device_mesh: Any = None, placements: Any = (), **others: Any) -> Any:
        others.pop("async_op", None)
        if placements and device_mesh in (None, self.device_mesh) and not any(others.values()):
            axes = (self.formula.axis, self.formula.axis - self.ndim)
            is_sharded = len(placements) == 1 and any(map(placements[0].is_shard, axes))
            is_known = is_sharded or all(each.is_replicate() for each in placements)
            if is_known and isinstance(whole := self.full_tensor(), LazyLogits):
                return _distributed(whole, self.device_mesh, is_sharded)
        return self._real("redistribute").redistribute(device_mesh, placements, **others)

    @_compat.disable_dynamo
    def to_local(self, *, grad_placements: Any = None) -> Any:
        if self.is_sharded or grad_placements is not None:
            return self._real("to_local of a shard").to_local(grad_placements=grad_placements)
        return self.full_tensor()

    @_compat.disable_dynamo
    def full_tensor(self, *, grad_placements: Any = None) -> Any:
        if grad_placements is not None:
            return self._real("full_tensor").full_tensor(grad_placements=grad_placements)
        if (whole := current(self)) is not self:
            return whole
        with _compat.without_subclass_functions():
            return self.view_with(self.read(), self.meta, torch.ops.aten.alias)

    def _real(self, operation: str) -> Any:
        whole = self.full_tensor()
        if isinstance(whole, LazyLogits):
            whole = run_on_values(torch.ops.aten.alias, "alias", operation, (whole,), {})
        return self.like_itself(whole)

    def like_itself(self, real: Tensor) -> Any:
        return self._replicated(real).redistribute(placements=self.placements)

    def _replicated(self, whole: Tensor) -> Any:
        replicas = [_tensors().Replicate()] * self.device_mesh.ndim
        return _tensors().DTensor.from_local(whole, self.device_mesh, replicas)

    @classmethod
    @_compat.disable_dynamo
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        """Run the function on the whole logits, and distribute its result."""
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        is_property = name == "__get__" and function.__self__.__name__ not in ("T", "mT", "data")
        if is_property or name in ("register_hook", "size", "dim"):
            return super().__torch_function__(function, types, args, kwargs)
        first: Any = next(x for x in lazy_among((args, kwargs)) if type(x) is cls)
        args, kwargs = with_each_lazy((args, kwargs), _whole)
        result = function(*map(_whole, args), **{key: _whole(x) for key, x in kwargs.items()})

        def distribute(value: Any) -> Any:
            if isinstance(value, LazyLogits):
                return _distributed(value, first.device_mesh, first.is_sharded)
            if not isinstance(value, Tensor):
                return value
            is_like = first.is_sharded and value.shape == first.shape
            return first.like_itself(value) if is_like else first._replicated(value)

        is_many = isinstance(result, tuple | list) and not isinstance(result, torch.Size)
        return type(result)([*map(distribute, result)]) if is_many else distribute(result)


def _whole(value: Any) -> Any:
    return value.full_tensor() if is_dtensor(value) else value
