"""What sampled gradients share on every backend: backward's layout, K targets, and shards."""

import torch
from torch import Tensor

from flce.backends.base import HeadBackend
from flce.backends.portable.gathered_targets import BYTES_A_TARGET, ChunkTargets
from flce.integers import split
from flce.operands import SparseGradient
from flce.options import Options
from flce.problem import Problem
from flce.runtime import shards
from flce.runtime.passes import BackendName, Phase
from flce.runtime.workspace import Workspace

_SLOTS_AT_ONCE = 2**19  # while K targets get their terms
_BYTES_A_SAMPLE = 48  # a bound on the temporaries that look for it among the K targets


class SparseBackend(HeadBackend):
    """Backward, in one "sparse" phase. It has no choices, and so no costs to rank them by."""

    class_multiple = least_tokens = token_multiple = 1
    host_seconds, reads_count = 0.0, True

    def __init__(self, problem: Problem, name: BackendName, reason: str) -> None:
        super().__init__(problem, name, reason)
        self.slots = 1 + problem.k_targets + self.options.grad_samples  # of a token

    def gemms(self, phase: Phase) -> float:
        return (phase.with_dgrad + self.wants_weight) * self.slots / self.vocab

    def gpu_seconds(self, phase: Phase) -> float:
        return 0.0

    def quickest_chunk(self, grad_weight_dtype: torch.dtype | None) -> int:
        return self.tokens

    def accumulator_dtype(self, dtype: torch.dtype, chunks: int) -> torch.dtype:
        """Each element of dW is summed in float32 or wider, and rounded once."""
        return dtype

    @property
    def target_bytes(self) -> int:
        """A bound on what `add_k_targets` allocates."""
        k_targets, samples = self.problem.k_targets, self.options.grad_samples
        tokens = min(self.tokens, _tokens_at_once(self.slots))
        return k_targets and tokens * (k_targets * BYTES_A_TARGET + samples * _BYTES_A_SAMPLE)


def _tokens_at_once(slots: int) -> int:
    return max(1, _SLOTS_AT_ONCE // slots)


def add_k_targets(workspace: Workspace, gradient: SparseGradient, shard: range) -> None:
    """Give each distinct target its exact term, in place of any sample of the same class."""
    count, k_targets = workspace.targets.ids.shape
    own, drawn = slice(1, 1 + k_targets), slice(1 + k_targets, None)
    gradient.terms[count:, own] = 0
    for chunk in split(range(count), _tokens_at_once(gradient.terms.shape[1])):
        tokens = slice(chunk.start, chunk.stop)
        targets = ChunkTargets(workspace.targets, tokens, workspace.transform, workspace.criterion)
        terms, _, scale, is_first = targets.gradients(
            workspace.results.softmax, workspace.grad_output
        )
        rows, in_shard = targets.columns(shard)
        gradient.classes[tokens, own] = rows.where(in_shard & is_first, -1)
        gradient.terms[tokens, own] = (terms * scale).where(in_shard & is_first, 0)
        ordered = gradient.classes[tokens, own].sort(1).values.contiguous()
        classes = gradient.classes[tokens, drawn].contiguous()
        nearest = torch.searchsorted(ordered, classes).clamp_max_(k_targets - 1)
        gradient.terms[tokens, drawn].masked_fill_(ordered.gather(1, nearest) == classes, 0)


def join_corrections(samples: Tensor, options: Options) -> None:
    """Add up the ranks' parts of slot 0's probability, for the rank that has the target."""
    parts = samples[:, 1, 0].clone()
    shards.add_up(parts, options)
    samples[:, 1, 0] = parts
