"""The gate's entry point and its `gate` fixture. A project's root conftest.py loads this module."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from flce.bench.errors import BenchError
from flce.bench.gate.changes import TIME_LIMIT
from flce.bench.gate.meter import GateMeter
from flce.bench.gate.options import add_options
from flce.bench.gate.reference import Reference, Revision, StoredRun
from flce.bench.gate.run import GateRun
from flce.bench.gate.summary import write_summary
from flce.bench.measure import Step

NO_GPU = "the perf tests need a CUDA GPU, and none is available"
_RUN = pytest.StashKey[GateRun]()
_COMPARE = pytest.StashKey[str | bool]()  # a run's ID, True for the baseline, or False


def find_meter() -> GateMeter | None:
    return GateMeter() if torch.cuda.is_available() else None


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def _strict_flags(config: pytest.Config) -> list[str]:
    """Return the flags under which a run must measure or fail."""
    given = {
        "--renew-baseline": config.getoption("renew_baseline"),
        "--gate-against": config.getoption("gate_against") is not None,
        "--benchmark-compare": config.stash[_COMPARE] is not False,
    }
    return [flag for flag, present in given.items() if present]


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """Refuse what would pass without measuring, before xdist starts any worker."""
    option, given = config.getoption, config.getoption("benchmark_compare")
    compare = config.stash[_COMPARE] = False if given == [] else given
    config.option.benchmark_compare = []  # or pytest-benchmark would look in its own folder now
    for flag in ("--gate-summary", "--benchmark-json"):
        if isinstance(path := option(flag), Path):
            _check_output(flag, path)
    if not (flags := _strict_flags(config)):
        return
    flag, *others = flags
    obstacles = {
        "xdist, which turns benchmarks off": option("dist", "no") != "no"
        or "PYTEST_XDIST_WORKER" in os.environ,
        "--benchmark-disable": option("benchmark_disable") and not option("benchmark_enable"),
        "--benchmark-skip": option("benchmark_skip") and not option("benchmark_only"),
        "--benchmark-compare-fail": option("benchmark_compare_fail") and compare is False,
        **dict.fromkeys(others, True),
    }
    for obstacle, present in obstacles.items():
        if present:
            raise pytest.UsageError(f"{flag} cannot be combined with {obstacle}")
    if isinstance(compare, str):
        _check_run_id(compare)
    if find_meter() is None:
        raise pytest.UsageError(f"{flag}: {NO_GPU}")


def _check_output(flag: str, path: Path) -> None:
    """Now, and not after minutes of measuring."""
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
    compare = config.stash[_COMPARE]
    return StoredRun(config, meter, compare) if compare else Reference(config, meter)


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    meter = find_meter()
    if meter is None:
        write_summary(config, [f"Nothing was measured: {NO_GPU}."])
        return
    try:
        reference = _reference(config, meter)
    except BenchError as error:
        raise pytest.UsageError(str(error)) from None
    config.stash[_RUN] = GateRun(config, meter, next(iter(_strict_flags(config)), None), reference)
    config.pluginmanager.register(config.stash[_RUN], "flce-gate-run")


@pytest.fixture
def _gate_run(request: pytest.FixtureRequest) -> GateRun:
    if _RUN not in request.config.stash:
        pytest.skip(NO_GPU)
    return request.config.stash[_RUN]


@pytest.fixture
def gate(request: pytest.FixtureRequest, _gate_run: GateRun, benchmark: Any) -> Callable[..., None]:
    """Return `gate(step, calibration, time_limit=...)`, which a perf test calls once."""
    if benchmark.disabled:
        pytest.skip("benchmarks are disabled")

    def measure(step: Step, calibration: Step, time_limit: float = TIME_LIMIT) -> None:
        try:
            _gate_run.measure(request.node.nodeid, benchmark, step, calibration, time_limit)
        except BenchError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None

    return measure
