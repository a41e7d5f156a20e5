"""What every loss over a linear head does before and after its chunks."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from flce.backends.plan import weight_sum_dtype
from flce.integers import ceil_div
from flce.operands import GradientDtypes, Gradients, Head
from flce.options import BaseOptions


@contextlib.contextmanager
def running_on(tensor: Tensor) -> Iterator[None]:
    """Triton launches on the current device, and autocast would narrow the wide products."""
    kind = tensor.device.type
    autocast = torch.is_autocast_enabled(kind)
    with (
        torch.cuda.device_of(tensor),
        torch.autocast(kind, enabled=False) if autocast else contextlib.nullcontext(),
    ):
        yield


def dense_rows(matrix: Tensor) -> Tensor:
    """Return a matrix whose rows are dense and do not overlap, copying only if need be."""
    if matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]:
        return matrix
    return matrix.clone(memory_format=torch.contiguous_format)


def prepare(head: Head, dtype: torch.dtype) -> Head:
    """Cast as autocast would, and copy only what the products cannot read in place."""
    weight = head.weight.to(dtype)
    if 1 not in weight.stride() or 0 in weight.stride():
        weight = weight.contiguous()
    bias = None if head.bias is None else head.bias.contiguous()
    return Head(dense_rows(head.input.to(dtype)), weight, bias)


def nan_unless_finite(inputs: Tensor) -> Tensor:
    """Return 0 or NaN for each row. A softcap would turn an infinite one into a plausible loss."""
    return inputs.sum(1, dtype=torch.promote_types(inputs.dtype, torch.float32)) * 0


def empty_gradients(
    head: Head, chunk_tokens: int, wanted: GradientDtypes, options: BaseOptions
) -> Gradients:
    """Return buffers in the dtypes to sum in. Only the bias's is cleared."""
    inputs, weight, _ = head
    grad_input = grad_weight = grad_bias = None
    if wanted.input is not None:
        grad_input = inputs.new_empty(inputs.shape, dtype=wanted.input)
    if wanted.weight is not None:
        chunks = ceil_div(inputs.shape[0], chunk_tokens)
        dtype = weight_sum_dtype(wanted.weight, chunks, options)
        grad_weight = weight.new_empty(weight.shape, dtype=dtype)
    if wanted.bias is not None:
        dtype = torch.promote_types(wanted.bias, torch.float32)
        grad_bias = weight.new_zeros(weight.shape[0], dtype=dtype)
    return Gradients(grad_input, grad_weight, grad_bias)


def zero_gradients(head: Head, wanted: GradientDtypes) -> Gradients:
    return Gradients._make(
        None if tensor is None or dtype is None else tensor.new_zeros(tensor.shape, dtype=dtype)
        for tensor, dtype in zip(head, wanted, strict=True)
    )


def cast(gradients: Gradients, wanted: GradientDtypes) -> Gradients:
    return Gradients._make(
        None if gradient is None else gradient.to(dtype)
        for gradient, dtype in zip(gradients, wanted, strict=True)
    )
