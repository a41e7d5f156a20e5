"""The autograd nodes of lazy logits.

FSDP and ZeRO register backward hooks on a module's output, so lazy logits need a node like any
tensor. A placeholder gradient passes through that node and fires the hooks. The real gradients flow
from the loss directly to the operands.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from flce import _compat

_Layout = tuple[torch.Size, torch.dtype, torch.device]
_aten = torch.ops.aten


class FusionError(RuntimeError):
    """A patched model does something that the fused loss cannot reproduce."""


class NeedsValues(Exception):
    """A formula cannot express this operation. The message describes it, or is empty."""


def refuse(cause: str) -> NoReturn:
    raise FusionError(f"{cause}; call flce.unpatch(model) to train it on real logits")


def _refuse_gradient(verb: str) -> NoReturn:
    refuse(
        f"a backward hook or an autograd Function {verb} the gradient of the logits, which "
        "flce.patch never computes"
    )


class Valueless(Tensor):
    """A tensor with a shape, a dtype and a device, and no memory."""

    @staticmethod
    def __new__(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
        return _compat.make_wrapper_subclass(cls, shape, dtype=dtype, device=device)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, dtype={self.dtype})"


def layout(tensor: Tensor) -> _Layout:
    return tensor.shape, tensor.dtype, tensor.device


def only_aliases(operator: Any, args: Sequence[Any]) -> bool:
    """Return whether this is an identity view. Autograd takes those of inputs and outputs."""
    if operator is _aten.view.default:
        return tuple(args[1]) == args[0].shape
    return operator in (_aten.detach.default, _aten.alias.default)


class LazyGradient(Valueless):
    __torch_function__ = _compat.NO_TORCH_FUNCTION  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # Autograd adds two of them where the logits were used twice.
        joins = operator in (_aten.add.Tensor, _aten.add_.Tensor) and type(args[0]) is type(args[1])
        if only_aliases(operator, args) or (joins and args[0] is not args[1] and not kwargs):
            return LazyGradient(*layout(args[0]))
        if operator is _aten.isnan.default:  # autograd's anomaly detection calls this
            return torch.zeros((), dtype=torch.bool)
        _refuse_gradient(f"applies {operator.overloadpacket.__name__} to")


def _check_untouched(gradient: Tensor | None) -> None:
    if not isinstance(gradient, LazyGradient):
        _refuse_gradient("replaces")


class Start(torch.autograd.Function):
    """Return `make()` and the operands, so that hooks on the logits run before the operands'."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return make(), *(operand.detach() for operand in operands)

    @staticmethod
    def backward(ctx: Any, of_logits: Tensor | None, *of_operands: Tensor | None) -> Any:
        _check_untouched(of_logits)
        return None, *of_operands


class Link(torch.autograd.Function):
    """Return `make()`, as the result of an operation on lazy logits and other operands."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], *operands: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.layouts = [layout(x) if isinstance(x, Valueless) else None for x in operands]
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        _check_untouched(gradient)
        return None, *(each and LazyGradient(*each) for each in ctx.layouts)


class End(torch.autograd.Function):
    """Return a real `value`, which was computed from the formula of `logits`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, logits: Tensor) -> Tensor:
        ctx.layout = layout(logits)
        return value.detach()  # not a view, so that the model may add to its loss in place

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient, LazyGradient(*ctx.layout)
