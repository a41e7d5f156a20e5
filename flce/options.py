"""The options of a loss call, after they were checked."""

from dataclasses import dataclass
from typing import Literal

import torch

Reduction = Literal["mean", "sum", "none"]
Backend = Literal["auto", "triton", "torch", "compile"]
ChunkSize = int | Literal["auto"] | None


@dataclass(frozen=True)
class Options:
    """Everything about a call that is not a tensor."""

    compute_dtype: torch.dtype
    reduction: str = "mean"
    ignore_index: int = -100
    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    return_stats: bool = False
    chunk_size: int | None = None
    least_memory: bool = False  # chunk_size="auto"
    accum_dtype: torch.dtype | None = None
    recompute: bool = False
    backend: str = "auto"

    @property
    def loss_dtype(self) -> torch.dtype:
        return torch.float64 if self.compute_dtype == torch.float64 else torch.float32
