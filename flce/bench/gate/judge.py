"""Measure a case beside its calibration workload, and compare it with its baseline."""

import statistics
from typing import NamedTuple

from flce.bench.gate.baselines import Figures
from flce.bench.measure import MIB, Meter, Step

TIME_LIMIT = 0.04
MEMORY_LIMIT = 0.01
WINDOW_SECONDS = 1.5
ATTEMPTS = 3


class Change(NamedTuple):
    what: str
    old: float
    new: float
    limit: float
    unit: str

    @property
    def fraction(self) -> float:
        return self.new / self.old - 1 if self.old else float("inf") if self.new else 0.0

    def __str__(self) -> str:
        return (
            f"{self.what}: baseline {self.old:.4g}{self.unit}, now {self.new:.4g}{self.unit}, "
            f"change {self.fraction:+.1%}, limit {self.limit:.0%}"
        )


class Outcome(NamedTuple):
    seconds: list[float]  # of each call
    figures: Figures
    changes: list[Change]  # time and memory; none without a baseline

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.fraction > change.limit]

    @property
    def gains(self) -> list[Change]:
        return [change for change in self.changes if change.fraction < -change.limit]


def judge(
    meter: Meter,
    step: Step,
    calibration: Step,
    baseline: Figures | None,
    time_limit: float,
    thorough: bool,
) -> Outcome:
    """Measure once, and again while the case looks regressed or if `thorough`.

    Every call counts towards the median, so more attempts give a slow case no more chances.
    """
    calibration()
    step()
    seconds: list[float] = []
    ratios: list[float] = []
    for _ in range(ATTEMPTS):
        # A card at its power cap swings its clock within a second; calls in turn swing together.
        reference, window = meter.window([calibration, step], WINDOW_SECONDS)
        seconds += window
        ratios += [ours / theirs for ours, theirs in zip(window, reference, strict=True)]
        figures = Figures(statistics.median(ratios), meter.peak_bytes(step))
        outcome = Outcome(seconds, figures, _changes(baseline, figures, time_limit))
        if not outcome.regressions and not thorough:
            break
    return outcome


def _changes(old: Figures | None, new: Figures, time_limit: float) -> list[Change]:
    if old is None:
        return []
    return [
        Change("time / calibration", old.time_ratio, new.time_ratio, time_limit, ""),
        Change("peak memory", old.peak_bytes / MIB, new.peak_bytes / MIB, MEMORY_LIMIT, " MiB"),
    ]
