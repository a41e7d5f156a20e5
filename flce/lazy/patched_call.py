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
from flce.lazy.capture import Capture, is_capturing
from flce.lazy.gradient import refuse
from flce.lazy.logits import CallState
from flce.lazy.model_output import holds_logits, with_statistics, without_lazy_logits

# The model's attribute that holds `patch`'s arguments. It is a plain dict, so that it pickles.
SETTINGS = "_flce_settings"
_OPTIONS_CHANGING_OUTPUT = ("label_smoothing", "z_loss", "return_stats")
_FOR_TRL = "TRL's trainers take flce through flce.integrations.trl.patch_trl."


def call_patched(
    model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    settings = getattr(model, SETTINGS, None)
    # If one patched forward wraps another, the outer one has already started the capture.
    if settings is None or is_capturing(model):
        return forward(*args, **kwargs)
    with_logits = not (model.training or settings["loss_only"])
    if with_logits and not any(settings[name] for name in _OPTIONS_CHANGING_OUTPUT):
        return forward(*args, **kwargs)
    has_labels = _labels(model, args, kwargs) is not None
    if not has_labels and kwargs.get("shift_labels") is None:
        _warn_of_full_logits(model)
        return forward(*args, **kwargs)

    capture = _start(model, forward, args, kwargs, settings)
    try:
        output = forward(*args, **kwargs)
    finally:
        _stop(capture)
    return _finish(capture, forward, output, with_logits, has_labels)


def _labels(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "labels" in kwargs or len(args) < 2:
        return kwargs.get("labels")
    return _by_name(model, args).get("labels")


def _by_name(model: nn.Module, args: tuple[Any, ...]) -> dict[str, Any]:
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    return dict(zip(names, args, strict=False))


def _warn_of_full_logits(model: nn.Module) -> None:
    if model.training and torch.is_grad_enabled():
        _warn(
            "a training call without labels computes the full logits. Trainer withholds them "
            "under compute_loss_func, and under label_smoothing_factor, for which flce.patch "
            f"has label_smoothing. {_FOR_TRL}"
        )


# torch.compile breaks its graph at the next three functions, so it never guards on per-call state.


@_compat.disable_dynamo
def _start(
    model: nn.Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    settings: dict[str, Any],
) -> Capture:
    state = CallState({name: value for name, value in settings.items() if name != "loss_only"})
    for function in filter(_can_skip_logits, _functions(forward)):
        kwargs["skip_logits"] = False  # Liger's forward then calls the head, as the model's does
        if _module_of(function).startswith("liger_kernel."):
            # Some of Liger's forwards then drop these two arguments, or need `labels` for a loss.
            state.target = kwargs.get("shift_labels")
            state.divisor = kwargs.get("num_items_in_batch")
            if kwargs.get("labels") is None and "labels" not in _by_name(model, args):
                kwargs["labels"] = state.target
    capture = Capture(model, state)
    capture.start()
    return capture


@_compat.disable_dynamo
def _stop(capture: Capture) -> None:
    capture.stop()


@_compat.disable_dynamo
def _finish(
    capture: Capture, forward: Callable[..., Any], output: Any, with_logits: bool, has_labels: bool
) -> Any:
    name, state = type(capture.model).__name__, capture.state
    if not capture.head_was_called:
        if has_labels and holds_logits(output):
            refuse(f"{name} makes its logits without calling its LM head")
        _warn(
            f"the forward from {_origin(forward)} never calls the LM head, so its own loss runs, "
            f"without the options of flce.patch. {_FOR_TRL}"
        )
        return output
    if not (state.losses or has_labels):  # most models take no loss from shift_labels alone
        _warn_of_full_logits(capture.model)
        return without_lazy_logits(output, with_logits=True)
    if not state.losses:
        refuse(f"{name} was given labels, but takes no F.cross_entropy of its logits")
    is_bare = not (capture.model.training or with_logits or state.options["return_stats"])
    if is_bare and _trainer_wants_predictions():
        _warn(
            "under loss_only=True there are no logits, so Trainer gets no predictions. Patch with "
            "return_stats=True for the predicted tokens, or without loss_only for the logits."
        )
    output = without_lazy_logits(output, with_logits)
    if state.predictions is None:
        return output
    return with_statistics(output, *state.predictions)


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
