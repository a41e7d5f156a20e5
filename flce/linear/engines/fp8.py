"""The fused route's stage under `grad_precision="fp8"`: other products 2 and 3 over the same E."""

from flce.integers import round_up
from flce.kernels.fp8.input_product import fp8_input_product
from flce.kernels.fp8.large_terms import LargeTerms, take_large_terms
from flce.kernels.fp8.operands import Centring, narrow_columns
from flce.kernels.fp8.tail import ClassTail, narrow_tail
from flce.kernels.fp8.weight_product import add_large_weight_terms, fp8_weight_product
from flce.kernels.gemm.input_product import SplitK
from flce.kernels.launch import Array
from flce.linear.engines.tiled import Chunks
from flce.linear.engines.tiled_scores import ObjectiveChunks
from flce.plan.tiles import TILE_ROWS


class Fp8Chunks(Chunks):
    def finish_softmax(self, classes: range) -> None:
        """Whatever needs E in bfloat16, or X without its row scales, happens here."""
        super().finish_softmax(classes)
        buffers, exps, stage = self.buffers, self._exps(classes), self.stage
        self._bias_sums(exps, classes, buffers.get("column_sums"))
        names = ("large_classes", "large_terms", "tail_limit", "tail_sum")
        self.large = LargeTerms._make(
            buffers[name][: round_up(self.chunk.size, TILE_ROWS)] for name in names
        )
        self.tail = None
        if self.out.weight is not None:
            self.tail = ClassTail(buffers["class_tail_unit"], buffers["class_tail_sums"])
            self._narrow(buffers["rows"], False, "narrow_rows", "row_centring")
        if stage.with_input and not self.adds:
            self._narrow(self.head.weight, True, "narrow_weight", "weight_centring")
        row_scale, is_sloped = buffers["row_scale"], self.transform.softcap is not None
        self.steps += [
            take_large_terms(
                self.chunk, self.gathered, self.statistics, buffers["softmax"], row_scale, exps,
                self.large, buffers["excess_error"], is_sloped, rewritten=self.options.objective,
            ),
            narrow_tail(
                self.chunk, exps, len(classes), self.large.limit, row_scale, stage.with_input,
                self.tail, buffers["excess_error"],
            ),
        ]  # fmt: skip

    def _centring(self, name: str) -> Centring:
        return Centring(self.buffers[name][0], self.buffers[name][1])

    def _narrow(self, matrix: Array, all_rows: bool, out: str, centring: str) -> None:
        ranges, copy = self.buffers["column_ranges"], self.buffers[out]
        self.steps += narrow_columns(
            self.chunk, matrix, all_rows, ranges, self._centring(centring), copy
        )

    def input_product(self, classes: range) -> None:
        assert self.split_k is not None
        self.steps += fp8_input_product(
            self.chunk, self._exps(classes), self.large, self.head.weight,
            self.buffers["narrow_weight"], self._centring("weight_centring"), self.split_k,
            self.products.sms,
        )  # fmt: skip

    def _input_sums(self) -> SplitK | None:
        return self.split_k and self.split_k._replace(splits=None)

    def weight_product(self, classes: range) -> None:
        if self.tail is None:
            return
        buffers, out, sms = self.buffers, self.buffers["grad_weight"], self.products.sms
        self.steps.append(
            fp8_weight_product(
                self.chunk, self._exps(classes), self.tail, buffers["narrow_rows"],
                self._centring("row_centring"), out, self.adds, self._smoothing(classes), sms,
            )
        )  # fmt: skip
        self.steps += add_large_weight_terms(
            self.large, buffers["sorted_classes"], buffers["sorted_places"], buffers["rows"], out,
            sms,
        )  # fmt: skip


class Fp8ObjectiveChunks(Fp8Chunks, ObjectiveChunks):
    pass
