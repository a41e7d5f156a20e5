"""Measure a case against its reference, and retry while it looks regressed."""

import collections
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from flce.bench.gate.against import Base
from flce.bench.gate.changes import (
    GATED,
    Change,
    changes,
    moved_kernels,
    unmatched_kernels,
    unseen_compilations,
)
from flce.bench.gate.figures import Figures, pooled, with_compile_times
from flce.bench.gate.meter import GateMeter, Sample

ATTEMPTS = 3


@dataclass
class Outcome:
    samples: list[Sample]
    figures: Figures
    reference: Figures | None
    time_limit: float
    base_kernels: dict[str, str] | None = None  # the Triton kernels of a measured base
    failures: list[str] = field(default_factory=list)

    @property
    def seconds(self) -> list[float]:
        return [seconds for sample in self.samples for seconds in sample.seconds]

    @property
    def kernels(self) -> dict[str, str]:
        return self.samples[-1].triton_kernels

    @property
    def changes(self) -> list[Change]:
        return changes(self.reference, self.figures, self.time_limit) if self.reference else []

    def complaints(self, compiling: bool = False) -> list[str]:
        """Say what regressed, in the call or in its cold compile, and where to look."""
        if self.reference is None:
            return []
        regressions = [
            str(change)
            for change in self.changes
            if change.regressed and compiling == (change.what == GATED["compile_ratio"])
        ]
        if compiling:
            regressions += unseen_compilations(self.reference, self.figures)
        else:
            regressions += unmatched_kernels(self.reference, self.figures, self.time_limit)
        if not regressions:
            return []
        lines = ["; ".join(regressions), moved_kernels(self.reference, self.figures, compiling)]
        if not compiling and (places := self.samples[-1].sync_places):
            lines.append(f"the host waits at {', '.join(dict.fromkeys(places))}")
        return lines


def judge(
    sample: Callable[[], Sample],
    reference: Figures | Callable[[], Sample] | None,  # stored, or measured in turn
    time_limit: float,
    thorough: bool,
) -> Outcome:
    """Measure once, and again while the case looks regressed or if `thorough`."""
    ours, theirs = [], []
    for _ in range(ATTEMPTS):
        if callable(reference):
            theirs.append(reference())
        ours.append(sample())
        old = pooled(theirs) if callable(reference) else reference
        base_kernels = theirs[-1].triton_kernels if theirs else None
        outcome = Outcome(ours, pooled(ours), old, time_limit, base_kernels)
        if not outcome.complaints() and not thorough:
            break
    return outcome


def add_compile_times(outcomes: Collection[Outcome], meter: GateMeter, base: Base | None) -> None:
    """Compile each distinct kernel once, and again for the cases that look regressed."""
    times = collections.defaultdict(list)
    for _ in range(ATTEMPTS):
        ours = {kernel for outcome in outcomes for kernel in outcome.kernels}
        theirs = {kernel for outcome in outcomes for kernel in outcome.base_kernels or ()}
        for side, kernels in ((meter, ours), (base, theirs - ours)):
            if side and kernels:
                for kernel, seconds in side.compile_seconds(sorted(kernels)).items():
                    times[kernel].append(seconds)
        for each in outcomes:
            each.figures = with_compile_times(each.figures, each.kernels, times)
            if each.reference and each.base_kernels is not None:
                each.reference = with_compile_times(each.reference, each.base_kernels, times)
        outcomes = [outcome for outcome in outcomes if outcome.complaints(compiling=True)]
