"""The third verdict: on a disturbed card, the gate says that it could not tell."""

import json
import random
import subprocess
from pathlib import Path

import pytest
from gate_harness import COMPARE, RENEW, Project

from flce.bench.gate.judge import SPREAD_MARGIN
from flce.bench.gate.meter import _spread
from flce.bench.gate.run import COULD_NOT_TELL

ROOT = Path(__file__).parents[3]
QUIET_PROBES = [2e-4] * 10


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch).with_a_baseline()


def test_a_loaded_card_is_neither_a_pass_nor_a_failure(project):
    project.meter.loads, project.meter.hiccups = [0.5] * 3, [1.5] * 3
    result = project.run(*COMPARE, "--gate-summary=summary.md", "--benchmark-json=run.json")
    assert result.ret == COULD_NOT_TELL
    result.assert_outcomes(passed=2, failed=1)
    assert json.loads((project.root / "run.json").read_text())["flce_result"] == "undecided"
    summary = pytest.LineMatcher((project.root / "summary.md").read_text().splitlines())
    doubt = "*could not tell: its times spread by 100%, 100%, 100% in 3 attempts, limit 24%*"
    summary.fnmatch_lines(["*loss?small?* 100% *| COULD NOT TELL |", "Times not judged:", doubt])
    summary.no_fnmatch_line("Regressions*")


@pytest.mark.parametrize(("jitter", "status"), [(0.2, 0), (0.3, COULD_NOT_TELL)])
def test_calls_that_spread_widely_never_pass(project, jitter, status):
    project.meter.jitter = jitter
    assert project.run(*COMPARE).ret == status


@pytest.mark.parametrize(
    ("loads", "hiccups", "status"),
    [
        ([0.5, 0.5, 0], [2, 2, 1], 0),
        ([0.5, 0, 0], [0.5, 1.1, 1.1], 1),
        ([0, 0.5, 0.5], [1.1, 1, 1], COULD_NOT_TELL),
    ],
    ids=["one quiet pass", "two quiet failures", "one quiet failure"],
)
def test_only_quiet_attempts_are_judged(project, loads, hiccups, status):
    project.meter.loads, project.meter.hiccups = list(loads), list(hiccups)
    assert project.run(*COMPARE).ret == status


@pytest.mark.parametrize(
    ("case", "figure", "value"),
    [("small", "mib", 200), ("large", "seconds", 1), ("small", "compiles", {"one": 9, "two": 1})],
)
def test_a_real_failure_comes_first(project, case, figure, value):
    project.meter.loads = [0.5] * 3
    setattr(project.meter.costs[case], figure, value)
    assert project.run(*COMPARE).ret == 1


def test_a_baseline_records_the_widest_of_the_quiet_samples(project):
    project.meter.loads = [0.1, 0.5, 0.02]
    assert project.run(*RENEW).ret == 0
    cases = json.loads(project.baseline.read_text())["benchmarks"]
    assert [case["extra_info"]["spread"] for case in cases] == pytest.approx([1 / 9, 0, 0])


def test_a_disturbed_run_renews_nothing(project):
    before, project.meter.loads = project.baseline.read_bytes(), [0, 0.5, 0.5]
    assert (project.run(*RENEW).ret, project.baseline.read_bytes()) == (COULD_NOT_TELL, before)


def test_the_calls_of_the_committed_baselines_are_far_from_disturbed():
    for path in ROOT.glob(".benchmarks/*/*_baseline.json"):
        for case in json.loads(path.read_text())["benchmarks"]:
            stats = case["stats"]
            spread = case["extra_info"].get("spread", stats["iqr"] / stats["median"])
            time_limit = 0.3 if "small" in case["name"] or "launch_bound" in case["name"] else 0.04
            assert spread < 0.75 * (SPREAD_MARGIN + time_limit)


def test_the_calls_that_the_host_limits_are_far_from_disturbed():
    """The file has a sample of `test_launch_bound` on a quiet H100, in microseconds."""
    calls = list(map(float, Path(__file__).with_name("host_bound_calls.txt").read_text().split()))
    assert _spread(calls, QUIET_PROBES) < 0.75 * SPREAD_MARGIN
    assert _spread(sorted(calls), QUIET_PROBES) > 2 * SPREAD_MARGIN


@pytest.mark.parametrize("seed", range(10))
def test_a_load_during_part_of_the_calls_shows_at_any_number_of_calls(seed):
    generator = random.Random(seed)
    count = generator.randrange(10, 1000)
    loaded = round(count * generator.uniform(0.35, 0.65))
    first = generator.randrange(count - loaded)
    calls = [1.0] * first + [3.0] * loaded + [1.0] * (count - loaded - first)
    assert _spread(calls, QUIET_PROBES) > SPREAD_MARGIN + 0.3


@pytest.mark.parametrize("status", [0, 1, COULD_NOT_TELL])
def test_make_names_the_third_verdict(tmp_path, status):
    (fake := tmp_path / "pytest").write_text(f"#!/bin/sh\nexit {status}\n")
    fake.chmod(0o755)
    command = ["make", "--old-file=.venv/.dev", f"BIN={tmp_path}", "gate"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert bool(done.returncode) == bool(status)
    assert ("could not tell" in done.stderr) == (status == COULD_NOT_TELL)
