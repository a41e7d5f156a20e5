"""Liger's loss functions on flce's: the same arguments, call order and results."""

import inspect
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import flce
from flce.integers import ceil_div, next_power_of_two
from flce.options import Reduction


@dataclass
class CrossEntropyOutput:
    """What a cross-entropy returns once any of its `return_` options is set."""

    loss: Tensor
    z_loss: Tensor | None = None
    token_accuracy: Tensor | None = None
    predicted_tokens: Tensor | None = None


def liger_fused_linear_cross_entropy(
    input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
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
    chunk_mem_const: int = 1,
) -> Tensor | CrossEntropyOutput:
    chunk_size = _chunk_size(chunk_mem_const, target, weight)
    probabilities = None
    if use_token_scaling:
        with torch.no_grad():
            probabilities = flce.linear_logprobs(
                input, weight, target, linear_bias=bias, ignore_index=ignore_index, softcap=softcap,
                chunk_size=chunk_size,
            ).logprobs.exp()  # fmt: skip
    if ce_weight is not None and lse_square_scale and reduction == "mean":
        ce_weight = _with_unit_mean(ce_weight, target, ignore_index)
    returns = (return_z_loss, return_token_accuracy, return_predicted_tokens)
    result = flce.linear_cross_entropy(
        input, weight, target, linear_bias=bias, weight=ce_weight, reduction=reduction,
        ignore_index=ignore_index, label_smoothing=label_smoothing, softcap=softcap,
        z_loss=lse_square_scale, token_weights=probabilities, return_stats=any(returns),
        chunk_size=chunk_size, accum_dtype=accum_dtype,
    )  # fmt: skip
    return _output(result, target, ignore_index, reduction, returns, None, input.dtype)


class LigerFusedLinearCrossEntropyFunction:
    """Liger's autograd Function, for its `apply` alone."""

    @staticmethod
    def apply(*arguments: Any) -> tuple[Tensor | None, ...]:
        """Return the loss, the z-loss, the accuracy and the predicted tokens, or None for each."""
        # Liger's Function has ce_impl and ce_mode before the last argument of its function.
        at = _FUSED_ARGUMENTS.index("chunk_mem_const")
        if any(choice is not None for choice in arguments[at : at + 2]):
            raise ValueError("ce_impl and ce_mode choose Liger's kernels, so they must be None")
        result = liger_fused_linear_cross_entropy(*arguments[:at], *arguments[at + 2 :])
        if isinstance(result, Tensor):
            return result, None, None, None
        return result.loss, result.z_loss, result.token_accuracy, result.predicted_tokens


_FUSED_ARGUMENTS = list(inspect.signature(liger_fused_linear_cross_entropy).parameters)


def LigerForCausalLMLoss(
    hidden_states: Tensor,
    lm_head_weight: Tensor,
    labels: Tensor,
    hidden_size: int,
    num_items_in_batch: int | Tensor | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    final_logit_softcapping: float | None = None,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    **kwargs: Any,
) -> Tensor | CrossEntropyOutput:
    """Models hand on all their keywords, so those that are not the loss's are passed over."""
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    result = liger_fused_linear_cross_entropy(
        hidden_states.reshape(-1, hidden_size), lm_head_weight,
        shift_labels.flatten().to(hidden_states.device), ignore_index=ignore_index,
        reduction="mean" if num_items_in_batch is None else "sum", softcap=final_logit_softcapping,
        return_token_accuracy=return_token_accuracy,
        return_predicted_tokens=return_predicted_tokens,
        **{name: kwargs[name] for name in _FUSED_ARGUMENTS if name in kwargs},
    )  # fmt: skip
    output = CrossEntropyOutput(result) if isinstance(result, Tensor) else result
    if num_items_in_batch is not None:
        output.loss = output.loss / num_items_in_batch
    output.z_loss = None
    return output if return_token_accuracy or return_predicted_tokens else output.loss


def liger_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    lse_square_scale: float = 0.0,
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> Tensor | CrossEntropyOutput:
    if size_average is not None or reduce is not None:
        raise ValueError("size_average and reduce must be None: Liger ignores them. Use reduction")
    check_loss_dtype(loss_dtype)
    if weight is not None and lse_square_scale and reduction == "mean":
        weight = _with_unit_mean(weight, target, ignore_index)
    returns = (return_z_loss, return_token_accuracy, return_predicted_tokens)
    result = flce.cross_entropy(
        input, target, weight=weight, reduction=reduction, ignore_index=ignore_index,
        label_smoothing=label_smoothing, softcap=softcap, z_loss=lse_square_scale,
        return_stats=any(returns), inplace_backward=in_place,
    )  # fmt: skip
    dtype = loss_dtype or input.dtype
    return _output(result, target, ignore_index, reduction, returns, dtype, dtype)


def liger_jsd(
    input: Tensor,
    target: Tensor,
    shift_labels: Tensor | None = None,
    beta: float = 0.5,
    ignore_index: int = -100,
) -> Tensor:
    loss = flce.jsd(input, target, shift_labels, beta=beta, ignore_index=ignore_index)
    return loss.to(input.dtype)


def liger_fused_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    shift_labels: Tensor | None = None,
    jsd_beta: float = 0.5,
    ignore_index: int = -100,
    temperature: float = 1.0,
    accum_dtype: torch.dtype | None = None,
) -> Tensor:
    return flce.linear_jsd(
        student_input, student_weight, teacher_input, teacher_weight, shift_labels, beta=jsd_beta,
        temperature=temperature, ignore_index=ignore_index, accum_dtype=accum_dtype,
    )  # fmt: skip


def check_loss_dtype(loss_dtype: torch.dtype | None) -> None:
    if loss_dtype not in (None, torch.float32):
        raise ValueError(f"loss_dtype must be None or torch.float32, got {loss_dtype}")


def _chunk_size(multiple: int, target: Tensor, head: Tensor) -> int | None:
    """Return Liger's chunk, whose logits take about `multiple` times the input's memory."""
    if not isinstance(multiple, Integral) or multiple < 1:
        raise ValueError(f"chunk_mem_const must be a positive integer, got {multiple!r}")
    if multiple == 1:  # Liger's default, so flce chooses
        return None
    chunks = ceil_div(len(head), multiple * head.shape[-1])
    return next_power_of_two(ceil_div(max(target.numel(), 1), chunks))


def _with_unit_mean(weight: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """Rescale class weights to a mean of 1 over the counted tokens.

    Liger's mean divides the z-loss by the number of tokens, but flce's by their summed weights.
    """
    counted, weight = target != ignore_index, weight.float()
    total = weight[target.clamp(0, len(weight) - 1)].where(counted, 0).sum()
    return weight * (counted.sum() / total).where(counted.any(), 1)


def _output(
    result: Tensor | flce.LossStats,
    target: Tensor,
    ignore_index: int,
    reduction: Reduction,
    returns: tuple[bool, bool, bool],
    loss_dtype: torch.dtype | None,
    z_loss_dtype: torch.dtype,
) -> Tensor | CrossEntropyOutput:
    if isinstance(result, Tensor):
        return result.to(loss_dtype)
    output = CrossEntropyOutput(result.loss.to(loss_dtype))
    with_z_loss, with_accuracy, with_predictions = returns
    if with_z_loss:
        output.z_loss = result.z_loss.to(z_loss_dtype)
    if with_accuracy:
        hits = ((result.argmax == target) & (target != ignore_index)).float()
        mean = hits.sum() / result.counted_tokens.clamp_min(1)
        output.token_accuracy = hits if reduction == "none" else mean
    if with_predictions:
        output.predicted_tokens = result.argmax
    return output
