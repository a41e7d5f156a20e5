"""A head's three matrix products in PyTorch, for a block of logits."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from flce.integers import ceil_div
from flce.operands import Criterion, Gradients, Mixture
from flce.plan.linear import product_classes

_SAMPLED_ROWS = 15


def counted_rows(inputs: Tensor, labels: Criterion | Mixture, tokens: slice, out: Tensor) -> Tensor:
    """Zero the ignored rows: they may hold NaN, which a zero gradient would not keep out of dW."""
    rows = inputs[tokens]
    if labels.target is None:
        return rows
    ignored = labels.target[tokens, None] == labels.ignore_index
    return out[: len(rows)].copy_(rows).masked_fill_(ignored, 0)


def nan_unless_finite(inputs: Tensor) -> Tensor:
    """Return 0 or NaN for each row. A softcap would turn an infinite one into a plausible loss."""
    return inputs.sum(1, dtype=torch.promote_types(inputs.dtype, torch.float32)) * 0


def project(inputs: Tensor, weight: Tensor, first_class: int, out: Tensor) -> None:
    for columns, classes in _pieces(first_class, out):
        _multiply(inputs, weight[classes].T, out[:, columns], add=False)


@contextlib.contextmanager
def summing_input_gradient(
    out: Gradients, tokens: slice, scratch: Tensor | None
) -> Iterator[Gradients]:
    """Give `add_gradients` a wide buffer for a chunk of dX, and round it into dX at the end."""
    if out.input is None or scratch is None:
        yield out
        return
    sums = scratch[: tokens.stop - tokens.start]
    yield out._replace(input=sums)
    out.input[tokens] = sums


def add_gradients(
    gradient: Tensor,
    corner: tuple[int, int],  # the token and the class of gradient[0, 0]
    inputs: Tensor,
    weight: Tensor,
    out: Gradients,
    scratch: Tensor | None,  # for the column sums
) -> None:
    """Add a block's share. The first class overwrites dX, and the first token the others."""
    first_token, first_class = corner
    for columns, classes in _pieces(first_class, gradient):
        piece = gradient[:, columns]
        if out.input is not None:
            _multiply(piece, weight[classes], out.input, add=classes.start > 0)
        if out.weight is not None:
            _multiply(piece.T, inputs, out.weight[classes], add=first_token > 0)
    if out.bias is not None:
        own = out.bias[first_class : first_class + gradient.shape[1]]
        _sum_columns(gradient, own, first_token > 0, scratch)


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


def typical_row(weight: Tensor) -> Tensor:
    """Return the row of W by which to give dX what rounding took from a logit gradient's sum.

    That sum is about 0, so a mean that W's rows share cancels from dX, unless the sum is off.
    The median of a few rows has that mean, and no outlier's size.
    """
    rows = weight[:: ceil_div(len(weight), _SAMPLED_ROWS)].float()
    return rows.sort(0).values[len(rows) // 2]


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
