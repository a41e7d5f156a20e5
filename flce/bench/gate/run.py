"""One pytest run on a GPU: what was measured, and what must fail because it was not."""

import functools
import math
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.utils import safe_dumps

from flce.bench.errors import BenchError
from flce.bench.gate import baselines, checkout
from flce.bench.gate.imports import stray_import
from flce.bench.gate.judge import Outcome, add_compile_times, judge
from flce.bench.gate.meter import GateMeter, take_sample
from flce.bench.gate.options import is_static
from flce.bench.gate.reference import Reference
from flce.bench.gate.selection import Selection
from flce.bench.gate.summary import summary_lines, write_summary
from flce.bench.measure import Step


class Failure(pytest.Item):
    """Reports on a case that the suite has lost, or whose own test is over."""

    message: str

    def runtest(self) -> None:
        pytest.fail(self.message, pytrace=False)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name

    @classmethod
    def of(cls, session: pytest.Session, test: str, message: str) -> "Failure":
        item = cls.from_parent(session, name=test.partition("::")[2], nodeid=test)
        item.message = message
        return item


class GateRun:
    def __init__(
        self, config: pytest.Config, meter: GateMeter, strict_flag: str | None, reference: Reference
    ) -> None:
        self.config, self.meter, self.strict_flag = config, meter, strict_flag
        self.reference, self.selection = reference, Selection(config)
        config.pluginmanager.register(self.selection)
        self.benchmarks = config._benchmarksession  # type: ignore[attr-defined]
        self.renewing = config.getoption("renew_baseline")
        self.commit, self.result, self.is_whole = checkout.Commit(), "failed", False
        self.outcomes: dict[str, Outcome] = {}
        self.extra_info: dict[str, dict[str, Any]] = {}  # pytest-benchmark's, of each case
        self.passed: dict[str, bool] = {}
        self.notes: list[str] = []

    def measure(
        self, test: str, benchmark: Any, step: Step, calibration: Step, time_limit: float
    ) -> None:
        if test not in self.selection.collected:
            raise BenchError("a case must take `gate` as an argument, and not be marked static")
        if benchmark.stats:
            raise BenchError("a case may call gate() only once")
        if not (isinstance(time_limit, int | float) and 0 < time_limit < math.inf):
            raise BenchError(f"time_limit must be a positive number, got {time_limit!r}")
        sample = functools.partial(take_sample, self.meter, step, calibration)
        outcome = judge(sample, self.reference.of(test), time_limit, self.renewing)
        self.outcomes[test], self.extra_info[test] = outcome, benchmark.extra_info
        _record(benchmark, outcome)
        self.reference.check(test)
        if lines := outcome.complaints():
            outcome.failures += lines
            raise BenchError("\n".join(lines))

    def pytest_report_header(self) -> str:
        return f"perf gate: on {self.meter.name}, against {self.reference.name or 'nothing'}"

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None]:
        yield
        if self.strict_flag and (static := list(filter(is_static, items))):
            self.config.hook.pytest_deselected(items=static)  # they would keep the GPU waiting
            items[:] = [item for item in items if not is_static(item)]
        selection = self.selection
        selection.selected = {item.nodeid for item in items} & selection.collected
        if session.testsfailed and not self.config.getoption("continue_on_collection_errors"):
            return
        if not selection.selected:
            if self.strict_flag:
                raise pytest.UsageError(f"{self.strict_flag} found no test that uses `gate`")
            return
        self.is_whole = selection.is_whole(self.reference.recorded_cases())
        if self.renewing and not self.is_whole:
            raise pytest.UsageError(
                "--renew-baseline needs all the cases, named by their folder, not a selection"
            )
        self.commit = self._commit()
        try:
            lost = self.reference.start(selection)
        except BenchError as error:
            raise pytest.UsageError(str(error)) from None
        items += [Failure.of(session, test, message) for test, message in lost.items()]

    def _commit(self) -> checkout.Commit:
        root = self.config.rootpath.resolve()
        if stray_import(root):  # an installed copy is measured, not this tree
            return checkout.Commit()
        return checkout.commit_of(root, self.reference.folder.parent)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if item.nodeid not in self.selection.selected and not isinstance(item, Failure):
            return report
        unmeasured = report.when == "call" and report.passed and item.nodeid not in self.outcomes
        if self.strict_flag and (report.skipped or unmeasured):
            how = "skipped or expected to fail" if report.skipped else "never called gate()"
            report.outcome, report.longrepr = "failed", f"{how}, which {self.strict_flag} forbids"
            vars(report).pop("wasxfail", None)
        if report.failed or (report.when == "call" and report.passed):
            self.passed[item.nodeid] = report.passed
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """Compile after the last case: all kernels side by side, and beside no timed call."""
        result = yield
        try:
            add_compile_times(self.outcomes.values(), self.meter, self.reference.base)
        except BenchError as error:
            self.notes.append(f"No cold compile times: {error}")
            session.testsfailed += 1
        for test, outcome in self.outcomes.items():
            self.extra_info[test].update(outcome.figures.as_json())
            if lines := outcome.complaints(compiling=True):
                outcome.failures += lines
                item = Failure.of(session, test, "\n".join(lines))
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        return result

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, str]:
        return {"gpu": self.meter.name, **self.meter.versions()}  # and no host name

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_generate_commit_info(self) -> dict[str, Any]:
        return self.commit._asdict()

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        output_json[baselines.FORMAT_KEY] = baselines.FORMAT_VERSION
        output_json[baselines.RESULT_KEY] = self.result
        output_json["flce_compared_with"] = self.reference.name

    @pytest.hookimpl(wrapper=True, tryfirst=True)  # pytest-benchmark saves inside it
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None]:
        unmeasured = (
            not self.outcomes
            or self.selection.selected - self.outcomes.keys()
            or any(each.figures.compile_ratio is None for each in self.outcomes.values())
        )
        if self.strict_flag and unmeasured and session.exitstatus == pytest.ExitCode.OK:
            self.notes.append(f"Some cases were not measured, which {self.strict_flag} forbids.")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if session.exitstatus == pytest.ExitCode.OK:
            self.result = "passed" if self.is_whole and not unmeasured else "partial"
        if self.outcomes and (now := self._commit()) != self.commit:  # it moved during the run
            self.commit = (
                now._replace(dirty=True) if now.id == self.commit.id else checkout.Commit()
            )
        if self.renewing and self.result == "passed":
            path = baselines.renew(self.reference.folder, self._as_baseline())
            self.notes.append(f"Renewed {self.reference.shown(path)}, for {self.commit}.")
        elif self.renewing and self.passed:
            self.notes.append("The baseline is unchanged: not every case was measured and passed.")
        write_summary(self.config, self._summary())
        yield

    def _as_baseline(self) -> str:
        config, hook, benchmarks = self.config, self.config.hook, self.benchmarks.benchmarks
        run = hook.pytest_benchmark_generate_json(
            config=config,
            benchmarks=[each for each in benchmarks if each.fullname in self.outcomes],
            include_data=False,
            machine_info=self.benchmarks.get_machine_info(),
            commit_info=self.commit._asdict(),
        )
        hook.pytest_benchmark_update_json(config=config, benchmarks=benchmarks, output_json=run)
        return f"{safe_dumps(run | {baselines.RESULT_KEY: baselines.RENEWED}, indent=1)}\n"

    def _summary(self) -> list[str]:
        heading = f"On {self.meter.name}, {self.commit}"
        notes = [*self.reference.notes, *self.notes]
        return summary_lines(heading, self.reference, self.outcomes, self.passed, notes)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.passed or self.notes:
            terminalreporter.section("perf gate")
            for line in self._summary():
                terminalreporter.line(line)


def _record(benchmark: Any, outcome: Outcome) -> None:
    """Hand pytest-benchmark the GPU's durations, as a clock that replays them."""
    ticks = (tick for seconds in outcome.seconds for tick in (0.0, seconds))

    def gpu_events() -> float:
        return next(ticks, 0.0)

    benchmark._timer = gpu_events  # a marker could say this, but a test's own would replace it
    benchmark.extra_info.update(outcome.figures.as_json())
    benchmark.pedantic(lambda: None, rounds=len(outcome.seconds))
