"""--gate-against, on real repositories and with a real second process."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from gate_harness import Project

from flce.bench.errors import BenchError
from flce.bench.gate import checkout

SUITE = """
import pytest
from gate_meter import Cost
import losses

@pytest.mark.parametrize("case", losses.COSTS)
def test_loss(gate, case):
    losses.log(case)
    errors = lambda: {"loss": losses.COSTS[case].error}
    gate(lambda: losses.COSTS[case], lambda: Cost(0.01), errors=errors)
"""
KERNELS = """
from gate_meter import Cost
COSTS = {costs}

def log(case):
    with open({log!r}, "a") as file:
        print({side!r}, case, file=file)
"""
AGAINST = ("speed", "--gate-against", "HEAD")
FAKE_GPU = "import gate_meter, flce.bench.gate.plugin as p; p.find_meter = gate_meter.SuppliedMeter"
# What an editable install puts on sys.meta_path, in every process.
EDITABLE = """
import sys
from importlib.machinery import PathFinder

class Editable:
    @staticmethod
    def find_spec(name, path=None, target=None):
        places = {{"losses": {source!r}, "losses.new": {source!r} + "/losses"}}
        return PathFinder.find_spec(name, [places[name]]) if name in places else None

sys.meta_path.append(Editable)
"""


class Repository(Project):
    """Another project: its own package, in src/, and its own folder of cases."""

    def __init__(self, pytester, monkeypatch, outside):
        super().__init__(pytester, monkeypatch)
        self.outside, self.log = outside, outside / "log"
        self.write("speed/test_speed.py", SUITE)
        self.write(".gitattributes", "speed export-ignore\n")
        self.write_kernels("base", "dict(a=Cost(), b=Cost())")
        self.commit()
        monkeypatch.setenv("PYTHONPATH", str(outside))
        monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
        editable = EDITABLE.format(source=str(self.root / "src"))
        (outside / "sitecustomize.py").write_text(editable)
        exec(editable, {})

    def write_kernels(self, side, costs, more=""):
        source = KERNELS.format(costs=costs, log=str(self.log), side=side)
        self.write("src/losses/__init__.py", source + more)

    def files(self):
        paths = (path for path in self.root.rglob("*") if path.is_file())
        return {p: p.read_bytes() for p in paths if "__pycache__" not in p.parts}


@pytest.fixture
def project(pytester, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # edits come within the same second
    monkeypatch.setattr("pytest_benchmark.plugin.get_tag", str)  # its `git describe` writes
    return Repository(pytester, monkeypatch, tmp_path)


@pytest.mark.slow
def test_unchanged_code_passes_without_a_baseline_and_the_checkout_is_untouched(project):
    project.write_kernels("head", "dict(a=Cost(), b=Cost())")
    project.write("speed/test_static.py", "import pytest\n@pytest.mark.static\ndef test_it(): 1/0")
    before = project.files()
    result = project.run(*AGAINST, f"--gate-summary={project.outside}/summary.md")
    result.assert_outcomes(passed=2, deselected=1)
    assert project.files() == before
    assert project.log.read_text().splitlines() == ["head a", "base a", "head b", "base b"]
    commit = project.git("rev-parse", "--short=12", "HEAD")
    assert f"against `HEAD ({commit})`" in (project.outside / "summary.md").read_text()


def test_each_fault_fails_and_is_named_with_both_sides_measured_again(project):
    faults = {
        "kernel": ("Cost().slow_down('two', 1.05)", "kernel two / the other kernels"),
        "memory": ("Cost(mib=102)", "peak memory"),
        "error": ("Cost(error=3e-3)", "error of loss"),
        "sync": ("Cost(syncs=1)", "host syncs"),
        "compile": ("Cost(compiles=dict(one=2.0, two=5.0))", "cold compile time / calibration"),
    }
    project.write_kernels("base", f"{{name: Cost() for name in {list(faults)}}}")
    project.commit()
    costs = ", ".join(f"{name}={cost}" for name, (cost, _) in faults.items())
    project.write_kernels("head", f"dict({costs})")
    named = {test: line.split(":")[0] for test, line in project.verdicts(*AGAINST).items()}
    assert named == {f"test_loss[{name}]": what for name, (_, what) in faults.items()}
    assert project.log.read_text().count("base kernel") == 3


@pytest.mark.slow
def test_a_disturbed_base_without_errors(project):
    project.write("speed/test_speed.py", SUITE.replace(", errors=errors", ""))
    project.write_kernels("base", "dict(a=Cost(load=0.5), b=Cost())")
    project.commit()
    project.write("speed/test_speed.py", SUITE)
    project.write_kernels("head", "dict(a=Cost(), b=Cost(error=0.1))")
    result = project.run(*AGAINST)
    assert result.ret == 125
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["Not gated, since the reference lacks them: accuracy."])


@pytest.mark.exhaustive
def test_the_manuals_bisection_finds_the_commit_past_those_that_it_cannot_judge(
    project, monkeypatch
):
    root = Path(__file__).parents[3]
    manual = (root / "docs/gate.md").read_text()
    (recipe,) = re.findall(r"```sh\n(export good=.*?)```", manual, re.DOTALL)
    project.write("speed/conftest.py", FAKE_GPU)
    shutil.copy(Path(__file__).with_name("gate_meter.py"), project.outside)
    commits = []
    for cost in ["", "", "does not import", "load=0.5", "", "0.04", "0.04", "0.04"]:
        project.write_kernels("any", f"dict(test_many_chunks=Cost({cost}))")
        commits.append(project.commit())
    monkeypatch.setenv("PYTHONPATH", f"{project.outside}{os.pathsep}{root}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    recipe = recipe.replace("HEAD~20", "HEAD~7").replace("tests/perf", "speed")
    result = project.pytester.run("sh", "-ec", recipe)
    result.stdout.fnmatch_lines([f"{commits[5]} is the first bad commit"])
    result.stdout.fnmatch_lines(["*could not tell*"])
    assert project.git("rev-parse", "HEAD") == commits[-1]


@pytest.mark.slow
def test_a_renamed_case_fails_until_its_old_id_is_deselected(project):
    project.write_kernels("head", "dict(a=Cost(), c=Cost())")
    failures = project.failures(*AGAINST)
    assert list(failures) == ["test_loss[b]"]
    cause, advice = failures["test_loss[b]"].split(" pass ")
    assert "removed or renamed" in cause
    assert project.failures(*AGAINST, *shlex.split(advice)) == {}
    project.result.stdout.fnmatch_lines(["Only in the working tree*::test_loss?c?`"])


@pytest.mark.slow
def test_renamed_kernels_keep_their_limits(project):
    cost = "Cost(kernels=dict(w=1, x=1, y=1, z=0.03), compiles=dict(w=2.0, x=1.0))"
    project.write_kernels("head", f"dict(a={cost}, b={cost}.slow_down('x', 1.05))")
    verdicts = project.verdicts(*AGAINST)
    assert list(verdicts) == ["test_loss[b]"]
    assert verdicts["test_loss[b]"].startswith("kernel x / the other kernels")


@pytest.mark.slow
@pytest.mark.parametrize(
    "selection",
    [["speed", "-k", "loss and a]"], ["speed/test_speed.py::test_loss[a]"]],
    ids=["keyword", "id"],
)
def test_a_selection_applies_to_both_sides(project, selection):
    project.write_kernels("head", "dict(a=Cost())")
    assert project.failures(*selection, "--gate-against=HEAD") == {}
    assert project.log.read_text().splitlines() == ["head a", "base a"]
    project.result.stdout.no_fnmatch_line("Only in*")


def test_a_run_that_would_compare_nothing_is_refused(project):
    project.write_kernels("head", "dict(c=Cost())")
    project.refuses("has none of the selected cases", *AGAINST)
    project.write("new/test_new.py", SUITE)
    project.refuses("has no new", "new", "--gate-against=HEAD")


@pytest.mark.slow
def test_a_plugin_named_in_the_options_and_a_subfolder_as_the_start(project, monkeypatch):
    (project.root / "conftest.py").unlink()
    project.write("tox.ini", "[pytest]\naddopts = -p flce.bench.gate.plugin --gate-summary=out.md")
    project.commit()
    monkeypatch.chdir(project.root / "speed")
    project.run("--gate-against=HEAD").assert_outcomes(passed=2)
    assert "loss[b]" in Path("out.md").read_text()


@pytest.mark.parametrize("revision", ["nowhere", "", "--all", "HEAD:speed", "^HEAD", "HEAD..HEAD"])
def test_an_unknown_revision(project, revision):
    project.refuses(f"{revision!r} names no commit", "speed", f"--gate-against={revision}")


def test_no_repository(project):
    shutil.rmtree(project.root / ".git")
    project.refuses("not a git repository", *AGAINST)


def test_a_shallow_clone_that_lacks_the_revision(project):
    head, clone = project.commit(), project.outside / "clone"
    project.git("clone", "--quiet", "--depth=1", project.root.as_uri(), str(clone))
    assert checkout.resolve(clone, "HEAD") == head
    with pytest.raises(BenchError, match="shallow and lacks 'HEAD~1'; run `git fetch --unshallow`"):
        checkout.resolve(clone, "HEAD~1")


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("src/losses/__init__.py", "import absent", "No module named 'absent'"),
        ("conftest.py", "import absent", "No module named 'absent'"),
        ("src/losses/__init__.py", "import os; os._exit(9)", "(exit status 9)"),
        ("src/losses/__init__.py", "import losses.new", "in the working tree, but not in the"),
    ],
)
def test_a_base_that_does_not_import(project, file, line, message):
    sound = (project.root / file).read_text()
    project.write(file, f"{sound}\n{line}")
    project.commit()
    project.write(file, sound)
    project.write("src/losses/new.py", "")
    project.refuses(message, *AGAINST)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise RuntimeError('out of memory')", "did not measure this case: RuntimeError: out of"),
        ("__import__('os')._exit(9)", "has stopped"),
    ],
)
def test_a_base_that_fails_a_case_fails_it(project, fault, message):
    project.write_kernels("base", "dict(a=Cost())", f"    {fault}")
    project.commit()
    project.write_kernels("head", "dict(a=Cost())")
    (line,) = project.failures(*AGAINST)["test_loss[a]"].splitlines()
    assert message in line


def test_a_copy_installed_from_elsewhere_is_not_taken_for_either_side(project):
    copy = shutil.copytree(project.root / "src", project.outside / "copy")
    project.write("speed/conftest.py", f"import sys; sys.path.insert(0, '{copy}')")
    project.commit()
    project.refuses(f"working tree is not what runs: losses was imported from {copy}", *AGAINST)
    (project.root / "speed/conftest.py").unlink()
    project.refuses(f"is not what it ran: losses was imported from {copy}", *AGAINST)


@pytest.mark.slow
def test_flce_itself_against_a_revision_without_this_gate(project):
    def copy_flce():
        package, ignore = Path(checkout.__file__).parents[2], shutil.ignore_patterns("__pycache__")
        shutil.copytree(package, project.root / "flce", ignore=ignore, dirs_exist_ok=True)

    copy_flce()
    shutil.rmtree(project.root / "flce/bench/gate")
    project.write("flce/bench/measure.py", "raise ImportError('the base does not measure')")
    project.write("flce/side.py", "MIB = 100")
    project.write_kernels("base", "dict(a=Cost(mib=__import__('flce.side').side.MIB))")
    project.commit()
    copy_flce()
    project.write("flce/side.py", "MIB = 102")
    project.write("speed/conftest.py", FAKE_GPU)
    shutil.copy(Path(__file__).with_name("gate_meter.py"), project.outside)
    result = project.pytester.runpytest_subprocess(*AGAINST)
    result.stdout.fnmatch_lines(["peak memory: baseline 100 MiB, now 102 MiB, *"])
