"""One call of a patched model: whether it is fused, and what is said when it cannot be."""

import inspect
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from flce import _compat
from flce.integrations.lazy_gradient import refuse
from flce.integrations.lazy_logits import Recording
from flce.integrations.patch_capture import Capture, is_capturing
from flce.integrations.patch_output import finished, holds_logits

# The model's attribute that holds `patch`'s arguments: a plain dict, which pickles keep.
SETTINGS = "_flce_settings"
_CHANGE_THE_OUTPUT = ("label_smoothing", "z_loss", "return_stats")
_FOR_TRL = "TRL's trainers take flce through flce.integrations.trl.patch_trl."


def call_patched(
    model: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    settings = getattr(model, SETTINGS, None)
    # One forward may wrap another, and then the outer one has seen to everything.
    if settings is None or is_capturing(model):
        return forward(*args, **kwargs)
    with_logits = not (model.training or settings["loss_only"])
    if with_logits and not any(settings[name] for name in _CHANGE_THE_OUTPUT):
        return forward(*args, **kwargs)
    if _labels(model, args, kwargs) is None:
        if model.training and torch.is_grad_enabled():
            _warn(
                "a training call without labels computes the full logits. Trainer withholds them "
                "under compute_loss_func, and under label_smoothing_factor, for which flce.patch "
                f"has label_smoothing. {_FOR_TRL}"
            )
        return forward(*args, **kwargs)

    capture = _start(model, forward, kwargs, settings)
    try:
        output = forward(*args, **kwargs)
    finally:
        _stop(capture)
    return _finish(capture, forward, output, with_logits)


def _labels(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "labels" in kwargs or len(args) < 2:
        return kwargs.get("labels")
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    return dict(zip(names, args, strict=False)).get("labels")


# torch.compile breaks its graph at these three, and so never guards on the objects of one call.


@_compat.disable_dynamo
def _start(
    model: nn.Module, forward: Callable[..., Any], kwargs: dict[str, Any], settings: dict[str, Any]
) -> Capture:
    if "skip_logits" in _parameter_names(forward):
        kwargs["skip_logits"] = False  # Liger's forward then calls the head, as the model's does
    options = {name: value for name, value in settings.items() if name != "loss_only"}
    capture = Capture(model, Recording(options))
    capture.start()
    return capture


@_compat.disable_dynamo
def _stop(capture: Capture) -> None:
    capture.stop()


@_compat.disable_dynamo
def _finish(capture: Capture, forward: Callable[..., Any], output: Any, with_logits: bool) -> Any:
    name, recording = type(capture.model).__name__, capture.recording
    if not capture.head_was_called:
        if holds_logits(output):
            refuse(f"{name} makes its logits without calling its LM head")
        _warn(
            f"the forward from {_author(forward)} never calls the LM head, so its own loss runs, "
            f"without the options of flce.patch. {_FOR_TRL}"
        )
        return output
    if not recording.losses:
        refuse(f"{name} was given labels, but takes no F.cross_entropy of its logits")
    is_bare = not (capture.model.training or with_logits or recording.options["return_stats"])
    if is_bare and _trainer_wants_predictions():
        _warn(
            "under loss_only=True there are no logits, so Trainer gets no predictions. Patch with "
            "return_stats=True for the predicted tokens, or without loss_only for the logits."
        )
    return finished(output, recording, with_logits)


def _warn(message: str) -> None:
    warnings.warn(f"flce.patch: {message}", stacklevel=2)


def _function_of(forward: Any) -> Any:
    return getattr(forward, "func", forward)


def _parameter_names(forward: Callable[..., Any]) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(_function_of(forward)), "__code__", None)
    return () if code is None else code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _author(forward: Callable[..., Any]) -> str:
    """Return the innermost package of a stack of forwards, bar the model's own."""
    modules, function = [type(forward).__module__], _function_of(forward)
    while function is not None:  # __module__ would not do: functools.wraps copies it
        modules.append(getattr(function, "__globals__", {}).get("__name__", "flce"))
        function = getattr(function, "__wrapped__", None)
    foreign = [name for name in modules if name.split(".")[0] not in ("flce", "transformers")]
    return foreign[-1]


def _trainer_wants_predictions() -> bool:
    """Trainer calls a model alike for `evaluate` and `predict`. Only its stack tells them apart."""
    main = sys._current_frames().get(threading.main_thread().ident or 0)  # under DataParallel
    for frame in (inspect.currentframe(), main):
        while frame is not None:
            if frame.f_code.co_name == "prediction_step":
                return not frame.f_locals.get("prediction_loss_only", False)
            frame = frame.f_back
    return False
