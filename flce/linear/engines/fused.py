"""The fused route: three Triton products, with the softmax inside the first one's epilogue.

Nothing here touches a tensor. It lists a pass's launches over the plan's buffers, once for a plan.
"""

import functools
from collections.abc import Iterator

import torch

from flce.integers import ceil_div
from flce.kernels.gemm.chunk import Chunk, TokenOrder, order_tokens
from flce.kernels.gemm.column_sums import UniformTerm, column_sums
from flce.kernels.gemm.exp_product import TileStatistics, exp_product
from flce.kernels.gemm.finish_inputs import Rounding, RowScales, finish_inputs
from flce.kernels.gemm.finish_rows import RowGradient, finish_rows
from flce.kernels.gemm.gather import ChunkRows, gather_rows
from flce.kernels.gemm.gradient_product import gradient_product, row_factors
from flce.kernels.gemm.input_product import SplitK, input_product
from flce.kernels.gemm.join_tiles import join_shard
from flce.kernels.gemm.weight_product import SmoothingTerm, weight_product
from flce.kernels.launch import Array, Call, Launch
from flce.kernels.program import Program
from flce.kernels.rows.scale import scaling_after
from flce.kernels.rows.totals import smoothing_weights, total_tokens
from flce.linear import shards
from flce.operands import Criterion, Gradients, Head, Mean, TokenResults, Totals, Transform
from flce.plan.buffers import Buffer
from flce.plan.chunks import MOST_NARROW_CHUNKS, weight_sum_dtype
from flce.plan.fused import shard_statistics, tile_statistics
from flce.plan.passes import CACHED_PLANS, Pass
from flce.plan.tiles import TILE_COLUMNS

Steps = Iterator[Launch | Call]


@functools.lru_cache(maxsize=CACHED_PLANS)
def program(step: Pass) -> Program:
    engine = _Fused(step)
    return Program(engine.sweep() if step.schedule == "sweep" else engine.forward(), engine.others)


