"""The reference of a bare compare cannot drift, and a run says what it measured."""

import json
import shutil

import pytest
from gate_harness import COMPARE, RENEW, SUITE, Project


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch).with_a_baseline()


def as_the_last_release_wrote_it(path):
    run = json.loads(path.read_text())
    del run["flce_result"], run["flce_compared_with"]
    for case in run["benchmarks"]:
        case["extra_info"] = {x: case["extra_info"][x] for x in ("time_ratio", "peak_bytes")}
    path.write_text(json.dumps(run))


def recorded_commit(project):
    assert project.run(*RENEW).ret == 0
    return json.loads(project.baseline.read_text())["commit_info"]


@pytest.mark.parametrize("name", ["trial", "baseline"])
def test_a_saved_run_is_never_the_reference(project, name):
    project.meter.costs["large"].seconds *= 2
    assert list(project.failures(*COMPARE, f"--benchmark-save={name}")) == ["test_loss[large]"]
    assert list(project.failures(*COMPARE)) == ["test_loss[large]"]
    project.result.stdout.fnmatch_lines(["*is no baseline; --benchmark-compare=0002 compares*"])
    assert project.failures("tests/perf", "--benchmark-compare=0002") == {}
    project.result.stdout.fnmatch_lines(["The reference's own run is marked `failed`."])


def test_small_saved_steps_add_up(project):
    project.meter.costs["large"].seconds *= 1.03
    assert project.failures(*COMPARE, "--benchmark-autosave") == {}
    project.meter.costs["large"].seconds *= 1.03
    assert "change +6.1%" in project.failures(*COMPARE)["test_loss[large]"]


def test_a_run_saved_by_the_last_release_is_never_the_reference(project):
    project.meter.costs["large"].seconds *= 2
    project.run("tests/perf", "--benchmark-save=old")
    as_the_last_release_wrote_it(project.folder / "0002_old.json")
    assert list(project.failures(*COMPARE)) == ["test_loss[large]"]
    (project.folder / "0002_old.json").rename(project.folder / "0002_baseline.json")
    project.refuses("more than one baseline, 0001_baseline.json and 0002_baseline.json", *COMPARE)


def test_without_a_baseline_the_error_says_how_to_use_a_saved_run(project):
    project.run("tests/perf", "--benchmark-save=before")
    project.baseline.unlink()
    project.refuses("name a saved run as in --benchmark-compare=0002", *COMPARE)


def test_an_older_baseline_compares_and_says_what_it_cannot_gate(project):
    as_the_last_release_wrote_it(project.baseline)
    project.meter.costs["small"].launches += 1
    project.meter.costs["large"].seconds *= 2
    failures = project.failures(*COMPARE)
    assert list(failures) == ["test_loss[large]"]
    assert "largest kernels (the reference has no kernel times): " in failures["test_loss[large]"]
    project.result.stdout.fnmatch_lines(["Not gated*: launches, host syncs, host time*kernel's*"])


@pytest.mark.parametrize(("selection", "result"), [("", "passed"), ("small", "partial")])
def test_the_run_and_its_summary_name_the_reference(project, selection, result):
    outputs = ("--gate-summary=summary.md", "--benchmark-json=run.json")
    printed = project.run(*COMPARE, "-q", "-k", selection, *outputs).stdout.str()
    name = ".benchmarks/Test-GPU/0001_baseline.json"
    assert f"against `{name}`" in printed
    assert f"against `{name}`" in (project.root / "summary.md").read_text()
    run = json.loads((project.root / "run.json").read_text())
    assert (run["flce_compared_with"], run["flce_result"]) == (name, result)


def test_a_baseline_records_its_commit_and_whether_the_code_had_changed(project):
    head = project.commit()
    project.write("notes.md", "no code")
    assert recorded_commit(project) == {"id": head, "dirty": False}
    assert recorded_commit(project) == {"id": head, "dirty": False}  # only the baseline changed
    project.write("helper.py", "")
    assert recorded_commit(project) == {"id": head, "dirty": True}
    head = project.commit()
    project.suite.write_text(f"{SUITE}\n")
    assert recorded_commit(project) == {"id": head, "dirty": True}


def test_an_unknown_commit_is_recorded_as_unknown(project):
    unknown = {"id": "unknown", "dirty": None}
    assert recorded_commit(project) == unknown
    project.commit()
    for folder in (project.root / ".git" / "objects").glob("??"):
        shutil.rmtree(folder)
    assert recorded_commit(project) == unknown


def test_a_copy_does_not_take_the_commit_of_a_repository_around_it(project):
    project.commit()
    for name in ("conftest.py", "tox.ini", "tests/perf/test_cases.py"):
        project.write(f"copy/{name}", (project.root / name).read_text())
    project.run("copy/tests/perf", "--benchmark-json=run.json").assert_outcomes(passed=3)
    assert json.loads((project.root / "run.json").read_text())["commit_info"]["id"] == "unknown"


def test_a_commit_made_during_the_run_is_not_recorded(project):
    commit = "git -c user.name=test -c user.email=test@example.invalid commit --allow-empty -mx"
    project.suite.write_text(f"{SUITE}\ndef test_commit():\n    import os; os.system({commit!r})")
    project.commit()
    assert recorded_commit(project)["id"] == "unknown"
