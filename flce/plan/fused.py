"""What is particular to the fused route in the costs of a stage: its split-K, and its time."""

import math
from collections.abc import Iterable

import torch

from flce.integers import ceil_div, round_up
from flce.plan.results import Shapes
from flce.plan.stages import Stage
from flce.plan.tiled import WRITE_STEPS_A_BYTE, TiledCosts
from flce.plan.tiles import TILE_COLUMNS, TILE_ROWS, input_tiles, split_k_rows

_EXP_STEPS = 3.5  # what the epilogue of product 1 costs, in steps of its loop
_SPARE_SPLITS, _SPARE_WAVES = 3, 5  # of partial sums, whichever is less


class FusedCosts(TiledCosts):
    token_multiple = TILE_COLUMNS
    host_seconds = 6e-6

    def good_chunks(self) -> Iterable[int]:
        """Those whose product 2 is whole waves."""
        sms = (self.sms // 2, self.sms, 2 * self.sms)
        return [TILE_COLUMNS * max(1, each // self.hidden_tiles) for each in sms]

    def variants(self, stage: Stage) -> Iterable[Stage]:
        if not stage.with_input:
            return (stage,)
        rows, hidden = round_up(stage.tokens, TILE_COLUMNS), self.sizes.hidden
        best = split_k_rows(rows, hidden, stage.width, self.sms)
        one_wave = rows * max(1, self.sms // input_tiles(rows, hidden))
        choices = dict.fromkeys([best, min(best, one_wave), rows])
        return [stage._replace(partial_rows=partial_rows) for partial_rows in choices]

    def quickest(self, stage: Stage) -> Stage:
        """Leave room to split the last chunk, whose counted tokens only the device knows."""
        stage = super().quickest(stage)
        is_lean = stage.kind != "softmax" or stage.keeps or self.options.recompute
        if is_lean or stage.in_fp8 or not stage.with_input:
            return stage
        in_waves = _SPARE_WAVES * self.sms // self.hidden_tiles * TILE_COLUMNS
        spare = min(_SPARE_SPLITS * round_up(stage.tokens, TILE_COLUMNS), in_waves)
        return stage._replace(partial_rows=max(stage.partial_rows, spare))

    def buffers(self, stage: Stage) -> Shapes:
        splits: Shapes = {"splits": ((), torch.int32)} if stage.with_input else {}
        shapes = super().buffers(stage) | splits
        if not self.may_redo(stage):
            return shapes
        # A redo is a sweep over the stage's own buffers, and these in place of their namesakes.
        floats = self._sweep(stage, round_up(stage.tokens, TILE_ROWS))
        if stage.with_input:  # its rounding takes the start of the partial sums
            one_split = round_up(stage.tokens, TILE_COLUMNS) * self.sizes.hidden
            least = math.prod(floats.pop("rounding")) + one_split
            shapes["shared"] = (max(shapes["shared"][0], (least,)), torch.float32)
            del floats["shared"]
        own = {f"redo {name}": (shape, torch.float32) for name, shape in floats.items()}
        return shapes | own | {"redo counted_tokens": ((), torch.int32)}

    def launches(self, stage: Stage) -> int:
        of_redo = self.may_redo(stage) and 1 + super().launches(stage.as_sweep())
        return super().launches(stage) + of_redo

    def _products_1_2(self, stage: Stage, classes: int) -> float:
        hidden, tokens = self.sizes.hidden, stage.tokens
        moved = 2 * classes * (hidden + tokens * stage.makes_gradients)
        tiles = ceil_div(tokens, TILE_ROWS) * ceil_div(classes, TILE_COLUMNS)
        total = self._gemm(tiles, hidden, _EXP_STEPS, moved)
        if stage.with_input and classes:
            rows = round_up(tokens, TILE_COLUMNS)
            best = split_k_rows(rows, hidden, stage.width, self.sms)
            splits = min(stage.partial_rows, best) // rows
            tiles = input_tiles(rows, hidden) * splits
            total += self._gemm(tiles, ceil_div(classes, splits), 4 * WRITE_STEPS_A_BYTE, moved)
        return total
