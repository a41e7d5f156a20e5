"""The stages of the fused and cublas routes: the kernels around their three products.

Nothing here touches a tensor. It lists a stage's steps over the plan's buffers.
"""

import torch
from torch import Tensor

from flce.integers import ceil_div, round_up
from flce.kernels.gemm.chunk import Chunk, TokenOrder
from flce.kernels.gemm.column_sums import UniformTerm, column_sums
from flce.kernels.gemm.exp_product import TileStatistics
from flce.kernels.gemm.finish_inputs import Rounding, RowScales, finish_inputs
from flce.kernels.gemm.finish_rows import RowGradient, finish_rows
from flce.kernels.gemm.gather import ChunkRows, gather_rows
from flce.kernels.gemm.gradient_product import row_factors
from flce.kernels.gemm.input_product import SplitK
from flce.kernels.gemm.join_tiles import join_shard
from flce.kernels.gemm.picks import mend_picks
from flce.kernels.gemm.settle import Block, settle_slice
from flce.kernels.gemm.tiles import Exps
from flce.kernels.gemm.weigh_rows import weigh_rows
from flce.kernels.gemm.weight_product import SmoothingTerm
from flce.kernels.launch import Array, Call, Steps
from flce.linear import shards
from flce.linear.engines.cublas import CublasProducts
from flce.linear.engines.fused import FusedProducts
from flce.linear.engines.tiled_products import Logits, Places, TiledProducts
from flce.operands import Criterion, Gradients, Head, Picks, TokenResults, Transform
from flce.plan.buffers import Buffer
from flce.plan.passes import Pass
from flce.plan.stages import Cut, Placed, weight_rows
from flce.plan.tiled import gradient_form, shard_statistics, tile_statistics
from flce.plan.tiles import TILE_COLUMNS, TILE_ROWS, tiles_of

_KEPT = ("exps", "rows", "row_scale", "uniform")


class _Tiled:
    rows: Places

    def __init__(self, step: Pass, placed: Placed, steps: Steps) -> None:
        self.step, self.options, self.form = step, step.options, gradient_form(step)
        self.stage, self.buffers, self.steps = placed.stage, dict(placed.buffers), steps
        self.products: TiledProducts = (
            FusedProducts(self.buffers, step.spec.device.sms)
            if step.route == "fused"
            else CublasProducts(self.buffers, step.spec.device.sms, self.form)
        )
        for name in self.buffers.keys() & {"exps", "kept_exps"}:
            is_in_dw = self.stage.kept_at is not None
            self.buffers[name] = self.products.laid_out(self.buffers[name], is_in_dw)
        self.out = Gradients.of(self.buffers)
        self.adds = False  # to the dW of earlier chunks
        self.order = TokenOrder(self.buffers["order"], self.buffers["counted_tokens"])
        self.classes, self.hidden = step.layouts["linear_weight"].shape
        # The products number the classes by the rows of the weight that they read.
        weights, first = self.buffers.get("smoothing_weight"), self.options.first_class
        self.smoothing_weight: Array = weights and weights[first : first + self.classes]

    @property
    def chunk(self) -> Chunk:
        return self.rows.chunk

    def _places(self, places: range) -> Places:
        return Places(Chunk(self.order, places.start, len(places)), places)

    def _smoothing(self, classes: range) -> SmoothingTerm | None:
        if "input_sum" not in self.buffers:
            return None
        weights = self.smoothing_weight and self.smoothing_weight[classes.start : classes.stop]
        return SmoothingTerm(weights, self.buffers["input_sum"])

    def _product_3(self, exps: Array, classes: range, out: Array) -> None:
        smoothing = self._smoothing(classes)
        self.steps += self.products.weight_product(self.rows, exps, out, self.adds, smoothing)

    def _bias_sums(self, exps: Array, classes: range, scratch: Array) -> None:
        if self.out.bias is None:
            return
        buffers, term = self.buffers, UniformTerm()
        if "uniform" in buffers:  # then the classes are the first ones
            term = UniformTerm(buffers["uniform"], self.smoothing_weight)
        self.steps += column_sums(
            exps[:, : self.chunk.size], buffers.get("live") or buffers["row_scale"], scratch,
            self.out.bias[classes.start : classes.stop], self.adds, term,
        )  # fmt: skip


