"""The fused backend: three Triton GEMMs for Hopper, with the softmax in an epilogue."""

import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from flce.backends.tiled import MOST_ROUNDED_SMOOTHING, WRITE_STEPS_A_BYTE, Scratch, TiledBackend
from flce.backends.tiled_steps import Projection, TiledSteps
from flce.integers import ceil_div, round_up
from flce.kernels.config import GEMM, MOST_SPLITS, STEPS_TO_WRITE_A_TILE
from flce.kernels.gemm.dgrad import dgrad
from flce.kernels.gemm.logits_gemm import logits_gemm
from flce.kernels.gemm.recompute_gemm import recompute_gemm
from flce.kernels.gemm.redo import decide_redo
from flce.kernels.gemm.wgrad import SmoothingTerm, wgrad
from flce.operands import Array
from flce.runtime.launch import Step
from flce.runtime.passes import PassPlan, Phase
from flce.runtime.workspace import Buffer, floats

_EXP_STEPS = 3.5  # what the logits GEMM's epilogue costs, in steps of its main loop
_SPARE_SPLITS, _SPARE_WAVES = 3, 5  # of partial sums for a last chunk, whichever is less
_CHEAP_SPLITS = 2  # of dgrad; avoiding so few is not worth a larger chunk
# How far a chunk may grow to fill its waves: the usual one, one that was evened, and any.
_USUAL_GROWTH, _EVENED_GROWTH, _MOST_GROWN_LOGITS = 1.75, 1.25, 2**30
_FULL_WAVES = 0.96


class RedoScratch(NamedTuple):
    """What a redo needs beside the buffers of the phase that it repeats."""

    counts: Array
    row_factors: Array
    row_scale: Array
    column_sums: Array


class FusedScratch(NamedTuple):
    splits: Array  # that dgrad has chosen
    redo: RedoScratch | None
    fp8: Any = None
    float16: Any = None


class FusedSteps(TiledSteps):
    def run(self, chunks: Iterable[range]) -> None:
        super().run(chunks)
        if self.scratch.own.redo is not None and not self.plan.waits_to_redo:
            _Redo(self.plan, self.phase, self.scratch, self.steps).run(chunks)

    def chosen_splits(self) -> Array:
        return self.scratch.own.splits

    def logits_gemm(self, projection: Projection, classes: range, out: Array) -> None:
        rows, weight, transform, statistics = projection
        self.steps.append(
            logits_gemm(
                self.chunk, rows, weight, classes, transform, self.shard_criterion, statistics, out,
                not self.has_objective, self.backend.stored, self.sms,
            )
        )  # fmt: skip

    def recompute_gemm(self, classes: range, out: Array) -> None:
        self.steps.append(
            recompute_gemm(
                self.chunk, self.scratch.rows, self.head.weight, classes, self.transform,
                self.shard_criterion, self.scratch.row_factors, out, self.scratch.rounding,
                self.sms,
            )
        )  # fmt: skip

    def dgrad_gemm(self, exps: Array, weight: Array) -> None:
        add = not self.is_first_slice
        self.steps.append(dgrad(self.chunk, exps, weight, self.split_k, add, self.sms))

    def wgrad_gemm(self, exps: Array, out: Array, smoothing: SmoothingTerm | None) -> None:
        inputs, factor = self.scratch.rows.inputs, self.wgrad_factor(out)
        self.steps.append(
            wgrad(self.chunk, exps, inputs, out, self.adds, smoothing, factor, self.sms)
        )

    def wgrad_factor(self, out: Array) -> Array:
        return None


class _Redo(FusedSteps):
    """Makes a phase's gradients again if they were wrong or inexact, without asking the host.

    Its launches always run. Where no redo is needed they find that no token counts, and do nothing.
    """

    zeroes_ignored = False

    def __init__(self, plan: PassPlan, phase: Phase, given: Scratch, steps: list[Step]) -> None:
        own, rounding, shared = given.own.redo, None, given.shared
        if phase.with_dgrad:  # the rounding errors take the start of the partial sums
            rounding = shared.recast(torch.float32, _rounding_shape(phase))
            shared = shared[math.prod(rounding.shape) :]
            fitting = len(shared) // given.rows.inputs.shape[1]
            phase = phase._replace(split_k_rows=min(phase.split_k_rows, fitting))
        scratch = Scratch(
            given.rows, given.exps, given.accumulator, shared, rounding, own.row_scale,
            own.row_factors, own.column_sums, own=given.own._replace(redo=None),
        )  # fmt: skip
        super().__init__(plan, phase._replace(kind="recompute"), scratch, steps)
        counts, self.order = self.order.counts, self.order._replace(counts=own.counts)
        weight = bias = None
        if classes := phase.wgrad_classes:
            weight = self.out.weight and self.weight_rows(classes)
            bias = self.out.bias and self.out.bias[: len(classes)]
        excess_error = self.workspace.excess_error
        steps.append(decide_redo(excess_error, counts, own.counts, weight, bias, self.sms))

    def load(self, index: int, places: range) -> None:
        super().load(index, places)
        self.adds = True  # either to zeros, or nothing to the gradients that stay


def _rounding_shape(phase: Phase) -> tuple[int, int]:
    return ceil_div(phase.width, GEMM.block_n), round_up(phase.tokens, GEMM.block_m)


