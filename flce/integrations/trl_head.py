"""Every output of TRL's chunked head."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import flce
from flce.integrations.trl_operands import head_for, with_positive_scale
from flce.integrations.trl_sft import target_scores

_IGNORED = -100


def score_tokens(
    hook_options: dict[str, Any],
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
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    """Return the targets' log-probabilities, the four `outputs`, and those of `score_ids`."""
    weight, bias = head_for(hidden, weight, bias, vocab_size)
    hidden, bias, logit_scale = with_positive_scale(hidden, bias, logit_scale)
    options: dict[str, Any] = {
        "linear_bias": bias,
        "logit_scale": logit_scale,
        "softcap": final_logit_softcapping,
        **hook_options,
    }
    of_scores = {**options, "temperature": temperature, "entropy": "entropy" in outputs}
    if support_ids is None and score_ids is None:
        scores = target_scores(hidden, weight, targets, **of_scores)
        logprobs, score_logprobs = scores.logprobs, None
    else:
        scores, logprobs, score_logprobs = _score_ids(
            hidden, weight, targets, support_ids, score_ids, **of_scores
        )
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


def _score_ids(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    support_ids: Tensor | None,
    score_ids: Tensor | None,
    **options: Any,
) -> tuple[flce.TokenScores, Tensor, Tensor | None]:
    """Return the targets' scores over all classes, then their and the ids' log-probabilities.

    The latter are normalized over the support, if there is one. Negative ids are padding.
    """
    column = targets[:, None]
    support = column[:, :0] if support_ids is None else _without_repeats(support_ids)
    scored = column[:, :0] if score_ids is None else score_ids
    ids = torch.cat([column, support, scored], 1)
    scores = flce.linear_logprobs(hidden, weight, ids.masked_fill(ids < 0, _IGNORED), **options)
    of_target, of_support, of_scored = scores.logprobs.split(
        [1, support.shape[1], scored.shape[1]], 1
    )
    logprobs = of_target = of_target[:, 0]
    if support_ids is not None:
        of_support = of_support.masked_fill(support < 0, -math.inf)
        # The target is always in the support. Leaving it out of this sum avoids cancellation.
        others = of_support.masked_fill(support == column, -math.inf).logsumexp(1)
        logprobs = F.logsigmoid(of_target - others)
        of_scored = (of_scored - of_support.logsumexp(1, keepdim=True)).masked_fill(scored < 0, 0)
    return scores._replace(logprobs=of_target), logprobs, None if score_ids is None else of_scored


def _without_repeats(ids: Tensor) -> Tensor:
    ids = ids.sort(1).values
    return ids.masked_fill(ids == F.pad(ids, (1, 0), value=-1)[:, :-1], -1)


def _mean_logits(hidden: Tensor, weight: Tensor, targets: Tensor, **options: Any) -> Tensor:
    if options["softcap"] is not None:
        # Against uniform labels, the loss is lse minus the mean logit.
        stats = flce.linear_cross_entropy(
            hidden, weight, targets, label_smoothing=1.0, reduction="none", return_stats=True,
            **options,
        )  # fmt: skip
        return stats.lse - stats.loss
    with torch.autocast(hidden.device.type, enabled=False):  # W's mean row avoids a GEMM
        mean = hidden.float() @ weight.mean(0, dtype=torch.float32)
    if options["linear_bias"] is not None:
        mean += options["linear_bias"].mean(dtype=torch.float32)
    return mean * options["logit_scale"]
