"""The gate's entry point and its `gate` fixture. A project's root conftest.py loads this module."""

import os
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import pytest
import torch

from flce.bench.errors import BenchError
from flce.bench.gate import baselines
from flce.bench.gate.changes import TIME_LIMIT
from flce.bench.gate.meter import Errors, GateMeter, seed
from flce.bench.gate.options import add_options, is_case, is_ordinary_benchmark, is_static
from flce.bench.gate.reference import Extension, Reference, Revision, StoredRun
from flce.bench.gate.run import NO_CASE, Failure, GateRun
from flce.bench.gate.selection import Selection
from flce.bench.gate.storage import benchmark_session, load_for_comparison
from flce.bench.gate.summary import write_summary
from flce.bench.measure import Step

NO_GPU = "the perf tests need a CUDA GPU, and none is available"
_RUN = pytest.StashKey[GateRun]()
_SELECTION = pytest.StashKey[Selection]()
_COMPARE = pytest.StashKey[str | bool]()  # a run's ID, True for the baseline, or False


def find_meter() -> GateMeter | None:
    return GateMeter() if torch.cuda.is_available() else None


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def _strict_flags(config: pytest.Config) -> list[str]:
    """Return the flags under which a run must measure or fail."""
    given = {
        "--renew-baseline": config.getoption("renew_baseline"),
        "--extend-baseline": config.getoption("extend_baseline"),
        "--gate-against": config.getoption("gate_against") is not None,
        "--benchmark-compare": config.stash[_COMPARE] is not False,
    }
    return [flag for flag, present in given.items() if present]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """Refuse what would pass without measuring, before xdist starts any worker."""
    option, given = config.getoption, config.getoption("benchmark_compare")
    compare = config.stash[_COMPARE] = False if given == [] else given
    config.option.benchmark_compare = []  # only the collected tests say where to look
    config.stash[_SELECTION] = Selection(config)
    config.pluginmanager.register(config.stash[_SELECTION])
    for flag in ("--gate-summary", "--benchmark-json"):
        if isinstance(path := option(flag), Path):
            _check_output(flag, path)
    if not (flags := _strict_flags(config)):
        return
    flag, *others = flags
    obstacles = {
        "xdist, which turns benchmarks off": option("dist", "no") != "no"
        or "PYTEST_XDIST_WORKER" in os.environ,
        "--benchmark-compare-fail": option("benchmark_compare_fail") and compare is False,
        **dict.fromkeys(others, True),
    }
    for obstacle, present in obstacles.items():
        if present:
            raise pytest.UsageError(f"{flag} cannot be combined with {obstacle}")
    if isinstance(compare, str):
        _check_run_id(compare)


def _check_output(flag: str, path: Path) -> None:
    """Check the path now, and not after minutes of measuring."""
    if not path.parent.is_dir():
        raise pytest.UsageError(f"{flag}: there is no folder {path.parent}")
    if path.is_dir():
        raise pytest.UsageError(f"{flag}: {path} is a folder")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise pytest.UsageError(f"{flag}: {path} cannot be written")


def _check_run_id(compare: str) -> None:
    path = Path(compare.partition("::")[0])
    if compare and path.exists() and path.suffix != ".json":
        raise pytest.UsageError(
            f"--benchmark-compare took {compare!r} as a run's ID; "
            f"put the path first: pytest {compare} --benchmark-compare"
        )
    if not compare or (len(path.parts) > 2 and not path.is_file()):
        raise pytest.UsageError(f"--benchmark-compare={compare} names no saved run")


