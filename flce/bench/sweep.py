"""Measure every provider on one workload, in turn, so that all see the same GPU clocks."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from flce.bench import traces
from flce.bench.accuracy import DRAWS, reference_results
from flce.bench.errors import BenchError
from flce.bench.measure import BACKLOG_BYTES, Meter, Step, queued
from flce.bench.peers import backend_of
from flce.bench.verify import verify
from flce.bench.workloads import Inputs, LossFunction, Mode, Operation, Workload, copy_of, loss_step

FLOOR = "floor"


@dataclass(frozen=True)
class Settings:
    providers: Sequence[str]
    modes: Sequence[Mode]
    window: float  # seconds
    rounds: int
    trace_folder: Path | None = None
    snapshot_folder: Path | None = None


@dataclass
class Result:
    provider: str
    mode: Mode
    error: float | None = None  # against eager; the floor computes no loss
    failure: str | None = None  # why there are no figures
    seconds: list[float] = field(default_factory=list)
    peak_bytes: list[int] = field(default_factory=list)
    backend: str = ""  # of one of flce's providers


@contextlib.contextmanager
def _noting_failure(result: Result) -> Iterator[None]:
    """A provider may fail in any way; its row says how, and the sweep goes on."""
    try:
        yield
    except ImportError as error:
        result.failure = f"not installed: {error}"
    except torch.OutOfMemoryError:
        result.failure = "out of memory"
    except BenchError as error:
        result.failure = str(error)
    except Exception as error:
        first_line = next(iter(str(error).strip().splitlines()), "")
        result.failure = f"failed: {type(error).__name__}: {first_line}"[:200]


def measure_workload(
    operation: Operation, workload: Workload, settings: Settings, meter: Meter
) -> Iterator[list[Result]]:
    """Yield every provider's result, one mode at a time."""
    functions: dict[str, LossFunction] = {}
    checks = {provider: Result(provider, "full") for provider in settings.providers}
    set_up = Result("", "full")
    with _noting_failure(set_up):
        inputs = operation.make_inputs(workload, meter.device)
        backlog = torch.zeros(BACKLOG_BYTES // 4 if workload.queued else 0, device=meter.device)
        functions = _verified(operation, workload, inputs, checks)

    for mode in settings.modes:
        results = [
            Result(name, mode, check.error, set_up.failure or check.failure)
            for name, check in checks.items()
        ]
        steps: dict[str, Step] = {}
        for result in _working(results):
            with _noting_failure(result):
                name = result.provider
                if name == FLOOR:
                    steps[name] = (operation.published_floor or operation.floor)(inputs, mode)
                else:
                    own = copy_of(inputs) if name in operation.overwrite_inputs else inputs
                    steps[name] = loss_step(functions[name], own, mode)
                    result.backend = backend_of(functions[name], own)
                if workload.queued:
                    steps[name] = queued(steps[name], backlog)
                steps[name]()
        for _ in range(settings.rounds):
            for result in _working(results):
                with _noting_failure(result):
                    result.peak_bytes.append(meter.peak_bytes(steps[result.provider]))
                    result.seconds += meter.window([steps[result.provider]], settings.window)[0]
        yield results
        for result in _working(results):
            sizes = f"{workload.tokens}x{workload.hidden}x{workload.vocab}"
            stem = f"{operation.name}-{result.provider}-{mode}-{sizes}"
            step = steps[result.provider]
            if settings.trace_folder is not None:
                traces.write_chrome_trace(step, settings.trace_folder / f"{stem}.json")
            if settings.snapshot_folder is not None:
                traces.write_memory_snapshot(step, settings.snapshot_folder / f"{stem}.pickle")


def _working(results: list[Result]) -> list[Result]:
    return [result for result in results if result.failure is None]


def _verified(
    operation: Operation, workload: Workload, inputs: Inputs, checks: dict[str, Result]
) -> dict[str, LossFunction]:
    eager = operation.providers["eager"](workload)
    expected, functions = reference_results(eager, inputs, operation.per_token), {}
    for name, check in checks.items():
        if name != FLOOR:
            with _noting_failure(check):
                functions[name] = operation.providers[name](workload)
                draws = DRAWS if name in operation.sampling else 1
                check.error = verify(functions[name], inputs, expected, draws)
    return functions
