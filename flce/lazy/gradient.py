"""The autograd nodes of lazy logits.

FSDP and ZeRO register backward hooks on a module's output, so lazy logits need a node like any
tensor. A placeholder gradient passes through that node and fires the hooks. The real gradients flow
from the loss directly to the operands. Only another library's autograd Function sends the node a
gradient with values.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from flce import _compat
from flce.lazy.errors import FusionError
from flce.lazy.formula import Formula
from flce.lazy.guard import Waiting
from flce.lazy.head import Head

_Layout = tuple[torch.Size, torch.dtype, torch.device]
_aten = torch.ops.aten


def _refuse_gradient(verb: str) -> NoReturn:
    raise FusionError(
        f"a backward hook or the caller {verb} the gradient of lazy logits, which is never "
        "computed; call retain_grad() on them before the loss, to have real logits"
    )


class Valueless(Tensor):
    """A tensor with a shape, a dtype and a device, and no memory."""

    @staticmethod
    def __new__(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device, **of: Any) -> Any:
        return _compat.make_wrapper_subclass(cls, shape, dtype=dtype, device=device, **of)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        shape, kind = tuple(self.shape), type(self).__name__
        return f"{kind}(shape={shape}, dtype={self.dtype}, device='{self.device}')"


def layout(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.dtype, tensor.device


def only_aliases(operator: Any, args: Sequence[Any]) -> bool:
    """Return whether this is an identity view. Autograd takes those of inputs and outputs."""
    if operator is _aten.view.default:
        return tuple(args[1]) == args[0].shape
    return operator in (_aten.detach.default, _aten.alias.default)


class LazyGradient(Valueless):
    __torch_function__ = _compat.NO_TORCH_FUNCTION  # type: ignore[assignment]
    dense: Tensor | None = None  # the part that has not gone directly to the operands

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Autograd adds two gradients where the logits were used twice.
        joins = operator in (_aten.add.Tensor, _aten.add_.Tensor) and args[0] is not args[1]
        joins = joins and not kwargs and getattr(args[1], "shape", None) == args[0].shape
        if joins or only_aliases(operator, args):
            parts = [dense for x in args[: 1 + joins] if (dense := _dense_part(x)) is not None]
            gradient = LazyGradient(*layout(args[0]))
            gradient.dense = sum(parts[1:], parts[0]) if parts else None
            return gradient
        if operator is _aten.isnan.default:  # autograd's anomaly detection calls this
            return torch.zeros((), dtype=torch.bool)
        _refuse_gradient(f"applies {operator.overloadpacket.__name__} to")


def _dense_part(gradient: Tensor) -> Tensor | None:
    return gradient.dense if isinstance(gradient, LazyGradient) else gradient


@dataclasses.dataclass
class Port:
    """What a lazy tensor's node shares with the nodes that send it gradients."""

    layout: _Layout
    refusal: str | None  # why a gradient with values would be wrong
    expected_in: int | None = None  # the backward that has sent a placeholder

    def placeholder(self) -> LazyGradient:
        self.expected_in = _compat.backward_id()
        return LazyGradient(*self.layout)


def apply_keeping(function: Any, *args: Any) -> Any:
    """Apply a Function that calls `keep`. No checkpoint or offloading hook must see that."""
    with _compat.without_saved_tensor_hooks():
        return function.apply(*args)


def keep(ctx: Any, value: Any) -> None:
    """Hold an object for as long as autograd holds saved tensors, so that backward frees it."""
    box: Any = torch.empty(0, device="cpu")
    box.value = value
    ctx.save_for_backward(box)


def kept(ctx: Any) -> Any:
    return ctx.saved_tensors[0].value


def gradients_of(head: Head, run: Callable[[Head], Tensor], upstream: Any = None) -> list[Any]:
    """Inside a backward, return the gradient of `run(head)` for each of the head's tensors."""
    if torch.is_grad_enabled():
        raise RuntimeError("lazy logits do not support double backward, got create_graph=True")
    with torch.enable_grad(), _compat.without_saved_tensor_hooks():
        leaves = head.as_leaves()
        trained = [x for x in leaves.tensors() if x.requires_grad]
        found = iter(torch.autograd.grad(run(leaves), trained, upstream))
    return [next(found) if x.requires_grad else None for x in leaves.tensors()]


class Start(torch.autograd.Function):
    """Return the operands, so that the hooks on the logits run before any of theirs."""

    @staticmethod
    def forward(ctx: Any, waiting: Waiting, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.waiting = waiting
        return tuple(operand.detach() for operand in operands)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        ctx.waiting.after_backward = True
        return None, *gradients


class Link(torch.autograd.Function):
    """Give lazy tensors of one head a node. The inputs are their lazy sources, then the head's."""

    @staticmethod
    def forward(ctx: Any, made: Sequence[Any], sources: list[Port], *inputs: Tensor) -> Any:
        ctx.ports, ctx.sources = [logits.port for logits in made], sources
        ctx.set_materialize_grads(False)
        keep(ctx, [logits.formula for logits in made])
        if made[0] is inputs[0]:
            ctx.mark_dirty(made[0])
        return tuple(made)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        dense: dict[int, Tensor] = {}
        for at, (port, gradient) in enumerate(zip(ctx.ports, gradients, strict=True)):
            if port.expected_in == _compat.backward_id() and not isinstance(gradient, LazyGradient):
                _refuse_gradient("replaces")
            if gradient is not None and (values := _dense_part(gradient)) is not None:
                if port.refusal is not None:
                    raise FusionError(port.refusal)
                dense[at] = values
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        of_operands: list[Any] = [None] * (len(ctx.needs_input_grad) - 2 - len(ctx.sources))
        for at, values in dense.items():
            pairs = zip(of_operands, _through(kept(ctx)[at], values), strict=True)
            of_operands = [new if total is None else total + new for total, new in pairs]
        return None, None, *[source.placeholder() for source in ctx.sources], *of_operands


def _through(formula: Formula, gradient: Tensor) -> list[Any]:
    def values(head: Head) -> Tensor:
        return formula._replace(head=head).compute(gradient.dtype).to(gradient.device)

    return gradients_of(formula.head, values, gradient)


class End(torch.autograd.Function):
    """Return a real `value`, which was computed from the formula of some lazy tensors."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, ports: list[Port], *logits: Tensor) -> Tensor:
        ctx.ports = ports
        return value.detach()  # not a view, so that the caller may change it in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None, *[port.placeholder() for port in ctx.ports]


class ThroughOwnNode(torch.autograd.Function):
    """Return the values of a lazy tensor whose node is not flce's, and hand it their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, None
