"""Fused loss kernels for language-model training."""

from flce.nn import LinearCrossEntropyLoss
from flce.ops.linear_cross_entropy import linear_cross_entropy
from flce.ops.reduction import LossStats

__version__ = "0.1.0"

__all__ = ["LinearCrossEntropyLoss", "LossStats", "linear_cross_entropy"]
