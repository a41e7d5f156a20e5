"""The cublas backend: PyTorch's GEMMs, with float32 logits stored for a few classes at a time.

cuBLAS needs its sizes on the host, so each run says how many rows of a chunk to multiply.
"""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from flce.backends import matmul
from flce.backends.base import BYTES_A_SECOND
from flce.backends.tiled import MOST_ROUNDED_SMOOTHING, WRITE_STEPS_A_BYTE, Scratch, TiledBackend
from flce.backends.tiled_steps import Projection, TiledSteps
from flce.integers import ceil_div, round_up, split
from flce.kernels.config import GEMM
from flce.kernels.gemm import cublas_epilogues as epilogues
from flce.kernels.gemm.wgrad import SmoothingTerm
from flce.operands import Array
from flce.runtime.launch import Call, Dynamic, Launch, Step
from flce.runtime.passes import Phase, Run
from flce.runtime.workspace import Buffer, floats

# The float32 logits stored at once. A narrow head has less work to hide each GEMM's last wave.
_LOGITS, _LOGITS_OF_A_NARROW_HEAD, _NARROW = 2**25, 2**26, 2048
_FEW_LOGITS, _LEANEST_LOGITS = 2**22, 2**20
_LEAST_PARTS = 3  # of a slice with more than `_FEW_LOGITS`, so that they take less than its E
_ROW_MULTIPLE = 16  # where E lies class by class, an odd number of rows would be slow


class CublasScratch(NamedTuple):
    logits: Array


def _multiplied_rows(run: Run, places: range, objective_chunk: int | None) -> int:
    """The first chunk writes dW, so it multiplies some rows even if none counts."""
    return round_up(max(run.counted_in(places, objective_chunk), places.start == 0), _ROW_MULTIPLE)


def _grid(run: Run, tiles: int, *chunk: Any) -> tuple[int, int, int]:
    return epilogues.grid_for(_multiplied_rows(run, *chunk), tiles)


def _ready_gemm(rows: int, sums_rows: bool, gemm: matmul.Gemm) -> Any:
    """Return the GEMM on a chunk's first rows. They are the rows of its result, or its depth."""
    left, right, out, add = gemm
    if not rows:
        return None
    if sums_rows:
        left, right = left[:, :rows], right[:rows]
    else:
        left, out = left[:rows], out[:rows]
    return matmul.function_for(left, out), (left, right, out, add)


class CublasSteps(TiledSteps):
    @staticmethod
    def finished(steps: list[Step]) -> list[Step]:
        for step in steps:
            if isinstance(step, Launch):
                step.without_pdl()  # only Hopper and later GPUs have it
        return steps

    @property
    def _own_chunk(self) -> tuple[range, int | None]:
        return self.places, self.index if self.has_objective else None

    def _multiply(self, gemms: Iterable[matmul.Gemm], sums_rows: bool = False) -> None:
        rows = Dynamic(_multiplied_rows, self._own_chunk)
        self.steps += [Call(_ready_gemm, (rows, sums_rows, x), returns_ready=True) for x in gemms]

    def _tiles(self, first: int, count: int) -> epilogues.Tiles:
        return epilogues.Tiles(Dynamic(_grid, (count, *self._own_chunk)), first, count)

    def _project(self, projection: Projection, classes: range, out: Array) -> None:
        weight = projection.weight[classes.start : classes.stop]
        widens = self.plan.problem.device.widens(weight.dtype)
        self._multiply(
            matmul.logits(projection.rows.inputs, weight, out[:, : len(classes)], widens)
        )

    def _logits(self, classes: range) -> Iterable[epilogues.Tiles]:
        """Store a slice's logits part by part. Yield each part's tiles, for its epilogue."""
        logits = self.scratch.own.logits
        for part in split(classes, logits.shape[1]):
            self._project(self.projection, part, logits)
            first = (part.start - classes.start) // GEMM.block_n
            yield self._tiles(first, ceil_div(len(part), GEMM.block_n))

    def logits_gemm(self, projection: Projection, classes: range, out: Array) -> None:
        rows, _, transform, statistics = projection
        if (stored := self.backend.stored) == "logits":
            tiles, logits = self._tiles(0, len(out)), _matrix(out, len(out) * GEMM.block_n)
            self._project(projection, classes, logits)
            self.steps.append(
                epilogues.logit_tiles(
                    tiles, self.chunk, rows, logits, classes, transform, statistics
                )
            )
            return
        out = None if self.backend.gradient_mode == "from logits" else out
        for tiles in self._logits(classes):
            self.steps.append(
                epilogues.exp_tiles(
                    tiles, self.chunk, rows, self.scratch.own.logits, classes, transform,
                    self.shard_criterion, statistics, out, not self.has_objective, stored,
                )
            )  # fmt: skip

    def _gradient_tiles(self, tiles: epilogues.Tiles, classes: range, out: Array) -> None:
        scratch = self.scratch
        self.steps.append(
            epilogues.gradient_tiles(
                tiles, self.chunk, scratch.rows, scratch.row_factors, scratch.own.logits, classes,
                self.transform, self.shard_criterion, out, scratch.rounding,
            )
        )  # fmt: skip

    def recompute_gemm(self, classes: range, out: Array) -> None:
        for tiles in self._logits(classes):
            self._gradient_tiles(tiles, classes, out)

    def finish_gradient(self, classes: range) -> None:
        if self.backend.gradient_mode != "from logits":
            return super().finish_gradient(classes)
        self.row_factors(self.scratch.rounding)
        exps = self.exps(classes)
        return self._gradient_tiles(self._tiles(0, len(exps)), classes, exps)

    def dgrad_gemm(self, exps: Array, weight: Array) -> None:
        out, add, widens = self.split_k.partials, not self.is_first_slice, self.backend.widens
        self._multiply(matmul.dgrad(_matrix(exps, len(weight)), weight, out, add, widens))

    def wgrad_gemm(self, exps: Array, out: Array, smoothing: SmoothingTerm | None) -> None:
        assert smoothing is None, "on this backend, it is in E"
        exps, inputs = _matrix(exps, len(out)), self.scratch.rows.inputs
        self._multiply(matmul.wgrad(exps, inputs, out, self.adds, self.backend.widens), True)


