"""The fused route: three Triton products, with the softmax inside the first one's epilogue."""

from flce.kernels.gemm.exp_product import TileStatistics, exp_product
from flce.kernels.gemm.gradient_product import gradient_product
from flce.kernels.gemm.input_product import SplitK, input_product
from flce.kernels.gemm.weight_product import SmoothingTerm, weight_product
from flce.kernels.launch import Array, Steps
from flce.linear.engines.tiled_products import Logits, Places, TiledProducts


class FusedProducts(TiledProducts):
    reads_count = True

    def laid_out(self, exps: Array, in_runs: bool) -> Array:
        return exps

    def exponentiate(
        self, logits: Logits, statistics: TileStatistics, out: Array | None, sloped: bool
    ) -> Steps:
        return [exp_product(logits.rows.chunk, *logits[1:], statistics, out, sloped, self.sms)]

    def logit_gradient(self, logits: Logits, out: Array) -> Steps:
        factors, rounding = self.buffers["row_factors"], self.buffers.get("rounding")
        return [gradient_product(logits.rows.chunk, *logits[1:], factors, out, rounding, self.sms)]

    def input_product(
        self, rows: Places, exps: Array, weight: Array, out: SplitK, add: bool
    ) -> Steps:
        return [input_product(rows.chunk, exps, weight, out, add, self.sms)]

    def weight_product(
        self, rows: Places, exps: Array, out: Array, add: bool, smoothing: SmoothingTerm | None
    ) -> Steps:
        inputs = self.buffers["rows"]
        return [weight_product(rows.chunk, exps, inputs, out, add, smoothing, self.sms)]
