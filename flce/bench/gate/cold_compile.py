"""Which Triton kernels a step launches, and how long each takes to compile with an empty cache."""

import gc
import multiprocessing
import os
import resource
import signal
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import triton
import triton.language as tl
from triton import knobs
from triton.compiler import ASTSource

from ..errors import BenchError

_LONGEST_COMPILE_SECONDS = 600
_sources: dict[str, tuple[Any, dict[str, Any]]] = {}  # with its options, by Triton's hash
_hashes: dict[int, str] = {}  # by the handle of the loaded kernel


def listen() -> None:
    """Remember each kernel from now on, whether Triton compiles it or finds it in its cache."""
    earlier = knobs.compilation.listener

    def on_compile(*, src: Any, metadata: dict[str, Any], **more: Any) -> None:
        options = {name: _frozen(x) for name, x in metadata.items()}
        # The cache names the libdevice of whichever environment filled it, which may be gone.
        libraries = options.get("extern_libs") or ()
        options["extern_libs"] = tuple(pair for pair in libraries if pair[0] != "libdevice")
        _sources[metadata["hash"]] = src, options
        if earlier:
            earlier(src=src, metadata=metadata, **more)

    def on_load(module: Any, function: int, name: str, files: Any, kernel: str) -> None:
        _hashes[function] = kernel

    knobs.compilation.listener = on_compile
    knobs.runtime.kernel_load_end_hook.add(on_load)


def _frozen(value: Any) -> Any:
    """The cache hands back as lists the options that must be tuples."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


@contextmanager
def finding_kernels() -> Iterator[dict[str, str]]:
    """Yield a dict that ends up with the name of each launched kernel, by its hash."""
    launched: dict[str, str] = {}

    def on_launch(metadata: Any) -> None:
        launch = metadata.get()
        if (kernel := _hashes.get(launch["function"], "")) in _sources:
            launched[kernel] = launch["name"]

    knobs.runtime.launch_enter_hook.add(on_launch)
    try:
        yield launched
    finally:
        knobs.runtime.launch_enter_hook.remove(on_launch)


def compile_seconds(kernels: Sequence[str]) -> dict[str, tuple[float, float]]:
    """Compile kernels in parallel. Return the CPU seconds of each, and of its calibration.

    The workers are forks: they need no import, and a kernel defined in a test cannot be pickled.
    """
    workers = min(len(kernels), len(os.sched_getaffinity(0)))
    gc.freeze()  # a fork must not free what CUDA gave its parent
    try:
        with (
            warnings.catch_warnings(),
            ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool,
        ):
            warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
            return dict(zip(kernels, pool.map(_beside_the_calibration, kernels), strict=True))
    except Exception as error:
        raise BenchError(f"a cold compile failed: {type(error).__name__}: {error}") from None
    finally:
        gc.unfreeze()


@triton.jit
def _calibration(left: tl.tensor, right: tl.tensor, out: tl.tensor, steps: tl.tensor) -> None:
    """Stored baselines are ratios to this kernel's compile time, so it must not change."""
    tile = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((64, 64), tl.float32)
    for step in range(steps):
        total = tl.dot(tl.load(left + step * 4096 + tile), tl.load(right + tile), total)
    tl.store(out + tile, tl.exp(total))


def _beside_the_calibration(kernel: str) -> tuple[float, float]:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_LONGEST_COMPILE_SECONDS)  # ends a fork that waits for a lock of its parent's
    source, options = _sources[kernel]
    signature = {"left": "*fp16", "right": "*fp16", "out": "*fp32", "steps": "i32"}
    seconds = _cold_seconds(source, options["target"], options)
    calibration = _cold_seconds(ASTSource(_calibration, signature), options["target"], {})
    signal.alarm(0)
    return seconds, calibration


def _cold_seconds(source: Any, target: Any, options: dict[str, Any]) -> float:
    with tempfile.TemporaryDirectory() as empty:
        knobs.cache.dir, knobs.cache.manager_class = empty, None
        knobs.compilation.always_compile = True
        began = _cpu_seconds()
        triton.compile(source, target, options)
        return _cpu_seconds() - began


def _cpu_seconds() -> float:
    """Return CPU time, including ptxas's. Wall time would count the waits for a core."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)
