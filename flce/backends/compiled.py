"""Run a portable step under `torch.compile`, so that no number of rows compiles it again."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Each combination of options, dtype and vocabulary is one variant of a step.
_MOST_VARIANTS = 1024


@functools.cache
def _compiled(step: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(step, fullgraph=True, dynamic=False)


def call_compiled(
    step: Callable[..., Any], by_row: tuple[Tensor | None, ...], shared: tuple[Any, ...]
) -> Any:
    """Call `step(*by_row, *shared)`, where the tensors of `by_row` have one row a token."""
    if any(tensor is not None and tensor.shape[0] == 1 for tensor in by_row):
        return _call_on_one_row(step, by_row, shared)
    limits = {"recompile_limit": _MOST_VARIANTS, "accumulated_recompile_limit": _MOST_VARIANTS}
    with torch.no_grad(), torch._dynamo.config.patch(limits):
        return _compiled(step)(*map(_with_free_rows, by_row), *shared)


def _with_free_rows(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    # A vector may be an expanded scalar or start anywhere; a copy always looks the same.
    tensor = tensor.detach() if tensor.ndim > 1 else tensor.clone()
    torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return tensor


def _call_on_one_row(
    step: Callable[..., Any], by_row: tuple[Tensor | None, ...], shared: tuple[Any, ...]
) -> Any:
    """The compiler treats a size of 1 as a constant, so give it the row twice."""
    doubled = tuple(None if tensor is None else _doubled(tensor) for tensor in by_row)
    values = call_compiled(step, doubled, shared)
    if values is not None:
        return [None if value is None else value[:1] for value in values]
    for tensor, copy in zip(by_row[:2], doubled, strict=False):  # the step's possible outputs
        if tensor is not None and copy is not None:
            tensor.copy_(copy[:1])
    return None


def _doubled(row: Tensor) -> Tensor:
    strides = (max(row.stride(0), row.numel()), *row.stride()[1:]) if row.ndim > 1 else (1,)
    return row.new_empty_strided((2, *row.shape[1:]), strides).copy_(row)
