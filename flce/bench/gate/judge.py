"""Measure a case against its reference, and retry while it looks regressed or disturbed."""

import collections
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from flce.bench.gate.against import Base
from flce.bench.gate.changes import (
    Change,
    changes,
    lost_errors,
    moved_kernels,
    unmatched_kernels,
    unseen_compilations,
)
from flce.bench.gate.figures import Figures, pooled, with_compile_times
from flce.bench.gate.meter import GateMeter, Sample

ATTEMPTS = 3
# A sample is disturbed if its spread exceeds this plus the case's time limit. The calls on a quiet
# H100 spread by up to 14% at its power cap, and by up to 29% where the host sets the pace.
SPREAD_MARGIN = 0.2
_TIMED = ("time_ratio", "host_ratio", "kernel_seconds")

Sampler = Callable[[bool], Sample]  # the argument asks for the errors too


@dataclass
class Outcome:
    samples: list[Sample]
    figures: Figures
    reference: Figures | None
    time_limit: float
    base_kernels: dict[str, str] | None = None  # the Triton kernels of a measured base
    failures: list[str] = field(default_factory=list)
    doubt: str | None = None  # why its times cannot be judged

    @property
    def seconds(self) -> list[float]:
        return [seconds for sample in self.samples for seconds in sample.seconds]

    @property
    def kernels(self) -> dict[str, str]:
        return self.samples[-1].triton_kernels

    @property
    def changes(self) -> list[Change]:
        return changes(self.reference, self.figures, self.time_limit) if self.reference else []

    @property
    def judged_changes(self) -> list[Change]:
        return [x for x in self.changes if not (self.doubt and x.figure in _TIMED)]

    def complaints(self, compiling: bool = False) -> list[str]:
        """Say what regressed, in the call or in its cold compile, and where to look."""
        if self.reference is None:
            return []
        regressions = [
            str(change)
            for change in self.judged_changes
            if change.regressed and compiling == (change.figure == "compile_ratio")
        ]
        if compiling:
            regressions += unseen_compilations(self.reference, self.figures)
        else:
            regressions += lost_errors(self.reference, self.figures)
            if not self.doubt:
                regressions += unmatched_kernels(self.reference, self.figures, self.time_limit)
        if not regressions:
            return []
        lines = ["; ".join(regressions)]
        if compiling or not self.doubt:
            lines.append(moved_kernels(self.reference, self.figures, compiling))
        if not compiling and (places := self.samples[-1].sync_places):
            lines.append(f"the host waits at {', '.join(dict.fromkeys(places))}")
        return lines


def judge(
    sample: Sampler,
    reference: Figures | Sampler | None,  # stored, or measured in turn
    time_limit: float,
    thorough: bool,
) -> Outcome:
    """Measure once, and again while the case looks regressed or disturbed, or if `thorough`.

    Disturbed turns are set aside. A pass needs one quiet turn; a failure or a baseline needs two.
    """
    sides = [reference, sample] if callable(reference) else [sample]
    limit, turns, quiet, spreads = SPREAD_MARGIN + time_limit, [], [], []
    for attempt in range(ATTEMPTS):
        turns.append([side(attempt == 0) for side in sides])  # errors do not vary between turns
        spreads.append(max(each.spread for each in turns[-1]))
        if spreads[-1] <= limit:
            quiet.append(turns[-1])
        ours, theirs = ([turn[at] for turn in quiet or turns] for at in (-1, 0))
        old = pooled(theirs, turns[0][0].errors) if callable(reference) else reference
        base_kernels = theirs[-1].triton_kernels if callable(reference) else None
        outcome = Outcome(ours, pooled(ours, turns[0][-1].errors), old, time_limit, base_kernels)
        if quiet and not outcome.complaints() and not thorough:
            return outcome
    if len(quiet) < 2:
        outcome.doubt = (
            f"could not tell: its times spread by {', '.join(f'{x:.0%}' for x in spreads)} in "
            f"{ATTEMPTS} attempts, limit {limit:.0%}; run it again when nothing else uses the GPU"
        )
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
