"""A head's three products in PyTorch, each summed in float32 or wider and rounded once.

Each function yields the calls that make its product, for `run` or for a program.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flce._compat import CK_BLAS, Ready
from flce.plan.devices import describe
from flce.plan.matmul import product_classes


def project(rows: Tensor, columns_of_weight: Tensor, out: Tensor) -> Iterator[Ready]:
    """out = rows @ Wᵀ, given Wᵀ."""
    multiply, classes = _calls_for(rows, out, out.shape[1])
    for own, logits in zip(_cut(columns_of_weight, classes, 1), _cut(out, classes, 1), strict=True):
        yield multiply, (rows, own, logits, False)


def multiply_weight(exps: Tensor, weight: Tensor, out: Tensor, add: bool) -> Iterator[Ready]:
    """out (+)= exps @ weight."""
    multiply, classes = _calls_for(exps, out, exps.shape[1])
    for columns, own in zip(_cut(exps, classes, 1), _cut(weight, classes, 0), strict=True):
        yield multiply, (columns, own, out, add)
        add = True


def multiply_rows(exps_by_class: Tensor, rows: Tensor, out: Tensor, add: bool) -> Iterator[Ready]:
    """out (+)= Eᵀ @ rows, given Eᵀ."""
    multiply, classes = _calls_for(rows, out, out.shape[0])
    for exps, own in zip(_cut(exps_by_class, classes, 0), _cut(out, classes, 0), strict=True):
        yield multiply, (exps, rows, own, add)


def run(calls: Iterable[Ready]) -> None:
    for function, arguments in calls:
        function(*arguments)


def _calls_for(operand: Tensor, out: Tensor, classes: int) -> tuple[Any, int]:
    """Return the function that multiplies on this device, and how many classes it takes at once."""
    widens = describe(operand.device, "torch").widens(operand.dtype)
    multiply: Any = _widened if widens else _plain
    if operand.is_cuda and not widens:
        for suspension in _suspensions(operand.dtype, out.dtype):
            multiply = functools.partial(suspension.call, multiply)
    return multiply, product_classes(classes, widens)


def _cut(matrix: Tensor, size: int, dimension: int) -> Sequence[Tensor]:
    return (matrix,) if matrix.shape[dimension] <= size else matrix.split(size, dimension)


def _plain(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    if out.dtype == left.dtype:
        out.addmm_(left, right, beta=int(add))
    else:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)


def _widened(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    wide = out.float()
    _plain(left.float(), right.float(), wide, add)
    out.copy_(wide)


class _Suspension:
    """Keeps one of PyTorch's global settings off, for as long as any thread is in `call`."""

    def __init__(self, is_on: Callable[[], bool], switch: Callable[[bool], Any]) -> None:
        self.is_on, self.switch = is_on, switch
        self.lock, self.threads, self.was_on = threading.Lock(), 0, False

    def call(self, function: Callable[..., None], *arguments: Any) -> None:
        with self.lock:
            if self.is_on():
                self.switch(False)
                self.was_on = True
            self.threads += 1
        try:
            function(*arguments)
        finally:
            with self.lock:
                self.threads -= 1
                if self.was_on and not self.threads:
                    self.was_on = False
                    self.switch(True)


def _flag(name: str) -> _Suspension:
    flags = torch.backends.cuda.matmul
    return _Suspension(lambda: getattr(flags, name), functools.partial(setattr, flags, name))


# These two refuse a float32 result.
_FLOAT16_ACCUMULATION = _flag("allow_fp16_accumulation")
_COMPOSABLE_KERNEL = _Suspension(
    lambda: torch.backends.cuda.preferred_blas_library() == CK_BLAS,
    lambda on: torch.backends.cuda.preferred_blas_library("ck" if on else "cublas"),
)
# These are on by default. They let cuBLAS round each part of a split-K sum to the result's dtype.
_NARROW_REDUCTIONS = {
    torch.float16: _flag("allow_fp16_reduced_precision_reduction"),
    torch.bfloat16: _flag("allow_bf16_reduced_precision_reduction"),
}


def _suspensions(operands: torch.dtype, result: torch.dtype) -> Iterator[_Suspension]:
    if operands == torch.float16:
        yield _FLOAT16_ACCUMULATION
    if torch.version.hip is not None:
        yield _COMPOSABLE_KERNEL
    if result in _NARROW_REDUCTIONS:
        yield _NARROW_REDUCTIONS[result]
