"""A head's three matrix products in PyTorch, for a block of logits."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from flce.integers import ceil_div, round_up
from flce.operands import Criterion, Gradients, Mixture

_ALIGNMENT = 64  # elements; cuBLAS is several times slower on an odd size or stride
_SAMPLED_ROWS = 15
_WIDENED_CLASSES = 4096  # rows of W that a product off CUDA holds in float32 at once


def empty_logits(like: Tensor, tokens: int, classes: int, dtype: torch.dtype) -> Tensor:
    return like.new_empty((tokens, round_up(classes, _ALIGNMENT)), dtype=dtype)[:, :classes]


def counted_rows(inputs: Tensor, labels: Criterion | Mixture, tokens: slice) -> Tensor:
    """Zero the ignored rows: they may hold NaN, which a zero gradient would not keep out of dW."""
    if labels.target is None:
        return inputs[tokens]
    return inputs[tokens].where(labels.target[tokens, None] != labels.ignore_index, 0)


def project(inputs: Tensor, weight: Tensor, first_class: int, out: Tensor) -> None:
    for columns, classes in _pieces(first_class, out):
        _multiply(inputs, weight[classes].T, out[:, columns], add=False)


@contextlib.contextmanager
def summing_input_gradient(
    out: Gradients, tokens: slice, dtype: torch.dtype
) -> Iterator[Gradients]:
    """Give `add_gradients` a wide buffer for a chunk of dX, and round it into dX at the end."""
    if out.input is None:
        yield out
        return
    sums = torch.empty_like(out.input[tokens], dtype=dtype)
    yield out._replace(input=sums)
    out.input[tokens] = sums


def add_gradients(
    gradient: Tensor,
    corner: tuple[int, int],  # the token and the class of gradient[0, 0]
    inputs: Tensor,
    weight: Tensor,
    out: Gradients,
) -> None:
    """Add a block's share. The first class overwrites dX, and the first token dW."""
    first_token, first_class = corner
    for columns, classes in _pieces(first_class, gradient):
        piece = gradient[:, columns]
        if out.input is not None:
            _multiply(piece, weight[classes], out.input, add=classes.start > 0)
        if out.weight is not None:
            _multiply(piece.T, inputs, out.weight[classes], add=first_token > 0)
        if out.bias is not None:
            out.bias[classes] += piece.sum(0, dtype=out.bias.dtype)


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
    step = (width - width % _ALIGNMENT or width) if block.is_cuda else _WIDENED_CLASSES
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
