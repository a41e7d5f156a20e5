"""Liger's loss modules, over its functions in `liger_functional`."""

from typing import Any

import torch
from torch import Tensor, nn

from flce.integrations.liger_functional import (
    CrossEntropyOutput,
    check_loss_dtype,
    liger_cross_entropy,
    liger_fused_linear_cross_entropy,
    liger_fused_linear_jsd,
    liger_jsd,
)
from flce.options import Reduction

_SHARED_OPTIONS = (
    "ignore_index", "lse_square_scale", "label_smoothing", "reduction", "softcap", "return_z_loss",
    "return_token_accuracy", "return_predicted_tokens",
)  # fmt: skip


class _CrossEntropy(nn.Module):
    def __init__(
        self,
        ignore_index: int,
        lse_square_scale: float,
        label_smoothing: float,
        reduction: Reduction,
        softcap: float | None,
        returns: tuple[bool, bool, bool],
    ) -> None:
        super().__init__()
        self.ignore_index, self.reduction = ignore_index, reduction
        self.lse_square_scale, self.label_smoothing = lse_square_scale, label_smoothing
        self.softcap = softcap
        self.return_z_loss, self.return_token_accuracy, self.return_predicted_tokens = returns

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _SHARED_OPTIONS}


class LigerFusedLinearCrossEntropyLoss(_CrossEntropy):
    def __init__(
        self,
        ce_weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        accum_dtype: torch.dtype | None = None,
        use_token_scaling: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
    ) -> None:
        returns = (return_z_loss, return_token_accuracy, return_predicted_tokens)
        super().__init__(
            ignore_index, lse_square_scale, label_smoothing, reduction, softcap, returns
        )
        self.ce_weight, self.accum_dtype = ce_weight, accum_dtype
        self.use_token_scaling = use_token_scaling

    def forward(
        self, lin_weight: Tensor, _input: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor | CrossEntropyOutput:
        return liger_fused_linear_cross_entropy(
            _input, lin_weight, target, bias, self.ce_weight, accum_dtype=self.accum_dtype,
            use_token_scaling=self.use_token_scaling, **self._options(),
        )  # fmt: skip


class LigerCrossEntropyLoss(_CrossEntropy):
    def __init__(
        self,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        lse_square_scale: float = 0.0,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        softcap: float | None = None,
        return_z_loss: bool = False,
        return_token_accuracy: bool = False,
        return_predicted_tokens: bool = False,
        loss_dtype: torch.dtype | None = None,
        in_place: bool = False,
    ) -> None:
        check_loss_dtype(loss_dtype)
        returns = (return_z_loss, return_token_accuracy, return_predicted_tokens)
        super().__init__(
            ignore_index, lse_square_scale, label_smoothing, reduction, softcap, returns
        )
        self.weight, self.loss_dtype, self.in_place = weight, loss_dtype, in_place

    def forward(self, _input: Tensor, target: Tensor) -> Tensor | CrossEntropyOutput:
        return liger_cross_entropy(
            _input, target, self.weight, loss_dtype=self.loss_dtype, in_place=self.in_place,
            **self._options(),
        )  # fmt: skip


class LigerJSD(nn.Module):
    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        self.beta, self.ignore_index = beta, ignore_index

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        return liger_jsd(log_q, log_p, shift_labels, self.beta, self.ignore_index)


class LigerFusedLinearJSD(nn.Module):
    def __init__(
        self,
        jsd_beta: float = 0.5,
        ignore_index: int = -100,
        temperature: float = 1.0,
        accum_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.jsd_beta, self.ignore_index = jsd_beta, ignore_index
        self.temperature, self.accum_dtype = temperature, accum_dtype

    def forward(
        self,
        student_input: Tensor,
        student_weight: Tensor,
        teacher_input: Tensor,
        teacher_weight: Tensor,
        shift_labels: Tensor | None,
    ) -> Tensor:
        return liger_fused_linear_jsd(
            student_input, student_weight, teacher_input, teacher_weight, shift_labels,
            self.jsd_beta, self.ignore_index, self.temperature, self.accum_dtype,
        )  # fmt: skip
