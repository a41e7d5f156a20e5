"""The names and the axes of a results file's pictures."""

import json

import pytest
from matplotlib import pyplot, rc_context
from results_samples import row

from flce.bench import charts, plot
from flce.bench.results import merge_rows

PLAIN_NAME = "cross_entropy_speed_full_V_N-8-dtype-bfloat16_GPU.png"


def config(**settings):
    return {"extra_benchmark_config_str": json.dumps(settings)}


def names(*rows):
    return list(charts.file_names(list(plot.line_charts(list(rows)))).values())


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (config(beta=1), config(beta=-1)),
        (config(shape="1.5"), config(shape=[1, 5])),
        (config(N=8), config(N="8")),
        (config(n=8), config(N=8)),
        (config(a="x" * 300, b=1), config(a="x" * 300, b=2)),
        ({"gpu_name": "显卡一"}, {"gpu_name": "显卡二"}),
        (
            {"metric_name": "a_b", "kernel_operation_mode": "c"},
            {"metric_name": "a", "kernel_operation_mode": "b_c"},
        ),
    ],
    ids=["sign", "punctuation", "type", "letter case", "long", "not ASCII", "underscore"],
)
def test_only_clashing_names_change_and_not_with_the_order_of_rows(one, other):
    rows = [row(**one), row(**other), row()]
    given = names(*rows)
    assert len({name.lower() for name in given}) == 3
    assert max(map(len, given)) <= 255
    assert given[-1] == PLAIN_NAME
    assert names(*reversed(rows)) == given[::-1]


def test_a_filter_changes_no_name(flce, tmp_path):
    rows = [row(**config(a="x" * 300, beta=beta)) for beta in (1, -1)]
    merge_rows(tmp_path / "results.csv", rows, overwrite=False)
    printed = "".join(flce(f"plot results.csv --config beta={beta}") for beta in (1, -1))
    assert printed.count("Wrote") == 2
    assert flce("plot results.csv").count("Kept") == 2


def tick_labels(chart, axis):
    with rc_context(charts.STYLE):
        figure = charts.render(chart)
        figure.draw_without_rendering()
        pyplot.close(figure)
        axis = getattr(figure.axes[0], axis)
        low, high = axis.get_view_interval()
        ticks = zip(axis.get_ticklocs(), axis.get_ticklabels(), strict=True)
        return [label.get_text() for at, label in ticks if low <= at <= high]


def test_a_logarithmic_axis_shows_numbers_and_a_dollar_is_text():
    rows = [row(x_value="1", y_value_20="", y_value_80="", gpu_name=r"$\nope$"), row()]
    rows[0]["y_value_50"], rows[1]["gpu_name"] = "0.5", r"$\nope$"
    (chart,) = plot.line_charts(rows)
    assert tick_labels(chart, "yaxis") == ["1", "10", "100", "1000"]


@pytest.mark.parametrize("memories", [(1100, 1200), (0, 64), (100, 6400)])
def test_the_memory_axis_always_has_numbers(memories):
    rows = [
        row(kernel_provider=str(memory), metric_name=metric, y_value_50=str(memory))
        for memory in memories
        for metric in ("speed", "memory")
    ]
    (chart,) = plot.trade_off_charts(rows)
    assert len([float(label) for label in tick_labels(chart, "xaxis")]) >= 2


def test_budgets_make_one_curve_beside_the_peers_points():
    points = {
        "flce": (900, 10),
        "liger": (300, 14),
        "flce-least": (100, 12),
        "flce-64mib": (150, 11),
    }
    rows = [
        row(kernel_provider=name, metric_name=metric, y_value_50=str(value))
        for name, values in points.items()
        for metric, value in zip(("memory", "speed"), values, strict=True)
    ]
    (chart,) = plot.trade_off_charts(rows)
    with rc_context(charts.STYLE):
        figure = charts.render(chart)
    drawn = {bars.get_label(): bars[0].get_xydata().tolist() for bars in figure.axes[0].containers}
    pyplot.close(figure)
    assert drawn == {
        "flce, by max_scratch": [[100, 12], [150, 11], [900, 10]],
        "liger": [[300, 14]],
    }
