"""flce behind the chunked head of TRL's trainers, which never reach a patched model's loss."""

import warnings
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Any

import torch
from torch import Tensor

import flce

_SUPPORTED = ["1", "20"]  # the entry is private, so any other release may have changed it
_OUTPUTS = {"log_probs", "entropy", "is_top1"}


def patch_trl() -> None:
    """Make every TRL trainer in this process score its tokens with `flce.linear_logprobs`."""
    utils = _trainer_utils()
    if not isinstance(utils._ChunkedLogProbFunction, _Head):
        utils._ChunkedLogProbFunction = _Head(utils._ChunkedLogProbFunction)


def unpatch_trl() -> None:
    """Undo `patch_trl`."""
    utils = _trainer_utils()
    if isinstance(utils._ChunkedLogProbFunction, _Head):
        utils._ChunkedLogProbFunction = utils._ChunkedLogProbFunction.original


def _trainer_utils() -> Any:
    try:
        version = metadata.version("trl")
    except metadata.PackageNotFoundError:
        raise ImportError("flce's TRL hook needs trl 1.20, which is not installed") from None
    if version.split(".")[:2] != _SUPPORTED:
        raise ImportError(f"flce's TRL hook needs trl 1.20, got {version}")
    return import_module("trl.trainer.utils")


class _Head:
    """Stands in for TRL's autograd function, which is only ever asked to `apply`."""

    def __init__(self, original: Any) -> None:
        self.original = original

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,  # of TRL's tiles; flce plans its own
        softcap: float | None = None,
        logit_scale: float = 1.0,
        outputs: Sequence[str] = (*_OUTPUTS, "log_sum_sq_probs", "mean_logits"),
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        lacking = {
            **dict.fromkeys(set(outputs) - _OUTPUTS, True),
            "support_ids": support_ids is not None,
            "score_ids": score_ids is not None,
            "a head that ZeRO-3 partitions": hasattr(weight, "ds_id"),  # TRL gathers it in backward
        }
        if reasons := sorted(reason for reason, applies in lacking.items() if applies):
            message = f"flce leaves this call to TRL's own head, for {', '.join(reasons)}"
            warnings.warn(message, stacklevel=2)
            return self.original.apply(
                hidden, weight, bias, targets, temperature, chunk_size, softcap, logit_scale,
                outputs, support_ids, score_ids,
            )  # fmt: skip
        if not torch.is_autocast_enabled(hidden.device.type):  # TRL multiplies in hidden's dtype
            weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
        scores = flce.linear_logprobs(
            hidden, weight, targets, linear_bias=bias, logit_scale=logit_scale, softcap=softcap,
            temperature=temperature, entropy="entropy" in outputs,
        )  # fmt: skip
        is_top1 = scores.argmax == targets if "is_top1" in outputs else None
        return scores.logprobs, scores.entropy, None, None, is_top1, None
