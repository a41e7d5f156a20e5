"""The gate's results as one Markdown page, for the terminal and for a workflow's summary."""

import collections
import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from flce.bench.files import write_atomically
from flce.bench.gate.changes import renamed_kernels, ungated
from flce.bench.gate.judge import Outcome
from flce.bench.gate.markdown import code, table
from flce.bench.gate.reference import Reference
from flce.bench.measure import MIB

UNDECIDED = "COULD NOT TELL"
_HEADINGS = [
    "case", "ms", "/ calibration", "change", "peak MiB", "change", "worst kernel", "launches",
    "syncs", "host ms", "change", "compile s", "change", "largest error", "worst change",
    "spread", "result",
]  # fmt: skip


def summary_lines(
    heading: str,
    reference: Reference,
    outcomes: Mapping[str, Outcome],
    verdicts: Mapping[str, str],
    notes: Sequence[str],
) -> list[str]:
    against = code(reference.name) if reference.name else "nothing"
    rows = [[_name(test), *_cells(outcomes.get(test)), word] for test, word in verdicts.items()]
    lines = [f"{heading}, against {against}:", "", *table(_HEADINGS, rows)]
    failures = [(test, line) for test, outcome in outcomes.items() for line in outcome.failures]
    doubts = [(test, outcome.doubt) for test, outcome in outcomes.items() if outcome.doubt]
    gains = [
        (test, str(change))
        for test, outcome in outcomes.items()
        for change in outcome.judged_changes
        if change.gained
    ]
    renamed = dict.fromkeys(
        line
        for outcome in outcomes.values()
        if outcome.reference
        for line in renamed_kernels(outcome.reference, outcome.figures)
    )
    keep = "" if reference.base else "; keep them with --renew-baseline"
    sections = {"Regressions:": failures, "Times not judged:": doubts, f"Large gains{keep}:": gains}
    for title, entries in sections.items():
        if entries:
            lines += ["", title, *(f"- {_name(test)}: {code(line)}" for test, line in entries)]
    if renamed:
        lines += ["", "Kernels matched by their place:", *(f"- {code(x)}" for x in renamed)]
    lacking = collections.Counter(
        name for x in outcomes.values() if x.reference for name in ungated(x.reference, x.figures)
    )
    if lacking:
        names = (
            name if count == len(outcomes) else f"{name} ({count} of {len(outcomes)} cases)"
            for name, count in lacking.items()
        )
        lines += ["", f"Not gated, since the reference lacks them: {', '.join(names)}."]
    return [*lines, *(line for note in notes for line in ("", note))]


def write_summary(config: pytest.Config, lines: Sequence[str]) -> None:
    if (path := config.getoption("gate_summary")) and "PYTEST_XDIST_WORKER" not in os.environ:
        text = "".join(f"{line}\n" for line in lines)
        write_atomically(config.invocation_params.dir / path, text.encode(errors="replace"))


def _name(test: str) -> str:
    file, _, case = test.partition("::")
    return code(f"{Path(file).stem.removeprefix('test_perf_')}: {case.removeprefix('test_')}")


def _cells(outcome: Outcome | None) -> list[str]:
    if outcome is None:
        return [""] * (len(_HEADINGS) - 2)
    figures = outcome.figures
    ranked = sorted(outcome.changes, key=lambda change: change.fraction / (change.limit or 1))
    nearest = {change.figure: change for change in ranked}  # to its limit, of each figure
    kernel = nearest.get("kernel_seconds")

    def moved(figure: str) -> str:
        return f"{nearest[figure].fraction:+.1%}" if figure in nearest else ""

    return [
        f"{1e3 * statistics.median(outcome.seconds):.4g}",
        f"{figures.time_ratio:.3f}",
        moved("time_ratio"),
        f"{figures.peak_bytes / MIB:.1f}",
        moved("peak_bytes"),
        f"{kernel.fraction:+.1%} (limit {kernel.limit:.1%})" if kernel else "",
        str(figures.launches),
        str(figures.syncs),
        f"{1e3 * (figures.host_seconds or 0):.3g}",
        moved("host_ratio"),
        "" if figures.compile_seconds is None else f"{figures.compile_seconds:.1f}",
        moved("compile_ratio"),
        f"{max(figures.errors.values()):.1e}" if figures.errors else "",
        moved("errors"),
        f"{figures.spread:.0%}",
    ]
