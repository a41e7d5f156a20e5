"""A made-up GPU, and a project that is gated on it through pytester."""

import subprocess
from xml.etree import ElementTree

import pytest
from gate_meter import SuppliedMeter

from flce.bench.gate import plugin

SUITE = """
import pytest

@pytest.mark.parametrize("case", ["small", "large"])
def test_loss(gate, case):
    gate(lambda: case, lambda: "calibration")

@pytest.mark.benchmark(group="marked")
def test_marked(gate):
    gate(lambda: "marked", lambda: "calibration")
"""
COMPARE = ("tests/perf", "--benchmark-compare")
RENEW = ("tests/perf", "--renew-baseline")


class Project:
    def __init__(self, pytester, monkeypatch):
        self.pytester, self.meter, self.root = pytester, SuppliedMeter(), pytester.path
        self.folder = self.root / ".benchmarks" / "Test-GPU"
        self.baseline = self.folder / "0001_baseline.json"
        self.suite = self.root / "tests" / "perf" / "test_cases.py"
        monkeypatch.setattr(plugin, "find_meter", lambda: self.meter)
        monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
        monkeypatch.setattr("pytest_benchmark.plugin.get_cpu_info", dict)  # it takes a second
        pytester.makeconftest('pytest_plugins = ["flce.bench.gate.plugin"]')
        pytester.makeini("[pytest]\ntestpaths = tests/correctness\nmarkers = static")

    def with_a_baseline(self):
        self.write("tests/perf/test_cases.py", SUITE)
        self.write("tests/correctness/test_other.py", "def test_ok(): pass")
        self.run(*RENEW).assert_outcomes(passed=3)
        return self

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def git(self, *arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        command = ["git", *identity, *arguments]
        return subprocess.check_output(command, cwd=self.root, text=True).strip()

    def commit(self):
        self.write(".gitignore", "__pycache__\njunit.xml\n")
        self.git("init", "--quiet")
        self.git("add", ".")
        self.git("commit", "--quiet", "--allow-empty", "--message", "step")
        return self.git("rev-parse", "HEAD")

    def run(self, *arguments):
        self.meter.windows.clear()
        self.meter.compiled.clear()
        return self.pytester.runpytest_inprocess(
            "-p", "no:cacheprovider", "-p", "no:hypothesispytest", *arguments
        )

    def refuses(self, message, *arguments):
        result = self.run(*arguments)
        assert result.ret == pytest.ExitCode.USAGE_ERROR
        (line,) = filter(None, result.errlines)
        assert message in line
        assert not self.meter.windows

    def failures(self, *arguments):
        """Run, and return the message of each failed test as the JUnit file has it."""
        self.result = self.run(*arguments, "--junitxml", "junit.xml")
        messages = {
            case.get("name"): problem.text.strip()
            for case in ElementTree.parse(self.root / "junit.xml").iter("testcase")
            for problem in case
            if problem.tag in ("failure", "error")
        }
        assert self.result.ret == (1 if messages else 0)
        return messages

    def verdicts(self, *arguments):
        """Return the first line of each failure."""
        return {name: text.split("\n")[0] for name, text in self.failures(*arguments).items()}
