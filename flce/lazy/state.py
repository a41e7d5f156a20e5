"""What the lazy logits of one call share, and how they report that they had to be computed."""

import dataclasses
import functools
import inspect
import os
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from flce import _compat
from flce.lazy.errors import FusionError
from flce.lazy.guard import Waiting
from flce.lazy.passes import Passes

_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(torch.__file__))


@dataclasses.dataclass
class Policy:
    """The options, and the warnings so far. It outlives a call, so that each is given once."""

    options: Mapping[str, Any]  # of `linear_cross_entropy`
    strict: bool = False
    warned: set[Any] = dataclasses.field(default_factory=set)

    @functools.cached_property
    def loss_options(self) -> str:
        """Name the options that change the loss, if any are set."""
        return " and ".join(x for x in ("z_loss", "label_smoothing") if self.options.get(x))

    def dropped(self, cause: str) -> str:
        return (
            f"{cause}, which would leave out flce's {self.loss_options}. Take a mean or sum "
            "cross_entropy of the lazy logits, or put that term into your own loss"
        )

    def report(self, cause: str, key: Any = None) -> None:
        """Say that logits are computed after all: once, or as an error under `strict`."""
        if self.strict:
            raise FusionError(f"{cause}; strict=True forbids that")
        if (key or cause) not in self.warned:
            warnings.warn(f"flce: {cause}", stacklevel=_caller()[2] - 1)
            self.warned.add(key or cause)

    def report_operation(self, operation: str, logits: Tensor) -> None:
        file, line, _ = _caller()
        size = logits.numel() * logits.dtype.itemsize / 2**20
        self.report(
            f"{operation}, at {file}:{line}, needs the values of lazy logits of shape "
            f"{tuple(logits.shape)}, which take {size:.{0 if size >= 10 else 3}f} MiB",
            (operation, file, line),
        )


@dataclasses.dataclass
class CallState:
    policy: Policy
    leaves: bool = True  # whether the lazy logits are returned, rather than dropped with the call
    inside_forward: bool = False
    # Inside the head, an `F.linear` may turn out to be an inner layer, such as LoRA's first matrix.
    inside_head: bool = False
    materialized_for: str | None = None  # the last operation that needed such a layer's values
    # The caller's target and divisor, for forwards that do not pass them on to the loss.
    target: Tensor | None = None
    divisor: Tensor | float | None = None
    was_used: bool = False  # whether anything real has come of the logits
    was_differentiated: bool = False  # and has a gradient
    losses: int = 0
    predictions: tuple[Tensor, Tensor] | None = None  # the first loss's argmax and target

    def __post_init__(self) -> None:
        self.waiting = Waiting()
        self.parameters: dict[Any, Any] = {}  # for further calls of the head to share
        self._passes = Passes(self.policy.options, self.waiting)

    @property
    def passes(self) -> Passes:
        """Both runs of a checkpoint must do the same, so there nothing is reused."""
        if _compat.checkpoint_phase():
            return Passes(self.policy.options, self.waiting, alone=True)
        return self._passes


def _caller() -> tuple[str, int, int]:
    """Return the file, line and depth of the innermost frame outside flce and PyTorch."""
    frame: Any = inspect.currentframe()
    prefixes, depth = tuple(folder + os.sep for folder in _LIBRARIES), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(prefixes):
        frame, depth = frame.f_back, depth + 1
    return frame.f_code.co_filename, frame.f_lineno, depth
