"""The gate's results as one Markdown page, for the terminal and for a workflow's summary."""

import os
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

import pytest

from flce.bench.files import write_atomically
from flce.bench.gate.changes import GATED, renamed_kernels
from flce.bench.gate.judge import Outcome
from flce.bench.gate.markdown import code, table
from flce.bench.gate.reference import Reference
from flce.bench.measure import MIB

_HEADINGS = [
    "case", "ms", "/ calibration", "change", "peak MiB", "change", "worst kernel", "launches",
    "syncs", "host ms", "change", "compile s", "change", "result",
]  # fmt: skip


def summary_lines(
    heading: str,
    reference: Reference,
    outcomes: Mapping[str, Outcome],
    passed: Mapping[str, bool],
    notes: Sequence[str],
) -> list[str]:
    against = code(reference.name) if reference.name else "nothing"
    rows = [
        [_name(test), *_cells(outcomes.get(test)), "passed" if ok else "FAILED"]
        for test, ok in passed.items()
    ]
    lines = [f"{heading}, against {against}:", "", *table(_HEADINGS, rows)]
    failures = [(test, line) for test, outcome in outcomes.items() for line in outcome.failures]
    gains = [
        (test, str(change))
        for test, outcome in outcomes.items()
        for change in outcome.changes
        if change.gained
    ]
    renamed = dict.fromkeys(
        line
        for outcome in outcomes.values()
        if outcome.reference
        for line in renamed_kernels(outcome.reference, outcome.figures)
    )
    keep = "" if reference.base else "; keep them with --renew-baseline"
    for title, entries in (("Regressions:", failures), (f"Large gains{keep}:", gains)):
        if entries:
            lines += ["", title, *(f"- {_name(test)}: {code(line)}" for test, line in entries)]
    if renamed:
        lines += ["", "Kernels matched by their place:", *(f"- {code(x)}" for x in renamed)]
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
    figures, changes = outcome.figures, {change.what: change for change in outcome.changes}
    kernels = [change for what, change in changes.items() if what not in GATED.values()]
    worst = max(kernels, key=lambda change: change.fraction / change.limit, default=None)

    def moved(figure: str) -> str:
        return f"{changes[GATED[figure]].fraction:+.1%}" if GATED[figure] in changes else ""

    return [
        f"{1e3 * statistics.median(outcome.seconds):.4g}",
        f"{figures.time_ratio:.3f}",
        moved("time_ratio"),
        f"{figures.peak_bytes / MIB:.1f}",
        moved("peak_bytes"),
        f"{worst.fraction:+.1%} of {worst.limit:.1%}" if worst else "",
        str(figures.launches),
        str(figures.syncs),
        f"{1e3 * (figures.host_seconds or 0):.3g}",
        moved("host_ratio"),
        "" if figures.compile_seconds is None else f"{figures.compile_seconds:.1f}",
        moved("compile_ratio"),
    ]
