"""Modules that hold the options of the loss functions."""

from typing import Any

import torch
from torch import Tensor

from flce.ops.linear_cross_entropy import linear_cross_entropy
from flce.ops.reduction import LossStats
from flce.options import Backend, ChunkSize, Reduction


class _Loss(torch.nn.Module):
    """Keeps each option as an attribute of its own name, which may be changed between calls."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        self._option_names = tuple(options)
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._option_names}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())


class LinearCrossEntropyLoss(_Loss):
    """`linear_cross_entropy` with fixed options. The head stays in your model: pass it in."""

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
        chunk_size: ChunkSize = None,
        accum_dtype: torch.dtype | None = None,
        recompute: bool = False,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(
            reduction=reduction,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
            logit_scale=logit_scale,
            softcap=softcap,
            z_loss=z_loss,
            return_stats=return_stats,
            chunk_size=chunk_size,
            accum_dtype=accum_dtype,
            recompute=recompute,
            backend=backend,
        )
        self.register_buffer("weight", weight)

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
            weight=self.weight,
            token_weights=token_weights,
            divisor=divisor,
            **self._options(),
        )
