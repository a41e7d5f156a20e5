"""The gate's measurements on a GPU, which make up one sample of a case."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..errors import BenchError
from ..measure import GpuMeter, Step
from .kernel_profile import LEAST_CALLS, KernelProfile, finding_syncs, profile_calls, record_events

WINDOW_SECONDS = 1.0
PROFILE_SECONDS = 0.5
HOST_SECONDS = 0.15
_MOST_CALLS = 50
_GROUPS = 20
# Each takes about 0.2 ms on an H100: longer than its launch, shorter than another process's turn.
_PROBE_BYTES, _PROBES = 2**28, 160
_LARGEST_ERROR = 0.5  # beyond it, the function or its reference is wrong

Errors = Callable[[], Mapping[str, float]]


class Sample(NamedTuple):
    seconds: list[float]  # of each call
    time_ratios: list[float]  # of each call to the calibration before it
    peak_bytes: int
    host_seconds: float
    host_ratio: float
    kernel_seconds: dict[str, float]
    launches: int
    syncs: int
    sync_places: list[str]
    triton_kernels: dict[str, str]  # names by hash
    spread: float  # of its times; see `_spread`
    errors: dict[str, float] | None


class GateMeter(GpuMeter):
    def start(self) -> None:
        """Get ready, before any case has compiled a kernel."""
        from . import cold_compile  # it imports Triton

        cold_compile.listen()
        self._tiny = torch.ones(8, device=self.device, requires_grad=True)
        # A process launches more slowly after its first profile, so every case comes after one.
        record_events(self._host_calibration, 1)

    def _host_calibration(self) -> None:
        """Stored baselines are ratios to this, so it must not change."""
        with torch.enable_grad():
            value = self._tiny
            for _ in range(10):
                value = value.view(2, 4).sin().flatten()
            torch.autograd.grad(value.sum(), self._tiny)

    def host_seconds(self, step: Step, calls: int) -> tuple[float, float]:
        """Return the host's time for a call, and for a fixed eager workload run beside it.

        The quickest of each counts: the others were interrupted, or met a full launch queue.
        """
        steps, quickest = (step, Step(self._host_calibration)), [math.inf, math.inf]
        torch.cuda.synchronize()
        for _ in range(calls):
            for at, each in enumerate(steps):
                if each.prepare is not None:
                    each.prepare()
                began = time.perf_counter()
                each.run()
                quickest[at] = min(quickest[at], time.perf_counter() - began)
        return quickest[0], quickest[1]

    def probe_seconds(self) -> list[float]:
        """Return the durations of equal, short kernels, with any gap between them."""
        buffer = torch.zeros(_PROBE_BYTES // 4, device=self.device)
        ends = [torch.cuda.Event(enable_timing=True) for _ in range(_PROBES + 1)]
        for end in ends:
            buffer.add_(1)
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(ends)]

    def profile(self, step: Step, calls: int) -> KernelProfile:
        return profile_calls(functools.partial(record_events, step.__call__, calls), calls)

    def watch(self, step: Step) -> tuple[list[str], dict[str, str]]:
        """Return where one call syncs, and its Triton kernels."""
        from . import cold_compile

        with finding_syncs() as places, cold_compile.finding_kernels() as kernels:
            step()
        return places, kernels

    def compile_seconds(self, kernels: Sequence[str]) -> dict[str, tuple[float, float]]:
        from . import cold_compile

        return cold_compile.compile_seconds(kernels)

    def release(self) -> None:
        """Leave the card, and all the memory that no tensor holds, to another process."""
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _as_step(work: Any) -> Step:
    """It may be a plain function, or the `Step` of another revision."""
    return Step(work.run, work.prepare) if hasattr(work, "prepare") else Step(work)


def seed() -> None:
    """Give a case the same random inputs and draws in every run, whatever ran before it."""
    torch.manual_seed(0)


def _spread(calls: Sequence[float], probes: Sequence[float]) -> float:
    """Return the calls' interquartile range or the probes' mean delay, relative to their median.

    A steady load slows all long calls alike. It shows in the probes, of which it delays a few.
    Many short calls count in groups: the host moves single ones by half, but not their median.
    """
    size = max(1, len(calls) // _GROUPS)
    medians = [statistics.median(calls[at : at + size]) for at in range(0, len(calls), size)]
    low, median, high = statistics.quantiles(medians, method="inclusive")
    return max((high - low) / median, statistics.fmean(probes) / statistics.median(probes) - 1)


def _measured(errors: Errors) -> dict[str, float]:
    seed()
    found = {name: float(error) for name, error in errors().items()}
    for name, error in found.items():
        if not 0 <= error < _LARGEST_ERROR:
            raise BenchError(f"disagrees with its reference: the error of {name} is {error:.3g}")
    return found


def take_sample(meter: GateMeter, step: Step, calibration: Step, errors: Errors | None) -> Sample:
    step, calibration = _as_step(step), _as_step(calibration)
    calibration()
    step()
    # A power-capped GPU changes its clock within a second. Interleaved calls see the same clock.
    reference, seconds = meter.window([calibration, step], WINDOW_SECONDS)
    if not all(0 < duration < math.inf for duration in (*reference, *seconds)):
        raise BenchError("a call of the step or of its calibration took no measurable time")
    spread = _spread(seconds, meter.probe_seconds())

    def calls_in(budget: float) -> int:
        return min(max(LEAST_CALLS, round(budget / statistics.median(seconds))), _MOST_CALLS)

    profile = meter.profile(step, calls_in(PROFILE_SECONDS))
    host, host_calibration = meter.host_seconds(step, calls_in(HOST_SECONDS))
    peak_bytes = meter.peak_bytes(step)
    sync_places, triton_kernels = meter.watch(step)
    found = None
    if errors is not None:  # last, so that neither its work nor its memory is in another figure
        found = _measured(errors)
        meter.release()
    return Sample(
        seconds=seconds,
        time_ratios=[ours / theirs for ours, theirs in zip(seconds, reference, strict=True)],
        peak_bytes=peak_bytes,
        host_seconds=host,
        host_ratio=host / host_calibration,
        kernel_seconds=profile.kernel_seconds,
        launches=profile.launches,
        syncs=max(profile.syncs, len(sync_places)),
        sync_places=sync_places,
        triton_kernels=triton_kernels,
        spread=spread,
        errors=found,
    )
