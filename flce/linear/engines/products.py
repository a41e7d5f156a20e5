"""What the engines that run in PyTorch share: a chunk's rows, and products 2 and 3."""

import functools

import torch
from torch import Tensor

from flce.integers import ceil_div
from flce.linear.compaction import Compaction
from flce.linear.engines import matmul
from flce.operands import Gradients, Head, Parts
from flce.plan.passes import Pass
from flce.plan.stages import Stage, weight_rows
from flce.plan.unfused import SAMPLED_ROWS
from flce.rowwise.steps import row_steps


class Products:
    """Products 2 and 3 of an engine. A subclass leaves a slice's logit gradient in `exps`."""

    exps: Tensor | None = None
    rounding: Tensor | None = None  # what it took from the sum of each row of `exps`

    def __init__(self, step: Pass, stage: Stage, compaction: Compaction) -> None:
        self.step, self.stage, self.compaction, self.parts = (
            step,
            stage,
            compaction,
            compaction.parts,
        )
        self.options, self.steps = step.options, row_steps(step.route)
        self.head, self.out = Head.of(self.parts), Gradients.of(self.parts)
        self.keeps_for_backward = stage.keeps and stage.kept_at is None

    def load(self, tokens: range) -> None:
        self.tokens, self.is_first_slice = slice(tokens.start, tokens.stop), True
        if self.keeps_for_backward:
            self.rows = self.parts["kept_rows"][self.tokens]
        else:
            self.rows = self.parts["rows"]
        self.rows = counted_rows(self.step, self.compaction, "input", self.tokens, self.rows)
        if self.stage.with_input:
            self.input_sums = self.parts["input_sums"][: len(tokens)]

    def block(self, name: str, classes: range) -> Tensor:
        if name == "exps" and self.keeps_for_backward:
            return self.parts["kept_exps"][self.tokens, : len(classes)]
        return self.parts[name][: len(self.rows), : len(classes)]

    @functools.cached_property
    def typical_row(self) -> Tensor:
        """The row of W by which to give dX what rounding took from a logit gradient's sum.

        That sum is about 0, so a mean that W's rows share cancels from dX, unless the sum is off.
        The median of a few rows has that mean, and no outlier's size.
        """
        rows = self.head.weight[:: ceil_div(len(self.head.weight), SAMPLED_ROWS)].float()
        return rows.sort(0).values[len(rows) // 2]

    def input_product(self, classes: range) -> None:
        assert self.exps is not None
        weight = self.head.weight[classes.start : classes.stop]
        matmul.run(
            matmul.multiply_weight(self.exps, weight, self.input_sums, add=not self.is_first_slice)
        )
        self.is_first_slice = False
        if self.rounding is not None:
            self.input_sums.addr_(self.rounding, self.typical_row)

    def finish_inputs(self) -> None:
        if self.stage.with_input:
            out, tokens = self.parts["grad_input"], self.compaction.tokens_at(self.tokens)
            out[tokens] = (
                self.input_sums if tokens is self.tokens else self.input_sums.to(out.dtype)
            )

    def weight_product(self, classes: range) -> None:
        assert self.exps is not None
        exps, add = self.exps[:, : len(classes)], self.tokens.start > 0
        if self.out.weight is not None:
            out = weight_rows(self.parts, self.stage, classes)
            matmul.run(matmul.multiply_rows(exps.T, self.rows, out, add))
        if self.out.bias is not None:
            own = self.out.bias[classes.start : classes.stop]
            _sum_columns(exps, own, add, self.parts.get("column_sums"))

    def round_sums(self) -> None:
        trained = self.stage.trained
        self.parts["grad_weight"][trained.start : trained.stop] = self.parts["weight_sums"]


def counted_rows(
    step: Pass, compaction: Compaction, name: str, places: slice, out: Tensor
) -> Tensor:
    """Zero the ignored rows: they may hold NaN, which a zero gradient would not keep out of dW."""
    rows = compaction.parts[name][compaction.tokens_at(places)]
    if (target := compaction.parts.get("target")) is None:
        return rows if rows.dtype == out.dtype else out[: len(rows)].copy_(rows)
    ignored = target[places, None] == step.options.ignore_index
    return out[: len(rows)].copy_(rows).masked_fill_(ignored, 0)


def kept_exps(parts: Parts, stage: Stage, tokens: int) -> Tensor:
    """Return the kept E as (tokens, classes). In dW, it lies class by class."""
    exps = parts["kept_exps"]
    return (exps if stage.kept_at is None else exps.T)[:tokens, : len(stage.trained)]


def nan_unless_finite(inputs: Tensor) -> Tensor:
    """Return 0 or NaN for each row. A softcap would turn an infinite one into a plausible loss."""
    return inputs.sum(1, dtype=torch.promote_types(inputs.dtype, torch.float32)) * 0


def project(rows: Tensor, weight: Tensor, classes: range, out: Tensor) -> None:
    matmul.run(matmul.project(rows, weight[classes.start : classes.stop].T, out))


def _sum_columns(gradient: Tensor, out: Tensor, add: bool, scratch: Tensor | None) -> None:
    """The cublas route has scratch for flce's kernel. PyTorch's sum can take 100 MB on a GPU."""
    if scratch is None:
        sums = gradient.sum(0, dtype=out.dtype)
        out.copy_(out + sums if add else sums)
        return
    from flce.kernels.gemm.column_sums import column_sums
    from flce.kernels.launch import run_now

    for launch in column_sums(gradient, None, scratch, out, add):
        run_now(launch)
