"""One pytest run on a GPU: what was measured, and what must fail because it was not."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.utils import safe_dumps

from flce.bench.files import slug, write_atomically
from flce.bench.gate import baselines
from flce.bench.gate.judge import Outcome, judge
from flce.bench.gate.summary import summary_lines
from flce.bench.measure import GpuMeter, Step

PERF_FOLDER = "tests/perf"
_RENEW = "renew the baseline with `make baseline`"


class MissingCase(pytest.Item):
    """Stands in for a test that the baseline has and the suite has lost."""

    def runtest(self) -> None:
        pytest.fail(f"in the baseline, but removed or renamed; {_RENEW}", pytrace=False)


class GateRun:
    def __init__(
        self, config: pytest.Config, meter: GpuMeter, strict_flag: str | None, compare: str | bool
    ) -> None:
        self.config, self.meter, self.strict_flag = config, meter, strict_flag
        self.renewing = config.getoption("renew_baseline")
        self.collected: set[str] = set()
        self.selected: set[str] = set()
        self.outcomes: dict[str, Outcome] = {}
        self.passed: dict[str, bool] = {}
        self.notes: list[str] = []

        # pytest-benchmark files its runs by Python version; what matters here is the GPU.
        self.benchmarks = benchmarks = config._benchmarksession  # type: ignore[attr-defined]
        benchmarks.machine_id = benchmarks.storage.default_machine_id = slug(meter.name)
        self.baseline = baselines.load(self._run_path(compare), meter.name) if compare else None

    def _run_path(self, compare: str | bool) -> Path:
        if isinstance(compare, str):
            return baselines.named_run(compare, self.benchmarks.storage.query(compare))
        return baselines.latest_run(self._folder(), self.meter.name)

    def _folder(self) -> Path:
        return Path(self.benchmarks.storage.path) / self.benchmarks.machine_id

    def measure(
        self, test: str, benchmark: Any, step: Step, calibration: Step, time_limit: float
    ) -> None:
        old = self.baseline.cases.get(test) if self.baseline else None
        outcome = judge(self.meter, step, calibration, old, time_limit, self.renewing)
        self.outcomes[test] = outcome
        _record(benchmark, outcome)
        if self.baseline and not old:
            pytest.fail(
                f"new or renamed: not in {self.baseline.path.name}; {_RENEW}", pytrace=False
            )
        if outcome.regressions:
            pytest.fail("; ".join(map(str, outcome.regressions)), pytrace=False)

    def _asked_for(self, path: Path) -> bool:
        """Return whether the command line names `path` whole, or a folder above it."""
        start = self.config.invocation_params.dir
        whole = [(start / argument).resolve() for argument in self.config.args]
        return any(path.resolve().is_relative_to(folder) for folder in whole)

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if _is_perf(item.nodeid):
            self.collected.add(item.nodeid)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        yield
        selected = self.selected = {item.nodeid for item in items} & self.collected
        if self.strict_flag and not selected and not session.testsfailed:
            raise pytest.UsageError(f"{self.strict_flag} found no test of {PERF_FOLDER} to run")
        narrowed = any(
            self.config.getoption(name, None) for name in ("ignore", "ignore_glob", "lf")
        )
        whole = self._asked_for(self.config.rootpath / PERF_FOLDER) and not narrowed
        if self.renewing and (selected != self.collected or not whole):
            raise pytest.UsageError(f"--renew-baseline needs all of {PERF_FOLDER}, not a selection")
        if self.baseline is None:
            return
        self.benchmarks.compare = str(self.baseline.path)
        self.benchmarks.handle_loading()  # for its own table, and for --benchmark-compare-fail
        for test in sorted(self.baseline.cases.keys() - self.collected):
            file, _, name = test.partition("::")
            if self._asked_for(self.config.rootpath / file):
                items.append(MissingCase.from_parent(session, name=name, nodeid=test))
        if left_out := self.baseline.cases.keys() - {item.nodeid for item in items}:
            self.notes.append(f"Not selected, so not checked: {len(left_out)} baseline cases.")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if not _is_perf(item.nodeid):
            return report
        unmeasured = report.when == "call" and report.passed and item.nodeid not in self.outcomes
        if self.strict_flag and (report.skipped or unmeasured):
            how = "skipped or expected to fail" if report.skipped else "never called gate()"
            report.outcome, report.longrepr = "failed", f"{how}, which {self.strict_flag} forbids"
            vars(report).pop("wasxfail", None)
        if report.failed or (report.when == "call" and report.passed):
            self.passed[item.nodeid] = report.passed
        return report

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, str]:
        return {"gpu": self.meter.name, **self.meter.versions()}  # and no host name

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        output_json[baselines.FORMAT_KEY] = baselines.FORMAT_VERSION
        commit = output_json["commit_info"]  # its other entries can hold a folder's name
        output_json["commit_info"] = {key: commit.get(key) for key in ("id", "dirty")}

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        unmeasured = not self.outcomes or self.selected - self.outcomes.keys()
        if self.strict_flag and unmeasured and session.exitstatus == pytest.ExitCode.OK:
            self.notes.append(f"Some cases were not measured, which {self.strict_flag} forbids.")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.renewing and session.exitstatus == pytest.ExitCode.OK:
            self.notes.append(f"Renewed {baselines.renew(self._folder(), self._as_json())}")
        elif self.renewing:
            self.notes.append("The baseline is unchanged: not every case was measured and passed.")
        if path := self.config.getoption("gate_summary"):
            write_atomically(path, "".join(f"{line}\n" for line in self._summary()).encode())

    def _as_json(self) -> str:
        config, hook, benchmarks = self.config, self.config.hook, self.benchmarks.benchmarks
        run = hook.pytest_benchmark_generate_json(
            config=config,
            benchmarks=benchmarks,
            include_data=False,
            machine_info=self.benchmarks.get_machine_info(),
            commit_info=hook.pytest_benchmark_generate_commit_info(config=config),
        )
        hook.pytest_benchmark_update_json(config=config, benchmarks=benchmarks, output_json=run)
        return f"{safe_dumps(run, indent=1)}\n"

    def _summary(self) -> list[str]:
        against = f", against {self.baseline.path.name}" if self.baseline else ""
        table = summary_lines(self.outcomes, self.passed)
        return [f"On {self.meter.name}{against}:", "", *table, "", *self.notes]

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.passed or self.notes:
            terminalreporter.section("perf gate")
            for line in self._summary():
                terminalreporter.line(line)


def _is_perf(test: str) -> bool:
    return test.startswith(f"{PERF_FOLDER}/")


def _record(benchmark: Any, outcome: Outcome) -> None:
    """Hand pytest-benchmark the GPU's durations, as a clock that replays them."""
    ticks = (tick for seconds in outcome.seconds for tick in (0.0, seconds))

    def gpu_events() -> float:
        return next(ticks, 0.0)

    benchmark._timer = gpu_events  # a marker could say this, but a test's own would replace it
    benchmark.extra_info.update(outcome.figures._asdict())
    benchmark.pedantic(lambda: None, rounds=len(outcome.seconds))
