"""The gate's options and its `gate` fixture. The root conftest.py loads this module."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
import torch

from flce.bench.errors import BenchError
from flce.bench.gate.judge import TIME_LIMIT
from flce.bench.gate.run import PERF_FOLDER, GateRun
from flce.bench.measure import GpuMeter, Step

NO_GPU = "the perf tests need a CUDA GPU, and none is available"
_RUN = pytest.StashKey[GateRun]()
_COMPARE = pytest.StashKey[str | bool]()  # a run's ID, True for the latest, or False


def find_meter() -> GpuMeter | None:
    return GpuMeter() if torch.cuda.is_available() else None


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("flce", "flce's perf gate")
    group.addoption(
        "--renew-baseline",
        action="store_true",
        help=f"Measure all of {PERF_FOLDER} and, if all of it passes, replace this GPU's baseline.",
    )
    group.addoption(
        "--gate-summary", type=Path, metavar="PATH", help="Write the results as a Markdown table."
    )


def _strict_flag(config: pytest.Config) -> str | None:
    """Return the flag, if any, under which a run must measure or fail."""
    if config.getoption("renew_baseline"):
        return "--renew-baseline"
    return None if config.stash[_COMPARE] is False else "--benchmark-compare"


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """Refuse what would pass without measuring, before xdist starts any worker."""
    option, given = config.getoption, config.getoption("benchmark_compare")
    compare = config.stash[_COMPARE] = False if given == [] else given
    config.option.benchmark_compare = []  # or pytest-benchmark would look in its own folder now
    flag = _strict_flag(config)
    if flag is None:
        return
    obstacles = {
        "xdist, which turns benchmarks off": option("dist", "no") != "no"
        or "PYTEST_XDIST_WORKER" in os.environ,
        "--benchmark-disable": option("benchmark_disable") and not option("benchmark_enable"),
        "--benchmark-skip": option("benchmark_skip") and not option("benchmark_only"),
        "--benchmark-compare": flag == "--renew-baseline" and compare is not False,
    }
    for obstacle, present in obstacles.items():
        if present:
            raise pytest.UsageError(f"{flag} cannot be combined with {obstacle}")
    if isinstance(compare, str):
        path = Path(compare.partition("::")[0])
        if compare and path.exists() and path.suffix != ".json":
            raise pytest.UsageError(
                f"--benchmark-compare took {compare!r} as a run's ID; "
                f"put the path first: pytest {compare} --benchmark-compare"
            )
        if not compare or (len(path.parts) > 2 and not path.is_file()):
            raise pytest.UsageError(f"--benchmark-compare={compare} names no saved run")
    if find_meter() is None:
        raise pytest.UsageError(f"{flag}: {NO_GPU}")


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    meter = find_meter()
    if meter is None:
        return
    try:
        config.stash[_RUN] = GateRun(config, meter, _strict_flag(config), config.stash[_COMPARE])
    except BenchError as error:
        raise pytest.UsageError(str(error)) from None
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
        _gate_run.measure(request.node.nodeid, benchmark, step, calibration, time_limit)

    return measure
