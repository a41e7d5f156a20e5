"""The figures of a case, from its samples or from a stored run."""

import collections
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from flce.bench.gate.meter import Sample
from flce.bench.run_file import Entry

CompileTimes = Mapping[str, Sequence[tuple[float, float]]]  # of a kernel and its calibration


class Figures(NamedTuple):
    """They are stored in each benchmark's `extra_info`. Older runs have only the first two."""

    time_ratio: float  # to the case's calibration
    peak_bytes: int
    launches: int | None = None
    syncs: int | None = None
    host_seconds: float | None = None
    host_ratio: float | None = None
    kernel_seconds: dict[str, float] | None = None
    compilations: int | None = None
    compile_seconds: float | None = None
    compile_ratio: float | None = None
    kernel_compile_seconds: dict[str, float] | None = None
    errors: dict[str, float] | None = None
    spread: float | None = None  # the largest of its samples'; it is not compared

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in self._asdict().items() if value is not None}

    @classmethod
    def from_json(cls, info: Entry) -> "Figures":
        figures: dict[str, Any] = {}
        for name in cls._fields:
            if name in info or name not in cls._field_defaults:
                entry = info[name]
                if name.startswith("kernel_") or name == "errors":
                    figures[name] = {key: entry[key].number() for key in entry.typed(dict)}
                else:
                    figures[name] = entry.number()
        if not figures["time_ratio"]:
            raise info["time_ratio"].error("positive")
        return cls(**figures)


def pooled(samples: Sequence[Sample], errors: dict[str, float] | None) -> Figures:
    """Pool the calls of all samples, so that a retry cannot pass a slow case by luck."""
    kernels = collections.defaultdict(list)
    for sample in samples:
        for name, seconds in sample.kernel_seconds.items():
            kernels[name].append(seconds)
    return Figures(
        time_ratio=statistics.median(ratio for each in samples for ratio in each.time_ratios),
        peak_bytes=samples[-1].peak_bytes,
        launches=max(each.launches for each in samples),  # a profile can only lose events
        syncs=max(each.syncs for each in samples),
        host_seconds=statistics.median(each.host_seconds for each in samples),
        host_ratio=statistics.median(each.host_ratio for each in samples),
        kernel_seconds={name: statistics.fmean(seconds) for name, seconds in kernels.items()},
        compilations=len(samples[-1].triton_kernels),
        errors=errors,
        spread=max(each.spread for each in samples),
    )


def with_compile_times(
    figures: Figures, kernels: Mapping[str, str], times: CompileTimes
) -> Figures:
    """Add the compile time of a case's `kernels`. It does not depend on which other cases run."""
    by_name: dict[str, float] = collections.defaultdict(float)
    for kernel, name in kernels.items():
        by_name[name] += statistics.median(seconds for seconds, _ in times[kernel])
    total = math.fsum(by_name.values())
    calibrations = [calibration for kernel in kernels for _, calibration in times[kernel]]
    return figures._replace(
        compile_seconds=total,
        compile_ratio=total / statistics.median(calibrations) if kernels else 0.0,
        kernel_compile_seconds=dict(by_name),
    )
