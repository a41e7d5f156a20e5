"""The gate's results as one Markdown table, for the terminal and for the nightly job's page."""

import statistics
from collections.abc import Mapping
from pathlib import Path

from flce.bench.gate.judge import Outcome
from flce.bench.measure import MIB

_HEADINGS = ["case", "ms", "/ calibration", "change", "peak MiB", "change", "result"]


def summary_lines(outcomes: Mapping[str, Outcome], passed: Mapping[str, bool]) -> list[str]:
    rows = [_row(test, outcomes.get(test), ok) for test, ok in passed.items()]
    widths = [max(map(len, column)) for column in zip(_HEADINGS, *rows, strict=True)]
    lines = [
        "| " + " | ".join(map(str.ljust, row, widths)) + " |"
        for row in (_HEADINGS, ["-" * width for width in widths], *rows)
    ]
    gains = [
        f"- {_name(test)}: {change}"
        for test, outcome in outcomes.items()
        for change in outcome.gains
    ]
    if gains:
        lines += ["", "Large gains; keep them with `make baseline`:", *gains]
    return lines


def _name(test: str) -> str:
    file, _, case = test.partition("::")
    return f"{Path(file).stem.removeprefix('test_perf_')}: {case.removeprefix('test_')}"


def _row(test: str, outcome: Outcome | None, passed: bool) -> list[str]:
    result = "passed" if passed else "FAILED"
    if outcome is None:
        return [_name(test), "", "", "", "", "", result]
    time, memory = [f"{change.fraction:+.1%}" for change in outcome.changes] or ["", ""]
    return [
        _name(test),
        f"{1e3 * statistics.median(outcome.seconds):.4g}",
        f"{outcome.figures.time_ratio:.3f}",
        time,
        f"{outcome.figures.peak_bytes / MIB:.1f}",
        memory,
        result,
    ]
