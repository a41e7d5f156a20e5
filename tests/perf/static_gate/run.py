"""One pytest run of the tier: a twin for each gate case, and the renewal of the stored values."""

import functools
import os
import warnings

import pytest

from static_gate import stored
from static_gate.judge import beyond_the_card, judge
from static_gate.recording import PERF_FOLDER, record

VALUES = PERF_FOLDER / "static_values.json"


class StaticCheck(pytest.Item):
    """`check()` returns the lines with which it fails."""

    def __init__(self, *, check, **arguments):
        super().__init__(**arguments)
        self.check = check
        self.add_marker("static")

    def runtest(self):
        if failures := self.check():
            pytest.fail("\n".join(failures), pytrace=False)

    def reportinfo(self):
        return self.path, 0, self.name


class StaticRun:
    def __init__(self, renewing):
        self.renewing, self.twins, self.passed, self.note = renewing, {}, set(), None
        try:
            self.values = {} if renewing and not VALUES.exists() else stored.load(VALUES)
        except ValueError as error:
            raise pytest.UsageError(str(error)) from None

    @pytest.hookimpl(tryfirst=True)  # before -m and -k select
    def pytest_collection_modifyitems(self, items):
        for item in list(items):
            if "gate" in getattr(item, "fixturenames", ()) and PERF_FOLDER in item.path.parents:
                check = functools.partial(self._check_case, item.nodeid)
                twin = StaticCheck.from_parent(item.parent, name=f"{item.name}:static", check=check)
                self.twins[twin] = item.nodeid
        if self.twins and not self.renewing:
            folder = next(x for x in next(iter(self.twins)).listchain() if x.path == PERF_FOLDER)
            checks = {"test_every_stored_case_exists": self._check_stored_cases}
            if os.environ.get("CI"):  # where nobody reads a warning
                checks["test_this_triton_has_stored_values"] = self._check_triton
            items += [StaticCheck.from_parent(folder, name=x, check=checks[x]) for x in checks]
        items += self.twins

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session):
        """One child serves all the twins, so that each distinct kernel compiles once."""
        checks = [item for item in session.items if isinstance(item, StaticCheck)]
        if checks and not session.config.option.collectonly:
            try:
                self.recording = record([self.twins[x] for x in checks if x in self.twins])
            except ChildProcessError as error:
                raise pytest.UsageError(str(error)) from None
        return (yield)

    def _check_case(self, case):
        if case in self.recording.errors:
            return [self.recording.errors[case]]
        figures = self.recording.figures[case]
        if self.renewing:
            failures, notes = beyond_the_card(figures), []
        else:
            failures, notes = judge(self.values, case, figures, self.recording.triton)
        for note in notes:
            warnings.warn(note, stacklevel=1)
        if not failures:
            self.passed.add(case)
        return failures

    def _check_stored_cases(self):
        return [
            f"{case} is stored, but removed or renamed; drop it with {stored.RENEW}"
            for case in sorted(self.values.keys() - self.recording.cases)
        ]

    def _check_triton(self):
        return stored.without_values(self.values, self.recording.triton)

    def pytest_sessionfinish(self, session):
        if not self.renewing:
            return
        try:
            if session.exitstatus != pytest.ExitCode.OK or not self.passed:
                raise ValueError("not every case ran and passed")
            stored.save(VALUES, stored.renewed(self.values, self.recording))
            self.note = f"Renewed {VALUES.name} under Triton {self.recording.triton}."
        except (ValueError, OSError) as error:
            self.note = f"{VALUES.name} is unchanged: {error}."
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        if self.note:
            terminalreporter.line(self.note)
