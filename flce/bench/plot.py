"""Pictures of a results file."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from operator import itemgetter
from typing import Any

import numpy
from matplotlib.axes import Axes

from flce.bench.charts import Chart, Panel
from flce.bench.results import Y_COLUMNS, Row, canonical_config

_METRIC_LABELS = {"speed": "time", "memory": "peak memory"}
_APPROXIMATE = ("flce-fp8", "flce-sampled")
_ON_THE_CURVE = re.compile(r"flce(-least|-\d+mib)?")
_FLOOR_STYLE: dict[str, Any] = {"color": "black", "linestyle": ":"}


def _grouped(rows: list[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return list(groups.values())


def _setting(row: Row) -> tuple[str, ...]:
    """Rows are comparable only when all of these agree."""
    names = ("kernel_name", "kernel_operation_mode", "gpu_name", "x_name")
    return (*(row[name] for name in names), canonical_config(row))


def _chart(what: str, at: str, row: Row, panel: Panel) -> Chart:
    kernel, mode, gpu, _, config = setting = _setting(row)
    try:
        words = " ".join(f"{key}={value}" for key, value in json.loads(config).items())
        words = words.replace("torch.", "")
    except (ValueError, AttributeError):
        words = row["extra_benchmark_config_str"]
    title = f"{kernel}, {mode}, on {gpu}\n" + (f"{at} {words}" if "=" in at else words)
    return Chart((what, at, *setting), (kernel, what, mode, at, words, gpu), title, [panel])


def line_charts(rows: list[Row]) -> Iterator[Chart]:
    for group in _grouped(rows, lambda row: (_setting(row), row["metric_name"])):
        row = group[0]
        yield _chart(row["metric_name"], row["x_name"], row, partial(_draw_lines, group))


def trade_off_charts(rows: list[Row]) -> Iterator[Chart]:
    """Yield time against memory, for each x at which some provider has both."""
    for group in _grouped(rows, lambda row: (_setting(row), row["x_value"])):
        providers = _grouped(group, itemgetter("kernel_provider"))
        metrics = [{row["metric_name"]: row for row in own} for own in providers]
        if pairs := [(m["speed"], m["memory"]) for m in metrics if "speed" in m and "memory" in m]:
            at = f"{group[0]['x_name']}={group[0]['x_value']}"
            yield _chart("time-vs-memory", at, group[0], partial(_draw_trade_off, pairs))


def _draw_bars(axes: Axes, xs: list[float], rows: list[Row], **style: Any) -> None:
    ys = numpy.array(
        [[row[name] or row["y_value_50"] for row in rows] for name in Y_COLUMNS], float
    )
    # Some of Liger's rows hold the two percentiles the other way round.
    bars = ys[0] - ys.min(0), ys.max(0) - ys[0]
    provider = rows[0]["kernel_provider"]
    style |= {**_FLOOR_STYLE, "marker": "."} if provider == "floor" else {}
    label = f"{provider} (not exact)" if provider in _APPROXIMATE else provider
    axes.errorbar(xs, ys[0], bars, label=label, capsize=3, **style)


def _label(row: Row) -> str:
    return f"{_METRIC_LABELS.get(row['metric_name'], row['metric_name'])} ({row['metric_unit']})"


def _draw_lines(rows: list[Row], axes: Axes) -> None:
    names = list(dict.fromkeys(row["x_value"] for row in rows))
    try:
        place = {name: float(name) for name in names}
    except ValueError:
        place = {name: at for at, name in enumerate(names)}
    for group in _grouped(rows, itemgetter("kernel_provider")):
        group.sort(key=lambda row: place[row["x_value"]])
        _draw_bars(axes, [place[row["x_value"]] for row in group], group)
    if min(place.values()) > 0:
        axes.set_xscale("log", base=2)
    axes.set_xticks(list(place.values()), names, rotation=45, ha="right")
    axes.set_xticks([], minor=True)
    medians = [float(row["y_value_50"]) for row in rows]
    if max(medians) > 30 * min(medians) > 0:
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter("{x:g}")  # the default is mathtext, which is off
    else:
        axes.set_ylim(bottom=min(0, *medians))
    axes.set(xlabel=rows[0]["x_label"], ylabel=_label(rows[0]))


def _draw_trade_off(pairs: list[tuple[Row, Row]], axes: Axes) -> None:
    curve = [pair for pair in pairs if _ON_THE_CURVE.fullmatch(pair[0]["kernel_provider"])]
    if len(curve) > 1:
        curve.sort(key=lambda pair: float(pair[1]["y_value_50"]))
        times = [{**time, "kernel_provider": "flce, by max_scratch"} for time, _ in curve]
        _draw_bars(axes, [float(memory["y_value_50"]) for _, memory in curve], times, markersize=6)
    for time, memory in pairs:
        if len(curve) > 1 and (time, memory) in curve:
            continue
        if time["kernel_provider"] == "floor":  # its memory is only the logits, so omit it
            axes.axhline(float(time["y_value_50"]), label="floor", **_FLOOR_STYLE)
        else:
            _draw_bars(axes, [float(memory["y_value_50"])], [time], linestyle="none", markersize=9)
    if axes.dataLim.xmax > 4 * axes.dataLim.xmin > 0:  # or the axis may have no tick
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel=_label(memory), ylabel=_label(time))
