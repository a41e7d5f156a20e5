"""Intercept the head's `F.linear`, and return lazy logits in place of its result.

The head module still runs once. So hooks, parametrizations, adapters, autocast and sharding
wrappers have all been applied to the operands that arrive here.
"""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from flce import _compat
from flce.lazy.distributed import project_any
from flce.lazy.errors import FusionError, NeedsValues
from flce.lazy.fallback import as_real, current
from flce.lazy.logits import LazyLogits, lazy_among, with_each_lazy
from flce.lazy.state import CallState, Policy

# The model's attribute that holds `patch`'s arguments. It is a plain dict, so that it pickles.
SETTINGS = "_flce_settings"
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_hooking = threading.Lock()
# For each head whose last call was in a checkpoint, how its recompute must capture it again.
_checkpointed: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


class _Running(threading.local):
    def __init__(self) -> None:  # Dynamo in PyTorch 2.11 would only ever see a class-level default
        self.capture: Capture | None = None


_running = _Running()


class _InPlaceOfLinear(TorchFunctionMode):
    def __init__(self, project: Callable[..., Tensor]) -> None:
        super().__init__()
        self.project, self.outer_hooks = project, _compat.saved_tensor_hooks()

    @_compat.disable_dynamo
    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function in _MATMULS and not kwargs and _is_transposed_matrix(args[1]):
            function, args = _compat.NATIVE_LINEAR, (args[0], args[1].T)
        function = self.project if function is _compat.NATIVE_LINEAR else function
        if _compat.saved_tensor_hooks() == self.outer_hooks:
            return function(*args, **kwargs or {})
        # Bypass a checkpoint inside the head. Its recompute would make real logits, and so save
        # different tensors than this forward does.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return function(*args, **kwargs or {})


def _is_transposed_matrix(operand: Any) -> bool:
    return type(operand) is Tensor and operand.ndim == 2 and operand.stride(0) == 1


class Capture:
    """One call of a patched model, or a checkpoint's recompute of its head, on one thread."""

    def __init__(
        self, model: nn.Module | None, head: nn.Module, state: CallState, copy_weight: bool
    ) -> None:
        self.model, self.head, self.state, self.copy_weight = model, head, state, copy_weight
        self.obstacle: str | None = None  # why the last `F.linear` was computed
        self.head_was_called, self.exits = False, contextlib.ExitStack()

    @classmethod
    def of(cls, model: nn.Module, state: CallState) -> "Capture":
        add_hooks(model)  # on every call, since resizing or a new adapter replaces the head
        head = head_of(model)
        return cls(model, head, state, _may_free_weight(model, head))

    def start(self) -> None:
        self.outer, _running.capture = _running.capture, self
        self.state.inside_forward = True

    def stop(self) -> None:
        self.exits.close()
        _running.capture = self.outer
        self.state.inside_head = False
        self.state.inside_forward = self.model is None  # a recompute goes on inside its forward

    def _project(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if isinstance(input := current(input), LazyLogits):
            input = as_real(input)  # it was an inner layer
        try:
            if not lazy_among((weight, bias)):
                copies = self.copy_weight or (self.state.leaves and _compat.fsdp_may_free(weight))
                return project_any(input, weight, bias, self.state, copies)
        except NeedsValues as error:
            self.obstacle = str(error)
        return _compat.NATIVE_LINEAR(input, weight, bias)

    @_compat.disable_dynamo
    def enter_head(self) -> None:
        self.head_was_called = self.state.inside_head = True
        self.obstacle = self.state.materialized_for = None
        if _compat.checkpoint_phase() == "forward":
            _checkpointed[self.head] = dataclasses.replace(self.state), self.copy_weight
        self.exits.enter_context(_without_deepspeeds_linear())
        self.exits.enter_context(_InPlaceOfLinear(self._project))

    @_compat.disable_dynamo
    def leave_head(self, output: Any) -> Any:
        """Return what replaces the output, or None."""
        self.exits.close()
        if self.model is None:
            self.stop()
        self.state.inside_head = False
        if output is None or any(x.memory.real is None for x in lazy_among(output)):
            return None  # the output is None after an exception
        cause = self.obstacle or "it does not return what F.linear makes"
        if self.obstacle is None and self.state.materialized_for is not None:
            cause = f"it applies {self.state.materialized_for} to the result of F.linear"
        self.state.was_used = True
        report_head(self.state.policy, self.head, cause)
        return with_each_lazy(output, lambda logits: logits.like_itself(current(logits)))


def report_head(policy: Policy, head: nn.Module, cause: str) -> None:
    name = f"{type(head).__module__}.{type(head).__name__}"
    message = f"the LM head, a {name}, cannot be fused, and computes the full logits: {cause}"
    if policy.loss_options:
        raise FusionError(policy.dropped(message))
    policy.report(message, key="head")


def is_capturing(model: nn.Module) -> bool:
    """Compare heads too: a shallow copy shares the head, and may call the original's `forward`."""
    capture = _running.capture
    return capture is not None and (capture.model is model or capture.head is head_of(model))


def head_of(model: Any) -> nn.Module:
    return _compat.uncompiled(_head_as_held(model))


def _head_as_held(model: Any) -> nn.Module:
    name = getattr(model, SETTINGS, {}).get("head")
    head = model.get_output_embeddings() if name is None else model.get_submodule(name)
    if not isinstance(head, nn.Module):
        raise FusionError(f"the LM head must be a module, got {type(head).__name__}")
    return head


# These hooks stay on the head, and act only during a fused call on the current thread.
# Pickles refer to them by name.


def _before_head(module: nn.Module, _: Any) -> None:
    if _running.capture is not None and _running.capture.head is module:
        _running.capture.enter_head()
    elif not torch.compiler.is_compiling() and module in _checkpointed:
        _repeat_capture(module)


def _repeat_capture(head: nn.Module) -> None:
    """A checkpoint's recompute must save the tensors that its forward did."""
    if _compat.checkpoint_phase() == "recompute":
        state, copy_weight = _checkpointed[head]
        capture = Capture(None, head, dataclasses.replace(state), copy_weight)
        capture.start()
        capture.enter_head()
    elif _compat.checkpoint_phase() == "forward":
        del _checkpointed[head]


def _after_head(module: nn.Module, _: Any, output: Any) -> Any:
    if _running.capture is not None and _running.capture.head is module:
        return _running.capture.leave_head(output)
    return None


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
        for module in _head_as_held(model).modules():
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
