"""Launches as data: compiled side by side, and run without Triton's JIT wrapper.

A kernel's launcher returns a `Launch`. Its arrays are tensors, to run at once, or a plan's buffers,
for a `Program`.
"""

import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from flce import _compat
from flce.operands import Array
from flce.problem import ALIGNMENT
from flce.runtime.workspace import Buffer

# Triton drops device asserts without `debug`, which would also check every integer operation.
WITH_ASSERTS: dict[str, Any] = {"debug": True, "sanitize_overflow": False}
# Hopper's dependent launch closes the gap of 2 µs between kernels. See `await_predecessor`.
PDL: dict[str, Any] = {"launch_pdl": True}
# The results' bits depend on it, and Triton's releases differ in it.
_ALWAYS = {"enable_fp_fusion": True}
# Arrays of these names have a number a token and may start anywhere, as shifted labels do. One
# kernel, compiled for the worst, serves them all.
_ANY_ALIGNMENT = {
    "target", "ids", "token_weights", "temperatures", "grad_output", "divisor", "loss", "softmax",
    "samples", "offsets",
}  # fmt: skip

_loaded: dict[Any, _compat.LoadedKernel] = {}  # by device and variant
_loading = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Dynamic:
    """An argument or a grid that each run works out, as `function(run, *arguments)`.

    A kernel must not be specialized for such an argument.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...] = ()


RUN, TOKENS = Dynamic(lambda run: run), Dynamic(lambda run: run.tokens)


class TokenRange(NamedTuple):
    start: int | Dynamic
    stop: int | Dynamic
    most: int  # tokens in it, for the size of a grid


class TmaDescriptor:
    """A matrix that a kernel reads or writes by TMA, a block at a time."""

    def __init__(self, matrix: Buffer, rows: int, columns: int) -> None:
        self.matrix, self.block = matrix, (rows, columns)

    def over(self, base: Any) -> TensorDescriptor:
        shape, stride = self.matrix.shape, self.matrix.stride(0)
        return _compat.with_base(_descriptor(self.matrix.dtype, shape, stride, self.block), base)


@functools.lru_cache(maxsize=256)
def _descriptor(
    dtype: torch.dtype, shape: tuple[int, ...], stride: int, block: tuple[int, int]
) -> TensorDescriptor:
    return TensorDescriptor(Buffer(dtype, shape), list(shape), [stride, 1], list(block))


class Launch:
    """`kernel[grid](*arguments, **constants)`. The kernel's constexpr parameters come last."""

    is_launch = True

    def __init__(self, kernel: Any, grid: Any, *arguments: Any, **constants: Any) -> None:
        self.kernel, self.arguments = kernel, arguments
        self.grid: Any = grid if type(grid) is Dynamic else (*grid, 1, 1)[:3]
        self.constants = {**constants, **_ALWAYS}

    def variant(self) -> tuple[Any, ...]:
        """Return all that Triton compiles for. Launches that agree in it share a kernel."""
        kinds = [
            _kind(value, parameter.name, parameter.do_not_specialize)
            for parameter, value in zip(self.kernel.params, self.arguments, strict=False)
        ]
        return (self.kernel.fn, *kinds, *self.constants.items())

    def padding(self) -> tuple[None, ...]:
        """A compiled kernel takes a value for each constexpr parameter, and ignores it."""
        return (None,) * (len(self.kernel.arg_names) - len(self.arguments))

    def compile(self) -> Any:
        names = (parameter.name for parameter in self.kernel.params)
        stand_ins = map(_stand_in, self.arguments, names)
        constants = dict(self.constants)
        if triton.runtime.driver.active.get_current_target().backend != "cuda":
            constants.pop("maxnreg", None)
        return self.kernel.run(*stand_ins, grid=(1,), warmup=True, **constants)

    def without_pdl(self) -> None:
        for name in PDL:
            self.constants.pop(name, None)


def _is_aligned(array: Array, name: str) -> bool:
    return name not in _ANY_ALIGNMENT and array.data_ptr() % ALIGNMENT == 0


