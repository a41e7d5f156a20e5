"""Make a fused stage's gradients again, if they were wrong or inexact, without asking the host.

The launches always run. Where no redo is needed they find that no token counts, and do nothing.
"""

import math

import torch

from flce.integers import ceil_div
from flce.kernels.gemm.redo import decide_redo
from flce.kernels.launch import Steps
from flce.linear.engines.tiled import Chunks
from flce.plan.passes import Pass
from flce.plan.stages import Placed, weight_rows
from flce.plan.tiles import TILE_COLUMNS

_RANK_ONE_TERMS = ("uniform", "input_sum", "weight_sum")  # a sweep has the smoothing in E


class Redo(Chunks):
    zeroes_ignored = False

    def __init__(self, step: Pass, placed: Placed, steps: Steps) -> None:
        stage, given = placed.stage.as_sweep(), placed.buffers
        buffers = {name: x for name, x in given.items() if name not in _RANK_ONE_TERMS}
        buffers |= {x.removeprefix("redo "): given[x] for x in given if x.startswith("redo ")}
        if stage.with_input:
            shape = ceil_div(stage.width, TILE_COLUMNS), len(given["row_labels"])
            buffers["rounding"] = given["shared"].recast(torch.float32, shape)
            buffers["shared"] = rest = given["shared"][math.prod(shape) :]
            fitting = len(rest) // given["rows"].shape[1]
            stage = stage._replace(partial_rows=min(stage.partial_rows, fitting))
        super().__init__(step, placed._replace(stage=stage, buffers=buffers), steps)
        weight = bias = None
        if stage.trained:
            weight = self.out.weight and weight_rows(buffers, stage, stage.trained)
            bias = self.out.bias and self.out.bias[: len(stage.trained)]
        counts = given["counted_tokens"], self.order.counted
        steps.append(decide_redo(given["excess_error"], *counts, weight, bias, self.products.sms))

    def load(self, tokens: range) -> None:
        super().load(tokens)
        self.adds = True  # to zeros, or else nothing to the gradients that stay
