"""A head's three products in PyTorch, each summed in float32 or wider and rounded once."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flce._compat import CK_BLAS
from flce.plan.devices import describe
from flce.plan.matmul import product_classes


def project(rows: Tensor, columns_of_weight: Tensor, out: Tensor) -> None:
    """out = rows @ Wᵀ, given Wᵀ."""
    with _Product(rows, out.shape[1]) as product:
        for own, logits in zip(product.cut(columns_of_weight, 1), product.cut(out, 1), strict=True):
            product(rows, own, logits, False)


def multiply_weight(exps: Tensor, weight: Tensor, out: Tensor, add: bool) -> None:
    """out (+)= exps @ weight."""
    with _Product(exps, exps.shape[1]) as product:
        for columns, own in zip(product.cut(exps, 1), product.cut(weight, 0), strict=True):
            product(columns, own, out, add)
            add = True


def multiply_rows(exps_by_class: Tensor, rows: Tensor, out: Tensor, add: bool) -> None:
    """out (+)= Eᵀ @ rows, given Eᵀ."""
    with _Product(rows, out.shape[0]) as product:
        for exps, own in zip(product.cut(exps_by_class, 0), product.cut(out, 0), strict=True):
            product(exps, rows, own, add)


class _Product:
    """Two of PyTorch's global settings refuse a float32 result. They are off while any is open."""

    _lock, _open, _restore = threading.Lock(), 0, contextlib.ExitStack()

    def __init__(self, like: Tensor, classes: int) -> None:
        self.widens = describe(like.device, "torch").widens(like.dtype)
        self.classes = product_classes(classes, self.widens)
        may_be_refused = like.dtype == torch.float16 or torch.version.hip is not None
        self.is_guarded = may_be_refused and like.is_cuda

    def __enter__(self) -> "_Product":
        if self.is_guarded:
            with self._lock:
                if not _Product._open:
                    _suspend_settings(self._restore)
                _Product._open += 1
        return self

    def __exit__(self, *_: Any) -> None:
        if self.is_guarded:
            with self._lock:
                _Product._open -= 1
                if not _Product._open:
                    self._restore.close()

    def cut(self, matrix: Tensor, dimension: int) -> Sequence[Tensor]:
        is_whole = matrix.shape[dimension] <= self.classes
        return (matrix,) if is_whole else matrix.split(self.classes, dimension)

    def __call__(self, left: Tensor, right: Tensor, out: Tensor, add: bool) -> None:
        if self.widens:
            wide = out.float()
            wide.addmm_(left.float(), right.float(), beta=int(add))
            out.copy_(wide)
        elif out.dtype == left.dtype:
            out.addmm_(left, right, beta=int(add))
        else:
            torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), out=out)


def _suspend_settings(restore: contextlib.ExitStack) -> None:
    settings = torch.backends.cuda
    if settings.matmul.allow_fp16_accumulation:
        settings.matmul.allow_fp16_accumulation = False
        restore.callback(setattr, settings.matmul, "allow_fp16_accumulation", True)
    if torch.version.hip is not None and settings.preferred_blas_library() == CK_BLAS:
        settings.preferred_blas_library("cublas")
        restore.callback(settings.preferred_blas_library, "ck")
