"""`flce plot`."""

import argparse
import io
import json
import math
import operator
from collections.abc import Callable

import matplotlib
from matplotlib import pyplot
from matplotlib.backends import BackendFilter, backend_registry

from flce.bench import plot
from flce.bench.charts import STYLE, Chart, file_names, render
from flce.bench.errors import BenchError
from flce.bench.files import write_atomically
from flce.bench.history import read_runs
from flce.bench.history_plot import history_charts
from flce.bench.results import Row, read_rows


@matplotlib.rc_context(STYLE)
def run(arguments: argparse.Namespace) -> None:
    every, chosen = (_of_history if arguments.source.is_dir() else _of_results)(arguments)
    windowless = backend_registry.list_builtin(BackendFilter.NON_INTERACTIVE)
    if arguments.display and matplotlib.get_backend().lower() in windowless:
        raise BenchError("--display needs a screen, and matplotlib finds none")
    names = file_names(every)  # of all the charts, so that no filter changes a name
    for chart in chosen:
        path, figure = arguments.output / names[chart.key], render(chart)
        if path.exists() and not arguments.overwrite:
            print(f"Kept {path}, which --overwrite replaces")
        else:
            figure.savefig(picture := io.BytesIO(), format="png", dpi=130)
            write_atomically(path, picture.getvalue())
            print(f"Wrote {path}")
        if not arguments.display:
            pyplot.close(figure)
    if arguments.display:
        pyplot.show()


def _of_history(arguments: argparse.Namespace) -> tuple[list[Chart], list[Chart]]:
    """Return all the charts of a history, and those that pass the filters."""
    for name in (*_FILTERS, "time_vs_memory"):
        if name != "gpu" and getattr(arguments, name):
            raise BenchError(
                f"--{name.replace('_', '-')} is for a results file, and {arguments.source} is a "
                "folder; a history takes --case and --gpu"
            )
    every = chosen = list(history_charts(read_runs(arguments.source)))
    for at, (name, wanted) in enumerate({"case": arguments.case, "GPU": arguments.gpu}.items()):
        present = ", ".join(dict.fromkeys(chart.key[at] for chart in chosen))
        if wanted and not (chosen := [c for c in chosen if _has_part(wanted, c.key[at])]):
            raise BenchError(f"no run has {name} {' '.join(wanted)}; there is {present}")
    return every, chosen


def _of_results(arguments: argparse.Namespace) -> tuple[list[Chart], list[Chart]]:
    """Return all the charts of a results file, and those of the rows that pass the filters."""
    try:
        rows = [row for row in read_rows(arguments.source) if _has_figures(row)]
    except BenchError as error:
        hint = "; to draw a history, give its folder" if arguments.source.suffix == ".json" else ""
        raise BenchError(f"{error}{hint}") from None
    if arguments.case:
        raise BenchError(f"--case is for a history, and {arguments.source} is not a folder")
    if not rows:
        raise BenchError(f"{arguments.source} holds no measurements")
    charts_of = plot.trade_off_charts if arguments.time_vs_memory else plot.line_charts
    every = list(charts_of(rows))
    for name, (column, matches) in _FILTERS.items():
        present = ", ".join(dict.fromkeys(row[column] for row in rows))
        wanted = getattr(arguments, name)
        if wanted and not (rows := [row for row in rows if matches(wanted, row[column])]):
            raise BenchError(f"no row has {column} {' '.join(wanted)}; there is {present}")
    if not (chosen := list(charts_of(rows))):
        raise BenchError("--time-vs-memory needs a provider with both a speed and a memory row")
    return every, chosen


def _has_figures(row: Row) -> bool:
    return math.isfinite(float(row["y_value_50"] or "nan"))


def _has_part(parts: list[str], cell: str) -> bool:
    return any(part.lower() in cell.lower() for part in parts)


def _has_settings(settings: list[str], config: str) -> bool:
    try:
        return all(
            str(json.loads(config)[key]).removeprefix("torch.").lower()
            == wanted.removeprefix("torch.").lower()
            for key, wanted in (setting.split("=", 1) for setting in settings)
        )
    except (ValueError, LookupError, TypeError):
        return False


# Each flag's column, and its test of a cell.
_FILTERS: dict[str, tuple[str, Callable[[list[str], str], bool]]] = {
    "kernel_name": ("kernel_name", operator.contains),
    "metric_name": ("metric_name", operator.contains),
    "kernel_operation_mode": ("kernel_operation_mode", operator.contains),
    "gpu": ("gpu_name", _has_part),
    "config": ("extra_benchmark_config_str", _has_settings),
    "x_value": ("x_value", operator.contains),
}
