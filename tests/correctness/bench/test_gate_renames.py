"""A kernel keeps its limit under a new name, and one that cannot be matched fails."""

import json
import random
from pathlib import Path

import pytest
from gate_harness import COMPARE, Project

from flce.bench.gate.changes import TIME_LIMIT, changes, unmatched_kernels
from flce.bench.gate.figures import Figures
from flce.bench.run_file import Entry

ROOT = Path(__file__).parents[3]
BASELINES = sorted(ROOT.glob(".benchmarks/*/*_baseline.json"))


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch).with_a_baseline()


def test_a_renamed_kernel_is_listed_and_keeps_its_limit(project):
    cost = project.meter.costs["marked"]
    cost.kernels = {"one": 1, "two": 1, "new": 1, "tiny": 0.03}
    assert project.failures(*COMPARE) == {}
    project.result.stdout.fnmatch_lines(["Kernels matched by their place:", "- `three is now new`"])
    cost.slow_down("new", 1.05)  # within the call's own limit
    verdict, moved = project.failures(*COMPARE)["test_marked"].splitlines()
    assert verdict.startswith("kernel new / the other kernels: ")
    assert moved.startswith("kernels that moved most: new 9.901 ms (33.0%) -> 10.4 ms (34.1%), ")


@pytest.mark.parametrize("factor", [0.99, 1.0])
@pytest.mark.parametrize(
    ("kernels", "sides"),
    [
        ({"one": 1, "both": 2, "tiny": 0.03}, "two (33.0%), three (33.0%), now both (66.0%)"),
        ({"one": 1, "two": 1, "three": 0.5, "rest": 0.5, "tiny": 0.03}, "none, now rest (16.5%)"),
        ({"new": 1, "one": 1, "two": 1, "tiny": 0.03}, "three (33.0%), now new (33.0%)"),
        ({"one": 1, "two": 2, "tiny": 0.03}, "three (33.0%), now none"),
    ],
    ids=["merged", "split", "renamed and moved", "under another's name"],
)
def test_unmatched_kernels_fail_even_in_a_quicker_call(project, kernels, sides, factor):
    cost = project.meter.costs["marked"]
    cost.kernels, cost.seconds = kernels, cost.seconds * factor
    verdict = project.verdicts(*COMPARE)["test_marked"]
    assert verdict.endswith(f"unmatched kernels, over 1.0% of the call: baseline {sides}")


def test_a_removed_kernel_passes(project):
    cost = project.meter.costs["marked"].slow_down("three", 0)
    del cost.kernels["three"]
    cost.launches -= 1
    assert project.failures(*COMPARE) == {}


def test_an_unmatched_kernel_passes_only_while_it_is_too_small_to_break_a_limit(project):
    cost = project.meter.costs["marked"]
    cost.kernels = {"fill": 0.03, "one": 1, "two": 1, "three": 1}
    assert project.failures(*COMPARE) == {}
    cost.slow_down("fill", 1.2)
    assert project.verdicts(*COMPARE)["test_marked"].startswith("unmatched kernels")


def test_a_kernel_that_drops_out_of_the_compile_time_is_no_gain(project):
    del project.meter.costs["marked"].compiles["two"]
    assert project.verdicts(*COMPARE) == {
        "test_marked": "launched past Triton's hooks, so without a compile time: two"
    }


@pytest.mark.parametrize("path", BASELINES, ids=lambda path: path.parent.name)
def test_no_renaming_of_real_kernels_changes_a_limit(path):
    generator = random.Random(0)
    for case in json.loads(path.read_text())["benchmarks"]:
        old = Figures.from_json(Entry(case["extra_info"]))
        seconds = {name: x * generator.uniform(0.9, 1.1) for name, x in old.kernel_seconds.items()}
        expected = changes(old, old._replace(kernel_seconds=seconds), TIME_LIMIT)
        for part in (0.2, 0.6, 1):
            renamed = {
                name + "_new" * (generator.random() < part): x for name, x in seconds.items()
            }
            new = old._replace(kernel_seconds=renamed)
            assert [x[2:] for x in changes(old, new, TIME_LIMIT)] == [x[2:] for x in expected]
            assert not unmatched_kernels(old, new, TIME_LIMIT)


@pytest.mark.parametrize("triton", ["stored", "new"])
def test_the_static_tier_fails_a_renamed_kernel_under_any_triton(monkeypatch, triton):
    monkeypatch.syspath_prepend(ROOT / "tests" / "perf")
    from static_gate.judge import judge

    used = {"spilled_bytes": 0, "shared_bytes": 0}
    stored = {"plan": {}, "launched": {"old": 1}, "triton": {"stored": {"old": used}}}
    figures = {"plan": {}, "launched": {"new": 1}, "kernels": {"new": used}}
    failures, _ = judge({"case": stored}, "case", figures, triton)
    assert failures[:2] == ["launches of new: stored 0, now 1", "launches of old: stored 1, now 0"]
