"""The perf gate, driven through pytester on a made-up GPU with a supplied clock."""

import json
import platform
from pathlib import Path

import pytest
from gate_harness import COMPARE, RENEW, SUITE, Project

from flce.bench.gate import baselines, plugin
from flce.bench.measure import MIB

ROOT = Path(__file__).parents[3]


@pytest.fixture
def project(pytester, monkeypatch):
    return Project(pytester, monkeypatch).with_a_baseline()


def test_the_baseline_is_pytest_benchmarks_format_with_versions_and_no_host(project):
    text = project.baseline.read_text()
    run = json.loads(text)
    assert run["flce_format"] == 1
    assert run["machine_info"] == {"gpu": "Test GPU", **project.meter.versions()}
    medians = {case["name"]: case["stats"]["median"] for case in run["benchmarks"]}
    assert medians == {"test_loss[small]": 0.011, "test_loss[large]": 0.020, "test_marked": 0.030}
    assert run["benchmarks"][1]["extra_info"] == {
        "time_ratio": 2.0,
        "peak_bytes": 1000 * MIB,
        "launches": 4,
        "syncs": 0,
        "host_seconds": 3e-4,
        "host_ratio": pytest.approx(3),
        "kernel_seconds": pytest.approx(
            {"one": 0.0066, "two": 0.0066, "three": 0.0066, "tiny": 0.000198}, rel=1e-3
        ),
        "compilations": 2,
        "compile_seconds": 6.0,
        "compile_ratio": 12.0,
        "kernel_compile_seconds": {"one": 2.0, "three": 4.0},
        "spread": pytest.approx(0),
    }
    assert project.root.name not in text
    assert f'"{platform.node()}"' not in text


def test_an_unchanged_run_passes_even_on_a_slower_card_and_host(project):
    project.meter.slowness, project.meter.host_slowness = 1.1, 2
    assert project.failures(*COMPARE) == {}
    assert project.meter.windows == ["small", "large", "marked"]
    project.run(*COMPARE).assert_outcomes(passed=3, warnings=0)


def test_a_slowdown_fails_its_own_test(project):
    project.meter.costs["large"].seconds *= 1.07
    assert project.verdicts(*COMPARE) == {
        "test_loss[large]": "time / calibration: baseline 2, now 2.14, change +7.0%, limit 4%"
    }
    assert project.meter.windows.count("large") == 3


def test_memory_growth_fails_its_own_test(project):
    project.meter.costs["small"].mib = 103
    assert project.verdicts(*COMPARE) == {
        "test_loss[small]": "peak memory: baseline 100 MiB, now 103 MiB, change +3.0%, limit 1%"
    }


def test_a_hiccup_is_measured_again_and_passes(project):
    project.meter.hiccups = [1.5]
    assert project.failures(*COMPARE) == {}
    assert project.meter.windows.count("small") == 3


def test_a_large_gain_passes_and_is_reported(project):
    project.meter.costs["large"].seconds *= 0.8
    result = project.run(*COMPARE, "--gate-summary", "summary.md")
    assert result.ret == 0
    gain = ["Large gains*--renew-baseline*", "*loss[[]large[]]*change -20.0%*"]
    result.stdout.fnmatch_lines(gain)
    summary = pytest.LineMatcher((project.root / "summary.md").read_text().splitlines())
    summary.fnmatch_lines(
        ["| `test_cases: loss[[]large[]]` | 16 *| 1.600 * | -20.0% | 1000.0 *| passed |", *gain]
    )


def test_no_baseline_for_this_gpu(project):
    project.meter.name = "Other GPU"
    project.refuses("no baseline for Other GPU", *COMPARE)


def test_a_baseline_of_another_gpu(project):
    project.meter.name = "Other GPU"
    project.refuses(
        "is for Test GPU, not for Other GPU",
        "tests/perf",
        f"--benchmark-compare={project.baseline}",
    )