class _Fused:
    def __init__(self, step: Pass) -> None:
        self.step, self.buffers, self.options = step, step.buffers, step.options
        buffers, options, self.sms = step.buffers, step.options, step.spec.device.sms
        self.head, self.out = Head.of(buffers), Gradients.of(buffers)
        self.classes = len(self.head.weight)
        self.vocab = options.vocab or self.classes
        self.transform = Transform.of(self.head.bias, *options.scale_and_cap)
        self.criterion = Criterion.of(buffers, options)
        # The products number the classes by the rows of the weight that they read.
        self.by_row = shards.own_weights(self.criterion, self.classes, options)
        self.order = TokenOrder(buffers["order"], buffers["counted_tokens"])
        self.gathered = ChunkRows(buffers["rows"], buffers["row_labels"], buffers["target_logit"])
        self.split_k = self.rounding = None
        if self.out.input is not None:
            self.split_k = SplitK(buffers["partials"], buffers["splits"])
            self.rounding = Rounding(buffers["rounding"], self.gathered.labels, self.head.weight)

    def forward(self) -> Steps:
        buffers, gathered, weight = self.buffers, self.gathered, self.head.weight
        transform, criterion, results = self.transform, self.criterion, TokenResults.of(buffers)
        names = tile_statistics(self.step)
        shape = (len(names), ceil_div(self.classes, TILE_COLUMNS), len(gathered.labels))
        own = whole = _statistics(buffers["shared"].recast(torch.float32, shape), names)
        if self.options.shards:  # each rank then stands as one tile
            ranks, members, rows = (everyone := buffers["all_statistics"]).shape
            planes = everyone.recast(
                torch.float32, (members, ranks, rows), (rows, members * rows, 1)
            )
            whole = _statistics(planes, shard_statistics(self.step))
        exps, gradient = buffers.get("logit_gradient"), None
        if exps is not None:
            sums = own.exp_sum if own.capped_sum is None else own.capped_sum
            gradient = RowGradient(
                buffers["scale"], exps, own.peak, buffers["row_scale"], buffers.get("uniform"),
                sums, buffers.get("rounding"),
            )  # fmt: skip

        yield from self._begin(Mean.of(buffers, self.options) if "scale" in buffers else None)
        if "weight_sum" in buffers:
            weights = self.by_row.smoothing_weight
            yield from column_sums(weight, weights, buffers["column_sums"], buffers["weight_sum"])
        for chunk in self._chunks():
            yield self._gather(chunk)
            if self.options.shards:
                yield Call(shards.add_up, (gathered.target_logit, self.options))
            yield exp_product(chunk, gathered, weight, transform, self.by_row, own, exps, self.sms)
            if self.options.shards:
                yield from self._join_the_shards(chunk, own)
            yield finish_rows(
                chunk, gathered, whole, self.vocab, transform, criterion, results, gradient
            )
            if gradient is not None:
                yield from self._add_gradients(chunk, gradient)
        if (totals := Totals.of(buffers, self.options)).is_wanted:
            yield total_tokens(totals, criterion, self.step.tokens)

    def _add_gradients(self, chunk: Chunk, gradient: RowGradient) -> Steps:
        buffers, out, inputs, scratch = (
            self.buffers,
            self.out,
            self.gathered.inputs,
            self.buffers["column_sums"],
        )
        exps, row_scale, uniform = gradient.exps, gradient.row_scale, gradient.uniform
        if out.bias is not None:
            term = UniformTerm(uniform, self.by_row.smoothing_weight)
            yield from column_sums(
                exps[: chunk.size], row_scale, scratch, out.bias, chunk.start > 0, term
            )
        if "input_sum" in buffers:
            yield from column_sums(inputs[: chunk.size], uniform, scratch, buffers["input_sum"])
        if self.split_k is not None:
            yield input_product(chunk, exps, self.head.weight, self.split_k, False, self.sms)
        if out.input is not None or out.weight is not None:
            scaled_inputs = None if out.weight is None else inputs
            scales = RowScales(row_scale, uniform, buffers.get("weight_sum"), scaled_inputs)
            yield finish_inputs(
                chunk, inputs.shape[1], self.split_k, self.rounding, out.input, scales
            )
        if out.weight is not None:
            yield self._weight_product(chunk, exps, out.weight)

    def sweep(self) -> Steps:
        buffers, gathered, weight, out = self.buffers, self.gathered, self.head.weight, self.out
        factors, lost, live = map(buffers.get, ("row_factors", "rounding", "live"))
        width = self.step.block.classes
        yield from self._begin(None)
        for chunk in self._chunks():
            yield self._gather(chunk)
            yield row_factors(
                chunk, buffers["softmax"], buffers["grad_output"], self.vocab, self.transform,
                self.criterion, factors, lost, live,
            )  # fmt: skip
            for first in range(0, self.classes, width):
                classes = slice(first, first + width)
                gradient = buffers["logit_gradient"][:, : self.classes - first]
                yield gradient_product(
                    chunk, gathered, factors, weight, first, self.transform, self.by_row, gradient,
                    lost, self.sms,
                )  # fmt: skip
                if self.split_k is not None:
                    yield input_product(
                        chunk, gradient, weight[classes], self.split_k, first > 0, self.sms
                    )
                if out.weight is not None:
                    yield self._weight_product(chunk, gradient, out.weight[classes])
                if out.bias is not None:
                    rows, scratch = gradient[: chunk.size], buffers["column_sums"]
                    yield from column_sums(rows, live, scratch, out.bias[classes], chunk.start > 0)
            if self.split_k is not None:
                yield finish_inputs(
                    chunk, weight.shape[1], self.split_k, self.rounding, out.input, None
                )

    def others(self) -> Iterator[Launch]:
        """Yield what another N would launch instead, and what backward will."""
        yield from scaling_after(self.step)
        if (out := self.buffers.get("grad_weight")) is None:
            return
        wanted = self.step.rounded.get("grad_weight", out.dtype)
        gradient, width = self.buffers["logit_gradient"], self.step.block.classes
        for chunks in (1, MOST_NARROW_CHUNKS + 1):
            summed = out.recast(weight_sum_dtype(wanted, chunks, self.options), out.shape)
            for start in (0, 1):
                yield self._weight_product(Chunk(self.order, start, 1), gradient, summed[:width])

    def _begin(self, mean: Mean | None) -> Steps:
        if self.criterion.smoothing_weight is not None:
            bias = self.buffers.get("whole_bias", self.head.bias)
            if bias is not self.head.bias:
                yield Call(shards.join_classes, (self.head.bias, bias, self.options))
            yield smoothing_weights(bias, self.criterion)
        yield order_tokens(
            self.criterion, self.order, self.vocab, mean, self.options.reduction == "mean"
        )

    def _chunks(self) -> Iterator[Chunk]:
        """The host never learns which of them hold only ignored tokens."""
        total, tokens = self.step.tokens, self.step.block.tokens
        for start in range(0, total, tokens):
            yield Chunk(self.order, start, min(tokens, total - start))

    def _gather(self, chunk: Chunk) -> Launch:
        target, first_class = self.criterion.target, self.options.first_class
        return gather_rows(chunk, self.head, target, first_class, self.transform, self.gathered)

    def _weight_product(self, chunk: Chunk, gradient: Array, out: Array) -> Launch:
        smoothing = None
        if "input_sum" in self.buffers:
            smoothing = SmoothingTerm(self.by_row.smoothing_weight, self.buffers["input_sum"])
        return weight_product(chunk, gradient, self.gathered.inputs, out, smoothing, self.sms)

    def _join_the_shards(self, chunk: Chunk, statistics: TileStatistics) -> Steps:
        names, own = shard_statistics(self.step), self.buffers["own_statistics"]
        first_class = self.options.first_class
        yield join_shard(chunk, self.gathered, statistics, first_class, _statistics(own, names))
        yield Call(shards.gather_into, (own, self.buffers["all_statistics"], self.options))


def _statistics(planes: Buffer, names: list[str]) -> TileStatistics:
    """Give each named member one plane of floats."""
    members = {name: planes[at] for at, name in enumerate(names)}
    if (argmax := members.get("argmax")) is not None:
        members["argmax"] = argmax.recast(torch.int32, argmax.shape, argmax.strides)
    return TileStatistics._make(map(members.get, TileStatistics._fields))
