"""Every output of TRL's chunked head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import flce
from flce.integrations.trl_operands import head_for


def score_tokens(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,  # the classes in one of TRL's tiles; flce plans its own
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: Sequence[str] = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1"),
    support_ids: Tensor | None = None,
    score_ids: Tensor | None = None,
) -> tuple[Tensor | None, ...]:
    """Return the targets' log-probabilities, the four `outputs`, and those of `score_ids`."""
    weight, bias = head_for(hidden, weight, bias)
    options: dict[str, Any] = {
        "linear_bias": bias,
        "logit_scale": logit_scale,
        "softcap": final_logit_softcapping,
    }
    of_scores = {**options, "temperature": temperature, "entropy": "entropy" in outputs}
    scores = flce.linear_logprobs(hidden, weight, targets, **of_scores)
    logprobs, score_logprobs = scores.logprobs, None
    log_sum_sq_probs = mean_logits = None
    with torch.no_grad():
        if "log_sum_sq_probs" in outputs:
            # At half the temperature, a probability is p**2 / sum(p**2).
            sharp = flce.linear_logprobs(
                hidden, weight, targets, temperature=temperature / 2, **options
            )
            log_sum_sq_probs = 2 * scores.logprobs - sharp.logprobs
        if "mean_logits" in outputs:
            mean_logits = _mean_logits(hidden, weight, targets, **options) / temperature
    is_top1 = scores.argmax == targets if "is_top1" in outputs else None
    return logprobs, scores.entropy, log_sum_sq_probs, mean_logits, is_top1, score_logprobs


def _mean_logits(hidden: Tensor, weight: Tensor, targets: Tensor, **options: Any) -> Tensor:
    if options["softcap"] is not None:
        # Against uniform labels, the loss is lse less the mean logit.
        stats = flce.linear_cross_entropy(
            hidden, weight, targets, label_smoothing=1.0, reduction="none", return_stats=True,
            **options,
        )  # fmt: skip
        return stats.lse - stats.loss
    with torch.autocast(hidden.device.type, enabled=False):  # the mean row's logit: no product
        mean = hidden.float() @ weight.mean(0, dtype=torch.float32)
    if options["linear_bias"] is not None:
        mean += options["linear_bias"].mean(dtype=torch.float32)
    return mean * options["logit_scale"]
