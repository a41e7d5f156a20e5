"""One call of a patched model: decide whether to fuse its loss, and warn if that fails."""

import inspect
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from flce import _compat
from flce.lazy.capture import SETTINGS, Capture, is_capturing
from flce.lazy.errors import FusionError
from flce.lazy.model_output import Keep, holds_logits, with_logits, with_statistics
from flce.lazy.state import CallState, Policy

_OWN_SETTINGS = ("loss_only", "head", "strict", "warned")
_OPTIONS_CHANGING_OUTPUT = ("label_smoothing", "z_loss", "return_stats")


def policy_of(settings: dict[str, Any]) -> Policy:
    options = {name: value for name, value in settings.items() if name not in _OWN_SETTINGS}
    return Policy(options, settings.get("strict", False), settings.setdefault("warned", set()))


def call_patched(
    model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    settings = getattr(model, SETTINGS, None)
    # If one patched forward wraps another, the outer one has already started the capture.
    if settings is None or is_capturing(model):
        return forward(*args, **kwargs)
    has_labels = _labels(model, args, kwargs) is not None
    has_targets = has_labels or kwargs.get("shift_labels") is not None
    is_training = model.training and torch.is_grad_enabled()
    skips = kwargs.get("skip_logits")
    if skips is None:
        skips = model.training or settings["loss_only"]
    keep = Keep.NONE if has_targets and skips else Keep.LAZY if is_training else Keep.REAL
    has_options = has_targets and any(settings[name] for name in _OPTIONS_CHANGING_OUTPUT)
    if keep is Keep.REAL and not has_options:
        return forward(*args, **kwargs)

    capture = _start(model, forward, args, kwargs, settings, has_labels, has_targets)
    try:
        output = forward(*args, **kwargs)
    finally:
        _stop(capture)
    return _finish(capture, model, forward, output, keep, has_labels)


def _labels(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "labels" in kwargs or len(args) < 2:
        return kwargs.get("labels")
    return _by_name(model, args).get("labels")


def _by_name(model: nn.Module, args: tuple[Any, ...]) -> dict[str, Any]:
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    return dict(zip(names, args, strict=False))


# torch.compile breaks its graph at the next three functions, so it never guards on per-call state.


@_compat.disable_dynamo
def _start(
    model: nn.Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    settings: dict[str, Any],
    has_labels: bool,
    has_targets: bool,
) -> Capture:
    state = CallState(
        policy_of(settings), leaves=not has_labels or kwargs.get("skip_logits") is False
    )
    takers = list(filter(_can_skip_logits, _functions(forward))) if has_targets else []
    if has_targets and not takers:
        kwargs.pop("skip_logits", None)  # it is honoured here, and the model does not know it
    for function in takers:
        kwargs["skip_logits"] = False  # Liger's forward then calls the head, as the model's does
        if _module_of(function).startswith("liger_kernel."):
            # Some of Liger's forwards then drop these two arguments, or need `labels` for a loss.
            state.target = kwargs.get("shift_labels")
            state.divisor = kwargs.get("num_items_in_batch")
            if kwargs.get("labels") is None and "labels" not in _by_name(model, args):
                kwargs["labels"] = state.target
    capture = Capture.of(model, state)
    capture.start()
    return capture


@_compat.disable_dynamo
def _stop(capture: Capture) -> None:
    capture.stop()


@_compat.disable_dynamo
def _finish(
    capture: Capture,
    model: nn.Module,
    forward: Callable[..., Any],
    output: Any,
    keep: Keep,
    has_labels: bool,
) -> Any:
    name, state = type(model).__name__, capture.state
    if not capture.head_was_called:
        _report_bypass(state.policy, name, forward, output)
        return output
    has_loss = state.losses or (has_labels and state.was_used)
    if (has_loss or state.was_differentiated) and not state.losses:
        cause = f"{name} takes no cross_entropy of its lazy logits"
        if state.policy.loss_options:
            raise FusionError(state.policy.dropped(cause))
        if has_loss and state.policy.options["return_stats"]:
            raise FusionError(f"{cause}, so return_stats=True has nothing to return")
    if keep is Keep.NONE and not has_loss:  # the caller will take one
        keep = Keep.LAZY if model.training and torch.is_grad_enabled() else Keep.REAL
    is_bare = keep is Keep.NONE and not (model.training or state.policy.options["return_stats"])
    if is_bare and _trainer_wants_predictions():
        _warn(
            "under loss_only=True there are no logits, so Trainer gets no predictions. Patch with "
            "return_stats=True for the predicted tokens, or without loss_only for the logits."
        )
    output = with_logits(output, keep)
    if state.predictions is None:
        return output
    return with_statistics(output, *state.predictions)


def _report_bypass(policy: Policy, name: str, forward: Callable[..., Any], output: Any) -> None:
    if holds_logits(output):
        cause = f"{name} computes the full logits without calling its LM head"
        if policy.loss_options:
            raise FusionError(policy.dropped(cause))
        policy.report(f"{cause}; flce.lazy_logits can take the place of that product")
    elif torch.is_grad_enabled() or policy.loss_options:
        _warn(
            f"the forward from {_origin(forward)} never calls the LM head, so its own loss runs, "
            "without the options of flce.patch. TRL's trainers take flce through "
            "flce.integrations.trl.patch_trl."
        )


def _warn(message: str) -> None:
    warnings.warn(f"flce.patch: {message}", stacklevel=2)


def _functions(forward: Any) -> list[Any]:
    """Return `forward` and every function that it wraps, outermost first."""
    stack = [forward]
    for each in stack:
        inner = (getattr(each, name, None) for name in ("func", "__wrapped__"))
        stack += [function for function in inner if callable(function) and function not in stack]
    return stack


def _can_skip_logits(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    names = () if code is None else code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return "skip_logits" in names


def _module_of(function: Any) -> str:
    """Return the defining module. `__module__` is unreliable: `functools.wraps` copies it."""
    return getattr(function, "__globals__", {}).get("__name__", type(function).__module__)


def _origin(forward: Callable[..., Any]) -> str:
    """Return the innermost third-party module among the wrappers, or else the model's own."""
    modules = [_module_of(function) for function in _functions(forward)]
    ours = ("flce", "transformers", "functools")
    return ([modules[-1]] + [name for name in modules if name.split(".")[0] not in ours])[-1]


def _trainer_wants_predictions() -> bool:
    """Inspect the call stack, since `evaluate` and `predict` call the model in the same way."""
    main = sys._current_frames().get(threading.main_thread().ident or 0)  # under DataParallel
    for frame in (inspect.currentframe(), main):
        while frame is not None:
            if frame.f_code.co_name == "prediction_step":
                return not frame.f_locals.get("prediction_loss_only", False)
            frame = frame.f_back
    return False
