"""The gate says what regressed: a kernel, a count, the host's time or the compile time."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gate_harness import COMPARE, RENEW, Project

from flce.bench.errors import BenchError
from flce.bench.gate.kernel_profile import Event, profile_calls

ROOT = Path(__file__).parents[3]


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch).with_a_baseline()


def test_one_slower_kernel_fails_and_is_named_though_the_call_is_within_its_limit(project):
    project.meter.costs["marked"].slow_down("two", 1.05)
    failures = project.failures(*COMPARE, "--gate-summary=summary.md")
    verdict, moved = failures.pop("test_marked").splitlines()
    assert failures == {}
    assert verdict.startswith("kernel two / the other kernels: ")
    assert verdict.endswith("change +5.0%, limit 3%")
    assert moved.startswith("kernels that moved most: two 9.901 ms (33.0%) -> 10.4 ms (34.1%), ")
    assert f"`{verdict}`" in (project.root / "summary.md").read_text()


@pytest.mark.parametrize(("kernel", "factor"), [("two", 1.02), ("two", 0.8), ("tiny", 1.5)])
def test_jitter_and_gains_in_a_kernel_pass(project, kernel, factor):
    project.meter.costs["marked"].slow_down(kernel, factor)
    assert project.failures(*COMPARE) == {}


def test_a_small_kernel_fails_once_it_costs_the_call(project):
    project.meter.costs["marked"].slow_down("tiny", 2.5)
    assert project.verdicts(*COMPARE)["test_marked"].startswith("kernel tiny / ")


@pytest.mark.parametrize(
    ("figure", "value", "verdict"),
    [
        ("launches", 5, "launches: baseline 4, now 5"),
        ("syncs", 1, "host syncs: baseline 0, now 1"),
        ("host", 6e-4, "host time / calibration: baseline 3, now 6, change +100.0%, limit 75%"),
        ("compiles", {"one": 2.0, "two": 1.0, "more": 0.1}, "compilations: baseline 2, now 3"),
        (
            "compiles",
            {"one": 2.0, "two": 4.0},
            "cold compile time / calibration: baseline 6, now 12, change +100.0%, limit 50%",
        ),
    ],
)
def test_each_figure_fails_under_its_own_name(project, figure, value, verdict):
    setattr(project.meter.costs["small"], figure, value)
    assert project.verdicts(*COMPARE) == {"test_loss[small]": verdict}
    project.result.stdout.fnmatch_lines(["| `test_cases: loss?small?` * FAILED |"])


def test_a_sync_is_placed(project):
    project.meter.costs["small"].syncs = 1
    assert project.failures(*COMPARE)["test_loss[small]"].endswith("the host waits at loss.py:7")


def test_the_host_time_of_a_case_that_always_syncs_is_the_gpus_and_not_gated(project):
    project.meter.costs["small"].syncs = 1
    project.run(*RENEW)
    project.meter.costs["small"].host *= 2
    assert project.failures(*COMPARE) == {}


def test_a_slow_compile_names_its_kernel_and_only_its_case_is_compiled_again(project):
    project.meter.costs["large"].compiles["three"] = 9.0
    assert "moved most: three 4 s (66.7%) -> 9 s" in project.failures(*COMPARE)["test_loss[large]"]
    assert [project.meter.compiled.count(x) for x in ("two 1.0", "three 9.0")] == [1, 3]


def test_a_hiccup_in_a_compile_passes(project):
    project.meter.compile_hiccups = [3]
    assert project.failures(*COMPARE) == {}


def test_a_shared_kernel_is_compiled_once_and_counts_in_any_selection(project):
    def compile_seconds(*selection):
        project.run("tests/perf", *selection, "--benchmark-json=run.json")
        cases = json.loads((project.root / "run.json").read_text())["benchmarks"]
        return {case["name"]: case["extra_info"]["compile_seconds"] for case in cases}

    assert compile_seconds()["test_loss[large]"] == 6
    assert project.meter.compiled == ["one 2.0", "three 4.0", "two 1.0"]
    assert compile_seconds("-k", "large") == {"test_loss[large]": 6}


def test_a_failed_cold_compile_fails_the_run_and_renews_nothing(project):
    def fail(kernels):
        raise BenchError("no ptxas")

    before, project.meter.compile_seconds = project.baseline.read_bytes(), fail
    result = project.run(*RENEW)
    assert (result.ret, project.baseline.read_bytes()) == (1, before)
    result.stdout.fnmatch_lines(["No cold compile times: no ptxas"])


CALL = [
    Event("cuLaunchKernelEx", False, 1e-6),
    Event("product", True, 1.0),
    Event("product", True, 3.0),
    Event("rows", True, 0.5),
]
ENDING = [Event("cudaDeviceSynchronize", False, 1.0)] * 2


@pytest.mark.parametrize("sync", ["cudaStreamSynchronize", "cudaDeviceSynchronize", "cudaMemcpy"])
def test_a_profile_counts_the_steps_syncs_and_not_its_own(sync):
    copy = Event("cudaMemcpyAsync", False, 0)
    assert profile_calls(lambda: [*CALL, copy] * 4 + ENDING, 4) == (
        {"product": 4, "rows": 0.5},
        3,
        0,
    )
    assert profile_calls(lambda: [*CALL, Event(sync, False, 0)] * 4 + ENDING, 4).syncs == 1


def test_a_profile_that_drops_events_is_taken_again_or_mended():
    recordings = [[], (CALL * 4)[:-3], CALL * 4]
    assert profile_calls(lambda: recordings.pop(0), 4).kernel_seconds == {"product": 4, "rows": 0.5}
    assert profile_calls(lambda: (CALL * 4)[:-1], 4) == ({"product": 4, "rows": 0.5}, 3, 0)
    with pytest.raises(BenchError, match="saw the step run nothing"):
        profile_calls(lambda: ENDING, 4)


COLD_COMPILE = """
import json
from unittest import mock
import triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from flce.bench.gate import cold_compile