def _matrix(exps: Array, classes: int) -> Array:
    return exps.recast(exps.dtype, (exps.shape[1], classes), exps.strides[1:])


class CublasBackend(TiledBackend):
    steps = CublasSteps
    token_multiple, host_seconds = GEMM.block_m, 16e-6

    @functools.cached_property
    def gradient_mode(self) -> Any:
        smoothing = self.options.label_smoothing
        if smoothing > MOST_ROUNDED_SMOOTHING or (smoothing and self.options.softcap):
            return "from logits"
        # float16 lacks the range for one shift a row, and cuBLAS an epilogue for the smoothing.
        return "from exps" if smoothing or self.dtype == torch.float16 else "row scale"

    def exps(self, classes: int, rows: int, in_dw: bool) -> Buffer:
        """E is one matrix, which lies row by row, or in dW class by class."""
        tiles = ceil_div(classes, GEMM.block_n)
        row_step, class_step = (1, rows) if in_dw else (tiles * GEMM.block_n, 1)
        strides = (GEMM.block_n * class_step, row_step, class_step)
        return Buffer(self.dtype, (tiles, rows, GEMM.block_n), strides)

    def scratch(self, phase: Phase) -> Scratch:
        if phase.kind == "wgrad" or self.stored == "logits":
            return super().scratch(phase)
        logits = floats(round_up(phase.tokens, GEMM.block_m), self._logits_width(phase))
        return super().scratch(phase)._replace(own=CublasScratch(logits))

    def temporary_bytes(self, phase: Phase) -> int:
        if not self.widens or self.problem.device.interpreted:  # it should plan as a GPU does
            return 0
        classes = len(phase.wgrad_classes) if phase.kind == "wgrad" else phase.width
        return matmul.widened_bytes(round_up(phase.tokens, GEMM.block_m), self.hidden, classes)

    def variants(self, phase: Phase) -> Iterable[Phase]:
        phase = phase._replace(split_k_rows=round_up(phase.tokens, GEMM.block_m) * phase.with_dgrad)
        return [phase._replace(logits_width=width) for width in self._logits_widths(phase)]

    def _logits_widths(self, phase: Phase) -> list[int]:
        """Return the choices, the quickest first."""
        rows = round_up(phase.tokens, GEMM.block_m)
        share = round_up(ceil_div(phase.width, _LEAST_PARTS), GEMM.block_n) * rows
        most = _LOGITS_OF_A_NARROW_HEAD if self.hidden < _NARROW else _LOGITS
        sizes = (max(_FEW_LOGITS, min(most, share)), _FEW_LOGITS, _LEANEST_LOGITS, 0)
        return list({GEMM.block_n * max(1, x // rows // GEMM.block_n): None for x in sizes})

    def _logits_width(self, phase: Phase) -> int:
        whole = round_up(phase.width, GEMM.block_n)
        is_held = self.gradient_mode == "from logits" and phase.kind == "softmax"
        if self.stored == "logits" or (is_held and phase.makes_gradients):
            return whole
        return min(whole, phase.logits_width or self._logits_widths(phase)[0])

    def _grown_for_wgrad(self, tokens: int) -> int:
        return max(tokens, min(4096, self.tokens // 2))  # it has its logits to move as well

    def _gemm_launches(self, classes: int) -> int:
        return ceil_div(classes, matmul.classes_at_once(classes, self.widens))

    def _logits_launches(self, phase: Phase, classes: int) -> int:
        whole, rest = divmod(classes, width := self._logits_width(phase))
        return whole * (self._gemm_launches(width) + 1) + (rest and self._gemm_launches(rest) + 1)

    def _slice_seconds(self, phase: Phase, classes: int) -> float:
        hidden, tokens, itemsize = self.hidden, phase.tokens, self.dtype.itemsize
        width, writing = min(classes, self._logits_width(phase)), 4 * WRITE_STEPS_A_BYTE
        tiles = ceil_div(tokens, GEMM.block_m) * ceil_div(width, GEMM.block_n)
        moved = itemsize * (width + tokens) * hidden
        total = classes / width * self._gemm_seconds(tiles, hidden, writing, moved)
        passes = 1 if self.has_row_scale or phase.kind == "recompute" else 3
        moved = 4 + passes * itemsize * phase.makes_gradients  # by the kernels, for each logit
        total += moved * tokens * classes / BYTES_A_SECOND
        if phase.with_dgrad:
            tiles = self.hidden_tiles * ceil_div(tokens, GEMM.block_n)
            splits, moved = max(1, self.sms // tiles), itemsize * classes * (hidden + tokens)
            total += self._gemm_seconds(tiles * splits, ceil_div(classes, splits), writing, moved)
        return total
