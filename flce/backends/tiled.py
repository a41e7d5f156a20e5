"""What the fused and cublas backends share: E in tiles, and a recorded program for each pass.

This file has their buffers and their costs, and `tiled_pass` and `tiled_steps` their launches.
"""

import abc
import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from flce.backends.base import BYTES_A_SECOND, FLOPS, HeadBackend
from flce.backends.tiled_pass import Chunking, record_pass, record_phase
from flce.backends.tiled_steps import TiledSteps
from flce.integers import ceil_div, even_size, round_up
from flce.kernels.config import GEMM, SUMMED_ROWS, Stored
from flce.kernels.gemm.chunk import TokenOrder
from flce.kernels.gemm.gather import ChunkRows
from flce.kernels.gemm.logits_gemm import TileStatistics
from flce.kernels.gemm.recompute_gemm import FACTORS_A_ROW
from flce.kernels.rows.scale import scaling_after
from flce.operands import Array, Criterion, Results
from flce.runtime.launch import Launch, Step
from flce.runtime.passes import PassPlan, Phase, Run, Schedule
from flce.runtime.program import PROGRAMS, Program
from flce.runtime.workspace import SAVED, SCRATCH, Allocator, Buffer, Workspace, floats

MOST_ROUNDED_SMOOTHING = 0.5  # more, subtracted from a rounded softmax, could cancel it
WRITE_STEPS_A_BYTE = 1.5  # what writing a tile costs, in steps of a GEMM's main loop
_LAUNCH_SECONDS = 6e-6
_STEP_FLOPS = 2 * GEMM.block_m * GEMM.block_n * GEMM.block_k
_CHUNK_LOGITS = 2**28  # a chunk of a small vocabulary may have more tokens, up to this


class PassBuffers(NamedTuple):
    counts: Array  # see `TokenOrder`
    sorted_targets: Array  # with K targets, in a pass that makes gradients


class Scratch(NamedTuple):
    """A phase's buffers. Rows are those of one chunk, padded to whole tiles."""

    rows: ChunkRows
    exps: Array  # of one slice
    accumulator: Array
    # It holds in turn the tiles' statistics, dgrad's partial sums, and the groups of a column sum.
    shared: Array = None
    rounding: Array = None  # see `Rounding`
    row_scale: Array = None
    row_factors: Array = None
    column_sums: Array = None  # for the bias gradient, where `shared` is in use
    # Where dgrad goes in slices, and so is in `shared` while the statistics are still needed:
    statistics: Array = None
    carried: Array = None
    # The factors of label smoothing's rank-one terms:
    uniform: Array = None
    input_sum: Array = None
    input_sum_groups: Array = None
    weight_sum: Array = None
    # The statistics of this shard, and of all shards:
    shard_statistics: Array = None
    all_statistics: Array = None
    order: TokenOrder | None = None  # of an objective's chunk
    running_sums: Array = None  # of each row's tiles, for sampling
    candidates: Array = None  # for the top k
    distillation: Any = None  # a `DistillationScratch`
    own: Any = None  # of the fused or the cublas backend


class Saved(NamedTuple):
    """These members of `Scratch`, for all tokens."""

    exps: Array
    row_scale: Array
    uniform: Array
    inputs: Array  # unless wgrad runs in the same pass, and can read X