driver = mock.Mock()
driver.get_current_device.return_value = 0
driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
driver.utils.get_device_properties.return_value = {"max_shared_mem": 2**20}
driver.utils.load_binary.side_effect = [(1, handle, 0, 0, 1024) for handle in range(10, 20)]
driver.launcher_cls.return_value = lambda *arguments: arguments[7](arguments[6])  # the hook
triton.runtime.driver.set_active(driver)

@triton.jit
def powers(out, STEPS: tl.constexpr):
    value = tl.load(out + tl.arange(0, 1024))
    for step in tl.static_range(STEPS):
        value = tl.sin(value) + step
    tl.store(out + tl.arange(0, 1024), value)

def seconds(steps):
    with cold_compile.finding_kernels() as kernels:
        powers[(1,)](triton.MockTensor(tl.float32), steps)
    assert list(kernels.values()) == ["powers"], kernels
    return cold_compile.compile_seconds(list(kernels)).popitem()[1]

cold_compile.listen()
print(json.dumps([seconds(1), seconds(16)]))
"""


@pytest.mark.slow
def test_a_launched_kernel_is_compiled_from_nothing_whatever_the_cache_holds(tmp_path):
    pytest.importorskip("triton")
    (script := tmp_path / "script.py").write_text(COLD_COMPILE)
    cache = tmp_path / "cache"
    environment = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache), "PYTHONPATH": str(ROOT)}
    for _ in ("an empty cache", "a full one"):
        done = subprocess.run(
            [sys.executable, script], env=os.environ | environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        (short, calibration), (long, _) = json.loads(done.stdout)
        assert long > 2 * short > calibration / 10
        for path in cache.rglob("powers.json"):  # as if an environment that is gone had filled it
            path.write_text(path.read_text().replace("/triton/backends/", "/gone/"))
    assert [path.name for path in cache.rglob("*.cubin")] == ["powers.cubin"] * 2


REAL_CASE = """
import torch, flce
from flce.bench.accuracy import loss_case
from flce.bench.operations.cross_entropy import floor, make_inputs
from flce.bench.workloads import Workload

def test_real(gate):
    inputs = make_inputs(Workload(1024, 0, 32768), torch.device("cuda"))

    def loss(*inputs):
        value = flce.cross_entropy(*inputs)
        {extra}
        return value

    case = loss_case(loss, torch.nn.functional.cross_entropy, inputs, floor(inputs, "full"))
    gate(**case, time_limit=1000)  # other tests may share the GPU
"""


@pytest.mark.gpu
def test_a_real_gpu_gives_every_figure_and_shows_a_sync(pytester, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    pytester.makeconftest('pytest_plugins = ["flce.bench.gate.plugin"]')
    pytester.makepyfile(test_real=REAL_CASE.format(extra=""))
    pytester.runpytest_subprocess("--renew-baseline").assert_outcomes(passed=1)
    (baseline,) = pytester.path.glob(".benchmarks/*/0001_baseline.json")
    run = json.loads(baseline.read_text())
    figures = run["benchmarks"][0]["extra_info"]
    assert run["machine_info"]["gpu"] == torch.cuda.get_device_name()
    assert figures["syncs"] == 0 < figures["compilations"] <= figures["launches"]
    assert figures["errors"]["loss"] < 1e-5 < figures["errors"]["gradient 1"] < 5e-3
    assert figures["kernel_compile_seconds"].keys() <= figures["kernel_seconds"].keys()
    pytester.makepyfile(test_real=REAL_CASE.format(extra="value.item()"))
    result = pytester.runpytest_subprocess("--benchmark-compare")
    result.stdout.fnmatch_lines(["*host syncs: baseline 0, now 1*", "*waits at test_real.py:*"])
