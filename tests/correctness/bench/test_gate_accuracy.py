"""The gate fails a case whose error grows."""

import json
import math

import pytest
from gate_harness import COMPARE, RENEW, Project

SUITE = """
import json, torch

def test_loss(gate):
    def errors():
        return json.load(open("errors.json"))

    gate(lambda: "small", lambda: "calibration", errors=errors)

def test_random(gate):
    drawn = float(torch.rand(()))

    def step():
        torch.rand(json.load(open("draws.json")))
        return "large"

    errors = lambda: {"input": drawn / 2, "draw": torch.rand(()) / 2}
    gate(step, lambda: "calibration", errors=errors)
"""
ERRORS = {"loss": 0.0, "gradient 1": 2e-3}


@pytest.fixture
def project(pytester, monkeypatch):
    project = Project(pytester, monkeypatch)
    project.write("tests/perf/test_cases.py", SUITE)
    project.write("draws.json", "1")
    with_errors(project, ERRORS).run(*RENEW).assert_outcomes(passed=2)
    return project


def with_errors(project, errors):
    project.write("errors.json", json.dumps(errors))
    return project


def stored_errors(path):
    return [case["extra_info"].get("errors") for case in json.loads(path.read_text())["benchmarks"]]


def test_a_quicker_but_less_accurate_case_fails(project):
    project.meter.costs["small"].seconds *= 0.8
    assert with_errors(project, {"loss": 3e-5, "gradient 1": 2.5e-3}).verdicts(*COMPARE) == {
        "test_loss": "error of loss: baseline 0, now 3e-05, limit 1e-05; "
        "error of gradient 1: baseline 0.002, now 0.0025, limit 0.00241"
    }


def test_rounding_noise_passes_and_a_gain_is_listed(project):
    assert with_errors(project, {"loss": 8e-6, "gradient 1": 2.3e-3}).failures(*COMPARE) == {}
    assert with_errors(project, {"loss": 0, "gradient 1": 1e-3}).failures(*COMPARE) == {}
    project.result.stdout.fnmatch_lines(["Large gains*", "*error of gradient 1: *now 0.001,*"])


def test_inputs_and_draws_depend_neither_on_the_selection_nor_on_the_timed_calls(project):
    project.write("draws.json", "7")
    project.run("tests/perf", "-k", "random", "--benchmark-json=run.json")
    assert stored_errors(project.baseline) == [ERRORS, *stored_errors(project.root / "run.json")]


def test_an_error_cannot_drop_out(project):
    verdicts = with_errors(project, {"loss": 0}).verdicts(*COMPARE)
    assert verdicts == {"test_loss": "no longer measures the error of gradient 1"}


@pytest.mark.parametrize("error", [math.nan, 1.0])
def test_a_wrong_result_never_becomes_a_baseline(project, error):
    assert with_errors(project, {"loss": error}).verdicts(*RENEW) == {
        "test_loss": f"disagrees with its reference: the error of loss is {error:g}"
    }
    assert stored_errors(project.baseline)[0] == ERRORS


def test_a_baseline_without_errors_says_so_and_can_be_extended(project):
    run = json.loads(project.baseline.read_text())
    del run["benchmarks"][1], run["benchmarks"][0]["extra_info"]["errors"]
    project.baseline.write_text(json.dumps(run))
    project.run("tests/perf", "--extend-baseline").assert_outcomes(passed=1, deselected=1)
    assert with_errors(project, {"loss": 0.1}).failures(*COMPARE) == {}
    lacking = "Not gated, since the reference lacks them: accuracy (1 of 2 cases)."
    project.result.stdout.fnmatch_lines([lacking])
