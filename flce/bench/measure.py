"""Time and peak memory of a step, on a GPU or on the CPU."""

import functools
import itertools
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import NamedTuple, Protocol

import torch

MIB = 2**20
_LEAST_TURNS = 3
_MOST_TURNS = 5000
BACKLOG_BYTES = 2**32  # a GPU takes a millisecond or more to read them
_BACKLOG_READS = 6  # enough to outlast a linear loss's host time on a slow host


class Step(NamedTuple):
    """One call to measure. `prepare` runs before each, outside its time but inside its memory."""

    run: Callable[[], object]
    prepare: Callable[[], object] | None = None

    def __call__(self) -> None:
        if self.prepare is not None:
            self.prepare()
        self.run()


def queued(step: Step, backlog: torch.Tensor) -> Step:
    """Queue `step` behind reads of `backlog`, which hide the host's time and flush L2."""

    def prepare() -> None:
        if step.prepare is not None:
            step.prepare()
        for _ in range(_BACKLOG_READS):
            backlog.sum()

    return Step(step.run, prepare)


class Meter(Protocol):
    device: torch.device
    name: str

    def window(self, steps: Sequence[Step], seconds: float) -> list[list[float]]:
        """Call warm steps in turn for about `seconds`; return the durations of each one's calls."""

    def peak_bytes(self, step: Step) -> int:
        """Return the most that a warm step holds above what was allocated before it."""


def installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


class GpuMeter:
    def __init__(self) -> None:
        self.device = torch.device("cuda", torch.cuda.current_device())
        self.name = torch.cuda.get_device_name(self.device)

    def versions(self) -> dict[str, str]:
        query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        try:
            driver = subprocess.check_output(query, text=True).split()[0]
        except (OSError, subprocess.CalledProcessError):
            driver = "unknown"
        return {
            "torch": str(torch.__version__),
            "triton": installed_version("triton"),
            "cuda": str(torch.version.cuda),
            "driver": driver,
        }

    def window(self, steps: Sequence[Step], seconds: float) -> list[list[float]]:
        torch.cuda.synchronize()
        began = time.perf_counter()
        for step in steps:
            step()
        torch.cuda.synchronize()
        turns = min(max(_LEAST_TURNS, round(seconds / (time.perf_counter() - began))), _MOST_TURNS)
        event, stream = functools.partial(torch.cuda.Event, True), torch.cuda.current_stream()
        calls = [(step, event(), event()) for _ in range(turns) for step in steps]
        steps[-1]()  # so that the first timed call, like the rest, queues behind another
        for step, start, end in calls:
            if step.prepare is not None:
                step.prepare()
            start.record(stream)
            step.run()
            end.record(stream)
        torch.cuda.synchronize()
        durations = [start.elapsed_time(end) / 1e3 for _, start, end in calls]
        return [durations[at :: len(steps)] for at in range(len(steps))]

    def peak_bytes(self, step: Step) -> int:
        # Requested bytes, unlike allocated ones, do not depend on which blocks the cache holds.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        step()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)


class CpuMeter:
    device = torch.device("cpu")
    name = "CPU"

    def window(self, steps: Sequence[Step], seconds: float) -> list[list[float]]:
        durations: list[list[float]] = [[] for _ in steps]
        deadline = time.perf_counter() + seconds
        for _ in range(_MOST_TURNS):
            for step, calls in zip(steps, durations, strict=True):
                if step.prepare is not None:
                    step.prepare()
                began = time.perf_counter()
                step.run()
                calls.append(time.perf_counter() - began)
            if time.perf_counter() > deadline:
                break
        return durations

    def peak_bytes(self, step: Step) -> int:
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            step()
        assert profile.kineto_results is not None
        changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
        changes.sort(key=lambda event: event.start_ns())
        return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))