def _reference(config: pytest.Config, meter: GateMeter) -> Reference:
    if (revision := config.getoption("gate_against")) is not None:
        return Revision(config, meter, revision)
    if config.getoption("extend_baseline"):
        return Extension(config, meter)
    compare = config.stash[_COMPARE]
    return StoredRun(config, meter, compare) if compare else Reference(config, meter)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> Generator[None]:
    """Start the gate for the selected cases, and leave ordinary benchmarks to pytest-benchmark."""
    yield
    if session.testsfailed and not config.getoption("continue_on_collection_errors"):
        return
    selection, compare = config.stash[_SELECTION], config.stash[_COMPARE]
    selection.selected = {item.nodeid for item in items} & selection.collected
    flag = next(iter(_strict_flags(config)), None)
    if flag and (static := list(filter(is_static, items))):
        config.hook.pytest_deselected(items=static)  # they would keep the GPU waiting
        items[:] = [item for item in items if not is_static(item)]
    ordinary = {item.nodeid for item in items if is_ordinary_benchmark(item)} if compare else set()
    if ordinary:
        _compare_ordinary(config, ordinary)
    try:
        if selection.selected:
            failures = _start(config, flag)
        elif ordinary:
            failures = _lost_cases(config)
        elif flag:
            raise BenchError(f"{flag} found no test that uses `gate`")
        else:
            return
    except BenchError as error:
        if not ordinary:
            raise pytest.UsageError(str(error)) from None
        failures = dict.fromkeys(sorted(selection.selected), str(error))  # the others still run
        items[:] = [item for item in items if not is_case(item)]
    if recorded := [x for x in items if is_case(x) and x.nodeid not in selection.selected]:
        config.hook.pytest_deselected(items=recorded)  # by --extend-baseline
        items[:] = [item for item in items if item not in recorded]
    items += [Failure.of(session, test, message) for test, message in failures.items()]


def _start(config: pytest.Config, flag: str | None) -> dict[str, str]:
    """Start the run. Return a failure message for each case that is missing from the suite."""
    benchmarks = benchmark_session(config)
    if flag and (benchmarks.disabled or benchmarks.skip):
        obstacle = "--benchmark-disable" if benchmarks.disabled else "--benchmark-skip"
        raise BenchError(f"{flag} cannot be combined with {obstacle}")
    if (meter := find_meter()) is None:
        if flag:
            raise BenchError(f"{flag}: {NO_GPU}")
        return {}
    run = GateRun(_reference(config, meter), config.stash[_SELECTION], flag)
    lost = run.start()
    config.stash[_RUN] = run
    config.pluginmanager.register(run, "flce-gate-run")
    return lost


def _compare_ordinary(config: pytest.Config, tests: set[str]) -> None:
    load_for_comparison(config, config.stash[_COMPARE])
    benchmarks = benchmark_session(config)
    # pytest-benchmark refuses this only if it has no run at all, and the gate is about to add one.
    if benchmarks.compare_fail and config.stash[_SELECTION].selected:
        known = {test for run in benchmarks.compared_mapping.values() for test in run}
        if not tests & known:
            raise pytest.UsageError(
                "--benchmark-compare-fail found no saved run of the ordinary benchmarks; "
                "make one with --benchmark-save"
            )


def _lost_cases(config: pytest.Config) -> dict[str, str]:
    """Fail a run that has lost all of its cases, even if its ordinary benchmarks pass."""
    selection = config.stash[_SELECTION]
    folder = getattr(benchmark_session(config).storage, "path", None)
    lost = selection.lost(baselines.cases_of_any_gpu(folder)) if folder else []
    message = "in a baseline, but skipped, removed or renamed"
    return {test: message for test in lost if not selection.is_ignored(test)}


def pytest_sessionfinish(session: pytest.Session) -> None:
    if _RUN not in session.config.stash and session.config.getoption("gate_summary"):
        cause = "" if find_meter() else f": {NO_GPU}"
        write_summary(session.config, [f"Nothing was measured{cause}."])


@pytest.fixture
def _gate_run(request: pytest.FixtureRequest) -> GateRun:
    if _RUN not in request.config.stash:
        if find_meter() is None:
            pytest.skip(NO_GPU)
        pytest.fail(NO_CASE, pytrace=False)
    return request.config.stash[_RUN]


@pytest.fixture
def gate(request: pytest.FixtureRequest, _gate_run: GateRun, benchmark: Any) -> Callable[..., None]:
    """Return `gate(step, calibration, time_limit=..., errors=...)`, which a case calls once."""
    if benchmark.disabled:
        pytest.skip("benchmarks are disabled")

    def measure(
        step: Step,
        calibration: Step,
        time_limit: float = TIME_LIMIT,
        *,
        errors: Errors | None = None,
    ) -> None:
        try:
            _gate_run.measure(request.node.nodeid, benchmark, step, calibration, time_limit, errors)
        except BenchError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    seed()
    return measure
