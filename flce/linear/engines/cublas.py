"""The cublas route: PyTorch's products, with product 1 stored in float32 a piece at a time.

cuBLAS needs its sizes on the host. So each run asks its `Bound` how many rows of a chunk to
multiply, and one program serves every count.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from flce._compat import Ready
from flce.integers import ceil_div, round_up
from flce.kernels.gemm.exp_product import TileStatistics
from flce.kernels.gemm.input_product import SplitK
from flce.kernels.gemm.stored_logits import exp_tiles, gradient_tiles, grid_for, rescale_tiles
from flce.kernels.gemm.weight_product import SmoothingTerm
from flce.kernels.launch import Array, Expansion, Launch, Relaunch, Steps
from flce.linear.counting import BOUND, Bound
from flce.linear.engines import matmul
from flce.linear.engines.tiled_products import Logits, Places, TiledProducts
from flce.operands import Parts
from flce.plan.tiled import Form
from flce.plan.tiles import TILE_COLUMNS

_ROW_MULTIPLE = 16  # where E lies class by class, an odd number of rows would be slow


class CublasProducts(TiledProducts):
    reads_count = False

    def __init__(self, buffers: Parts, sms: int, form: Form) -> None:
        super().__init__(buffers, sms)
        self.form = form

    def laid_out(self, exps: Array, in_runs: bool) -> Array:
        """E is one matrix, which lies row by row or class by class."""
        tiles, rows, _ = exps.shape
        row_step, class_step = (1, rows) if in_runs else (tiles * TILE_COLUMNS, 1)
        strides = (TILE_COLUMNS * class_step, row_step, class_step)
        return exps.recast(exps.dtype, exps.shape, strides)

    def _product_1(self, logits: Logits, epilogue: Launch) -> Steps:
        weight = logits.weight[logits.classes.start : logits.classes.stop]
        operands = (logits.gathered.inputs, weight.T, self.buffers["logits"])
        return [Expansion(_in_pieces, (*_asking(logits.rows), *operands), epilogue)]

    def exponentiate(
        self, logits: Logits, statistics: TileStatistics, out: Array | None, sloped: bool
    ) -> Steps:
        rows, gathered, _, classes, transform, criterion = logits
        out = None if self.form == "exact" else out
        by_peak = out is not None and self.form == "rescaled"
        epilogue = exp_tiles(
            rows.chunk, gathered, self.buffers["logits"], classes, transform, criterion, statistics,
            out, sloped, by_peak, self.buffers.get("rounding") if by_peak else None,
        )  # fmt: skip
        return self._product_1(logits, epilogue)

    def _gradient_tiles(self, logits: Logits, out: Array) -> Launch:
        rows, gathered, _, classes, transform, criterion = logits
        return gradient_tiles(
            rows.chunk, gathered, self.buffers["row_factors"], self.buffers["logits"], classes,
            transform, criterion, out, self.buffers.get("rounding"),
        )  # fmt: skip

    def logit_gradient(self, logits: Logits, out: Array) -> Steps:
        return self._product_1(logits, self._gradient_tiles(logits, out))

    def finish_gradient(self, logits: Logits, statistics: TileStatistics, exps: Array) -> Steps:
        rows, gathered, _, classes, transform, criterion = logits
        if self.form == "exact":
            launch = self._gradient_tiles(logits, exps)
        else:
            launch = rescale_tiles(
                rows.chunk, gathered, self.buffers["row_factors"], statistics.peak, classes,
                transform, criterion, exps, self.buffers.get("rounding"),
            )  # fmt: skip
        return [Expansion(_at_once, (*_asking(rows), len(exps)), launch)]

    def input_product(
        self, rows: Places, exps: Array, weight: Array, out: SplitK, add: bool
    ) -> Steps:
        operands = (_matrix(exps, len(weight)), weight, out.partials, add)
        return [Expansion(_product_2, (*_asking(rows), *operands))]

    def weight_product(
        self, rows: Places, exps: Array, out: Array, add: bool, smoothing: SmoothingTerm | None
    ) -> Steps:
        assert smoothing is None, "on this route, it is in E"
        operands = (_matrix(exps, len(out)).T, self.buffers["rows"], out, add)
        return [Expansion(_product_3, (*_asking(rows), *operands))]


def _matrix(exps: Array, classes: int) -> Array:
    return exps.recast(exps.dtype, (exps.shape[1], classes), exps.strides[1:])


def _asking(rows: Places) -> tuple[Any, ...]:
    return BOUND, (rows.places, rows.is_own_order)


def _multiplied(bound: Bound, chunk: tuple[range, bool]) -> int:
    """The first chunk writes dW, so it multiplies some rows even if none counts."""
    return round_up(max(bound.among(*chunk), chunk[0].start == 0), _ROW_MULTIPLE)


def _first(rows: int, matrix: Tensor) -> Tensor:
    return matrix if rows == matrix.shape[0] else matrix[:rows]


def _in_pieces(
    epilogue: Relaunch, bound: Bound, chunk: Any, inputs: Tensor, columns: Tensor, out: Tensor
) -> Iterator[Ready]:
    if not (rows := _multiplied(bound, chunk)):
        return
    inputs, out, width = _first(rows, inputs), _first(rows, out), out.shape[1]
    for at, piece in enumerate(columns.split(width, 1)):
        classes = piece.shape[1]
        yield from matmul.project(inputs, piece, out if classes == width else out[:, :classes])
        tiles = ceil_div(classes, TILE_COLUMNS)
        yield epilogue(grid_for(rows, tiles), at * width // TILE_COLUMNS, tiles)


def _at_once(kernel: Relaunch, bound: Bound, chunk: Any, tiles: int) -> Iterator[Ready]:
    if rows := _multiplied(bound, chunk):
        yield kernel(grid_for(rows, tiles), 0, tiles)


def _product_2(
    bound: Bound, chunk: Any, exps: Tensor, weight: Tensor, out: Tensor, add: bool
) -> Iterator[Ready]:
    if rows := _multiplied(bound, chunk):
        yield from matmul.multiply_weight(_first(rows, exps), weight, _first(rows, out), add)


def _product_3(
    bound: Bound, chunk: Any, by_class: Tensor, inputs: Tensor, out: Tensor, add: bool
) -> Iterator[Ready]:
    if rows := _multiplied(bound, chunk):
        by_class = by_class if rows == by_class.shape[1] else by_class[:, :rows]
        yield from matmul.multiply_rows(by_class, _first(rows, inputs), out, add)
