"""What a step runs on the GPU, and how often it makes the host wait."""

import collections
import math
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ..errors import BenchError

LEAST_CALLS = 4  # so that the profile's own closing syncs round down to 0 a call
_ATTEMPTS = 3
_MARGIN_SECONDS = 0.005  # the profiler drops events whose GPU timestamps fall outside its span
_SYNC = re.compile(r"cu(da)?(Stream|Device|Event|Ctx)Synchronize|cudaMemcpy$")


class Event(NamedTuple):
    name: str
    on_gpu: bool  # a kernel, a copy or a fill; otherwise a call into CUDA
    seconds: float


class KernelProfile(NamedTuple):
    """Of one call."""

    kernel_seconds: dict[str, float]  # by name, in the order of first launch; over all launches
    launches: int
    syncs: int


def record_events(step: Callable[[], object], calls: int) -> list[Event]:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it logs every start and stop
    torch.cuda.synchronize()
    with torch.autograd.profiler.profile(
        use_device="cuda", use_cpu=False, use_kineto=True
    ) as profile:
        time.sleep(_MARGIN_SECONDS)
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
        time.sleep(_MARGIN_SECONDS)
    assert profile.kineto_results is not None
    return [
        Event(e.name(), e.device_type() == torch.autograd.DeviceType.CUDA, e.duration_ns() / 1e9)
        for e in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
        if not e.is_hidden_event() and not e.is_user_annotation()
    ]


def profile_calls(record: Callable[[], list[Event]], calls: int) -> KernelProfile:
    """Return the mean of the `calls` that `record` makes. A profile with gaps is taken again."""
    recordings = []
    for _ in range(_ATTEMPTS):
        recordings.append(record())
        counts = collections.Counter(event.name for event in recordings[-1] if event.on_gpu)
        if counts and all(count % calls == 0 for count in counts.values()):
            break
    events = max(recordings, key=lambda events: sum(event.on_gpu for event in events))
    durations = collections.defaultdict(list)
    for event in events:
        if event.on_gpu:
            durations[event.name].append(event.seconds)
    if not durations:
        raise BenchError("PyTorch's profiler saw the step run nothing on the GPU")
    launches = {name: math.ceil(len(each) / calls) for name, each in durations.items()}
    syncs = collections.Counter(event.name for event in events if _SYNC.match(event.name))
    return KernelProfile(
        {name: statistics.fmean(durations[name]) * count for name, count in launches.items()},
        sum(launches.values()),
        sum(count // calls for count in syncs.values()),
    )


@contextmanager
def finding_syncs() -> Iterator[list[str]]:
    """Yield a list that ends up with the file and line of each sync that PyTorch can place."""
    places: list[str] = []
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    places += [
        f"{os.path.relpath(warning.filename)}:{warning.lineno}"
        for warning in caught
        if "called a synchronizing CUDA operation" in str(warning.message)
    ]
