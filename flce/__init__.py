"""Fused loss kernels for language-model training."""

from flce.lazy.errors import FusionError
from flce.lazy.patch import lazy_logits, patch, unpatch
from flce.nn import CrossEntropyLoss, JSDLoss, LinearCrossEntropyLoss, LinearJSDLoss
from flce.ops.cross_entropy import cross_entropy
from flce.ops.explain import explain
from flce.ops.jsd import jsd, linear_jsd
from flce.ops.linear_cross_entropy import linear_cross_entropy
from flce.ops.linear_logprobs import TokenScores, linear_logprobs
from flce.ops.linear_objective import linear_objective
from flce.ops.linear_topk import TopK, linear_topk
from flce.ops.reduction import DistillationStats, LossStats
from flce.ops.vocab_parallel import (
    vocab_parallel_linear_cross_entropy,
    vocab_parallel_linear_logprobs,
    vocab_parallel_linear_objective,
)
from flce.ops.vocab_parallel_jsd import vocab_parallel_linear_jsd
from flce.plan.explanation import Plan

__version__ = "0.2.0"

__all__ = [
    "CrossEntropyLoss",
    "DistillationStats",
    "FusionError",
    "JSDLoss",
    "LinearCrossEntropyLoss",
    "LinearJSDLoss",
    "LossStats",
    "Plan",
    "TokenScores",
    "TopK",
    "cross_entropy",
    "explain",
    "jsd",
    "lazy_logits",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_logprobs",
    "linear_objective",
    "linear_topk",
    "patch",
    "unpatch",
    "vocab_parallel_linear_cross_entropy",
    "vocab_parallel_linear_jsd",
    "vocab_parallel_linear_logprobs",
    "vocab_parallel_linear_objective",
]
