"""Liger's loss modules on flce's functions: the same arguments, call order and results."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

import flce
from flce.options import Reduction


@dataclass
class CrossEntropyOutput:
    """What a cross-entropy returns once any of its `return_` options is set."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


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

    def _options(self, weight: Tensor | None, target: Tensor) -> dict[str, Any]:
        if weight is not None and self.lse_square_scale and self.reduction == "mean":
            # Liger divides the z-loss by the number of tokens, and the rest by their weights.
            counted, weight = target != self.ignore_index, weight.float()
            total = weight[target.clamp(0, len(weight) - 1)].where(counted, 0).sum()
            weight = weight * (counted.sum() / total).where(counted.any(), 1)
        returns = (self.return_z_loss, self.return_token_accuracy, self.return_predicted_tokens)
        return {
            "weight": weight,
            "reduction": self.reduction,
            "ignore_index": self.ignore_index,
            "label_smoothing": self.label_smoothing,
            "softcap": self.softcap,
            "z_loss": self.lse_square_scale,
            "return_stats": any(returns),
        }

    def _output(
        self,
        result: Tensor | flce.LossStats,
        target: Tensor,
        loss_dtype: torch.dtype | None,
        z_loss_dtype: torch.dtype,
    ) -> Tensor | CrossEntropyOutput:
        if isinstance(result, Tensor):
            return result.to(loss_dtype)
        output = CrossEntropyOutput(result.loss.to(loss_dtype))
        if self.return_z_loss:
            output.z_loss = result.z_loss.to(z_loss_dtype)
        if self.return_token_accuracy:
            hits = ((result.argmax == target) & (target != self.ignore_index)).float()
            mean = hits.sum() / result.counted_tokens.clamp_min(1)
            output.token_accuracy = hits if self.reduction == "none" else mean
        if self.return_predicted_tokens:
            output.predicted_tokens = result.argmax
        return output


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
        probabilities = None
        if self.use_token_scaling:
            with torch.no_grad():
                probabilities = flce.linear_logprobs(
                    _input, lin_weight, target, linear_bias=bias, ignore_index=self.ignore_index,
                    softcap=self.softcap,
                ).logprobs.exp()  # fmt: skip
        result = flce.linear_cross_entropy(
            _input, lin_weight, target, linear_bias=bias, token_weights=probabilities,
            accum_dtype=self.accum_dtype, **self._options(self.ce_weight, target),
        )  # fmt: skip
        return self._output(result, target, None, _input.dtype)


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
        if loss_dtype not in (None, torch.float32):
            raise ValueError(f"loss_dtype must be None or torch.float32, got {loss_dtype}")
        returns = (return_z_loss, return_token_accuracy, return_predicted_tokens)
        super().__init__(
            ignore_index, lse_square_scale, label_smoothing, reduction, softcap, returns
        )
        self.weight, self.loss_dtype, self.in_place = weight, loss_dtype, in_place

    def forward(self, _input: Tensor, target: Tensor) -> Tensor | CrossEntropyOutput:
        options, dtype = self._options(self.weight, target), self.loss_dtype or _input.dtype
        result = flce.cross_entropy(_input, target, inplace_backward=self.in_place, **options)
        return self._output(result, target, dtype, dtype)


class LigerJSD(nn.Module):
    def __init__(self, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        self.beta, self.ignore_index = beta, ignore_index

    def forward(self, log_q: Tensor, log_p: Tensor, shift_labels: Tensor | None = None) -> Tensor:
        loss = flce.jsd(log_q, log_p, shift_labels, beta=self.beta, ignore_index=self.ignore_index)
        return loss.to(log_q.dtype)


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
        return flce.linear_jsd(
            student_input, student_weight, teacher_input, teacher_weight, shift_labels,
            beta=self.jsd_beta, temperature=self.temperature, ignore_index=self.ignore_index,
            accum_dtype=self.accum_dtype,
        )  # fmt: skip
