"""A head's three products in PyTorch, each summed in float32 or wider and rounded once.

Each function yields the calls that make its product, for `run` or for a program.
"""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from flce._compat import CK_BLAS, Ready
from flce.plan.devices import describe
from flce.plan.matmul import product_classes


def project(rows: Tensor, columns_of_weight: Tensor, out: Tensor) -> Iterator[Ready]:
    """out = rows @ Wᵀ, given Wᵀ."""
    multiply, classes = _calls_for(rows, out.shape[1])
    for own, logits in zip(_cut(columns_of_weight, classes, 1), _cut(out, classes, 1), strict=True):
        yield multiply, (rows, own, logits, False)


def multiply_weight(exps: Tensor, weight: Tensor, out: Tensor, add: bool) -> Iterator[Ready]:
    """out (+)= exps @ weight."""
    multiply, classes = _calls_for(exps, exps.shape[1])
    for columns, own in zip(_cut(exps, classes, 1), _cut(weight, classes, 0), strict=True):
        yield multiply, (columns, own, out, add)
        add = True


def multiply_rows(exps_by_class: Tensor, rows: Tensor, out: Tensor, add: bool) -> Iterator[Ready]:
    """out (+)= Eᵀ @ rows, given Eᵀ."""
    multiply, classes = _calls_for(rows, out.shape[0])
    for exps, own in zip(_cut(exps_by_class, classes, 0), _cut(out, classes, 0), strict=True):
        yield multiply, (exps, rows, own, add)


def run(calls: Iterable[Ready]) -> None:
    for function, arguments in calls:
        function(*arguments)


def _calls_for(operand: Tensor, classes: int) -> tuple[Any, int]:
    """Return the function that multiplies on this device, and how many classes it takes at once."""
    widens = describe(operand.device, "torch").widens(operand.dtype)
    may_be_refused = operand.dtype == torch.float16 or torch.version.hip is not None
    multiply = _widened if widens else _guarded if may_be_refused and operand.is_cuda else _plain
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


def _guarded(left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
    with _SUSPENSION:
        _plain(left, right, out, add)


class _Suspension:
    """Two of PyTorch's global settings refuse a float32 result. In this block they are off."""

    def __init__(self) -> None:
        self.lock, self.threads, self.restore = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self.lock:
            if not self.threads:
                _suspend_settings(self.restore)
            self.threads += 1

    def __exit__(self, *_: Any) -> None:
        with self.lock:
            self.threads -= 1
            if not self.threads:
                self.restore.close()


_SUSPENSION = _Suspension()


def _suspend_settings(restore: contextlib.ExitStack) -> None:
    settings = torch.backends.cuda
    if settings.matmul.allow_fp16_accumulation:
        settings.matmul.allow_fp16_accumulation = False
        restore.callback(setattr, settings.matmul, "allow_fp16_accumulation", True)
    if torch.version.hip is not None and settings.preferred_blas_library() == CK_BLAS:
        settings.preferred_blas_library("cublas")
        restore.callback(settings.preferred_blas_library, "ck")
