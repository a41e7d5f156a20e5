"""`flce plot FOLDER`: each case of the gate over time."""

import json
import math
import subprocess
import sys
from pathlib import Path

import numpy
import pytest
from matplotlib import pyplot
from results_samples import as_csv, row

from flce.bench.charts import render
from flce.bench.history import read_runs
from flce.bench.history_plot import history_charts

ROOT = Path(__file__).parents[3]


def case(name="tests/perf/test_a.py::test_one", time_ratio=1.0, **more):
    return {"fullname": name, "extra_info": {"time_ratio": time_ratio, "peak_bytes": 2**21, **more}}


def run(*cases, time="2026-01-01T00:00:00+00:00", commit="a" * 40, dirty=False, gpu="H100"):
    return {
        "flce_format": 1,
        "machine_info": {"gpu": gpu},
        "commit_info": {"id": commit, "dirty": dirty},
        "datetime": time,
        "benchmarks": list(cases),
    }


@pytest.fixture
def save(tmp_path):
    def write(name, content, encoding="utf-8"):
        path = tmp_path / "history" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding)

    return write


def panels(tmp_path):
    (chart,) = history_charts(read_runs(tmp_path / "history"))
    figure = render(chart)
    pyplot.close(figure)
    return {axes.get_ylabel(): axes for axes in figure.axes}


def texts(labels):
    return [label.get_text() for label in labels]


def test_runs_stand_in_order_of_time_with_their_commits_and_gaps(save, tmp_path):
    save("z.json", run(case(), time="2026-01-02T01:00:00+09:00"))
    save("b/failed.JSON", run(time="2026-01-01T20:00:00", commit=None, dirty=None), "utf-8-sig")
    save("no ending", run(case(time_ratio=1.5, launches=7), time="2026-01-03T00:00:00Z"))
    save("a.json", run(case(launches=8), time="2026-01-04T00:00:00Z", commit="b" * 40, dirty=True))
    save("README.md", "Nightly runs")
    save("._a.json", "what macOS leaves")
    drawn = panels(tmp_path)
    numpy.testing.assert_equal(
        {label: list(axes.lines[0].get_ydata()) for label, axes in drawn.items()},
        {
            "time / calibration": [1, math.nan, 1.5, 1],
            "peak memory (MiB)": [2, math.nan, 2, 2],
            "launches": [math.nan, math.nan, 7, 8],
        },
    )
    assert texts(drawn["launches"].get_xticklabels()) == [
        "2026-01-01 aaaaaaaaa",
        "2026-01-01 no commit",
        "2026-01-03 aaaaaaaaa",
        "2026-01-04 bbbbbbbbb (dirty)",
    ]


def test_a_long_history_names_its_last_run_and_the_commits_of_its_largest_step(save, tmp_path):
    for at in range(100):
        figures = case(time_ratio=1.05 if at > 41 else 1, host_ratio=0.5, compile_seconds=9)
        save(f"{at}.json", run(figures, time=f"{2026 + at}-01-01T00:00:00", commit=f"c{at}"))
    drawn = panels(tmp_path)
    ticks = texts(drawn["compile time (s)"].get_xticklabels())
    assert (len(ticks), ticks[-1]) == (20, "2125-01-01 c99")
    assert texts(drawn["time / calibration"].get_legend().get_texts()) == [
        "latest: 1.05",
        "largest step: 1 to 1.05\nfrom c41\nto c42",
    ]


def test_each_case_on_each_gpu_has_a_picture_of_its_own(flce, save):
    save("1.json", run(case("x/t.py::test[1/2]"), case("y/t.py::test[1/2]")))
    save("2.json", run(case("t.py::other[$\\nope$]"), gpu="H200"))
    save("3.json", run(case("x/t.py::test[1/2]"), gpu="H200"))
    assert flce("plot history --gpu h200 --case OTHER --output history") == (
        "Wrote history/history_t-py-other-nope_H200.png\n"
    )
    printed = flce("plot history --output history")
    assert (printed.count("Wrote"), printed.count("Kept")) == (3, 1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (json.dumps(run(case()))[:-9], "not JSON"),
        ("", "not JSON"),
        ([], "the file must be an object"),
        ({**run(), "flce_format": 2}, "has format 2; this flce reads 1"),
        ({**run(), "machine_info": {}}, "machine_info.gpu is missing"),
        (run(time="last night"), "datetime must be a date and time, got 'last night'"),
        (run(case(time_ratio=math.nan)), "test_one.extra_info.time_ratio must be a finite number"),
        (run(case(launches=True)), "test_one.extra_info.launches must be a finite number"),
        (run(case(), case()), "tests/perf/test_a.py::test_one is there twice"),
        (run(case(time_ratio=None)), "test_one.extra_info.time_ratio must be a finite number"),
        (run(case(launches=10**400)), "test_one.extra_info.launches must be a finite number"),
        (run(case(launches=-1)), "launches must be a finite number, at least 0, got -1"),
        (run("a case"), "benchmarks.0 must be an object"),
        (run(commit=7), "commit_info.id must be a string"),
        (run(time="0001-01-01T00:00:00+09:00"), "datetime must be a date and time"),
    ],
    ids=range(15),
)
def test_a_damaged_run_gets_one_line(flce, save, content, cause):
    save("good.json", run(case()))
    save("bad.json", content)
    (line,) = flce("plot history", status=1).splitlines()
    assert line.startswith("flce plot: history/bad.json ")
    assert cause in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("history --kernel-name jsd", "--kernel-name is for a results file"),
        ("history --metric-name speed", "--metric-name is for a results file"),
        ("history --kernel-operation-mode full", "--kernel-operation-mode is for a results file"),
        ("history --config H=1", "--config is for a results file"),
        ("history --x-value 1", "--x-value is for a results file"),
        ("history --time-vs-memory", "--time-vs-memory is for a results file"),
        ("history --gpu B200", "no run has GPU B200; there is H100"),
        ("history --case two", "no run has case two; there is tests/perf/test_a.py::test_one"),
        ("history/results.csv --case one", "--case is for a history"),
        ("history/failed", "holds no JSON file of the gate's with a measured case"),
        ("history/1.json", "to draw a history, give its folder"),
    ],
)
def test_mistakes_get_one_line(flce, save, arguments, message):
    save("1.json", run(case()))
    save("failed/2.json", run())
    save("results.csv", as_csv(row()))
    (line,) = flce(f"plot {arguments}", status=1).splitlines()
    assert message in line


@pytest.mark.slow
def test_the_committed_baselines_draw_without_pytest(tmp_path):
    program = (
        "import sys; sys.modules.update(pytest=None, pytest_benchmark=None)\n"
        "from flce.bench.cli import main; sys.exit(main())"
    )
    arguments = [
        "plot",
        ".benchmarks",
        "--case",
        "::test_jsd",
        "--gpu",
        "H200",
        "--output",
        tmp_path,
    ]
    subprocess.run([sys.executable, "-c", program, *arguments], cwd=ROOT, check=True)
    (picture,) = tmp_path.iterdir()
    assert picture.read_bytes().startswith(b"\x89PNG")
