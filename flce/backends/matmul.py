"""A head's three GEMMs in PyTorch, each summed in float32 or wider and rounded once.

Each function yields the calls that make its GEMM, on tensors or on a plan's buffers.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flce._compat import CK_BLAS
from flce.operands import Array
from flce.problem import describe

ALIGNED_CLASSES = 64  # cuBLAS is several times slower on an odd size or stride
_WIDENED_CLASSES = 4096  # rows of W that are held in float32 at once


class Gemm(NamedTuple):
    """out (+)= left @ right."""

    left: Array
    right: Array
    out: Array
    add: bool


def logits(rows: Array, weight: Array, out: Array, widens: bool) -> Iterator[Gemm]:
    for part in _parts(len(weight), widens):
        yield Gemm(rows, weight[part].T, out[:, part], False)


def dgrad(exps: Array, weight: Array, out: Array, add: bool, widens: bool) -> Iterator[Gemm]:
    for part in _parts(len(weight), widens):
        yield Gemm(exps[:, part], weight[part], out, add or part.start > 0)


def wgrad(exps: Array, rows: Array, out: Array, add: bool, widens: bool) -> Iterator[Gemm]:
    for part in _parts(len(out), widens):
        yield Gemm(exps[:, part].T, rows, out[part], add)


def classes_at_once(classes: int, widens: bool) -> int:
    return _WIDENED_CLASSES if widens else classes - classes % ALIGNED_CLASSES or classes


def _parts(classes: int, widens: bool) -> Iterator[slice]:
    size = classes_at_once(classes, widens)
    return (slice(start, start + size) for start in range(0, classes, size))


def widened_bytes(rows: int, hidden: int, classes: int) -> int:
    """Return what a GEMM holds where the device needs its operands in float32."""
    classes = min(classes, _WIDENED_CLASSES)
    return 4 * ((rows + classes) * hidden + rows * classes) + 8 * max(rows, classes) * hidden


def run(gemms: Iterable[Gemm]) -> None:
    for gemm in gemms:
        function_for(gemm.left, gemm.out)(*gemm)


def function_for(operand: Tensor, out: Tensor) -> Callable[..., None]:
    """Return the function that multiplies such tensors on their device."""
    if describe(operand.device, "torch").widens(operand.dtype):
        return _widened
    multiply: Any = _plain
    for suspension in _suspensions(operand.dtype, out.dtype) if operand.is_cuda else ():
        multiply = functools.partial(suspension.call, multiply)
    return multiply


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
