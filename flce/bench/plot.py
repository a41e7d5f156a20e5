"""Pictures of a results file."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple, TypeVar

from matplotlib import colormaps, ticker
from matplotlib.axes import Axes

from flce.bench.files import slug
from flce.bench.results import Y_COLUMNS, Row, canonical_config

Key = TypeVar("Key", bound=Hashable)
_MARKERS = "osD^vP*X<>"
_METRIC_LABELS = {"speed": "time", "memory": "peak memory"}


class Chart(NamedTuple):
    name: str  # a file name, without its ending
    title: str
    rows: list[Row]
    draw: Callable[[Axes, list[Row]], None]


def _grouped(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    return groups


def _setting(row: Row) -> tuple[str, ...]:
    """Rows are comparable only when all of these agree."""
    names = ("kernel_name", "kernel_operation_mode", "gpu_name", "x_name")
    return (*(row[name] for name in names), canonical_config(row))


def _config_words(row: Row) -> str:
    try:
        config = json.loads(canonical_config(row))
        return " ".join(f"{key}={value}" for key, value in config.items()).replace("torch.", "")
    except (ValueError, AttributeError):
        return row["extra_benchmark_config_str"]


def _chart(what: str, at: str, rows: list[Row], draw: Callable[[Axes, list[Row]], None]) -> Chart:
    kernel, mode, gpu, _, _ = _setting(rows[0])
    config = _config_words(rows[0])
    name = "_".join(slug(part) for part in (kernel, what, mode, at, config, gpu) if part)
    sizes = f"{at} {config}" if "=" in at else config
    return Chart(name[:240], f"{kernel}, {mode}, on {gpu}\n{sizes}", rows, draw)


def has_figures(row: Row) -> bool:
    return bool(row["y_value_50"]) and math.isfinite(float(row["y_value_50"]))


def line_charts(rows: list[Row]) -> Iterator[Chart]:
    groups = _grouped(rows, lambda row: (_setting(row), row["metric_name"]))
    for (_, metric), group in groups.items():
        yield _chart(metric, group[0]["x_name"], group, _draw_lines)


def trade_off_charts(rows: list[Row]) -> Iterator[Chart]:
    """Yield time against memory, for each x at which some provider has both."""
    for (_, x), group in _grouped(rows, lambda row: (_setting(row), row["x_value"])).items():
        if _time_and_memory(group):
            yield _chart("time-vs-memory", f"{group[0]['x_name']}={x}", group, _draw_trade_off)


def _time_and_memory(rows: list[Row]) -> dict[str, tuple[Row, Row]]:
    pairs = {}
    for provider, group in _grouped(rows, lambda row: row["kernel_provider"]).items():
        metrics = {row["metric_name"]: row for row in group}
        if "speed" in metrics and "memory" in metrics:
            pairs[provider] = (metrics["speed"], metrics["memory"])
    return pairs


def _bars(rows: list[Row]) -> tuple[list[float], list[list[float]]]:
    """Return the medians, and how far the percentiles lie below and above them."""
    medians, lows, highs = (
        [float(row[name] or row["y_value_50"]) for row in rows] for name in Y_COLUMNS
    )
    # Some of Liger's rows hold the two percentiles the other way round.
    ends = [sorted(three) for three in zip(lows, medians, highs, strict=True)]
    below = [median - end[0] for median, end in zip(medians, ends, strict=True)]
    above = [end[2] - median for median, end in zip(medians, ends, strict=True)]
    return medians, [below, above]


def _style(index: int, provider: str) -> dict[str, object]:
    style = {"label": provider, "marker": _MARKERS[index % len(_MARKERS)], "capsize": 3}
    if provider == "floor":
        return {**style, "color": "black", "linestyle": ":"}
    return {**style, "color": colormaps["tab20"](2 * index % 20 + index // 10 % 2)}


def _label(row: Row) -> str:
    return f"{_METRIC_LABELS.get(row['metric_name'], row['metric_name'])} ({row['metric_unit']})"


def _as_number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _draw_lines(axes: Axes, rows: list[Row]) -> None:
    names = list(dict.fromkeys(row["x_value"] for row in rows))
    numbers = [number for number in map(_as_number, names) if number is not None]
    numeric = len(numbers) == len(names)
    place = dict(zip(names, numbers if numeric else range(len(names)), strict=True))
    providers = _grouped(rows, lambda row: row["kernel_provider"])
    for index, (provider, group) in enumerate(providers.items()):
        group.sort(key=lambda row: place[row["x_value"]])
        xs = [place[row["x_value"]] for row in group]
        axes.errorbar(xs, *_bars(group), **_style(index, provider))  # type: ignore[arg-type]
    if numeric and min(numbers) > 0:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.set_xticks(list(place.values()), names, rotation=45, ha="right")
    medians = _bars(rows)[0]
    if max(medians) > 30 * min(medians) > 0:
        axes.set_yscale("log")
    else:
        axes.set_ylim(bottom=min(0, *medians))
    axes.set(xlabel=rows[0]["x_label"], ylabel=_label(rows[0]))


def _draw_trade_off(axes: Axes, rows: list[Row]) -> None:
    for index, (provider, (time, memory)) in enumerate(_time_and_memory(rows).items()):
        (times, time_bars), (memories, _) = _bars([time]), _bars([memory])
        if provider == "floor":  # its memory is the logits', which says nothing of a loss
            axes.axhline(times[0], color="black", linestyle=":", label=provider)
        else:
            style = {**_style(index, provider), "linestyle": "none", "markersize": 9}
            axes.errorbar(memories, times, time_bars, **style)  # type: ignore[arg-type]
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.set(xlabel=_label(memory), ylabel=_label(time))


def render(chart: Chart, axes: Axes) -> None:
    chart.draw(axes, chart.rows)
    axes.set_title(chart.title, wrap=True)
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1.01, 1), frameon=False)
