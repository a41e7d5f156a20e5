"""Modules that hold the options of the loss functions."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from flce.ops.cross_entropy import cross_entropy
from flce.ops.jsd import jsd, linear_jsd
from flce.ops.linear_cross_entropy import linear_cross_entropy
from flce.ops.reduction import DistillationStats, LossStats
from flce.options import Backend, ChunkSize, GradPrecision, MaxCounted, MaxScratch, Reduction


class _Loss(torch.nn.Module):
    """Keeps each option as an attribute of its own name, which may be changed between calls."""

    _later_options: ClassVar[dict[str, Any]] = {}  # added since the first release, with defaults

    def __init__(self, arguments: dict[str, Any]) -> None:
        """`arguments` is the `locals()` of a subclass's constructor, with no other variables."""
        super().__init__()
        self._option_names = tuple(name for name in arguments if name not in ("self", "__class__"))
        for name in self._option_names:
            # Class weights are a buffer, so that they move with the module.
            (self.register_buffer if name == "weight" else self.__setattr__)(name, arguments[name])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Add the options that an older pickle lacks. Otherwise setting them would do nothing."""
        super().__setstate__(state)
        for name, default in self._later_options.items():
            if name not in self._option_names:
                self._option_names = (*self._option_names, name)
                setattr(self, name, default)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        shown = {name: value for name, value in self._options().items() if name != "weight"}
        return ", ".join(f"{name}={value!r}" for name, value in shown.items())


class LinearCrossEntropyLoss(_Loss):
    """`linear_cross_entropy` with fixed options. The head stays in your model.

    Call it as `loss(input, linear_weight, target)`. A bias, `token_weights` and `divisor` go with
    the call too. `flce.linear_cross_entropy` describes every argument.
    """

    _later_options: ClassVar = dict.fromkeys(
        ("max_scratch", "max_counted", "grad_precision", "grad_samples")
    )
    weight: Tensor | None

    def __init__(
        self,
        *,
        weight: Tensor | None = None,
        reduction: Reduction = "mean",
        ignore_index: int | None = -100,
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        return_stats: bool = False,
        max_scratch: MaxScratch = None,
        max_counted: MaxCounted = None,
        grad_precision: GradPrecision = None,
        grad_samples: int | None = None,
        chunk_size: ChunkSize = None,
        accum_dtype: torch.dtype | None = None,
        recompute: bool = False,
        backend: Backend = "auto",
        options: None = None,
    ) -> None:
        super().__init__(locals())

    def forward(
        self,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        *,
        linear_bias: Tensor | None = None,
        token_weights: Tensor | None = None,
        divisor: float | Tensor | None = None,
    ) -> Tensor | LossStats:
        return linear_cross_entropy(
            input,
            linear_weight,
            target,
            linear_bias=linear_bias,
            token_weights=token_weights,
            divisor=divisor,
            **self._options(),
        )


class CrossEntropyLoss(_Loss):
    """`flce.cross_entropy` with fixed options. Call it as `loss(logits, target)`."""

    weight: Tensor | None

    def __init__(
        self,
        *,
        weight: Tensor | None = None,
        reduction: Reduction = "mean",
        ignore_index: int | None = -100,
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        return_stats: bool = False,
        inplace_backward: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(locals())

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        token_weights: Tensor | None = None,
        divisor: float | Tensor | None = None,
    ) -> Tensor | LossStats:
        return cross_entropy(
            input, target, token_weights=token_weights, divisor=divisor, **self._options()
        )


class JSDLoss(_Loss):
    """`flce.jsd` with fixed options. Call it as `loss(log_q, log_p)`, with the student first."""

    def __init__(
        self,
        *,
        beta: float = 0.5,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        backend: Backend = "auto",
    ) -> None:
        super().__init__(locals())

    def forward(self, log_q: Tensor, log_p: Tensor, target: Tensor | None = None) -> Tensor:
        return jsd(log_q, log_p, target, **self._options())


class LinearJSDLoss(_Loss):
    """`linear_jsd` with fixed options. The heads stay in your models.

    Call it as `loss(student_input, student_weight, teacher_input, teacher_weight)`. A target,
    biases, `token_weights` and `divisor` go with the call too. `flce.linear_jsd` describes them.
    """

    _later_options: ClassVar = {
        "max_scratch": None,
        "max_counted": None,
        "grad_precision": None,
        "cross_entropy_weight": 0.0,
        "return_stats": False,
        "recompute": False,
    }

    def __init__(
        self,
        *,
        beta: float = 0.5,
        temperature: float = 1.0,
        cross_entropy_weight: float = 0.0,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        return_stats: bool = False,
        student_logit_scale: float = 1.0,
        student_softcap: float | None = None,
        teacher_logit_scale: float = 1.0,
        teacher_softcap: float | None = None,
        max_scratch: MaxScratch = None,
        max_counted: MaxCounted = None,
        grad_precision: GradPrecision = None,
        chunk_size: ChunkSize = None,
        accum_dtype: torch.dtype | None = None,
        recompute: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(locals())

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        target: Tensor | None = None,
        *,
        student_bias: Tensor | None = None,
        teacher_bias: Tensor | None = None,
        token_weights: Tensor | None = None,
        divisor: float | Tensor | None = None,
    ) -> Tensor | DistillationStats:
        return linear_jsd(
            student_input,
            student_weight,
            teacher_input,
            teacher_weight,
            target,
            student_bias=student_bias,
            teacher_bias=teacher_bias,
            token_weights=token_weights,
            divisor=divisor,
            **self._options(),
        )
