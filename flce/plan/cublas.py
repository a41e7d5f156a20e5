"""What is particular to the cublas route in the costs of a stage: its float32 logits."""

from collections.abc import Iterable

import torch

from flce.integers import ceil_div, round_up
from flce.plan.chunks import Block
from flce.plan.costs import BYTES_A_SECOND
from flce.plan.matmul import product_classes, widened_bytes
from flce.plan.passes import Pass
from flce.plan.results import Shapes
from flce.plan.stages import Stage
from flce.plan.tiled import WRITE_STEPS_A_BYTE, TiledCosts, gradient_form
from flce.plan.tiles import TILE_COLUMNS, TILE_ROWS

# So many float32 logits stay in L2 until a kernel has read them.
_CACHED_LOGITS = 2**22
# With fewer multiply-adds a piece the host could not keep ahead, so a narrow head takes large ones.
_LEAST_WORK, _LARGE_LOGITS = 2**34, 2**25
_LEAST_PIECES = 3  # of a block too large for L2, so that its logits take less memory than its E
_LEAN_LOGITS = 2**20
_MOST_ROWS = 2048  # of a piece, whose rows of X must stay in L2 too


def _height(stage: Stage) -> int:
    return round_up(ceil_div(stage.tokens, ceil_div(stage.tokens, _MOST_ROWS)), TILE_ROWS)


class CublasCosts(TiledCosts):
    token_multiple = TILE_ROWS
    host_seconds = 16e-6

    def __init__(self, step: Pass) -> None:
        super().__init__(step)
        self.form, self.widens = gradient_form(step), step.spec.device.widens(self.dtype)

    def can_slice(self, with_input: bool) -> bool:
        return super().can_slice(with_input) and (self.is_scaled or not with_input)

    def variants(self, stage: Stage) -> Iterable[Stage]:
        rows = round_up(stage.tokens, TILE_ROWS)
        stage = stage._replace(partial_rows=rows * stage.with_input)
        return [stage._replace(piece=piece) for piece in self._widths(stage)]

    def _widths(self, stage: Stage) -> list[int]:
        """Return widths for the float32 logits, the quickest first."""
        rows, classes = _height(stage), stage.width
        share = round_up(ceil_div(classes, _LEAST_PIECES), TILE_COLUMNS) * rows
        quickest = _CACHED_LOGITS
        if quickest * self.sizes.hidden < _LEAST_WORK:
            quickest = max(quickest, min(_LARGE_LOGITS, share))
        tiles = [max(1, x // rows // TILE_COLUMNS) for x in (quickest, _LEAN_LOGITS, 0)]
        return [TILE_COLUMNS * each for each in dict.fromkeys(tiles)]

    def piece(self, stage: Stage) -> Block:
        """Return how much of a slice product 1 takes at once, in whole tiles."""
        whole = round_up(stage.width, TILE_COLUMNS)
        if self.form == "exact" and stage.kind == "softmax" and stage.makes_gradients:
            return Block(round_up(stage.tokens, TILE_ROWS), whole)
        return Block(_height(stage), min(whole, stage.piece or self._widths(stage)[0]))

    def buffers(self, stage: Stage) -> Shapes:
        shapes = super().buffers(stage)
        if stage.kind != "weights":
            shapes["logits"] = self.piece(stage), torch.float32
        return shapes

    def temporary_bytes(self, stage: Stage) -> int:
        if not self.widens or self.step.spec.device.interpreted:  # which should plan as a GPU does
            return 0
        classes = len(stage.trained) if stage.kind == "weights" else stage.width
        return widened_bytes(round_up(stage.tokens, TILE_ROWS), self.sizes.hidden, classes)

    def _calls(self, classes: int) -> int:
        return ceil_div(classes, product_classes(classes, self.widens))

    def _logit_calls(self, stage: Stage, classes: int) -> int:
        height, width = self.piece(stage)
        whole, rest = divmod(classes, width)
        across = whole * (self._calls(width) + 1) + (rest and self._calls(rest) + 1)
        return across * ceil_div(stage.tokens, height)

    def _products_1_2(self, stage: Stage, classes: int) -> float:
        if not classes:
            return 0.0
        hidden, tokens, itemsize = self.sizes.hidden, stage.tokens, self.dtype.itemsize
        (height, width), writing = self.piece(stage), 4 * WRITE_STEPS_A_BYTE
        width = min(width, classes)
        tiles = height // TILE_ROWS * ceil_div(width, TILE_COLUMNS)
        pieces = classes / width * ceil_div(tokens, height)
        total = pieces * self._gemm(tiles, hidden, writing, itemsize * width * hidden)
        passes = 1 if self.is_scaled or stage.kind == "sweep" else 3
        moved = 4 * (height * width > _CACHED_LOGITS) + passes * itemsize * stage.makes_gradients
        total += moved * tokens * classes / BYTES_A_SECOND
        if stage.with_input:
            tiles = self.hidden_tiles * ceil_div(tokens, TILE_COLUMNS)
            splits, moved = max(1, self.sms // tiles), itemsize * classes * (hidden + tokens)
            total += self._gemm(tiles * splits, ceil_div(classes, splits), writing, moved)
        return total
