"""The buffers, the launches and the time of a stage that holds E in tiles: fused or cublas."""

import abc
import functools
import math
from collections.abc import Callable, Iterable
from typing import Literal

import torch

from flce.integers import ceil_div, round_up
from flce.plan.chunks import evened
from flce.plan.costs import BYTES_A_SECOND, FLOPS, Costs
from flce.plan.passes import Pass
from flce.plan.results import Shapes
from flce.plan.stages import Stage
from flce.plan.tiles import SUMMED_ROWS, TILE_COLUMNS, TILE_DEPTH, TILE_ROWS

FACTORS_A_ROW = 6
MOST_ROUNDED_SMOOTHING = 0.5  # more, subtracted from a rounded softmax, could cancel it
WRITE_STEPS_A_BYTE = 1.5  # what writing a tile costs, in steps of a product's loop
_FLOAT = torch.float32
_LAUNCH_SECONDS = 6e-6
_TILE_STEP_FLOPS = 2 * TILE_ROWS * TILE_COLUMNS * TILE_DEPTH

# How a "softmax" stage gets its logit gradient. "scaled": E stays as it is stored, with one scale a
# row. "rescaled": a second pass over E makes it. "exact": one over the float32 logits does.
Form = Literal["scaled", "rescaled", "exact"]


def gradient_form(step: Pass) -> Form:
    options, smoothing = step.options, step.options.label_smoothing
    if step.route == "fused":
        return "scaled"
    if smoothing > MOST_ROUNDED_SMOOTHING or (smoothing and options.softcap):
        return "exact"
    # float16 lacks the range for one shift a row, and cuBLAS an epilogue for the smoothing.
    return "rescaled" if smoothing or options.compute_dtype == torch.float16 else "scaled"


def takes_log_of_rounded(step: Pass) -> bool:
    """Whether the gradient needs the logits, and has only the logarithm of a 16-bit E for them."""
    options = step.options
    needs_logits = options.objective and (options.entropy or options.softcap is not None)
    return needs_logits and options.compute_dtype.itemsize == 2