class Weights(_Tiled):
    def weigh_tokens(self) -> None:
        buffers, self.rows = self.buffers, self._places(range(self.step.tokens))
        source, grad_output = buffers.get("input"), None
        if self.stage.kept_at is None:
            source, grad_output = buffers["kept_rows"], buffers["grad_output"]

        def weigh(name: str) -> None:
            scales, rows = buffers[f"kept_{name}"], buffers["rows"]
            self.steps.append(
                weigh_rows(self.order, source, scales, grad_output, rows, buffers[name])
            )

        scratch = buffers.get("column_sums")
        if "uniform" in buffers:
            weigh("uniform")
            self.steps += column_sums(buffers["rows"], None, scratch, buffers["input_sum"])
        weigh("row_scale")
        self._bias_sums(buffers["kept_exps"], self.stage.trained, scratch)

    def kept_product(self, part: Cut) -> None:
        exps, classes = self.buffers["kept_exps"][tiles_of(part.classes)], part.classes
        if part.moved:
            self.steps.append(Call(Tensor.copy_, (self.buffers["exps"][: len(exps)], exps)))
            exps = self.buffers["exps"][: len(exps)]
        self._product_3(exps, classes, self.buffers["grad_weight"][classes.start : classes.stop])


class Chunks(_Tiled):
    zeroes_ignored = True  # tokens' rows of dX

    def __init__(self, step: Pass, placed: Placed, steps: Steps) -> None:
        super().__init__(step, placed, steps)
        buffers, options, stage = self.buffers, self.options, self.stage
        self.head, self.vocab = Head.of(buffers), options.vocab or self.classes
        self.transform = Transform.of_head(buffers, options)
        self.criterion = Criterion.of(buffers, options)
        self.by_row = self.criterion._replace(smoothing_weight=self.smoothing_weight)
        self.split_k = None
        if stage.with_input:
            partials = buffers["shared"].recast(torch.float32, (stage.partial_rows, self.hidden))
            self.split_k = SplitK(partials, buffers.get("splits"))
        if stage.kind == "softmax":
            names = tile_statistics(step, stage)
            shape = (len(names), ceil_div(self.classes, TILE_COLUMNS), len(buffers["row_labels"]))
            planes = buffers.get("statistics", buffers["shared"]).recast(torch.float32, shape)
            self.statistics = _statistics(planes, names)
        if "weight_sum" in buffers:
            steps += column_sums(
                self.head.weight, self.smoothing_weight, buffers["shared"], buffers["weight_sum"]
            )

    def load(self, tokens: range) -> None:
        """A chunk of ignored tokens alone has steps too: they write its tokens' zeros."""
        buffers, self.rows = self.buffers, self._places(tokens)
        self.is_first_slice, self.adds = True, tokens.start > 0
        rows = slice(tokens.start, round_up(tokens.stop, TILE_ROWS))
        for name in _KEPT if self.stage.keeps else ():
            if (kept := buffers.get(f"kept_{name}")) is not None:
                buffers[name] = kept[:, rows] if name == "exps" else kept[rows]
        names = ("rows", "row_labels", "target_logit", "row_temperatures")
        self.gathered = ChunkRows._make(map(buffers.get, names))
        target, first_class = self.criterion.target, self.options.first_class
        self.steps.append(
            gather_rows(
                self.chunk, self.head, target, first_class, self.transform, self.gathered,
                all_rows=not self.products.reads_count,
            )
        )  # fmt: skip
        if self.stage.kind == "sweep":
            self._row_factors(buffers.get("rounding"), buffers.get("live"))
        elif self.options.shards:
            self.steps.append(Call(shards.add_up, (self.gathered.target_logit, self.options)))

    def _row_factors(self, rounding: Array | None, live: Array | None) -> None:
        buffers = self.buffers
        self.steps.append(
            row_factors(
                self.chunk, buffers["softmax"], buffers["grad_output"], self.vocab, self.transform,
                self.criterion, buffers["row_factors"], rounding, live,
            )
        )  # fmt: skip

    def _exps(self, classes: range) -> Array:
        return self.buffers["exps"][: ceil_div(len(classes), TILE_COLUMNS)]

    def _logits(self, classes: range) -> Logits:
        weight = self.head.weight
        return Logits(self.rows, self.gathered, weight, classes, self.transform, self.by_row)

    def _exponentiate(self, classes: range, stores: bool) -> Block | None:
        exps, sloped = self._exps(classes) if stores else None, not self.options.objective
        self.steps += self.products.exponentiate(
            self._logits(classes), self.statistics, exps, sloped
        )
        if exps is None or self.form != "scaled":
            return None
        own, carried = self.statistics.of_classes(classes), self.buffers.get("carried")
        split_k = self.split_k if carried and self.split_k else (None, None)
        sums = own.capped_sum or own.exp_sum
        return Block(
            *Exps.of(exps), own.peak, sums, self.buffers.get("rounding"), carried, *split_k
        )

    def pass_through(self, classes: range) -> None:
        if (block := self._exponentiate(classes, self.stage.with_input)) is not None:
            own = self.statistics.of_classes(classes)
            self.steps.append(
                settle_slice(self.chunk, self.gathered, own, block, self.is_first_slice)
            )

    def finish_softmax(self, classes: range) -> None:
        buffers, block = self.buffers, self._exponentiate(classes, self.stage.makes_gradients)
        whole = self._join_the_shards() if self.options.shards else self.statistics
        gradient = None
        if block is not None and not self.options.objective:
            gradient = RowGradient(buffers["scale"], buffers["row_scale"], buffers.get("uniform"))
        self.steps.append(
            finish_rows(
                self.chunk, self.gathered, whole, self.vocab, self.transform, self.criterion,
                TokenResults.of(buffers), gradient, block,
            )
        )  # fmt: skip
        if self.stage.makes_gradients and self.form != "scaled":
            cleared = buffers.get("rounding") if self.form == "exact" else None
            self._row_factors(cleared, buffers["row_scale"])
            self.steps += self.products.finish_gradient(
                self._logits(classes), self.statistics, self._exps(classes)
            )

    def _join_the_shards(self) -> TileStatistics:
        """Return statistics in which each rank stands as one tile."""
        names = shard_statistics(self.step, self.stage)
        own, everyone = self.buffers["own_statistics"], self.buffers["all_statistics"]
        first_class, out = self.options.first_class, _statistics(own, names)
        self.steps.append(join_shard(self.chunk, self.gathered, self.statistics, first_class, out))
        self.steps.append(Call(shards.gather_into, (own, everyone, self.options)))
        ranks, members, rows = everyone.shape
        planes = everyone.recast(torch.float32, (members, ranks, rows), (rows, members * rows, 1))
        return _statistics(planes, names)

    def logit_gradient(self, classes: range) -> None:
        self.steps += self.products.logit_gradient(self._logits(classes), self._exps(classes))
        self._mend_picks(classes)

    def _mend_picks(self, classes: range) -> None:
        buffers, first = self.buffers, self.options.first_class
        if (picks := Picks.of(buffers)) is not None:
            self.steps.append(
                mend_picks(
                    self.chunk, picks, buffers["sorted_picks"], buffers["softmax"],
                    buffers["grad_output"], self.transform, self.criterion, self._exps(classes),
                    range(first + classes.start, first + classes.stop), buffers.get("rounding"),
                )
            )  # fmt: skip

    def input_product(self, classes: range) -> None:
        assert self.split_k is not None
        weight, add = self.head.weight[classes.start : classes.stop], not self.is_first_slice
        exps = self._exps(classes)
        self.steps += self.products.input_product(self.rows, exps, weight, self.split_k, add)
        self.is_first_slice = False

    def finish_inputs(self) -> None:
        """Where E has a scale for each row, this also applies it to X, for product 3."""
        buffers, stage, scales = self.buffers, self.stage, None
        trains = bool(stage.trained) and not stage.keeps and self.out.weight is not None
        is_scaled = stage.kind == "softmax" and self.form == "scaled"
        if not stage.with_input and not (trains and is_scaled):
            return
        if is_scaled:
            inputs = buffers["rows"] if trains else None
            scales = RowScales(
                buffers["row_scale"], buffers.get("uniform"), buffers.get("weight_sum"), inputs
            )
        if "input_sum" in buffers:
            rows, scratch = buffers["rows"][: self.chunk.size], buffers["input_sum_groups"]
            self.steps += column_sums(rows, buffers["uniform"], scratch, buffers["input_sum"])
        rounding = out = None
        if stage.with_input:
            rounding = Rounding(buffers["rounding"], self.gathered.labels, self.head.weight)
            out = self.out.input
        sums = self._input_sums()
        self.steps.append(
            finish_inputs(self.chunk, self.hidden, sums, rounding, out, scales, self.zeroes_ignored)
        )

    def _input_sums(self) -> SplitK | None:
        """Return where product 2 has left its result."""
        return self.split_k

    def weight_product(self, classes: range) -> None:
        buffers, exps = self.buffers, self._exps(classes)
        self._bias_sums(exps, classes, buffers.get("column_sums") or buffers.get("shared"))
        if self.out.weight is not None:
            self._product_3(exps, classes, weight_rows(buffers, self.stage, classes))

    def round_sums(self) -> None:
        trained, sums = self.stage.trained, self.buffers["weight_sums"]
        rows = self.buffers["grad_weight"][trained.start : trained.stop]
        self.steps.append(Call(Tensor.copy_, (rows, sums)))


def _statistics(planes: Buffer, names: list[str]) -> TileStatistics:
    """Give each named member one plane of floats."""
    members = {name: planes[at] for at, name in enumerate(names)}
    if (argmax := members.get("argmax")) is not None:
        members["argmax"] = argmax.recast(torch.int32, argmax.shape, argmax.strides)
    return TileStatistics._make(map(members.get, TileStatistics._fields))
