"""What is particular to the cublas route in the costs of a stage: its float32 logits."""

from collections.abc import Iterable

import torch

from flce.integers import ceil_div, round_up
from flce.plan.costs import BYTES_A_SECOND
from flce.plan.matmul import product_classes, widened_bytes
from flce.plan.passes import Pass
from flce.plan.results import Shapes
from flce.plan.stages import Stage
from flce.plan.tiled import WRITE_STEPS_A_BYTE, TiledCosts, gradient_form
from flce.plan.tiles import TILE_COLUMNS, TILE_ROWS

# The float32 logits of a piece. A narrow head has less work to hide each piece's last wave.
_LOGITS, _LOGITS_OF_A_NARROW_HEAD, _NARROW = 2**25, 2**26, 2048
_LEAST_PIECES = 3  # of a block of more logits than `_FEW_LOGITS`, so that they take less than its E
_FEW_LOGITS, _LEANEST_LOGITS = 2**22, 2**20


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
        rows = round_up(stage.tokens, TILE_ROWS)
        share = round_up(ceil_div(stage.width, _LEAST_PIECES), TILE_COLUMNS) * rows
        most = _LOGITS_OF_A_NARROW_HEAD if self.sizes.hidden < _NARROW else _LOGITS
        sizes = (max(_FEW_LOGITS, min(most, share)), _FEW_LOGITS, _LEANEST_LOGITS, 0)
        return list({TILE_COLUMNS * max(1, x // rows // TILE_COLUMNS): None for x in sizes})

    def piece(self, stage: Stage) -> int:
        """Return how many classes of a slice product 1 takes at once, in whole tiles."""
        whole = round_up(stage.width, TILE_COLUMNS)
        if self.form == "exact" and stage.kind == "softmax" and stage.makes_gradients:
            return whole
        return min(whole, stage.piece or self._widths(stage)[0])

    def buffers(self, stage: Stage) -> Shapes:
        shapes = super().buffers(stage)
        if stage.kind != "weights":
            shapes["logits"] = (round_up(stage.tokens, TILE_ROWS), self.piece(stage)), torch.float32
        return shapes

    def temporary_bytes(self, stage: Stage) -> int:
        if not self.widens or self.step.spec.device.interpreted:  # which should plan as a GPU does
            return 0
        classes = len(stage.trained) if stage.kind == "weights" else stage.width
        return widened_bytes(round_up(stage.tokens, TILE_ROWS), self.sizes.hidden, classes)

    def _calls(self, classes: int) -> int:
        return ceil_div(classes, product_classes(classes, self.widens))

    def _logit_calls(self, stage: Stage, classes: int) -> int:
        whole, rest = divmod(classes, piece := self.piece(stage))
        return whole * (self._calls(piece) + 1) + (rest and self._calls(rest) + 1)

    def _products_1_2(self, stage: Stage, classes: int) -> float:
        if not classes:
            return 0.0
        hidden, tokens, itemsize = self.sizes.hidden, stage.tokens, self.dtype.itemsize
        piece, writing = min(classes, self.piece(stage)), 4 * WRITE_STEPS_A_BYTE
        tiles = ceil_div(tokens, TILE_ROWS) * ceil_div(piece, TILE_COLUMNS)
        moved = itemsize * (piece + tokens) * hidden
        total = classes / piece * self._gemm(tiles, hidden, writing, moved)
        passes = 1 if self.is_scaled or stage.kind == "sweep" else 3
        moved = 4 + passes * itemsize * stage.makes_gradients  # by the kernels, for each logit
        total += moved * tokens * classes / BYTES_A_SECOND
        if stage.with_input:
            tiles = self.hidden_tiles * ceil_div(tokens, TILE_COLUMNS)
            splits, moved = max(1, self.sms // tiles), itemsize * classes * (hidden + tokens)
            total += self._gemm(tiles * splits, ceil_div(classes, splits), writing, moved)
        return total