DAMAGED = "is damaged (tests/perf/test_cases.py::test_loss[small]"


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "is damaged"),
        (lambda text: "", "is damaged"),
        (lambda text: "[]", "is damaged"),
        (lambda text: text.replace('"time_ratio": 2.0', '"time_ratio": NaN'), "is damaged"),
        (lambda text: text.replace('"launches": 4', '"launches": "4"'), "is damaged"),
        (lambda text: text.replace('"launches": 4', '"launches": true'), "is damaged"),
        (lambda text: text.replace('"one": 2.0', '"one": NaN'), "is damaged"),
        (lambda text: text.replace('"median": 0.02,', '"median": NaN,'), "is damaged"),
        (lambda text: json.dumps({**json.loads(text), "benchmarks": {"a": 1}}), "is damaged"),
        (lambda text: json.dumps({**json.loads(text), "benchmarks": [7]}), "is damaged"),
        (lambda text: json.dumps({**json.loads(text), "machine_info": "GPU"}), "is damaged"),
        (
            lambda text: text.replace("loss[small]", "loss[large]"),
            "is damaged (tests/perf/test_cases.py::test_loss[large] is there twice)",
        ),
        (lambda text: text.replace("peak_bytes", "peak"), f"{DAMAGED}.extra_info.peak_bytes is"),
        (lambda text: text.replace('"stats"', '"lost"'), f"{DAMAGED}.stats is missing"),
        (
            lambda text: text.replace('"time_ratio": 2.0', '"time_ratio": 0'),
            "is damaged (tests/perf/test_cases.py::test_loss[large].extra_info.time_ratio must be",
        ),
        (lambda text: "\ufeff" + text, "is damaged (not JSON"),
        (lambda text: json.dumps({**json.loads(text), "benchmarks": []}), "holds no cases"),
        (lambda text: json.dumps({**json.loads(text), "flce_format": 2}), "has format 2"),
    ],
)
def test_a_broken_baseline_never_falls_back_to_an_older_one(project, damage, message):
    (project.folder / "0002_baseline.json").write_text(damage(project.baseline.read_text()))
    project.refuses(f"0002_baseline.json {message}", *COMPARE)


def test_a_renamed_test_fails_under_both_names(project):
    project.suite.write_text(SUITE.replace("test_marked", "test_renamed"))
    failures = project.failures(*COMPARE)
    assert failures.keys() == {"test_renamed", "test_marked"}
    assert "new or renamed: not in 0001_baseline.json" in failures["test_renamed"]
    assert "removed or renamed" in failures["test_marked"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('benchmark(group="marked")', "skip", "skipped or expected to fail"),
        ('benchmark(group="marked")', "xfail(run=False)", "skipped or expected to fail"),
        ('gate(lambda: "marked", lambda: "calibration")', "pytest.skip()", "skipped or expected"),
        ('gate(lambda: "marked", lambda: "calibration")', "pass", "never called gate()"),
    ],
)
def test_a_test_that_measures_nothing_fails(project, old, new, message):
    project.suite.write_text(SUITE.replace(old, new))
    failures = project.failures(*COMPARE)
    assert list(failures) == ["test_marked"]
    assert message in failures["test_marked"]


def test_a_skipped_module_fails_each_of_its_cases(project):
    (project.suite.parent / "test_more.py").write_text(SUITE)
    project.run("tests/perf", "--renew-baseline")
    project.suite.write_text("import pytest\npytest.skip(allow_module_level=True)")
    assert len(project.failures(*COMPARE)) == 3


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*COMPARE, "-n", "2"], "cannot be combined with xdist"),
        ([*COMPARE, "--benchmark-disable"], "cannot be combined with --benchmark-disable"),
        ([*COMPARE, "--benchmark-skip"], "cannot be combined with --benchmark-skip"),
        (["--benchmark-compare", "tests/perf"], "put the path first: pytest tests/perf --bench"),
        (["--benchmark-compare"], "found no test that uses `gate`"),
        ([*COMPARE, "-k", "nothing"], "found no test that uses `gate`"),
        (["tests/perf", "--benchmark-compare=0009"], "must match one run, got 0"),
        (["tests/perf", "--benchmark-compare="], "names no saved run"),
        ([*COMPARE, "--renew-baseline"], "cannot be combined with --benchmark-compare"),
        ([*COMPARE, "--gate-against", "main"], "cannot be combined with --benchmark-compare"),
        ([*RENEW, "--gate-against", "main"], "cannot be combined with --gate-against"),
        ([*COMPARE, "--gate-summary=no/summary.md"], "--gate-summary: there is no folder no"),
        ([*COMPARE, "--gate-summary=tests"], "--gate-summary: tests is a folder"),
        ([*COMPARE, "--benchmark-json=no/run.json"], "--benchmark-json: there is no folder no"),
        (["tests/perf", "--renew-baseline", "-k", "small"], "needs all the cases"),
        (["tests/perf/test_cases.py", "--renew-baseline"], "needs all the cases"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_commands_that_would_not_measure_are_refused(project, arguments, message):
    project.refuses(message, *arguments)


@pytest.mark.parametrize(
    "selection", [["tests/perf", "-k", "marked"], ["tests/perf/test_cases.py::test_marked"]]
)
def test_a_selection_is_checked_and_says_what_it_left_out(project, selection):
    result = project.run(*selection, "--benchmark-compare")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["Not selected, so not checked: 2 baseline cases."])


