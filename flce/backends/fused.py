"""The fused route: three Triton products, with the softmax inside the first one's epilogue."""

from collections.abc import Iterator

import torch
from torch import Tensor

from flce.backends.plan import Block
from flce.backends.products import empty_logits
from flce.backends.shards import Shard
from flce.integers import ceil_div, round_up
from flce.kernels.fused.chunk import Chunk, order_tokens
from flce.kernels.fused.column_sums import column_sums
from flce.kernels.fused.exp_product import TileStatistics, exp_product
from flce.kernels.fused.finish_inputs import Rounding, RowScales, finish_inputs
from flce.kernels.fused.finish_rows import RowGradient, finish_rows
from flce.kernels.fused.gather import ChunkRows, gather_rows
from flce.kernels.fused.gradient_product import FACTORS_A_ROW, gradient_product, row_factors
from flce.kernels.fused.input_product import InputPieces, input_product, piece_rows
from flce.kernels.fused.join_tiles import join_shard
from flce.kernels.fused.tiles import TILE_COLUMNS, TILE_ROWS
from flce.kernels.fused.weight_product import SmoothingTerm, weight_product
from flce.kernels.launch import processor_count
from flce.operands import Gradients, Problem, TokenResults


class FusedSchedules:
    def __init__(self, problem: Problem, shard: Shard | None) -> None:
        self.head, self.criterion, self.shard = problem.head, problem.criterion, shard
        self.transform, self.vocab = problem.transform, problem.vocab
        self.classes, self.hidden = problem.head.weight.shape
        # The products number the classes by the rows of the weight that they read.
        self.by_row = self.criterion if shard is None else shard.own_weights(self.criterion)

    def forward(
        self, block: Block, results: TokenResults, upstream: Tensor | None, out: Gradients
    ) -> None:
        weight, transform, criterion = self.head.weight, self.transform, self.criterion
        rows = round_up(block.tokens, TILE_ROWS)
        gathered = self._empty_rows(rows)
        pieces = None if out.input is None else self._empty_pieces(rows, self.classes)
        statistics = self._empty_statistics(rows, results, pieces)
        gradient = exps = weight_sum = None
        if upstream is not None:
            exps = self._empty_logits(rows, self.classes)
            uniform = None if criterion.smoothing is None else self._empty_floats(rows)
            row_scale = self._empty_floats(rows)
            rounding = None if pieces is None else self._empty_floats(rows)
            gradient = RowGradient(
                upstream, exps, statistics.peak, row_scale, uniform, statistics.rounding, rounding
            )
        if criterion.smoothing is not None and out.input is not None:
            weight_sum = column_sums(weight, self.by_row.smoothing_weight)

        for chunk in self._gathered_chunks(block.tokens, gathered):
            if self.shard is not None:
                self.shard.add_up(gathered.target_logit)
            exp_product(chunk, gathered, weight, transform, self.by_row, statistics, exps)
            whole = self._of_every_shard(chunk, gathered, statistics)
            finish_rows(chunk, gathered, whole, self.vocab, transform, criterion, results, gradient)
            if gradient is not None:
                self._add_gradients(chunk, gathered, gradient, pieces, weight_sum, out)

    def _of_every_shard(
        self, chunk: Chunk, gathered: ChunkRows, statistics: TileStatistics
    ) -> TileStatistics:
        if self.shard is None:
            return statistics
        present = [*(member is not None for member in statistics[:-2]), True, False]
        own = self._empty_floats(sum(present), len(gathered.labels))
        join_shard(chunk, gathered, statistics, self.shard.first_class, _spread(own, present))
        return _spread(self.shard.gather(own).transpose(0, 1), present)

    def _add_gradients(
        self,
        chunk: Chunk,
        gathered: ChunkRows,
        gradient: RowGradient,
        pieces: InputPieces | None,
        weight_sum: Tensor | None,
        out: Gradients,
    ) -> None:
        (_, exps, _, row_scale, uniform, _, amounts), inputs = gradient, gathered.inputs
        smoothing_weight = self.by_row.smoothing_weight
        if out.bias is not None:
            out.bias.add_(column_sums(exps[: chunk.size], row_scale))
            if uniform is not None:
                total = uniform[: chunk.size].sum()
                out.bias.sub_(total if smoothing_weight is None else total * smoothing_weight)
        smoothing = None
        if uniform is not None and out.weight is not None:
            smoothing = SmoothingTerm(smoothing_weight, column_sums(inputs[: chunk.size], uniform))
        if pieces is not None:
            input_product(chunk, exps, self.head.weight, pieces, add=False)
        scales = RowScales(row_scale, uniform, weight_sum, None if out.weight is None else inputs)
        rounding = None if amounts is None else Rounding(amounts, gathered.labels, self.head.weight)
        finish_inputs(chunk, self.hidden, pieces, rounding, out.input, scales)
        if out.weight is not None:
            weight_product(chunk, exps, inputs, out.weight, smoothing)

    def backward(self, block: Block, softmax: Tensor, upstream: Tensor, out: Gradients) -> None:
        weight, transform, criterion = self.head.weight, self.transform, self.criterion
        rows = round_up(block.tokens, TILE_ROWS)
        gathered, factors = self._empty_rows(rows), self._empty_floats(rows, FACTORS_A_ROW)
        scratch = self._empty_logits(rows, block.classes)
        pieces = None if out.input is None else self._empty_pieces(rows, block.classes)

        for chunk in self._gathered_chunks(block.tokens, gathered):
            lost = None
            if pieces is not None:
                lost = self._empty_floats(ceil_div(block.classes, TILE_COLUMNS), rows).zero_()
            row_factors(chunk, softmax, upstream, self.vocab, transform, criterion, factors)
            if out.bias is not None:
                places = torch.arange(chunk.start, chunk.start + chunk.size, device=weight.device)
                live = (places < chunk.order.counted).float()
            for first in range(0, self.classes, block.classes):
                classes = slice(first, first + block.classes)
                gradient = scratch[:, : self.classes - first]
                gradient_product(
                    chunk, gathered, factors, weight, first, transform, self.by_row, gradient, lost
                )
                if pieces is not None:
                    input_product(chunk, gradient, weight[classes], pieces, add=first > 0)
                if out.weight is not None:
                    weight_product(chunk, gradient, gathered.inputs, out.weight[classes])
                if out.bias is not None:
                    out.bias[classes] += column_sums(gradient[: chunk.size], live)
            if lost is not None:
                rounding = Rounding(lost.sum(0), gathered.labels, weight)
                finish_inputs(chunk, self.hidden, pieces, rounding, out.input, None)

    def _gathered_chunks(self, tokens: int, gathered: ChunkRows) -> Iterator[Chunk]:
        """Yield each chunk once `gathered` holds it. The host never learns which are empty."""
        order, total = order_tokens(self.criterion, self.vocab), self.head.input.shape[0]
        target, first = self.criterion.target, 0 if self.shard is None else self.shard.first_class
        for start in range(0, total, tokens):
            chunk = Chunk(order, start, min(tokens, total - start))
            gather_rows(chunk, self.head, target, first, self.transform, gathered)
            yield chunk

    def _empty_floats(self, *shape: int) -> Tensor:
        return self.head.weight.new_empty(shape, dtype=torch.float32)

    def _empty_logits(self, rows: int, classes: int) -> Tensor:
        return empty_logits(self.head.weight, rows, classes, torch.bfloat16)

    def _empty_rows(self, rows: int) -> ChunkRows:
        new = self.head.weight.new_empty
        return ChunkRows(
            new((rows, self.hidden)), new(rows, dtype=torch.int32), self._empty_floats(rows)
        )

    def _empty_pieces(self, rows: int, classes: int) -> InputPieces:
        weight = self.head.weight
        capacity = piece_rows(rows, self.hidden, classes, processor_count(weight.device))
        return InputPieces(
            self._empty_floats(capacity, self.hidden), weight.new_empty((), dtype=torch.int32)
        )

    def _empty_statistics(
        self, rows: int, results: TokenResults, pieces: InputPieces | None
    ) -> TileStatistics:
        optional = (self.criterion.smoothing, results.argmax, results.entropy)
        present = [True, True, *(member is not None for member in optional)]
        present += [False, pieces is not None]
        shape = (sum(present), ceil_div(self.classes, TILE_COLUMNS), rows)
        size = shape[0] * shape[1] * rows
        # `finish_rows` is done with the statistics before product 2 writes its pieces.
        if pieces is not None and pieces.sums.numel() >= size:
            floats = pieces.sums.view(-1)[:size].view(shape)
        else:
            floats = self._empty_floats(*shape)
        return _spread(floats, present)


def _spread(floats: Tensor, present: list[bool]) -> TileStatistics:
    """Give each member that is present one slice of `floats`."""
    slices = iter(floats.unbind())
    statistics = TileStatistics._make(next(slices) if wanted else None for wanted in present)
    if statistics.argmax is None:
        return statistics
    return statistics._replace(argmax=statistics.argmax.view(torch.int32))
