"""A project's ordinary benchmarks, alone and beside the gate's cases."""

import json

import pytest
from gate_harness import Project
from pytest_benchmark.utils import get_machine_id

from flce.bench import history
from flce.bench.gate import plugin

ORDINARY = """
import os
import pytest

def clock(ticks=iter(range(10**6))):
    return next(ticks) * float(os.environ["SORT_SECONDS"])

@pytest.mark.benchmark(timer=clock)
def test_sort(benchmark):
    benchmark.pedantic(lambda: None, rounds=3)
"""
FILE = "tests/perf/test_ordinary.py"
FAIL = "--benchmark-compare-fail=median:20%"


@pytest.fixture
def project(pytester, monkeypatch):
    project = Project(pytester, monkeypatch).with_a_baseline()
    project.write(FILE, ORDINARY)
    project.own_folder = project.folder.with_name(get_machine_id())
    project.sort_takes = lambda seconds: monkeypatch.setenv("SORT_SECONDS", str(seconds))
    project.sort_takes(1)
    return project


def regressions(project, *arguments):
    """Return the tests that --benchmark-compare-fail names."""
    result = project.run(*arguments, FAIL)
    named = [line.split()[0] for line in result.errlines if "has failed Percentage" in line]
    assert bool(result.ret) == bool(named)
    return named


def names(path):
    return [each["name"] for each in json.loads(path.read_text())["benchmarks"]]


@pytest.mark.parametrize("gpu", [False, True])
@pytest.mark.parametrize("compare", ["--benchmark-compare", "--benchmark-compare=0001"])
def test_alone_they_save_and_compare_as_without_the_plugin(project, monkeypatch, gpu, compare):
    if not gpu:
        monkeypatch.setattr(plugin, "find_meter", lambda: None)
    project.run(FILE, "--noconftest", "--benchmark-save=plain")
    project.run(FILE, compare, "--benchmark-save=loaded").assert_outcomes(passed=1, warnings=0)
    plain, loaded = (json.loads(x.read_text()) for x in sorted(project.own_folder.iterdir()))
    assert {**plain, "datetime": None} == {**loaded, "datetime": None}
    assert regressions(project, FILE, compare) == []
    project.sort_takes(2)
    assert regressions(project, FILE, compare) == ["test_sort"]


def test_a_run_of_both_kinds_is_saved_apart_under_one_number(project):
    project.run("tests/perf", "--benchmark-save=both").assert_outcomes(passed=4)
    (ordinary,) = project.own_folder.iterdir()
    assert (ordinary.name, names(ordinary)) == ("0002_both.json", ["test_sort"])
    assert len(list(project.folder.iterdir())) == 2
    assert names(project.folder / ordinary.name) == names(project.baseline)
    for selection, count in ((FILE, 1), (project.suite, 3), ("tests/perf", 4)):
        project.run(selection, "--benchmark-compare=0002").assert_outcomes(passed=count, warnings=0)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("run", ["", "=0002", "=*_both", "=both.json"])
def test_each_kind_is_held_to_its_own_reference(project, run):
    project.run("tests/perf", "--benchmark-save=both", "--benchmark-json=both.json")
    compare = ("tests/perf", f"--benchmark-compare{run}")
    assert regressions(project, *compare) == []
    project.sort_takes(2)
    assert regressions(project, *compare) == ["test_sort"]
    project.meter.slowness = 2
    assert len(regressions(project, *compare)) == 4
    project.meter.costs["large"].mib *= 2
    assert list(project.failures(*compare)) == ["test_loss[large]"]


def test_a_bare_compare_takes_their_latest_run_but_the_cases_baseline(project):
    project.run(FILE, "--benchmark-save=first")
    project.sort_takes(2)
    project.meter.slowness = 2
    project.run("tests/perf", "--benchmark-autosave")
    assert "test_sort" not in (named := regressions(project, "tests/perf", "--benchmark-compare"))
    assert len(named) == 3


def test_the_baseline_does_not_stand_in_for_a_run_of_theirs(project):
    result = project.run("tests/perf", "--benchmark-compare", FAIL)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "no saved run of the ordinary benchmarks" in result.stderr.str()


@pytest.mark.parametrize("lacking", ["need a CUDA GPU", "no baseline for Test GPU"])
def test_cases_that_cannot_be_compared_fail_and_they_are_still_compared(
    project, monkeypatch, lacking
):
    project.run(FILE, "--benchmark-save=before")
    project.baseline.unlink()
    if "CUDA" in lacking:
        monkeypatch.setattr(plugin, "find_meter", lambda: None)
    failures = project.failures("tests/perf", "--benchmark-compare")
    assert [lacking in message for message in failures.values()] == [True] * 3
    project.result.stdout.fnmatch_lines(["test_sort (0001_before)*"])


@pytest.mark.parametrize("suite", ["", "import pytest\npytest.skip(allow_module_level=True)"])
def test_they_do_not_carry_a_run_that_has_lost_every_case(project, suite):
    project.run(FILE, "--benchmark-save=baseline")
    project.suite.write_text(suite)
    assert len(project.failures("tests/perf", "--benchmark-compare")) == 3


@pytest.mark.parametrize(
    "selection", ["-ksort", "--ignore=tests/perf/test_cases.py", "--ignore-glob=*_cases.py"]
)
def test_a_selection_may_leave_every_case_out(project, selection):
    project.run(FILE, "--benchmark-save=before")
    assert regressions(project, "tests/perf", selection, "--benchmark-compare") == []
    assert not project.meter.windows


def test_they_stay_out_of_a_baseline_and_a_history(project):
    project.run("tests/perf", "--renew-baseline", "--benchmark-json=tests/run.json")
    assert len(names(project.baseline)) == 3
    assert "test_sort" in names(project.root / "tests/run.json")
    (run,) = history.read_runs(project.root / "tests")
    assert len(run.cases) == 3


def test_a_test_that_asks_for_the_gate_only_as_it_runs_fails(project):
    project.suite.write_text("def test_late(request): request.getfixturevalue('gate')")
    assert "must take `gate` as an argument" in project.failures("tests/perf")["test_late"]
