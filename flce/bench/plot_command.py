"""`flce plot`."""

import argparse
import io
import json
from collections.abc import Callable

import matplotlib
from matplotlib import pyplot
from matplotlib.backends import BackendFilter, backend_registry

from flce.bench import plot
from flce.bench.errors import BenchError
from flce.bench.files import write_atomically
from flce.bench.results import Row, read_rows


def run(arguments: argparse.Namespace) -> int:
    rows = _filtered(arguments)
    charts = list((plot.trade_off_charts if arguments.time_vs_memory else plot.line_charts)(rows))
    if not charts:
        raise BenchError("--time-vs-memory needs a provider with both a speed and a memory row")
    windowless = backend_registry.list_builtin(BackendFilter.NON_INTERACTIVE)
    if arguments.display and matplotlib.get_backend().lower() in windowless:
        raise BenchError("--display needs a screen, and matplotlib finds none")

    for chart in charts:
        path = arguments.output / f"{chart.name}.png"
        keep = path.exists() and not arguments.overwrite
        with matplotlib.rc_context({"text.parse_math": False}):
            figure, axes = pyplot.subplots(figsize=(9, 5), layout="constrained")
            plot.render(chart, axes)
            if not keep:
                picture = io.BytesIO()
                figure.savefig(picture, format="png", dpi=130)
                write_atomically(path, picture.getvalue())
        print(f"Kept {path}, which --overwrite replaces" if keep else f"Wrote {path}")
        if not arguments.display:
            pyplot.close(figure)
    if arguments.display:
        pyplot.show()
    return 0


def _filtered(arguments: argparse.Namespace) -> list[Row]:
    rows = [row for row in read_rows(arguments.csv) if plot.has_figures(row)]
    if not rows:
        raise BenchError(f"{arguments.csv} holds no measurements")
    tests: dict[str, Callable[[str, str], bool]] = {
        "kernel_name": str.__eq__,
        "metric_name": str.__eq__,
        "kernel_operation_mode": str.__eq__,
        "gpu_name": lambda cell, wanted: wanted.lower() in cell.lower(),
        "extra_benchmark_config_str": _config_has,
        "x_value": str.__eq__,
    }
    for column, matches in tests.items():
        if wanted := getattr(arguments, column):
            # A config must have all the settings asked for; other cells, any one value.
            combine = all if matches is _config_has else any
            chosen = [row for row in rows if combine(matches(row[column], w) for w in wanted)]
            if not chosen:
                present = ", ".join(dict.fromkeys(row[column] for row in rows))
                raise BenchError(f"no row has {column} {' '.join(wanted)}; there is {present}")
            rows = chosen
    return rows


def _config_has(config: str, setting: str) -> bool:
    key, _, wanted = setting.partition("=")
    try:
        value = json.loads(config)[key]
    except (ValueError, LookupError, TypeError):
        return False
    return str(value).removeprefix("torch.").lower() == wanted.removeprefix("torch.").lower()