def tile_statistics(step: Pass, stage: Stage) -> list[str]:
    """Return the members of the kernels' `TileStatistics` that a "softmax" stage keeps."""
    wanted = {
        "peak": True,
        "exp_sum": True,
        "logit_sum": bool(step.options.label_smoothing),
        "argmax": "argmax" in step.buffers,
        "moment": "entropy" in step.buffers,
        "capped_sum": stage.with_input
        and bool(step.options.softcap)
        and not step.options.objective
        and gradient_form(step) == "scaled",
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


def shard_statistics(step: Pass, stage: Stage) -> list[str]:
    """Return those that each rank sends the others."""
    return [*(name for name in tile_statistics(step, stage) if name != "capped_sum"), "shift"]


def exps_shape(classes: int, rows: int) -> tuple[int, int, int]:
    """The fused route's layout. Between cuBLAS's products, the same bytes have other strides."""
    return ceil_div(classes, TILE_COLUMNS), round_up(rows, TILE_ROWS), TILE_COLUMNS


class TiledCosts(Costs):
    granule, least_tokens = TILE_COLUMNS, TILE_ROWS

    def __init__(self, step: Pass) -> None:
        super().__init__(step)
        self.sms, self.dtype = step.planned_device.sms, step.options.compute_dtype
        self.is_scaled = gradient_form(step) == "scaled"
        self.smooths = self.is_scaled and bool(step.options.label_smoothing)  # by rank-one terms
        self.hidden_tiles = ceil_div(self.sizes.hidden, TILE_ROWS)

    def may_redo(self, stage: Stage) -> bool:
        is_inexact = stage.in_fp8 or (stage.kind == "softmax" and takes_log_of_rounded(self.step))
        return is_inexact or super().may_redo(stage)

    def widths_near(self, width: int) -> Iterable[int]:
        tiles = ceil_div(width, TILE_COLUMNS)
        whole_waves = self.sms // math.gcd(self.sms, 4)
        fewer = {*range(tiles - 4, tiles), tiles - tiles % whole_waves}
        fewer.add(tiles * self.hidden_tiles // self.sms * self.sms // self.hidden_tiles)
        return [width, *(TILE_COLUMNS * each for each in sorted(fewer) if 0 < each < tiles)]

    def kept(self, stage: Stage) -> Shapes:
        rows = round_up(self.sizes.tokens, TILE_ROWS)
        kept: Shapes = {
            "kept_exps": (exps_shape(len(stage.trained), rows), self.dtype),
            "kept_row_scale": ((rows,), _FLOAT),
        }
        if self.smooths:
            kept["kept_uniform"] = ((rows,), _FLOAT)
        if stage.kept_at is None:
            kept["kept_rows"] = ((rows, self.sizes.hidden), self.dtype)
        return kept

    def buffers(self, stage: Stage) -> Shapes:
        rows, hidden = round_up(stage.tokens, TILE_ROWS), self.sizes.hidden
        floats: dict[str, tuple[int, ...]] = {}
        others: Shapes = self.weight_sums(stage)
        if not stage.keeps or stage.kept_at is not None:
            others["rows"] = ((rows, hidden), self.dtype)
        if stage.kind != "weights":
            others["row_labels"], floats["target_logit"] = ((rows,), torch.int32), (rows,)
            if "temperatures" in self.step.buffers:
                floats["row_temperatures"] = (rows,)
        if stage.kind == "softmax" and self.options.objective:
            others |= {"chunk_order": ((rows,), torch.int64), "chunk_counted": ((), torch.int32)}
        if stage.makes_gradients and stage.width and not stage.keeps:
            others["exps"] = (exps_shape(stage.width, rows), self.dtype)
        plan = {"softmax": self._softmax, "sweep": self._sweep, "weights": self._weights}
        floats |= plan[stage.kind](stage, rows)
        return others | {name: (shape, _FLOAT) for name, shape in floats.items()}

    def _softmax(self, stage: Stage, rows: int) -> dict[str, tuple[int, ...]]:
        step, (_, hidden, classes) = self.step, self.sizes
        floats: dict[str, tuple[int, ...]] = {}
        if self.options.shards:
            floats["own_statistics"] = (len(shard_statistics(step, stage)), rows)
            floats["all_statistics"] = (self.options.shards, *floats["own_statistics"])
        if stage.makes_gradients and not stage.keeps:
            floats["row_scale"] = (rows,)
            if self.smooths:
                floats["uniform"] = (rows,)
        if stage.makes_gradients and not self.is_scaled:
            floats["row_factors"] = (rows, FACTORS_A_ROW)
        sums = 0
        if stage.trained and not stage.keeps:
            groups = ceil_div(rows, SUMMED_ROWS)
            sums = groups * len(stage.trained) * self.trains_bias
            if self.smooths and self.trains_weight:
                floats |= {"input_sum": (hidden,), "input_sum_groups": (groups, hidden)}
        if stage.with_input:
            floats["rounding"] = (
                1 if self.is_scaled else ceil_div(stage.width, TILE_COLUMNS),
                rows,
            )
            if self.smooths:
                floats["weight_sum"] = (hidden,)
                sums = max(sums, ceil_div(classes, SUMMED_ROWS) * hidden)
        # One region serves in turn: the tiles' statistics, product 2, and the column sums.
        statistics = len(tile_statistics(step, stage)) * ceil_div(classes, TILE_COLUMNS) * rows
        if stage.with_input and stage.is_sliced:  # then the first two are alive together
            floats |= {"statistics": (statistics,), "carried": (rows, 2)}
            statistics = 0
        return floats | {"shared": (max(statistics, stage.partial_rows * hidden, sums),)}

    def _sweep(self, stage: Stage, rows: int) -> dict[str, tuple[int, ...]]:
        floats: dict[str, tuple[int, ...]] = {"row_factors": (rows, FACTORS_A_ROW)}
        if stage.with_input:
            floats["rounding"] = (ceil_div(stage.width, TILE_COLUMNS), rows)
            floats["shared"] = (stage.partial_rows * self.sizes.hidden,)
        if self.trains_bias and stage.trained:
            floats["live"] = (rows,)
            floats["column_sums"] = (ceil_div(rows, SUMMED_ROWS) * stage.width,)
        return floats

    def _weights(self, stage: Stage, rows: int) -> dict[str, tuple[int, ...]]:
        floats: dict[str, tuple[int, ...]] = {"row_scale": (rows,)}
        if self.smooths:
            floats |= {"uniform": (rows,), "input_sum": (self.sizes.hidden,)}
        if width := max(len(stage.trained) * self.trains_bias, self.sizes.hidden * self.smooths):
            floats["column_sums"] = (ceil_div(rows, SUMMED_ROWS), width)
        return floats

    def _calls(self, classes: int) -> int:
        """Return the launches of product 2 or 3 for a slice."""
        return 1

    def _logit_calls(self, stage: Stage, classes: int) -> int:
        """Return those of product 1 and its epilogue."""
        return 1

    def launches(self, stage: Stage) -> int:
        """A test holds these to the launches that the engine makes."""
        weight, bias, picks = self.trains_weight, self.trains_bias, self.options.has_picks
        if stage.kind == "weights":
            products = sum(each.moved + self._calls(len(each.classes)) for each in stage.cuts)
            return 1 + 3 * self.smooths + 2 * bias + products

        def in_slices(classes: range, launches: Callable[[int], int]) -> int:
            whole, rest = divmod(len(classes), stage.width)
            return whole * launches(stage.width) + (rest and launches(rest))

        slices, once = ceil_div(len(stage.classes), stage.width), int(stage.sums is not None)
        a_chunk = 2 + in_slices(stage.classes, functools.partial(self._logit_calls, stage))
        a_chunk += stage.with_input * in_slices(stage.classes, self._calls)
        if not stage.keeps:
            a_chunk += in_slices(stage.trained, lambda x: weight * self._calls(x) + 2 * bias)
        if stage.kind == "sweep":
            return once + self.chunks(stage) * (a_chunk + slices * picks + stage.with_input)
        scales_x = bool(stage.trained) and weight and not stage.keeps and self.is_scaled
        a_chunk += bool(self.options.shards) + stage.with_input * (slices - 1)
        a_chunk += self.options.objective * (2 + 2 * picks) + (stage.with_input or scales_x)
        a_chunk += 2 * (scales_x and self.smooths) + 2 * (
            stage.makes_gradients and not self.is_scaled
        )
        once += self.may_redo(stage)  # it clears `excess_error`
        return once + 2 * (stage.with_input and self.smooths) + self.chunks(stage) * a_chunk

    def gpu_seconds(self, stage: Stage) -> float:
        total = self.launches(stage) * _LAUNCH_SECONDS
        if stage.kind == "weights":
            moved = sum(len(each.classes) for each in stage.cuts if each.moved)
            total += self.dtype.itemsize * moved * stage.tokens / BYTES_A_SECOND  # it stays in L2
            return total + sum(self._product_3(stage, len(each.classes)) for each in stage.cuts)
        whole, rest = divmod(len(stage.classes), stage.width)
        a_chunk = whole * self._products_1_2(stage, stage.width) + self._products_1_2(stage, rest)
        if self.trains_weight and not stage.keeps:
            whole, rest = divmod(len(stage.trained), stage.width)
            a_chunk += whole * self._product_3(stage, stage.width) + self._product_3(stage, rest)
        row_bytes = 4 * stage.tokens + 4 * stage.partial_rows
        a_chunk += row_bytes * self.sizes.hidden / BYTES_A_SECOND
        # Chunks that are larger than even ones leave the last one short.
        fullness = min(1.0, evened(self.sizes.tokens, stage.tokens) / stage.tokens)
        return total + a_chunk * self.chunks(stage) * fullness

    @abc.abstractmethod
    def _products_1_2(self, stage: Stage, classes: int) -> float: ...

    def _product_3(self, stage: Stage, classes: int) -> float:
        hidden, itemsize = self.sizes.hidden, self.summed_dtype(stage).itemsize
        tiles = self.hidden_tiles * ceil_div(classes, TILE_COLUMNS)
        passes = 1 if stage.tokens >= self.sizes.tokens else 2
        moved = classes * (self.dtype.itemsize * stage.tokens + passes * itemsize * hidden)
        return self._gemm(tiles, stage.tokens, itemsize * WRITE_STEPS_A_BYTE, moved)

    def _gemm(self, tiles: int, depth: int, epilogue_steps: float, moved_bytes: int) -> float:
        # At the power cap, idle SMs give some of their time back, and traffic takes some.
        waves = 0.7 * ceil_div(tiles, self.sms) + 0.3 * tiles / self.sms
        steps = ceil_div(depth, TILE_DEPTH) * (self.dtype.itemsize / 2) ** 3 + epilogue_steps
        computing = waves * self.sms * steps * _TILE_STEP_FLOPS / FLOPS
        moving = moved_bytes / BYTES_A_SECOND
        return max(computing, moving) + 0.05 * moving
