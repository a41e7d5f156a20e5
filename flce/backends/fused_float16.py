"""float16 on the fused backend. Its range is too small for E with one scale a row."""

import torch

from flce.backends.base import BYTES_A_SECOND
from flce.backends.fused import FusedBackend, FusedSteps
from flce.backends.tiled import Scratch
from flce.kernels.gemm.weight_range import WeightRange, fit_range
from flce.operands import Array
from flce.runtime.passes import Phase
from flce.runtime.workspace import floats


class _Float16Steps(FusedSteps):
    def wgrad_factor(self, out: Array) -> Array:
        workspace, scratch = self.workspace, self.scratch
        if workspace.unit is None or out.dtype != torch.float16:
            return None
        launches, factor = fit_range(
            self.chunk, self.index, scratch.rows.inputs, scratch.row_factors,
            workspace.results.softmax, self.vocab, self.criterion, scratch.own.float16, out,
            workspace.unit, self.sms,
        )  # fmt: skip
        self.steps += launches
        return factor


class Float16Backend(FusedBackend):
    steps, gradient_mode, has_lean_default = _Float16Steps, "from exps", False

    def sums_in_float16(self, chunks: int) -> bool:
        """A traced call has promised the float32 dW that any backend can make."""
        is_narrow = self.accumulator_dtype(self.weight_dtype, chunks) == torch.float16
        return is_narrow and self.wants_weight and not (self.options.traced or self.needs_recompute)

    def scratch(self, phase: Phase) -> Scratch:
        scratch = super().scratch(phase)
        if phase.kind != "softmax" or not phase.wgrad_classes:
            return scratch
        own = WeightRange(floats(len(scratch.rows.labels)), floats(2, 2))
        return scratch._replace(own=scratch.own._replace(float16=own))

    def _slice_seconds(self, phase: Phase, classes: int) -> float:
        moved = 4 * phase.tokens * classes * (phase.kind == "softmax" and phase.makes_gradients)
        return super()._slice_seconds(phase, classes) + moved / BYTES_A_SECOND
