"""A head's three matrix products in PyTorch, for a block of logits."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from flce.integers import ceil_div
from flce.operands import Criterion, Gradients, Head, Mixture, Parts
from flce.plan.passes import Pass
from flce.plan.stages import Stage, weight_rows
from flce.plan.unfused import SAMPLED_ROWS, product_classes
from flce.rowwise.steps import row_steps


class Products:
    """Products 2 and 3 of an engine. A subclass leaves a slice's logit gradient in `exps`."""

    exps: Tensor | None = None
    rounding: Tensor | None = None  # what it took from the sum of each row of `exps`

    def __init__(self, step: Pass, stage: Stage, parts: Parts, labels: Criterion | Mixture) -> None:
        self.step, self.stage, self.parts, self.labels = step, stage, parts, labels
        self.options, self.steps = step.options, row_steps(step.route)
        self.head, self.out = Head.of(parts), Gradients.of(parts)
        self.keeps_for_backward = stage.keeps and stage.kept_at is None

    def load(self, tokens: range) -> None:
        self.tokens, self.is_first_slice = slice(tokens.start, tokens.stop), True
        if self.keeps_for_backward:
            self.rows = self.parts["kept_rows"][self.tokens]
        else:
            self.rows = self.parts["rows"]
        self.rows = counted_rows(self.head.input, self.labels, self.tokens, self.rows)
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
        for columns, own in _pieces(classes.start, self.exps):
            weight = self.head.weight[own]
            _multiply(self.exps[:, columns], weight, self.input_sums, add=not self.is_first_slice)
            self.is_first_slice = False
        if self.rounding is not None:
            self.input_sums.addr_(self.rounding, self.typical_row)

    def finish_inputs(self) -> None:
        if self.stage.with_input:
            self.parts["grad_input"][self.tokens] = self.input_sums

    def weight_product(self, classes: range) -> None:
        assert self.exps is not None
        exps, add = self.exps[:, : len(classes)], self.tokens.start > 0
        if self.out.weight is not None:
            multiply_classes(exps, self.rows, weight_rows(self.parts, self.stage, classes), add)
        if self.out.bias is not None:
            own = self.out.bias[classes.start : classes.stop]
            _sum_columns(exps, own, add, self.parts.get("column_sums"))

    def round_sums(self) -> None:
        trained = self.stage.trained
        self.parts["grad_weight"][trained.start : trained.stop] = self.parts["weight_sums"]


def counted_rows(inputs: Tensor, labels: Criterion | Mixture, tokens: slice, out: Tensor) -> Tensor:
    """Zero the ignored rows: they may hold NaN, which a zero gradient would not keep out of dW."""
    rows = inputs[tokens]
    if labels.target is None:
        return rows if rows.dtype == out.dtype else out[: len(rows)].copy_(rows)
    ignored = labels.target[tokens, None] == labels.ignore_index
    return out[: len(rows)].copy_(rows).masked_fill_(ignored, 0)


def kept_exps(parts: Parts, stage: Stage, tokens: int) -> Tensor:
    """Return the kept E as (tokens, classes). In dW, it lies class by class."""
    exps = parts["kept_exps"]
    return (exps if stage.kept_at is None else exps.T)[:tokens, : len(stage.trained)]


def nan_unless_finite(inputs: Tensor) -> Tensor:
    """Return 0 or NaN for each row. A softcap would turn an infinite one into a plausible loss."""
    return inputs.sum(1, dtype=torch.promote_types(inputs.dtype, torch.float32)) * 0


def project(inputs: Tensor, weight: Tensor, first_class: int, out: Tensor) -> None:
    for columns, classes in _pieces(first_class, out):
        _multiply(inputs, weight[classes].T, out[:, columns], add=False)


def multiply_classes(exps: Tensor, rows: Tensor, out: Tensor, add: bool) -> None:
    """out (+)= expsᵀ @ rows."""
    for columns, _ in _pieces(0, exps):
        _multiply(exps[:, columns].T, rows, out[columns], add)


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


def _pieces(first_class: int, block: Tensor) -> Iterator[tuple[slice, slice]]:
    """Cut a block into one product each: its columns, and the classes that they are."""
    width = block.shape[1]
    step = product_classes(width, block.is_cuda)
    for start in range(0, width, step):
        stop = min(start + step, width)
        yield slice(start, stop), slice(first_class + start, first_class + stop)


def _multiply(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    """out (+)= left @ right, summed in float32 or wider and rounded once."""
    beta = int(add)
    if left.dtype.itemsize > 2 or (out.is_cuda and out.dtype == left.dtype):
        out.addmm_(left, right, beta=beta)
    elif out.is_cuda:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=beta, out=out)
    elif add:
        out += left.float() @ right.float()
    else:
        out.copy_(left.float() @ right.float())
