"""Compilers, modes and transforms that watch a call, and what each of them needs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flce import _compat

# By operator. They are handed to each counter, since its module would import Triton with flce.
FLOP_FORMULAS: dict[str, Callable[..., int]] = {}

_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}


def is_traced(tensors: Sequence[Any]) -> bool:
    """Return whether something must see an operator: a compiler, a mode or a tensor subclass."""
    if torch.compiler.is_compiling():
        return True
    if _compat.dispatch_mode_count() > 0:
        _teach_flop_counters()
        return True
    return (
        not _PLAIN_TYPES.issuperset(map(type, tensors))
        or tensors[0].is_meta
        or _compat.in_functorch_transform()
    )


def _teach_flop_counters() -> None:
    for mode in _compat.dispatch_modes():
        if (registry := getattr(getattr(mode, "counter", None), "flop_registry", None)) is not None:
            for name, formula in FLOP_FORMULAS.items():
                registry.setdefault(getattr(torch.ops.flce, name), formula)


def refuse_other_derivatives(name: str, tensors: Sequence[Any]) -> None:
    """An operator would give forward mode a derivative of zero, without a word."""
    if _compat.in_functorch_transform():
        kinds = _compat.functorch_transforms()
        if "Jvp" in kinds or ("Grad" in kinds and torch.is_grad_enabled()):
            raise RuntimeError(
                f"flce.{name} does not support torch.func's derivatives (grad, vjp, jvp, jacrev, "
                "jacfwd); use backward, torch.autograd.grad or flce.reference"
            )
    if _compat.in_forward_mode() and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise NotImplementedError(
            f"flce.{name} does not support forward mode AD (jvp); use backward or flce.reference"
        )
