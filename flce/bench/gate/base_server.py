"""The base's side of --gate-against: a pytest session that runs one case whenever it is asked."""

import gc
import pkgutil
import sys
from collections.abc import Callable, Generator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pytest

from ..errors import BenchError
from .imports import RedirectToBase, stray_import, twin
from .options import add_options, is_case


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    order = connection.recv()
    checkout, tree = order["checkout"], order["tree"]
    sys.path[:] = [str(twin(entry, checkout, tree) or entry) for entry in order["sys_path"]]
    sys.meta_path.insert(0, RedirectToBase(checkout, tree))
    server = BaseServer(connection, checkout, tree, order["meter"])
    sys.exit(pytest.main(["--color=no", *order["arguments"]], plugins=[server]))


class BaseServer:
    """It answers each request with a pair: what was asked for, and an error."""

    def __init__(self, connection: Connection, checkout: Path, tree: Path, meter: str) -> None:
        self.connection, self.checkout, self.tree = connection, checkout, tree
        self.meter_class = meter
        # With this name, pytest does not load the base's own plugin, which may measure less.
        self.__name__ = "flce.bench.gate.plugin"
        self.cases: dict[str, pytest.Item] = {}
        self.problems: list[str] = []
        self.sample: dict[str, Any] | None = None
        self.with_errors = False

    def pytest_addoption(self, parser: pytest.Parser) -> None:
        add_options(parser)  # the base's configuration may name them

    @pytest.hookimpl(wrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, Any, Any]:
        config.option.numprocesses = 0  # the base's configuration may ask for xdist
        return (yield)

    @pytest.fixture
    def _gate_run(self) -> None:
        """Marks a test as a case."""

    @pytest.fixture
    def gate(self, _gate_run: None) -> Callable[..., None]:
        from .meter import seed, take_sample  # late: a conftest.py may configure PyTorch first

        def measure(step: Any, calibration: Any, *_: Any, errors: Any = None, **__: Any) -> None:
            errors = errors if self.with_errors else None
            self.sample = take_sample(self.meter, step, calibration, errors)._asdict()

        seed()
        return measure

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if is_case(item):
            self.cases[item.nodeid] = item

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.problems.append(f"{report.nodeid}: {last_error(report.longreprtext)}")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self.problems.append("skipped" if report.skipped else last_error(report.longreprtext))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        selected = [item.nodeid for item in session.items if item.nodeid in self.cases]
        self._answer(self._start, selected)
        while True:
            try:
                request, argument = self.connection.recv()
            except EOFError:
                return True
            self._answer(self._sample if request == "sample" else self._compile, argument)

    def _answer(self, work: Callable[[Any], Any], argument: Any) -> None:
        try:
            result = work(argument)
            if stray := stray_import(self.tree, self.checkout):
                raise BenchError(f"is not what it ran: {stray}")
            self.connection.send((result, None))
        except BenchError as error:
            self.connection.send((None, str(error)))

    def _start(self, selected: list[str]) -> tuple[list[str], list[str]]:
        if self.problems:
            raise BenchError(f"does not import: {self.problems[0]}")
        self.meter = pkgutil.resolve_name(self.meter_class)()
        self.meter.start()
        return list(self.cases), selected

    def _sample(self, request: tuple[str, bool]) -> dict[str, Any]:
        """Run the whole test, so that it holds no memory while the other side measures."""
        test, self.with_errors = request
        item, self.sample, self.problems = self.cases[test], None, []
        item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
        for name in ("last_exc", "last_value", "last_traceback"):  # they hold a failure's tensors
            vars(sys).pop(name, None)
        gc.collect()
        self.meter.release()
        if self.problems or self.sample is None:
            reason = self.problems[0] if self.problems else "never called gate()"
            raise BenchError(f"did not measure this case: {reason}")
        return self.sample

    def _compile(self, kernels: list[str]) -> Any:
        try:
            return self.meter.compile_seconds(kernels)
        except BenchError as error:
            raise BenchError(f"was not measured: {error}") from None


def last_error(output: str) -> str:
    """Return the line of pytest's output that names the cause."""
    lines = [line for line in output.splitlines() if line.strip()] or ["no output"]
    marked = [line for line in lines if line.startswith(("E  ", "ERROR: "))] or lines
    named = [line for line in marked if "Error" in line or "error" in line] or marked
    return named[-1].removeprefix("E  ").strip()
