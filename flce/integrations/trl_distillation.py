"""The loss of TRL's `DistillationTrainer`, from `linear_jsd`."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import flce
from flce.integrations.trl_operands import head_for, with_positive_scale


def divergence_loss(
    hook_options: dict[str, Any],
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, the sum of the student's entropies, and the number of counted tokens."""
    counted = completion_mask != 0
    # Select the counted rows, since the cuBLAS GEMMs would run on ignored rows too.
    student, teacher = student_hidden_states[counted], teacher_hidden_states[counted]
    weight, bias = _whole_head(student, student_lm_head_weight, student_lm_head_bias, vocab_size)
    student, bias, student_logit_scale = with_positive_scale(student, bias, student_logit_scale)
    with torch.no_grad():
        teacher_weight, teacher_bias = _whole_head(
            teacher, teacher_lm_head_weight, teacher_lm_head_bias, vocab_size
        )
        teacher, teacher_bias, teacher_logit_scale = with_positive_scale(
            teacher, teacher_bias, teacher_logit_scale
        )
    stats = flce.linear_jsd(
        student, weight, teacher, teacher_weight, beta=beta, temperature=temperature,
        reduction="sum", return_stats=True, student_bias=bias,
        student_logit_scale=student_logit_scale,
        student_softcap=student_final_logit_softcapping, teacher_bias=teacher_bias,
        teacher_logit_scale=teacher_logit_scale, teacher_softcap=teacher_final_logit_softcapping,
        **{name: value for name, value in hook_options.items() if name != "grad_samples"},
    )  # fmt: skip
    divisor = max(len(student), 1) if num_items_in_batch is None else num_items_in_batch
    if isinstance(divisor, Tensor):
        divisor = divisor.to(stats.loss.device)
    return stats.loss / divisor, stats.entropy.sum(), counted.sum()


def _whole_head(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab_size: int | None
) -> tuple[Tensor, Tensor | None]:
    """Gather a head that FSDP2 or ZeRO-3 shards, with the collectives that TRL would use."""
    if hasattr(weight, "full_tensor"):
        weight = weight.full_tensor().to(hidden.dtype)
        bias = None if bias is None else bias.full_tensor()  # type: ignore[attr-defined]
    with import_module("trl.trainer.utils").maybe_gather_lm_head_ctx(weight, bias):
        return head_for(hidden, weight, bias, vocab_size)