def test_without_a_gpu_plain_runs_skip_and_comparisons_fail(project, monkeypatch):
    monkeypatch.setattr(plugin, "find_meter", lambda: None)
    result = project.run("tests/perf", "-rs")
    result.assert_outcomes(skipped=3)
    result.stdout.fnmatch_lines(["*need a CUDA GPU*"])
    project.refuses("need a CUDA GPU", *COMPARE)
    project.refuses("need a CUDA GPU", "tests/perf", "--gate-against", "main")
    project.run("tests/perf", "--gate-summary=summary.md")
    assert "Nothing was measured" in (project.root / "summary.md").read_text()


def test_save_json_and_compare_by_id_keep_their_meaning(project):
    project.meter.costs["large"].seconds *= 2
    assert (
        project.failures("tests/perf", "--benchmark-save=slow", "--benchmark-json=run.json") == {}
    )
    saved = json.loads((project.root / "run.json").read_text())
    assert saved["benchmarks"][1]["stats"]["data"] == [0.04] * 5
    assert (project.folder / "0002_slow.json").exists()
    assert project.failures("tests/perf", "--benchmark-compare=0002") == {}
    assert list(project.failures("tests/perf", "--benchmark-compare=0001")) == ["test_loss[large]"]


def test_compare_fail_keeps_its_meaning(project):
    project.meter.slowness = 1.1  # which the gate's own ratio does not see
    assert project.run(*COMPARE, "--benchmark-compare-fail=median:20%").ret == 0
    result = project.run(*COMPARE, "--benchmark-compare-fail=median:5%")
    assert result.ret != 0
    assert "Performance has regressed" in result.stderr.str()


NEW_CASE = "def test_new(gate): gate(lambda: 'marked', lambda: 'calibration')"
EXTEND = ("tests/perf", "--extend-baseline")


def test_extending_adds_the_new_cases_and_moves_no_other(project):
    before = json.loads(project.baseline.read_text())
    project.refuses("already has all the selected cases", *EXTEND)
    project.write("tests/perf/test_new.py", NEW_CASE)
    assert "--extend-baseline" in project.verdicts(*COMPARE)["test_new"]
    project.run(*EXTEND).assert_outcomes(passed=1, deselected=3)
    after = json.loads(project.baseline.read_text())
    assert after["benchmarks"].pop()["name"] == "test_new"
    assert after == before
    project.run(*COMPARE).assert_outcomes(passed=4)


def test_a_failed_run_or_another_pytorch_extends_nothing(project, monkeypatch):
    before = project.baseline.read_bytes()
    project.write("tests/perf/test_new.py", f"{NEW_CASE}\ndef test_broken(gate): assert False")
    assert project.run(*EXTEND).ret != 0
    versions = project.meter.versions()
    monkeypatch.setattr(project.meter, "versions", lambda: {**versions, "torch": "99"})
    project.refuses(f"was measured with torch {versions['torch']}", *EXTEND)
    assert project.baseline.read_bytes() == before


