"""Intercept the head's `F.linear`, and return lazy logits in place of its result.

The head module still runs once. So hooks, parametrizations, adapters, autocast and sharding
wrappers have all been applied to the operands that arrive here.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flce import _compat
from flce.lazy.formula import LinearTerm
from flce.lazy.gradient import FusionError, refuse
from flce.lazy.logits import CallState, LazyLogits, latest, refuse_operation
from flce.ops.sharded_heads import is_dtensor

_hooking = threading.Lock()


class _Running(threading.local):
    def __init__(self) -> None:  # Dynamo in PyTorch 2.11 would only ever see a class-level default
        self.capture: Capture | None = None


_running = _Running()


class _InPlaceOfLinear(TorchFunctionMode):
    def __init__(self, project: Callable[..., Tensor], outer_hooks: Any) -> None:
        super().__init__()
        self.project, self.outer_hooks = project, outer_hooks

    @_compat.disable_dynamo
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        function = self.project if function is _compat.NATIVE_LINEAR else function
        if _compat.saved_tensor_hooks() == self.outer_hooks:
            return function(*args, **kwargs or {})
        # Bypass a checkpoint around the head. Its recompute would make real logits, and so save
        # different tensors than this forward does.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return function(*args, **kwargs or {})


class Capture:
    """One call of a patched model, on one thread."""

    def __init__(self, model: nn.Module, state: CallState) -> None:
        self.model, self.head, self.state = model, head_of(model), state
        self.copy_weight = _may_free_weight(model, self.head)
        self.outer_hooks = _compat.saved_tensor_hooks()
        self.head_was_called, self.exits = False, contextlib.ExitStack()

    def start(self) -> None:
        add_hooks(self.model)  # on every call, since resizing or a new adapter replaces the head
        self.outer, _running.capture = _running.capture, self

    def stop(self) -> None:
        self.exits.close()
        _running.capture = self.outer

    def _project(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if _compat.in_functorch_transform():
            refuse("flce.patch does not support torch.func's transforms")
        input = latest(input)
        if isinstance(input, LazyLogits):
            input = input.compute()
        if weight.ndim != 2 or isinstance(weight, LazyLogits):
            return _compat.NATIVE_LINEAR(input, weight, bias)
        _check_plain("weight", weight)
        if bias is not None:
            _check_plain("bias", bias)
        return LazyLogits.of(LinearTerm.of(input, weight, bias, self.copy_weight), self.state)

    @_compat.disable_dynamo
    def enter_head(self) -> None:
        self.head_was_called = self.state.inside_head = True
        self.exits.enter_context(_without_deepspeeds_linear())
        self.exits.enter_context(_InPlaceOfLinear(self._project, self.outer_hooks))

    @_compat.disable_dynamo
    def leave_head(self, output: Any) -> None:
        self.exits.close()
        self.state.inside_head = False
        if output is None or isinstance(latest(output), LazyLogits):  # None after an exception
            return
        if self.state.materialized_for is not None:
            refuse_operation(self.state.materialized_for)
        refuse(
            f"the LM head, a {type(self.head).__module__}.{type(self.head).__name__}, does not "
            "return what F.linear makes; if it is quantized, leave it out of the quantization"
        )


def is_capturing(model: nn.Module) -> bool:
    """Compare heads too: a shallow copy shares the head, and may call the original's `forward`."""
    capture = _running.capture
    return capture is not None and (capture.model is model or capture.head is head_of(model))


def head_of(model: Any) -> nn.Module:
    head = model.get_output_embeddings()
    if not isinstance(head, nn.Module):
        refuse(f"the LM head must be a module, got {type(head).__name__}")
    return _compat.uncompiled(head)


# These hooks stay on the head, and act only during a fused call on the current thread.
# Pickles refer to them by name.


def _before_head(module: nn.Module, _: Any) -> None:
    if _running.capture is not None and _running.capture.head is module:
        _running.capture.enter_head()


def _after_head(module: nn.Module, _: Any, output: Any) -> None:
    if _running.capture is not None and _running.capture.head is module:
        _running.capture.leave_head(output)


def _eager_if_capturing(
    eager: Callable[..., Any], compiled: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Run the head eagerly in a fused call, since a compiled graph cannot return lazy logits."""
    return (compiled if _running.capture is None else eager)(*args, **kwargs)


def _has_eager_bypass(call: Any) -> bool:
    return getattr(call, "func", None) is _eager_if_capturing


def add_hooks(model: Any) -> None:
    head = head_of(model)
    with _hooking:
        if _before_head not in _compat.forward_pre_hooks(head).values():
            head.register_forward_pre_hook(_before_head)
        if _after_head not in _compat.forward_hooks(head).values():
            head.register_forward_hook(_after_head, prepend=True, always_call=True)
        for module in model.get_output_embeddings().modules():
            if (call := _compat.compiled_call(module)) is not None:
                name, eager = call
                if not _has_eager_bypass(compiled := vars(module)[name]):
                    vars(module)[name] = functools.partial(_eager_if_capturing, eager, compiled)


def remove_hooks(module: nn.Module) -> None:
    _compat.remove_forward_hooks(module, (_before_head, _after_head))
    if (call := _compat.compiled_call(module)) and _has_eager_bypass(vars(module)[call[0]]):
        vars(module)[call[0]] = vars(module)[call[0]].args[1]


def _may_free_weight(model: nn.Module, head: nn.Module) -> bool:
    """Return whether a wrapper or a hook runs between `F.linear` and the loss.

    That is when FSDP frees a unit, so the loss then needs a copy of the weight.
    """
    return any(
        # FSDP1 uses a wrapper module, not a hook.
        _compat.is_fsdp1_unit(module)
        or any(hook is not _after_head for hook in _compat.forward_hooks(module).values())
        for module in (*_modules_between(model, head), *head.modules())
    )


def _modules_between(model: nn.Module, head: nn.Module) -> list[nn.Module]:
    paths: list[list[nn.Module]] = [[model]]
    for path in paths:  # breadth first, since the head lies near the top
        if head in path[-1].children():
            return path[1:]
        paths += [[*path, child] for child in path[-1].children()]
    return []


def _check_plain(name: str, parameter: Tensor) -> None:
    kind = type(parameter)
    if is_dtensor(parameter):
        raise FusionError(
            "flce.patch needs the whole LM head, got a DTensor even in the head's own forward; "
            "under tensor parallelism, call flce.vocab_parallel_linear_cross_entropy"
        )
    overriders = [
        base
        for base in kind.__mro__
        if base not in nn.Parameter.__mro__
        and {"__torch_function__", "__torch_dispatch__"} & set(vars(base))
    ]
    if overriders:
        refuse(
            f"the LM head's {name} is a {kind.__name__}, which may have an F.linear of its own; "
            "keep quantization off the head"
        )


@contextlib.contextmanager
def _without_deepspeeds_linear() -> Iterator[None]:
    """ZeRO-3 wraps `F.linear` in an autograd Function, which hides it from a function mode."""
    theirs = F.linear
    if getattr(theirs, "__name__", None) != "zero3_linear_wrap":
        yield
        return
    F.linear = _compat.NATIVE_LINEAR
    try:
        yield
    finally:
        F.linear = theirs
