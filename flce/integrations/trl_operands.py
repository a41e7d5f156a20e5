"""Prepare a head's operands in the way that TRL's own losses do."""

import torch
from torch import Tensor


def head_for(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab_size: int | None
) -> tuple[Tensor, Tensor | None]:
    """Call this while ZeRO-3 has the head gathered. Rows past `vocab_size` are padding."""
    if vocab_size is not None and vocab_size != len(weight):
        if not 0 < vocab_size < len(weight):
            raise ValueError(f"vocab_size={vocab_size} does not fit a head of {len(weight)} rows")
        weight, bias = weight[:vocab_size], None if bias is None else bias[:vocab_size]
    return _prepared(weight, hidden), None if bias is None else _prepared(bias, hidden)


def with_positive_scale(
    hidden: Tensor, bias: Tensor | None, logit_scale: float
) -> tuple[Tensor, Tensor | None, float]:
    """TRL multiplies the logits by any scale, and flce only by a positive one.

    So the sign moves into the operands, which is exact. At 0 their gradients are zeros, as in TRL.
    """
    if logit_scale > 0:
        return hidden, bias, logit_scale
    sign = -1 if logit_scale else 0
    return hidden * sign, None if bias is None else bias * sign, abs(logit_scale) or 1.0


def _prepared(parameter: Tensor, hidden: Tensor) -> Tensor:
    if hasattr(parameter, "ds_id"):
        # ZeRO-3 empties the parameter itself after forward. A view keeps its values for backward.
        parameter = parameter.view_as(parameter)
    if torch.is_autocast_enabled(hidden.device.type):
        return parameter
    return parameter.to(hidden.dtype)
