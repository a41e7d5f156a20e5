"""gate.yml's conditions and scripts, played by GitHub's rules with a `gh` that only pretends."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

FOLDER = Path(__file__).parents[3] / ".github" / "workflows"
WORKFLOWS = {path.name: yaml.safe_load(path.read_text()) for path in FOLDER.iterdir()}
REQUIRED = "gpu"


def evaluate(expression, context):
    python = re.sub(r"!(?!=)", " not ", expression).replace("&&", "and").replace("||", "or")
    python = re.sub(r"\w+(\.\w+)+", lambda name: repr(context[name[0]]), python)
    return eval(python.strip(), {"always": lambda: True, "cancelled": lambda: context["cancelled"]})


def play(folder, fork=False, gh="echo 1", cancelled=False, **endings):
    """Return each job's result. One that starts ends as `endings` says, or else as its scripts."""
    (folder / "gh").write_text(f"#!/bin/sh\n{gh}\n")
    (folder / "gh").chmod(0o755)
    results = {}
    context = {
        "cancelled": cancelled,
        "github.token": "",
        "github.repository": "owner/flce",
        "github.event.pull_request.head.repo.full_name": "other/flce" if fork else "owner/flce",
    }

    def succeeds(step, context):
        environment = {"PATH": f"{folder}{os.pathsep}{os.defpath}"}
        environment |= {name: evaluate(x.strip("${}"), context) for name, x in step["env"].items()}
        return not subprocess.run(["bash", "-ec", step["run"]], env=environment).returncode

    for name, job in WORKFLOWS["gate.yml"]["jobs"].items():
        needs, condition = job.get("needs", []), job.get("if", "True")
        needs = [needs] if isinstance(needs, str) else needs
        seen = context | {f"needs.{each}.result": results[each] for each in needs}
        # Without a status function, a job starts only if all that it needs has succeeded.
        ready = "()" in condition or all(results[each] == "success" for each in needs)
        if not (ready and evaluate(condition, seen)):
            results[name] = "skipped"
        elif name in endings:
            results[name] = endings[name]
        else:
            passed = all(succeeds(step, seen) for step in job["steps"])
            results[name] = "success" if passed else "failure"
    return results


@pytest.mark.parametrize("fork", [False, True])
@pytest.mark.parametrize("measure", ["success", "failure", "cancelled"])
def test_the_required_check_passes_only_after_a_measurement_that_passed(tmp_path, fork, measure):
    results = play(tmp_path, fork, measure=measure)
    assert results["measure"] == measure
    assert results[REQUIRED] == ("success" if measure == "success" else "failure")


@pytest.mark.parametrize(
    "event",
    [
        {"gh": "echo 0"},
        {"gh": "echo"},
        {"gh": "exit 1"},
        {"approval": "failure"},
        {"approval": "cancelled", "cancelled": True},
        {"cancelled": True},
    ],
    ids=["no reviewers", "no answer", "an error", "rejected", "cancelled early", "cancelled late"],
)
def test_a_measurement_that_never_starts_fails_the_required_check(tmp_path, event):
    results = play(tmp_path, fork=True, measure="success", **event)
    assert (results["measure"], results[REQUIRED]) == ("skipped", "failure")


@pytest.mark.parametrize("status", [0, 1, 125])
def test_a_gate_that_could_not_tell_fails_the_job_and_says_so(tmp_path, status):
    (tools := tmp_path / ".venv/bin").mkdir(parents=True)
    for name, ending in {"make": 0, "git": 0, "pytest": status}.items():
        (tools / name).write_text(f"#!/bin/sh\nexit {ending}\n")
        (tools / name).chmod(0o755)
    command = ["bash", "-ec", WORKFLOWS["gate.yml"]["jobs"]["measure"]["steps"][1]["run"]]
    environment = {"PATH": f"{tools}{os.pathsep}{os.defpath}"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, "could not tell" in done.stdout) == (status, status == 125)


def test_no_other_job_reports_under_the_required_name():
    jobs = [(file, *job) for file, each in WORKFLOWS.items() for job in each["jobs"].items()]
    assert [file for file, name, job in jobs if job.get("name", name) == REQUIRED] == ["gate.yml"]


def test_a_pull_request_is_measured_without_the_default_branchs_trust():
    workflow = WORKFLOWS["gate.yml"]
    assert workflow[True] == {"pull_request": None}  # YAML reads the key `on` as a boolean
    assert workflow["permissions"] == {"contents": "read"}
