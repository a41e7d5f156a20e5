"""Run a portable step plainly, or compiled so that no number of rows or float compiles it again."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from flce import _compat
from flce.runtime.passes import BackendName

# Each combination of options, dtype and vocabulary is one variant of a step.
_MOST_VARIANTS = 1024

Step = Callable[..., Any]
ByRow = tuple[Tensor | None, ...]
# Runs `step(*by_row, *shared)`. The tensors of `by_row` have one row a token, as has each tensor
# of the tuple that the step may return. The last argument says which of them the step writes to.
Caller = Callable[[Step, ByRow, tuple[Any, ...], int | None], Any]


def caller_for(backend: BackendName) -> Caller:
    return _call_compiled if backend == "compile" else _call_plainly


def _call_plainly(step: Step, by_row: ByRow, shared: tuple[Any, ...], _: int | None) -> Any:
    return step(*by_row, *shared)


@functools.cache
def _compiled(step: Step) -> Step:
    # Otherwise it would skip a cast there and back, and find that rounding took nothing.
    return torch.compile(
        step, fullgraph=True, dynamic=False, options={"emulate_precision_casts": True}
    )


def _call_compiled(step: Step, by_row: ByRow, shared: tuple[Any, ...], written: int | None) -> Any:
    if any(tensor is not None and tensor.shape[0] == 1 for tensor in by_row):
        return _call_on_one_row(step, by_row, shared, written)
    with torch.no_grad(), _compat.allowing_graphs(_MOST_VARIANTS):
        return _compiled(step)(*map(_with_free_rows, by_row), *map(_with_free_floats, shared))


def _with_free_rows(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    # A vector may be an expanded scalar or start anywhere; a copy always looks the same.
    tensor = tensor.detach() if tensor.ndim > 1 else tensor.clone()
    _compat.mark_rows_dynamic(tensor)
    return tensor


def _with_free_floats(value: Any) -> Any:
    """A float would be a constant of the step, and a scheduled option would compile each time."""
    if isinstance(value, float):
        return torch.tensor(value, dtype=torch.float64, device="cpu")
    return value._make(map(_with_free_floats, value)) if hasattr(value, "_make") else value


def _call_on_one_row(
    step: Step, by_row: ByRow, shared: tuple[Any, ...], written: int | None
) -> Any:
    """The compiler treats a size of 1 as a constant, so give it the row twice."""
    doubled = tuple(None if tensor is None else _doubled(tensor) for tensor in by_row)
    values = _call_compiled(step, doubled, shared, written)
    for at, (tensor, copy) in enumerate(zip(by_row, doubled, strict=True)):
        if at == written and tensor is not None and copy is not None:
            tensor.copy_(copy[:1])
    return values and [None if value is None else value[:1] for value in values]


def _doubled(row: Tensor) -> Tensor:
    strides = (max(row.stride(0), row.numel()), *row.stride()[1:]) if row.ndim > 1 else (1,)
    return row.new_empty_strided((2, *row.shape[1:]), strides).copy_(row)
