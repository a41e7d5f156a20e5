"""Warn about a TRL trainer that trains without reaching flce.

The check watches the first step, since a subclass or an option can make any trainer bypass flce.
"""

import functools
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from flce.lazy.capture import SETTINGS

_reached = False


def tracking_calls(entry: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(entry)
    def call(*args: Any, **kwargs: Any) -> Any:
        global _reached
        if torch.is_grad_enabled():  # some trainers take only their metrics from the hook
            _reached = True
        return entry(*args, **kwargs)

    return call


def warning_if_bypassed(train: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(train)
    def watched_train(self: Any, *args: Any, **kwargs: Any) -> Any:
        global _reached
        # A patched model gives its own warning if its logits are computed.
        _reached = any(SETTINGS in vars(module) for module in self.model.modules())
        callback = import_module("transformers").TrainerCallback()
        callback.on_step_end = lambda *_, **__: _warn_once(type(self).__name__)
        self.add_callback(callback)
        try:
            return train(self, *args, **kwargs)
        finally:
            self.remove_callback(callback)

    return watched_train


def _warn_once(trainer: str) -> None:
    global _reached
    if not _reached:
        _reached = True
        warnings.warn(
            f"patch_trl does not serve this {trainer}: its training step took the loss from "
            "neither TRL's chunked head nor its distillation loss. Call flce.patch(model) too; "
            "flce's docs/integrations.md lists the trainers that this serves.",
            stacklevel=2,
        )