class FusedBackend(TiledBackend):
    steps: type[TiledSteps] = FusedSteps
    token_multiple, host_seconds = GEMM.block_n, 6e-6
    reads_count = has_lean_default = True

    @property
    def needs_recompute(self) -> bool:  # type: ignore[override]
        """The forward rounds p and then subtracts the smoothing. Too much would cancel p."""
        return self.options.label_smoothing > MOST_ROUNDED_SMOOTHING

    def scratch(self, phase: Phase) -> Scratch:
        scratch, redo = super().scratch(phase), None
        if self.may_redo(phase):
            again = super().scratch(phase._replace(kind="recompute"))
            counts = Buffer(torch.int32, (2,))
            redo = RedoScratch(counts, again.row_factors, again.row_scale, again.column_sums)
            if phase.with_dgrad:
                one_split = round_up(phase.tokens, GEMM.block_n) * self.hidden
                least = math.prod(_rounding_shape(phase)) + one_split
                scratch = scratch._replace(shared=floats(max(len(scratch.shared), least)))
        splits = Buffer(torch.int32) if phase.with_dgrad else None
        return scratch._replace(own=FusedScratch(splits, redo))

    def estimated_launches(self, phase: Phase) -> int:
        again = phase._replace(kind="recompute") if self.may_redo(phase) else None
        return super().estimated_launches(phase) + (
            1 + super().estimated_launches(again) if again else 0
        )

    def _slice_seconds(self, phase: Phase, classes: int) -> float:
        hidden, tokens = self.hidden, phase.tokens
        moved = 2 * classes * (hidden + tokens * phase.makes_gradients)
        tiles = ceil_div(tokens, GEMM.block_m) * ceil_div(classes, GEMM.block_n)
        total = self._gemm_seconds(tiles, hidden, _EXP_STEPS, moved)
        if phase.with_dgrad:
            rows = round_up(tokens, GEMM.block_n)
            splits = min(phase.split_k_rows // rows, self._best_splits(rows, phase.width))
            tiles, depth = self._dgrad_tiles(rows) * splits, ceil_div(classes, splits)
            total += self._gemm_seconds(tiles, depth, 4 * WRITE_STEPS_A_BYTE, moved)
        return total

    def _dgrad_tiles(self, rows: int) -> int:
        """Without split-K."""
        return self.hidden_tiles * ceil_div(rows, GEMM.block_n)

    def _best_splits(self, rows: int, classes: int) -> int:
        return _fewest_good_splits(
            self._dgrad_tiles(rows), ceil_div(classes, GEMM.block_k), self.sms
        )

    def good_chunks(self) -> Iterable[int]:
        """Those whose dgrad is whole waves."""
        sms = (self.sms // 2, self.sms, 2 * self.sms)
        return [GEMM.block_n * max(1, each // self.hidden_tiles) for each in sms]

    def variants(self, phase: Phase) -> Iterable[Phase]:
        if not phase.with_dgrad:
            return (phase,)
        rows = round_up(phase.tokens, GEMM.block_n)
        best, one_wave = self._best_splits(rows, phase.width), self.sms // self._dgrad_tiles(rows)
        choices = dict.fromkeys([best, min(best, max(1, one_wave)), 1])
        return [phase._replace(split_k_rows=splits * rows) for splits in choices]

    def quickest(self, phase: Phase) -> Phase:
        """Leave memory to split the last chunk, whose counted tokens only the device knows."""
        phase = super().quickest(phase)
        is_lean = phase.kind != "softmax" or phase.saves_exps or self.options.recompute
        if is_lean or not phase.with_dgrad:
            return phase
        in_waves = _SPARE_WAVES * self.sms // self.hidden_tiles * GEMM.block_n
        spare = min(_SPARE_SPLITS * round_up(phase.tokens, GEMM.block_n), in_waves)
        return phase._replace(split_k_rows=max(phase.split_k_rows, spare))

    def _grown_for_wgrad(self, tokens: int) -> int:
        if self._best_splits(tokens, self.widest_shard) <= _CHEAP_SPLITS:
            return tokens
        most = min(_USUAL_GROWTH * tokens, _MOST_GROWN_LOGITS / self.widest_shard)
        return self._in_whole_waves(tokens, most)

    def _evened(self, tokens: int) -> int:
        even = super()._evened(tokens)
        return self._in_whole_waves(even, min(_EVENED_GROWTH * even, tokens))

    def _in_whole_waves(self, tokens: int, most: float) -> int:
        """Grow a chunk until dgrad fills its waves, but never to all tokens and all the logits."""
        for larger in range(tokens, min(int(most) + 1, self.tokens), GEMM.block_n):
            if (tiles := self._dgrad_tiles(larger)) >= _FULL_WAVES * round_up(tiles, self.sms):
                return larger
        return tokens


@functools.lru_cache(maxsize=1024)
def _fewest_good_splits(tiles: int, steps: int, sms: int) -> int:
    """Return the fewest splits with which dgrad is near its quickest. The kernel picks likewise."""
    costs = [
        ceil_div(tiles * splits, sms) * (ceil_div(steps, splits) + STEPS_TO_WRITE_A_TILE)
        for splits in range(1, MOST_SPLITS + 1)
    ]
    good_enough = 1.04 * min(costs)
    return next(splits for splits, cost in enumerate(costs, 1) if cost <= good_enough)
