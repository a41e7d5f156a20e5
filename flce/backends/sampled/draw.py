"""Forward on the fused and cublas backends: their own loss, and a draw after each chunk."""

from collections.abc import Iterable

import torch

from flce.backends.base import BYTES_A_SECOND
from flce.backends.cublas import CublasBackend, CublasSteps
from flce.backends.fused import FusedBackend, FusedSteps
from flce.backends.sampled.base import join_corrections
from flce.backends.tiled import Scratch, TiledBackend
from flce.backends.tiled_steps import Projection, TiledSteps
from flce.kernels.sparse.draw import draw, pack_samples
from flce.operands import Array
from flce.runtime.launch import host_call
from flce.runtime.passes import Phase
from flce.runtime.workspace import floats


class _DrawSteps(TiledSteps):
    def run(self, chunks: Iterable[range]) -> None:
        super().run(chunks)
        samples, shard = self.workspace.samples, self.backend.shard
        self.steps.append(pack_samples(samples, self.workspace.results, self.criterion, shard))
        if self.options.shards:
            self.steps.append(host_call(join_corrections, samples, self.options))

    def logits_gemm(self, projection: Projection, classes: range, out: Array) -> None:
        super().logits_gemm(projection, classes, self.scratch.exps)  # type: ignore[safe-super]

    def finish_softmax(self, classes: range) -> None:
        super().finish_softmax(classes)
        scratch, workspace = self.scratch, self.workspace
        self.steps += draw(
            self.chunk, scratch.rows, self.statistics, workspace.results.softmax, scratch.exps,
            scratch.running_sums, workspace.offsets, workspace.samples,
        )  # fmt: skip


class _DrawBackend(TiledBackend):
    """Its plans have one "softmax" phase, over the whole vocabulary."""

    stored, gradient_mode = "logs", "row scale"

    def scratch(self, phase: Phase) -> Scratch:
        scratch = super().scratch(phase)
        logs = self.exps(self.classes, len(scratch.rows.labels), in_dw=False)
        logs.dtype = torch.float16 if self.dtype.itemsize == 2 else self.dtype
        return scratch._replace(exps=logs, running_sums=floats(logs.shape[1], len(logs)))

    def estimated_launches(self, phase: Phase) -> int:
        return super().estimated_launches(phase) + 2 * self.chunks(phase) + 1

    def gpu_seconds(self, phase: Phase) -> float:
        """Each chunk reads W once more, which takes power even where it takes no time."""
        of_weight = self.chunks(phase) * self.classes * self.hidden * self.dtype.itemsize
        return super().gpu_seconds(phase) + 0.1 * of_weight / BYTES_A_SECOND


class _FusedDrawSteps(_DrawSteps, FusedSteps):
    pass


class _CublasDrawSteps(_DrawSteps, CublasSteps):
    pass


class FusedDraw(_DrawBackend, FusedBackend):
    steps = _FusedDrawSteps


class CublasDraw(_DrawBackend, CublasBackend):
    steps = _CublasDrawSteps
