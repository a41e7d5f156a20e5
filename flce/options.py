"""The options of a loss call, after they were checked."""

from dataclasses import dataclass
from typing import Literal

import torch

Reduction = Literal["mean", "sum", "none"]
Backend = Literal["auto", "triton", "cublas", "torch", "compile"]
ChunkSize = int | Literal["auto"] | None
MaxScratch = int | Literal["least"] | None
MaxCounted = int | Literal["count"] | None
GradPrecision = Literal["fp8", "sampled"] | None


@dataclass(frozen=True)
class BaseOptions:
    """Everything about a call that is not a tensor: the part that all losses have."""

    compute_dtype: torch.dtype
    reduction: str = "mean"
    ignore_index: int = -100
    temperature: float = 1.0
    return_stats: bool = False
    recompute: bool = False
    chunk_size: int | None = None
    least_memory: bool = False  # chunk_size="auto"
    accum_dtype: torch.dtype | None = None
    backend: str = "auto"
    autocast: bool = False  # which rounds a bias too
    max_scratch: int | None = None
    least_scratch: bool = False  # max_scratch="least"
    counting: str = ""  # max_counted is "promised" as a number, or is to be "read"
    max_counted: int | None = None  # the number, once it is known. No plan sees it
    fp8: bool = False  # grad_precision="fp8"
    sampled: bool = False  # grad_precision="sampled"
    grad_samples: int | None = None  # as planned: None where the gradients are exact
    traced: bool = False  # an operator or a checkpoint must know the results' shapes beforehand
    checkpoint: str = ""  # which run of an activation checkpoint it is: "forward" or "recompute"
    has_k_targets: bool = False  # there are K targets a token
    top_k: int = 0  # forward picks so many targets itself: each token's likeliest classes
    objective: bool = False  # one runs inside the pass
    # Of a head whose rows are spread over the ranks of a process group:
    shards: int = 0
    group_name: str = ""
    first_class: int = 0  # of this rank's rows
    vocab: int = 0  # of all ranks
    largest_shard: int = 0
    smallest_shard: int = 0
    sequence_parallel: bool = False  # a rank needs dX only for its own slice of the tokens

    @property
    def has_budget(self) -> bool:
        return self.least_scratch or self.max_scratch is not None

    @property
    def loss_dtype(self) -> torch.dtype:
        return torch.float64 if self.compute_dtype == torch.float64 else torch.float32

    def tempered(self, logit_scale: float, softcap: float | None) -> tuple[float, float | None]:
        """c * tanh(s * z / c) / t is the same softcap with the scale s / t and the cap c / t."""
        return logit_scale / self.temperature, softcap and softcap / self.temperature


@dataclass(frozen=True)
class Options(BaseOptions):
    """Of the cross-entropies."""

    label_smoothing: float = 0.0
    logit_scale: float = 1.0
    softcap: float | None = None
    z_loss: float = 0.0
    inplace_backward: bool = False
    scores: bool = False  # the results are `TokenScores`
    entropy: bool = False

    @property
    def has_statistics(self) -> bool:
        """Whether each token's lse and argmax are results."""
        return self.return_stats or self.scores

    @property
    def scale_and_cap(self) -> tuple[float, float | None]:
        return self.tempered(self.logit_scale, self.softcap)


@dataclass(frozen=True)
class DivergenceOptions(BaseOptions):
    """Of the Jensen-Shannon divergences. `compute_dtype` is the student's."""

    beta: float = 0.5
    student_logit_scale: float = 1.0
    student_softcap: float | None = None
    teacher_logit_scale: float = 1.0
    teacher_softcap: float | None = None
    teacher_dtype: torch.dtype = torch.float32
    cross_entropy_weight: float = 0.0


def fp8_refusal(cause: str) -> ValueError:
    return ValueError(f"grad_precision='fp8' cannot serve this call: {cause}")
