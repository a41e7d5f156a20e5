"""Pictures of a history: each case over time, with its commits."""

import re
from collections.abc import Iterator
from functools import partial

import numpy
from matplotlib.axes import Axes

from flce.bench.charts import Chart
from flce.bench.history import FIGURES, Run

_MOST_TICKS = 24


def history_charts(runs: list[Run]) -> Iterator[Chart]:
    for gpu in dict.fromkeys(run.gpu for run in runs):
        own = [run for run in runs if run.gpu == gpu]
        for name in dict.fromkeys(name for run in own for name in run.cases):
            panels = []
            for figure, (label, unit) in FIGURES.items():
                # None becomes NaN, so a run without the figure leaves a gap in the line.
                values = [run.cases.get(name, {}).get(figure) for run in own]
                if any(value is not None for value in values):
                    panels.append(partial(_draw, own, numpy.array(values, float) / unit, label))
            short_name = re.sub(r"^[^:]*/", "", name)  # without the test file's folder
            yield Chart((name, gpu), ("history", short_name, gpu), f"{name}\non {gpu}", panels)


def _commit(run: Run) -> str:
    return (run.commit or "no commit")[:9] + (" (dirty)" if run.dirty else "")


def _draw(runs: list[Run], values: numpy.ndarray, label: str, axes: Axes) -> None:
    measured = numpy.flatnonzero(~numpy.isnan(values))
    axes.plot(values, markersize=4, label=f"latest: {values[measured[-1]]:.5g}")
    steps = numpy.abs(numpy.diff(values[measured]))
    if steps.any():  # name these commits, since a long history has no tick for most runs
        before, after = measured[steps.argmax() :][:2]
        step = f"largest step: {values[before]:.5g} to {values[after]:.5g}"
        commits = f"from {_commit(runs[before])}\nto {_commit(runs[after])}"
        axes.axvspan(before, after, color="C1", alpha=0.2, label=f"{step}\n{commits}")
    ticks = range(len(runs))[:: -1 - (len(runs) - 1) // _MOST_TICKS][::-1]
    labels = [f"{runs[at].time:%Y-%m-%d} {_commit(runs[at])}" for at in ticks]
    axes.set_xticks(ticks, labels, rotation=90, fontsize="small", family="monospace")
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set(ylabel=label, xlim=(-0.5, len(runs) - 0.5))