class TiledBackend(HeadBackend):
    class_multiple, least_tokens, is_tiled = GEMM.block_n, GEMM.block_m, True
    steps: type[TiledSteps]
    tile_classes = GEMM.block_n  # of the tiles whose statistics it keeps
    checks_labels = True  # or else they only say which tokens to ignore

    @property
    def gradient_mode(self) -> Literal["row scale", "from exps", "from logits"]:
        """How a "softmax" phase gets its logit gradient.

        Either that is E times one scale a row, or a kernel makes it from E or from float32 logits.
        """
        return "row scale"

    @property
    def stored(self) -> Stored:
        return "shares" if self.gradient_mode == "from exps" else "exps"

    @functools.cached_property
    def has_row_scale(self) -> bool:
        return self.gradient_mode == "row scale"

    @functools.cached_property
    def has_rank_one_terms(self) -> bool:
        """Whether label smoothing is subtracted from dX and dW, and not from E."""
        return self.has_row_scale and bool(self.options.label_smoothing)

    @functools.cached_property
    def hidden_tiles(self) -> int:
        return ceil_div(self.hidden, GEMM.block_m)

    @property
    def takes_log_of_exps(self) -> bool:
        """Whether the gradient needs the logits, and has only the logarithm of a 16-bit E."""
        options = self.options
        needs_logits = options.objective and (options.entropy or options.softcap is not None)
        return needs_logits and self.dtype.itemsize == 2

    def may_redo(self, phase: Phase) -> bool:
        return (phase.kind == "softmax" and self.takes_log_of_exps) or super().may_redo(phase)

    # Buffers

    def workspace(self, memory: Allocator, made: Results, schedule: Schedule) -> Workspace:
        workspace = super().workspace(memory, made, schedule)
        counts = memory.new(torch.int32, 2, owner=SAVED if schedule == "save" else SCRATCH)
        keys = workspace.targets and workspace.targets.gradient
        keys = keys and memory.per_token(torch.int64, self.problem.k_targets)
        return workspace._replace(own=PassBuffers(counts, keys))

    def for_wgrad(self, workspace: Workspace, forward: Workspace) -> Workspace:
        weights = forward.criterion.smoothing_weight
        return workspace._replace(criterion=Criterion(forward.target, 0, smoothing_weight=weights))

    def exps(self, classes: int, rows: int, in_dw: bool) -> Buffer:
        """E is (class tiles, rows, BLOCK_N). In dW, some classes' E must be one run of memory."""
        return Buffer(self.dtype, (ceil_div(classes, GEMM.block_n), rows, GEMM.block_n))

    def stored_logits(self, classes: int, rows: int) -> Buffer:
        logits = self.exps(classes, rows, in_dw=False)
        return logits.recast(torch.float32, logits.shape, logits.strides)

    def can_slice(self, with_dgrad: bool) -> bool:
        return super().can_slice(with_dgrad) and (self.has_row_scale or not with_dgrad)

    def statistics(self, phase: Phase) -> TileStatistics:
        """Say which statistics a "softmax" phase keeps of each tile."""
        options = self.options
        has_exps = self.gradient_mode != "from logits"
        is_capped = bool(options.softcap) and has_exps and not options.objective
        return TileStatistics(
            peak=True, exp_sum=True, logit_sum=bool(options.label_smoothing),
            argmax=options.has_statistics, moment=options.entropy, shift=False,
            capped_sum=phase.with_dgrad and is_capped,
        )  # fmt: skip

    def shard_statistics(self, phase: Phase) -> TileStatistics:
        return self.statistics(phase)._replace(shift=True, capped_sum=False)

    def saved(self, phase: Phase) -> Saved:
        rows, in_dw = round_up(self.tokens, GEMM.block_m), phase.saved_at is not None
        inputs = None if in_dw else Buffer(self.dtype, (rows, self.hidden))
        exps = self.exps(len(phase.wgrad_classes), rows, in_dw)
        return Saved(exps, floats(rows), floats(rows, when=self.has_rank_one_terms), inputs)

    def scratch(self, phase: Phase) -> Scratch:
        rows, has_logits = round_up(phase.tokens, GEMM.block_m), phase.kind != "wgrad"
        gathered = ChunkRows(
            None if phase.saves_for_backward else Buffer(self.dtype, (rows, self.hidden)),
            Buffer(torch.int32, (rows,)) if has_logits else None,
            floats(rows, when=has_logits),
            floats(rows, when=has_logits and self.problem.operands.temperatures),
        )
        exps = None
        if phase.makes_gradients and phase.width and not phase.saves_exps:
            exps = self.exps(phase.width, rows, phase.saved_at is not None)
        common, groups = (gathered, exps, self.accumulator(phase)), ceil_div(rows, SUMMED_ROWS)
        if phase.kind == "softmax":
            return self._softmax_scratch(phase, rows, common)
        if phase.kind == "recompute":
            has_bias = self.wants_bias and phase.wgrad_classes
            return Scratch(
                *common, shared=floats(phase.split_k_rows * self.hidden, when=phase.with_dgrad),
                rounding=floats(ceil_div(phase.width, GEMM.block_n), rows, when=phase.with_dgrad),
                row_factors=floats(rows, FACTORS_A_ROW), row_scale=floats(rows, when=has_bias),
                column_sums=floats(groups * phase.width, when=has_bias),
            )  # fmt: skip
        smooths = self.has_rank_one_terms
        summed = max(len(phase.wgrad_classes) * self.wants_bias, self.hidden * smooths)
        return Scratch(
            *common, row_scale=floats(rows), column_sums=floats(groups, summed, when=summed),
            uniform=floats(rows, when=smooths), input_sum=floats(self.hidden, when=smooths),
        )  # fmt: skip

    def _softmax_scratch(self, phase: Phase, rows: int, common: tuple[Any, Any, Any]) -> Scratch:
        hidden, shards, smooths = self.hidden, self.options.shards, self.has_rank_one_terms
        groups, class_tiles = ceil_div(rows, SUMMED_ROWS), ceil_div(self.classes, self.tile_classes)
        has_scales = phase.makes_gradients and not phase.saves_exps
        wgrad_classes = len(phase.wgrad_classes) * (not phase.saves_exps)
        sums_inputs = smooths and wgrad_classes and self.wants_weight
        sums_weight, is_sliced = smooths and phase.with_dgrad, phase.with_dgrad and phase.is_sliced
        statistics = self.statistics(phase).count(True) * class_tiles * rows
        shared = max(
            0 if is_sliced else statistics,
            phase.split_k_rows * hidden,
            groups * wgrad_classes * self.wants_bias,
            ceil_div(self.classes, SUMMED_ROWS) * hidden * sums_weight,
        )
        rounded_tiles = 1 if self.has_row_scale else ceil_div(phase.width, GEMM.block_n)
        planes, order = sum(map(bool, self.shard_statistics(phase))) if shards else 0, None
        has_factors = phase.makes_gradients and not self.has_row_scale
        if self.options.objective:
            order = TokenOrder(Buffer(torch.int64, (rows,)), Buffer(torch.int32, (2,)))
        return Scratch(
            *common, shared=floats(shared), row_scale=floats(rows, when=has_scales),
            rounding=floats(rounded_tiles, rows, when=phase.with_dgrad),
            row_factors=floats(rows, FACTORS_A_ROW, when=has_factors),
            statistics=floats(statistics, when=is_sliced), carried=floats(rows, 2, when=is_sliced),
            uniform=floats(rows, when=has_scales and smooths),
            input_sum=floats(hidden, when=sums_inputs),
            input_sum_groups=floats(groups, hidden, when=sums_inputs),
            weight_sum=floats(hidden, when=sums_weight),
            shard_statistics=floats(planes, rows, when=shards),
            all_statistics=floats(shards, planes, rows, when=shards), order=order,
        )  # fmt: skip

    # Launches

    def program(self, plan: PassPlan, run: Run) -> Program:
        return PROGRAMS.get(_record, plan, *[self._chunking(x.phase, run) for x in plan.phases])

    def run(self, plan: PassPlan, run: Run) -> None:
        self.program(plan, run).run(run)

    def _chunking(self, phase: Phase, run: Run) -> Chunking:
        size, options = run.tokens_a_chunk(phase), self.options
        is_free = self.compacts and not (options.objective or options.chunk_size)
        if not is_free or (count := ceil_div(run.most_counted, size)) < 2:
            return Chunking(ceil_div(run.tokens, size))
        # A last chunk of a few counted tokens would still read W twice and rewrite dW.
        even = min(size, even_size(run.most_counted, size, GEMM.block_m))
        return Chunking(count + ceil_div(max(0, run.tokens - count * even), size), count, even)

    def launches(self, plan: PassPlan, run: Run) -> int:
        """Every chunk of a phase but the first has the same launches, so record only two."""

        def count(steps: list[Step]) -> int:
            return sum(step.is_launch for step in steps)

        total = count(record_pass(plan, ()))
        for placed in plan.phases:
            total += (first := count(record_phase(plan, placed, Chunking(1))))
            if (chunks := self._chunking(placed.phase, run).chunks) > 1:
                total += (chunks - 1) * (count(record_phase(plan, placed, Chunking(2))) - first)
        return total

    # Costs

    def _gemm_launches(self, classes: int) -> int:
        """Return the launches of dgrad or wgrad for a slice."""
        return 1

    def _logits_launches(self, phase: Phase, classes: int) -> int:
        return 1

    def estimated_launches(self, phase: Phase) -> int:
        weight, bias, targets = self.wants_weight, self.wants_bias, self.options.has_k_targets
        smooths, gemm = self.has_rank_one_terms, self._gemm_launches
        if phase.kind == "wgrad":
            gemms = sum(each.copied + gemm(len(each.classes)) for each in phase.slices)
            return 1 + 3 * smooths + 2 * bias + gemms
        slices, once = ceil_div(len(phase.classes), phase.width), int(phase.accumulator is not None)
        a_chunk = 2 + _in_slices(phase, phase.classes, lambda x: self._logits_launches(phase, x))
        a_chunk += phase.with_dgrad * _in_slices(phase, phase.classes, gemm)
        if not phase.saves_exps:
            a_chunk += _in_slices(phase, phase.wgrad_classes, lambda x: weight * gemm(x) + 2 * bias)
        if phase.kind == "recompute":
            return once + self.chunks(phase) * (a_chunk + slices * targets + phase.with_dgrad)
        scales_x = (
            bool(phase.wgrad_classes) and weight and not phase.saves_exps and self.has_row_scale
        )
        a_chunk += bool(self.options.shards) + phase.with_dgrad * (slices - 1)
        a_chunk += self.options.objective * (2 + 2 * targets) + (phase.with_dgrad or scales_x)
        a_chunk += 2 * (scales_x and smooths) + 2 * (
            phase.makes_gradients and not self.has_row_scale
        )
        once += self.may_redo(phase)
        return once + 2 * (phase.with_dgrad and smooths) + self.chunks(phase) * a_chunk

    def gpu_seconds(self, phase: Phase) -> float:
        total, wgrad = self.estimated_launches(phase) * _LAUNCH_SECONDS, self._wgrad_seconds
        if phase.kind == "wgrad":
            copied = sum(len(each.classes) for each in phase.slices if each.copied)
            total += self.dtype.itemsize * copied * phase.tokens / BYTES_A_SECOND  # it stays in L2
            return total + sum(wgrad(phase, len(each.classes)) for each in phase.slices)
        a_chunk = _in_slices(phase, phase.classes, lambda x: self._slice_seconds(phase, x))
        if self.wants_weight and not phase.saves_exps:
            a_chunk += _in_slices(phase, phase.wgrad_classes, lambda x: wgrad(phase, x))
        a_chunk += 4 * (phase.tokens + phase.split_k_rows) * self.hidden / BYTES_A_SECOND
        # Chunks that are larger than even ones leave the last one short.
        fullness = min(1.0, even_size(self.tokens, phase.tokens, GEMM.block_n) / phase.tokens)
        return total + a_chunk * self.chunks(phase) * fullness

    @abc.abstractmethod
    def _slice_seconds(self, phase: Phase, classes: int) -> float:
        """Return the time of the logits GEMM and dgrad."""

    def _wgrad_seconds(self, phase: Phase, classes: int) -> float:
        itemsize = (phase.accumulator or self.weight_dtype).itemsize
        tiles = self.hidden_tiles * ceil_div(classes, GEMM.block_n)
        passes = 1 if phase.tokens >= self.tokens else 2
        moved = classes * (self.dtype.itemsize * phase.tokens + passes * itemsize * self.hidden)
        return self._gemm_seconds(tiles, phase.tokens, itemsize * WRITE_STEPS_A_BYTE, moved)

    def _gemm_seconds(self, tiles: int, depth: int, epilogue_steps: float, moved: int) -> float:
        # At the power cap, idle SMs give some of their time back, and traffic takes some.
        waves = 0.7 * ceil_div(tiles, self.sms) + 0.3 * tiles / self.sms
        steps = ceil_div(depth, GEMM.block_k) * (self.dtype.itemsize / 2) ** 3 + epilogue_steps
        computing, moving = waves * self.sms * steps * _STEP_FLOPS / FLOPS, moved / BYTES_A_SECOND
        return max(computing, moving) + 0.05 * moving

    # Sizes that suit it

    def widths_near(self, width: int) -> Iterable[int]:
        tiles = ceil_div(width, GEMM.block_n)
        whole_waves = self.sms // math.gcd(self.sms, 4)
        fewer = {*range(tiles - 4, tiles), tiles - tiles % whole_waves}
        fewer.add(tiles * self.hidden_tiles // self.sms * self.sms // self.hidden_tiles)
        return [width, *(GEMM.block_n * each for each in sorted(fewer) if 0 < each < tiles)]

    def quickest_chunk(self, grad_weight_dtype: torch.dtype | None) -> int:
        # Every chunk reads W twice and rewrites dW. A narrow head has less work to hide that, and
        # beside a very wide one's dW the scratch is small.
        total, hidden = self.tokens, self.hidden
        tokens = 2048 if 2048 <= hidden < 8192 else 4096
        tokens = max(tokens, min(_CHUNK_LOGITS // self.widest_shard // 2048 * 2048, 16384))
        if grad_weight_dtype is None:
            return even_size(total, tokens, GEMM.block_n)
        tokens = self._grown_for_wgrad(tokens)
        # Larger chunks are quicker than a float32 dW, and up to here leaner too.
        if tokens < self.chunk_of_few_roundings <= tokens + 2 * hidden:
            tokens = self.chunk_of_few_roundings
        # A float32 dW peaks when it is rounded. Until then, the rounded copy's memory is free.
        accumulator = self.accumulator_dtype(grad_weight_dtype, ceil_div(total, tokens))
        is_wide = self.dtype == torch.float16 and not self.sums_in_float16(ceil_div(total, tokens))
        if accumulator != grad_weight_dtype or is_wide:
            tokens = max(tokens, hidden)
        return self._evened(tokens)

    @abc.abstractmethod
    def _grown_for_wgrad(self, tokens: int) -> int: ...

    def _evened(self, tokens: int) -> int:
        return even_size(self.tokens, tokens, GEMM.block_n)


def _in_slices(phase: Phase, classes: range, cost: Callable[[int], Any]) -> Any:
    whole, rest = divmod(len(classes), phase.width)
    return whole * cost(phase.width) + (rest and cost(rest))


def _record(plan: PassPlan, *chunkings: Chunking) -> Program:
    return Program(record_pass(plan, chunkings), functools.partial(_for_any_n, plan))


def _for_any_n(plan: PassPlan) -> Iterator[Launch]:
    """Yield what backward will launch, and what the plans of other N would."""
    for each in (plan, *filter(None, [plan.later]), *plan.relatives()):
        counts = (ceil_div(each.problem.tokens, x.phase.tokens) for x in each.phases)
        steps: list[Step] = record_pass(each, [Chunking(min(count, 2)) for count in counts])
        yield from (step for step in steps if isinstance(step, Launch))
        yield from scaling_after(each)
