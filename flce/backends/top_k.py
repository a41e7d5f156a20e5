"""The forward of `linear_topk` on the fused and cublas backends."""

import torch

from flce.backends.cublas import CublasBackend, CublasSteps
from flce.backends.fused import FusedBackend, FusedSteps
from flce.backends.tiled import Scratch, TiledBackend
from flce.backends.tiled_steps import TiledSteps
from flce.integers import even_size
from flce.kernels.config import GEMM
from flce.kernels.gemm.logits_gemm import TileStatistics
from flce.kernels.gemm.top_k import candidates_a_row, select_top_k
from flce.runtime.passes import Phase
from flce.runtime.workspace import Buffer

_CHUNK_LOGITS = 2**27


class _TopKSteps(TiledSteps):
    def finish_softmax(self, classes: range) -> None:
        scratch = self.scratch
        self.logits_gemm(self.projection, classes, scratch.exps)
        self.steps.append(
            select_top_k(
                self.chunk, scratch.exps, self.statistics, scratch.rows.target_logit,
                scratch.candidates, self.workspace.results,
            )
        )  # fmt: skip


class _TopKBackend(TiledBackend):
    """Its plans have one "softmax" phase, over the whole vocabulary."""

    stored, gradient_mode = "logits", "row scale"

    def can_slice(self, with_dgrad: bool) -> bool:
        return False

    def statistics(self, phase: Phase) -> TileStatistics:
        return super().statistics(phase)._replace(argmax=False)

    def scratch(self, phase: Phase) -> Scratch:
        scratch = super().scratch(phase)
        rows = len(scratch.rows.labels)
        candidates = Buffer(torch.int32, (rows, candidates_a_row(self.options.top_k)))
        return scratch._replace(exps=self.stored_logits(self.classes, rows), candidates=candidates)

    def quickest_chunk(self, grad_weight_dtype: torch.dtype | None) -> int:
        return even_size(self.tokens, self.tokens_for_logits(_CHUNK_LOGITS), GEMM.block_m)


class _FusedSteps(_TopKSteps, FusedSteps):
    pass


class _CublasSteps(_TopKSteps, CublasSteps):
    pass


class FusedTopK(_TopKBackend, FusedBackend):
    steps = _FusedSteps


class CublasTopK(_TopKBackend, CublasBackend):
    steps = _CublasSteps
