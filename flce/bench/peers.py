"""What the operations' providers share."""

import functools
import inspect
import pkgutil
import types
from typing import Any

import torch

import flce
from flce.bench.measure import MIB
from flce.bench.workloads import Inputs, LossFunction, Provider

FLCE_BACKENDS = frozenset({"flce-triton", "flce-torch", "flce-compile"})
_BUDGETS = {f"flce-{mib}mib": mib * MIB for mib in (64, 128, 256, 384, 512)}
FLCE_BUDGETS = frozenset(_BUDGETS)


def peer(name: str, **options: Any) -> Provider:
    """Return the function "module:name" with these options, to be imported when it is measured."""
    return lambda _: functools.partial(pkgutil.resolve_name(name), **options)


def liger_module(name: str, **options: Any) -> Provider:
    return lambda _: pkgutil.resolve_name(f"liger_kernel.transformers:{name}")(**options)


def flce_providers(function: LossFunction, **options: Any) -> dict[str, Provider]:
    """Return "flce", which leaves the backend to flce, and a provider for each `backend=`."""

    def provider(name: str) -> Provider:
        backend = name.partition("-")[2] or "auto"
        return lambda _: functools.partial(function, backend=backend, **options)

    return {name: provider(name) for name in ("flce", *sorted(FLCE_BACKENDS))}


def budget_providers(function: LossFunction) -> dict[str, Provider]:
    def provider(max_scratch: int | str) -> Provider:
        return lambda _: functools.partial(function, max_scratch=max_scratch)

    return {"flce-least": provider("least")} | {name: provider(x) for name, x in _BUDGETS.items()}


def backend_of(function: LossFunction, inputs: Inputs) -> str:
    """Return the backend that one of flce's providers runs on, or "" for a peer."""
    call = inspect.unwrap(function)
    if not (isinstance(call, functools.partial) and call.func.__module__.startswith("flce.")):
        return ""
    return flce.explain(*inputs, of=call.func, **call.keywords).route


def compiled(function: LossFunction, **options: Any) -> LossFunction:
    """Compile for one shape, as a user with that shape would.

    Dynamo counts recompiles by code object and then silently runs eagerly, so each shape gets its
    own copy of the function.
    """
    copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(copy, fullgraph=True, dynamic=False, options=options or None)