def test_renewing_leaves_one_baseline_and_it_is_the_latest(project):
    project.meter.costs["large"].seconds *= 2
    project.run("tests/perf", "--renew-baseline")
    assert list(project.folder.iterdir()) == [project.baseline]
    assert project.failures(*COMPARE) == {}
    project.run("tests/perf", "--benchmark-save=trial")
    project.run("tests/perf", "--renew-baseline")
    names = sorted(path.name for path in project.folder.iterdir())
    assert names == ["0002_trial.json", "0003_baseline.json"]


@pytest.mark.parametrize("ending", ["assert False", "pytest.skip()", "pytest.exit('stop', 0)"])
def test_a_failed_or_partial_run_renews_nothing(project, ending):
    before = project.baseline.read_bytes()
    project.suite.write_text(f"{SUITE}\ndef test_last(gate):\n    {ending}\n")
    assert project.run("tests/perf", "--renew-baseline").ret != 0
    assert [path.read_bytes() for path in project.folder.iterdir()] == [before]


def test_a_failed_write_leaves_the_old_baseline_whole(project, monkeypatch):
    def full_disk(descriptor):
        raise OSError("no space left")

    before = project.baseline.read_bytes()
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="no space left"):
        baselines.renew(project.folder, "{}")
    assert [path.read_bytes() for path in project.folder.iterdir()] == [before]


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob(".benchmarks/*/*_baseline.json")), ids=lambda path: path.parent.name
)
def test_a_committed_baseline_opens_and_covers_the_perf_suite(pytester, path):
    items, _ = pytester.inline_genitems(
        ROOT / "tests/perf", "--noconftest", "-p", "no:cacheprovider"
    )
    gpu = json.loads(path.read_text())["machine_info"]["gpu"]
    assert baselines.load(path, gpu).cases.keys() == {item.nodeid for item in items}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            "gate(str, str, time_limit=float('nan'))",
            "time_limit must be a positive number, got nan",
        ),
        ("gate(str, str); gate(str, str)", "a case may call gate() only once"),
        ("gate(lambda: 'free', str)", "took no measurable time"),
    ],
)
def test_a_case_that_misuses_the_gate_fails_on_one_line(project, call, message):
    project.meter.costs["free"].seconds = float("nan")
    project.suite.write_text(f"def test_odd(gate): {call}")
    (line,) = project.failures("tests/perf")["test_odd"].splitlines()
    assert message in line


@pytest.mark.parametrize("flags", [RENEW, COMPARE, (*RENEW, "-m", "not static")], ids=" ".join)
def test_static_tests_are_no_cases(project, flags):
    static = "import pytest\n@pytest.mark.static\ndef test_plan(): pass"
    project.write("tests/perf/test_static.py", static)
    project.run(*flags).assert_outcomes(passed=3, deselected=1)
    result = project.run("tests/perf", "-m", "static")
    result.assert_outcomes(passed=1, deselected=3)
    result.stdout.no_fnmatch_line("*= perf gate =*")


def test_any_folder_can_hold_the_cases_among_other_tests(project):
    project.suite.unlink()
    project.write("speed/cpu/test_first.py", SUITE)
    other = "import pytest\n@pytest.mark.parametrize('gate', [1])\ndef test_moe(gate): pass"
    project.write("speed/gpu/test_second.py", f"{SUITE}\n{other}")
    project.run("speed", "--renew-baseline").assert_outcomes(passed=7)
    project.refuses("needs all the cases", "speed/gpu", "--renew-baseline")
    project.meter.costs["small"].mib = 200
    assert list(project.failures("speed/gpu", "--benchmark-compare")) == ["test_loss[small]"]


def test_a_skipped_module_cannot_drop_out_of_the_baseline(project):
    project.write("tests/perf/test_more.py", SUITE)
    project.suite.write_text("import pytest\npytest.skip(allow_module_level=True)")
    project.refuses("needs all the cases", *RENEW)


def test_a_test_id_stays_text_in_the_summary(project):
    project.suite.write_text(SUITE.replace('"small", "large"', '"a|b`<i>*"'))
    project.run("tests/perf", "--gate-summary=summary.md")
    assert r"| `` test_cases: loss[a\|b`<i>*] `` |" in (project.root / "summary.md").read_text()
