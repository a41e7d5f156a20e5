"""A KL divergence on the fused backend, which stores no logits. See `kl_gemm`."""

import torch

from flce.backends.distillation import DistillationSteps, FusedDistillation
from flce.backends.fused import FusedSteps
from flce.backends.tiled import Scratch
from flce.kernels.config import KL_GEMM
from flce.kernels.divergence.kl_gemm import TileTerms, kl_gemm
from flce.kernels.divergence.kl_tiles import gradient_of_tiles, sum_tiles
from flce.operands import Array
from flce.runtime.passes import Phase
from flce.runtime.workspace import floats


class _KlSteps(DistillationSteps, FusedSteps):
    """Only its "softmax" phases differ from those of any divergence."""

    def finish_softmax(self, classes: range) -> None:
        workspace, scratch, own = self.workspace, self.scratch, self.own
        student = self.head._replace(input=scratch.rows.inputs)
        teacher = workspace.teacher._replace(input=own.teacher_rows.inputs)
        terms = TileTerms(*self.stored) if self.phase.makes_gradients else None
        tiles = self.sides, own.own_kls
        self.steps.append(
            kl_gemm(self.chunk, student, teacher, self.distillation, *tiles, terms, self.sms)
        )
        whole = self.joined()
        self.steps.append(sum_tiles(self.chunk, *tiles, whole, self.distillation, own.sums))
        self.finish_tokens(whole)
        if terms is not None:
            self.steps += gradient_of_tiles(
                self.chunk, *tiles, terms, workspace.softmaxes, self.distillation, self.criterion,
                workspace.grad_output, scratch.exps, scratch.row_scale, scratch.rounding,
            )  # fmt: skip


class FusedKl(FusedDistillation):
    steps, tile_classes = _KlSteps, KL_GEMM.block_n
    stored_bytes, passed_bytes = 4.25, 6  # with the tiles' statistics

    def can_slice(self, with_dgrad: bool) -> bool:
        return False  # the loss alone stores nothing

    def stored_of_a_side(self, phase: Phase, rows: int) -> Array:
        stored = super().stored_of_a_side(phase, rows)
        if phase.kind != "softmax":
            return stored
        return stored.recast(torch.float16, stored.shape) if phase.makes_gradients else None

    def scratch(self, phase: Phase) -> Scratch:
        scratch = super().scratch(phase)
        if phase.kind != "softmax":
            return scratch
        own = scratch.distillation._replace(own_kls=floats(*scratch.statistics.shape[1:]))
        rounding = scratch.rounding and floats(*scratch.exps.shape[:2])
        return scratch._replace(distillation=own, rounding=rounding)
