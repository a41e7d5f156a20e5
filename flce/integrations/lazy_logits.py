"""Logits that were never computed: a record of what a model does between its head and its loss."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

from flce.ops.linear_cross_entropy import linear_cross_entropy


class FusionError(RuntimeError):
    """A patched model does something that the fused loss cannot reproduce."""


def _refuse(operation: str) -> NoReturn:
    raise FusionError(
        f"the model applies {operation} to its logits, which flce.patch never computes; "
        "call flce.unpatch(model) to train it on real logits"
    )


@dataclasses.dataclass(frozen=True, eq=False)
class LazyLogits:
    """Stands for `scale * head(hidden)`, or `outer_scale * tanh(that)` once tanh was taken.

    It has the few tensor methods that keep this form. Any other raises.
    """

    hidden: Tensor
    head: torch.nn.Linear
    options: Mapping[str, Any]
    dtype: torch.dtype
    classes: int  # the leading ones; a model may slice off its head's padding
    # As in the head's call. FSDP's mixed-precision policy may change either afterwards.
    hidden_dtype: torch.dtype
    head_dtype: torch.dtype
    scale: float = 1.0
    outer_scale: float | None = None

    @classmethod
    def of(cls, hidden: Tensor, head: torch.nn.Linear, options: Mapping[str, Any]) -> "LazyLogits":
        """Stand for `head(hidden)`, from inside the head's forward, where its weight is whole."""
        if hasattr(head.weight, "device_mesh"):
            raise FusionError(
                "flce.patch needs the whole LM head, got a DTensor even in the head's own forward; "
                "under tensor parallelism, call flce.vocab_parallel_linear_cross_entropy"
            )
        classes = head.weight.shape[0]
        return cls(hidden, head, options, hidden.dtype, classes, hidden.dtype, head.weight.dtype)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.classes))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "LazyLogits":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "LazyLogits":
        probe = self.hidden.new_empty(0, dtype=self.dtype).to(*args, **kwargs)
        if probe.device != self.device or not probe.is_floating_point():
            _refuse(f"a cast to {probe.dtype} on {probe.device}")
        return dataclasses.replace(self, dtype=probe.dtype)

    def reshape(self, *shape: Any) -> "LazyLogits":
        *leading, last = shape[0] if isinstance(shape[0], (tuple, list)) else shape
        tokens = self.hidden.shape[:-1].numel()
        if last != self.classes and not (last == -1 and torch.Size(leading).numel() == tokens):
            _refuse(f"a reshape of {tuple(self.shape)} to {(*leading, last)}")
        return dataclasses.replace(
            self, hidden=self.hidden.reshape(*leading, self.hidden.shape[-1])
        )

    view = reshape

    def __getitem__(self, index: Any) -> "LazyLogits":
        parts = list(index) if isinstance(index, tuple) else [index]
        masks = [part for part in parts if isinstance(part, Tensor) and part.dtype == torch.bool]
        indexed = sum(part is not None for part in parts) + sum(mask.ndim - 1 for mask in masks)
        last = slice(None)
        if parts[-1] is not ... and (indexed == self.ndim or any(part is ... for part in parts)):
            last = parts.pop()
        if not isinstance(last, slice) or last.indices(self.classes)[::2] != (0, 1):
            _refuse(f"the class index {last!r}")
        hidden = self.hidden[(*parts, slice(None))]
        return dataclasses.replace(self, hidden=hidden, classes=last.indices(self.classes)[1])

    def __mul__(self, factor: Any) -> "LazyLogits":
        if not isinstance(factor, (int, float)) or factor <= 0:
            _refuse(f"a product with {factor if isinstance(factor, (int, float)) else 'a tensor'}")
        if self.outer_scale is None:
            return dataclasses.replace(self, scale=self.scale * factor)
        return dataclasses.replace(self, outer_scale=self.outer_scale * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "LazyLogits":
        return self * (1 / divisor)

    def tanh(self) -> "LazyLogits":
        if self.outer_scale is not None:
            _refuse("a second tanh")
        return dataclasses.replace(self, outer_scale=1.0)

    def _gathered(self, parameter: Any) -> Any:
        """Undo FSDP2's resharding: whole in the head's call, it is no other kind of shard."""
        if not hasattr(parameter, "device_mesh"):
            return parameter
        from torch.distributed.tensor import Partial

        # Each rank's gradient is of its own batch: without this, FSDP's average would be skipped.
        averaged = [Partial("avg")] * parameter.device_mesh.ndim
        return parameter.to(self.head_dtype).full_tensor(grad_placements=averaged)

    def _cross_entropy(
        self, target: Tensor, size_average: Any = None, reduce: Any = None, **options: Any
    ) -> Tensor:
        if self.ndim != 2 or size_average is not None or reduce is not None:
            _refuse(f"a cross_entropy that is not over the last dimension of {tuple(self.shape)}")
        # Read only now: a sharding wrapper may have swapped the parameters since the head's call.
        weight, bias = self._gathered(self.head.weight), self._gathered(self.head.bias)
        if self.classes != weight.shape[0]:
            weight, bias = weight[: self.classes], None if bias is None else bias[: self.classes]
        return linear_cross_entropy(
            self.hidden.to(self.hidden_dtype),
            weight,
            target,
            linear_bias=bias,
            logit_scale=self.scale * (self.outer_scale or 1.0),
            softcap=self.outer_scale,
            **options,
            **self.options,
        )

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if args and isinstance(args[0], LazyLogits):
            if function is F.cross_entropy:
                return args[0]._cross_entropy(*args[1:], **kwargs or {})
            if function is torch.tanh and not kwargs:
                return args[0].tanh()
        _refuse(getattr(function, "__name__", str(function)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        _refuse(name)

    def __add__(self, other: Any) -> NoReturn:
        _refuse("an addition or a subtraction")

    __radd__ = __sub__ = __rsub__ = __add__

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        _refuse("an assignment")

    def float(self) -> "LazyLogits":
        return dataclasses.replace(self, dtype=torch.float32)


# FSDP2 gathers a unit again in backward only if it finds a tensor in the unit's output.
pytree.register_pytree_node(
    LazyLogits,
    lambda logits: ([logits.hidden], dataclasses.replace(logits, hidden=None)),
    lambda leaves, rest: dataclasses.replace(rest, hidden=next(iter(leaves))),
)
