"""One pytest run on a GPU: what was measured, and what must fail because it was not."""

import math
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from flce.bench.errors import BenchError
from flce.bench.gate import baselines, checkout
from flce.bench.gate.imports import stray_import
from flce.bench.gate.judge import Outcome, add_compile_times, judge
from flce.bench.gate.meter import Errors, Sample, take_sample
from flce.bench.gate.reference import Reference
from flce.bench.gate.selection import Selection
from flce.bench.gate.summary import UNDECIDED, summary_lines, write_summary
from flce.bench.measure import Step

NO_CASE = "a case must take `gate` as an argument, and not be marked static"
COULD_NOT_TELL = 125  # the exit status on which `git bisect run` skips a commit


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
    def __init__(self, reference: Reference, selection: Selection, strict_flag: str | None) -> None:
        self.config, self.meter, self.storage = reference.config, reference.meter, reference.storage
        self.reference, self.selection, self.strict_flag = reference, selection, strict_flag
        self.extending = self.config.getoption("extend_baseline")
        self.renewing = self.config.getoption("renew_baseline") or self.extending
        self.commit, self.is_whole = checkout.Commit(), False
        self.outcomes: dict[str, Outcome] = {}
        self.extra_info: dict[str, dict[str, Any]] = {}  # pytest-benchmark's, of each case
        self.undecided: set[str] = set()
        self.verdicts: dict[str, str] = {}
        self.notes: list[str] = []

    def measure(
        self,
        test: str,
        benchmark: Any,
        step: Step,
        calibration: Step,
        time_limit: float,
        errors: Errors | None,
    ) -> None:
        if test not in self.selection.collected:
            raise BenchError(NO_CASE)
        if benchmark.stats:
            raise BenchError("a case may call gate() only once")
        if not (isinstance(time_limit, int | float) and 0 < time_limit < math.inf):
            raise BenchError(f"time_limit must be a positive number, got {time_limit!r}")
        if not (errors is None or callable(errors)):
            raise BenchError(f"errors must be a function that returns them, got {errors!r}")

        def sample(with_errors: bool) -> Sample:
            return take_sample(self.meter, step, calibration, errors if with_errors else None)

        outcome = judge(sample, self.reference.of(test), time_limit, self.renewing)
        self.outcomes[test], self.extra_info[test] = outcome, benchmark.extra_info
        _record(benchmark, outcome)
        self.reference.check(test)
        if lines := outcome.complaints():
            outcome.failures += lines
            raise BenchError("\n".join(lines))
        if outcome.doubt:
            self.undecided.add(test)
            raise BenchError(outcome.doubt)

    def start(self) -> dict[str, str]:
        """Get ready to measure. Return a failure message for each missing case."""
        self.is_whole = self.selection.is_whole(self.reference.recorded_cases())
        if self.renewing and not (self.is_whole or self.extending):
            raise BenchError(
                "--renew-baseline needs all the cases, named by their folder, not a selection"
            )
        self.commit = self._commit()
        return self.reference.start(self.selection)

    def pytest_report_collectionfinish(self) -> str:
        return f"perf gate: on {self.meter.name}, against {self.reference.name or 'nothing'}"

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
        if report.failed:
            is_own = report.when == "call" and not isinstance(item, Failure)
            is_undecided = is_own and item.nodeid in self.undecided
            self.verdicts[item.nodeid] = UNDECIDED if is_undecided else "FAILED"
        elif report.when == "call" and report.passed:
            self.verdicts[item.nodeid] = "passed"
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        """Compile after the last case: in parallel, and without disturbing any timed call."""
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
        result = "failed"
        if session.exitstatus == pytest.ExitCode.OK:
            result = "passed" if self.is_whole and not (unmeasured or self.extending) else "partial"
        elif session.exitstatus == pytest.ExitCode.TESTS_FAILED:
            undecided = list(self.verdicts.values()).count(UNDECIDED)
            if 0 < undecided == session.testsfailed:  # any real failure comes first
                result, session.exitstatus = "undecided", COULD_NOT_TELL
        if self.outcomes and (now := self._commit()) != self.commit:  # it moved during the run
            self.commit = (
                now._replace(dirty=True) if now.id == self.commit.id else checkout.Commit()
            )
        storage = self.storage
        storage.commit, storage.cases = self.commit, self.outcomes.keys()
        storage.entries |= {baselines.RESULT_KEY: result, "flce_compared_with": self.reference.name}
        if self.renewing and result == ("partial" if self.extending else "passed"):
            path = self.reference.shown(storage.write_baseline(self.extending))
            done = "Extended" if self.extending else "Renewed"
            self.notes.append(f"{done} {path}, for {self.commit}.")
        elif self.renewing and self.verdicts:
            self.notes.append("The baseline is unchanged: not every case was measured and passed.")
        write_summary(self.config, self._summary())
        storage.save_kinds_apart()
        with storage.for_cases():
            yield

    def _summary(self) -> list[str]:
        heading = f"On {self.meter.name}, {self.commit}"
        notes = [*self.reference.notes, *self.notes]
        return summary_lines(heading, self.reference, self.outcomes, self.verdicts, notes)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.verdicts or self.notes:
            terminalreporter.section("perf gate")
            for line in self._summary():
                terminalreporter.line(line)


def _record(benchmark: Any, outcome: Outcome) -> None:
    """Hand pytest-benchmark the GPU's durations, as a clock that replays them."""
    ticks = (tick for seconds in outcome.seconds for tick in (0.0, seconds))

    def gpu_events() -> float:
        return next(ticks, 0.0)

    benchmark._timer = gpu_events  # not set by a marker, which a test's own marker would replace
    benchmark.extra_info.update(outcome.figures.as_json())
    benchmark.pedantic(lambda: None, rounds=len(outcome.seconds))