def _kind(value: Any, name: str, unspecialized: bool = False) -> Any:
    if value is None:
        return None
    if type(value) is Buffer:
        return value.dtype, _is_aligned(value, name)
    if type(value) is Dynamic:
        assert unspecialized, name
        return True
    if type(value) is int:
        width = -(2**31) <= value < 2**31
        return width if unspecialized else (width, value == 1, value % 16 == 0)
    if isinstance(value, tuple):
        return tuple(map(_kind, value, value._fields))  # type: ignore[attr-defined]
    if isinstance(value, TmaDescriptor):
        return value.matrix.dtype, value.block
    return float if isinstance(value, float) else (value.dtype, _is_aligned(value, name))


def _stand_in(value: Any, name: str) -> Any:
    if isinstance(value, (Tensor, Buffer)):
        return Buffer(value.dtype, aligned=_is_aligned(value, name))
    if isinstance(value, tuple):
        return value._make(map(_stand_in, value, value._fields))  # type: ignore[attr-defined]
    if isinstance(value, Dynamic):
        return 0
    return value.over(value.matrix) if isinstance(value, TmaDescriptor) else value


def load_kernels(
    launches: Sequence[Launch], device: int, also: Callable[[], Iterable[Launch]] = tuple
) -> list[_compat.LoadedKernel]:
    """Return each launch's compiled kernel. If any is new, compile `also()` beside it."""
    keys = [(device, launch.variant()) for launch in launches]
    if not all(key in _loaded for key in keys):
        everything = {(device, launch.variant()): launch for launch in (*launches, *also())}
        with _loading:
            missing = {key: launch for key, launch in everything.items() if key not in _loaded}
            _loaded.update(zip(missing, _load(list(missing.values()), device), strict=True))
    return [_loaded[key] for key in keys]


def _load(launches: list[Launch], device: int) -> list[_compat.LoadedKernel]:
    """Compile side by side, but load in turn.

    Triton 3.6 imports every launcher under one name, so threads can get each other's.
    """

    def build(launch: Launch) -> Any:
        with torch.cuda.device(device):
            kernel = launch.compile()
        _compat.build_launcher(kernel)
        return kernel

    triton.runtime.driver.active.get_current_target()  # set up once, not by every thread
    for launch in launches:
        _compat.hash_callees_first(launch.kernel)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        kernels = list(pool.map(build, launches))
    with torch.cuda.device(device):
        return [_compat.LoadedKernel(kernel) for kernel in kernels]


def run_now(launch: Launch) -> None:
    """Run a launch whose arrays are tensors."""
    if _compat.triton_interprets():
        launch.kernel[launch.grid](*launch.arguments, **launch.constants)
        return
    device = _first_tensor(launch.arguments).get_device()
    with torch.cuda.device(device):  # kernels launch on the current one
        (kernel,) = load_kernels([launch], device)
        stream = _compat.current_stream(device)
        run, arguments = kernel.ready(launch.grid, stream, launch.arguments + launch.padding())
        run(*arguments)


def _first_tensor(values: tuple[Any, ...]) -> Tensor:
    value = next(value for value in values if isinstance(value, (Tensor, tuple)))
    return value if isinstance(value, Tensor) else _first_tensor(value)


def strides_of(matrix: Array) -> tuple[int, int]:
    return matrix.stride(0), matrix.stride(1)


def token_stride(grad_output: Array | None) -> int:
    """Return the step between tokens in a grad_output, which may be one scalar."""
    return grad_output.stride(0) if grad_output is not None and grad_output.ndim else 0


class Call(NamedTuple):
    """A step of a `Program` that is no Triton kernel. It gets tensors for its buffers."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    is_launch: bool = True  # `explain` counts it
    # It returns a function and its arguments, or None. It is not asked again while its addresses
    # and its dynamic values stay the same, so its tensors do not keep their memory alive.
    returns_ready: bool = False


def host_call(function: Callable[..., Any], *arguments: Any) -> Call:
    """Return a step that `explain` does not count: a collective, or a call of the objective."""
    return Call(function, arguments, is_launch=False)


Step = Launch | Call
