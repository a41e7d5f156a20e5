"""Baselines: pytest-benchmark's files, in one folder a GPU model, with flce's figures added."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from flce.bench.errors import BenchError
from flce.bench.files import write_atomically
from flce.bench.gate.figures import Figures
from flce.bench.run_file import Entry, cases_of, reading

RESULT_KEY, RENEWED = "flce_result", "renewed"  # or "passed", "partial", "undecided" or "failed"
RENEW = "record one with --renew-baseline"
_NUMBER = "[0-9][0-9][0-9][0-9]"
# pytest-benchmark shows these in its table.
_STATS = ("min", "max", "mean", "stddev", "median", "iqr", "rounds", "iterations", "ops")


class Baseline(NamedTuple):
    path: Path
    cases: dict[str, Figures]  # by test id
    result: str | None  # of the run that wrote it; older runs do not say


def saved_runs(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"{_NUMBER}_*.json"))


def next_number(folder: Path) -> str:
    return f"{max((int(path.name[:4]) for path in saved_runs(folder)), default=0) + 1:04}"


def cases_of_any_gpu(storage: Path) -> set[str]:
    cases: set[str] = set()
    for path in storage.glob(f"*/{_NUMBER}_baseline.json"):
        with contextlib.suppress(BenchError):  # ordinary benchmarks may be saved under this name
            cases.update(load(path).cases)
    return cases


def renewed_baseline(folder: Path, gpu: str) -> Baseline:
    """Return the default for --benchmark-compare. Only a renewal changes it, so it cannot drift."""
    named = [load(path, gpu) for path in sorted(folder.glob(f"{_NUMBER}_baseline.json"))]
    found = [run for run in named if run.result in (RENEWED, None)]  # not --benchmark-save's
    if len(found) > 1:
        names = " and ".join(run.path.name for run in found)
        raise BenchError(
            f"{folder} holds more than one baseline, {names}; "
            "remove all but one, or name one with --benchmark-compare=NUMBER"
        )
    if not found:
        saved = "".join(
            f", name a saved run as in --benchmark-compare={path.name[:4]}"
            for path in saved_runs(folder)[-1:]
        )
        raise BenchError(
            f"no baseline for {gpu} in {folder}; {RENEW}{saved}, or use --gate-against"
        )
    return found[0]


def named_run(name: str, matches: Sequence[Path]) -> Path:
    if len(matches) != 1:
        raise BenchError(f"--benchmark-compare={name} must match one run, got {len(matches)}")
    return matches[0]


def load(path: Path, gpu: str | None = None) -> Baseline:
    """Validate the whole file, since pytest-benchmark would skip a broken run for an older one."""
    with reading(path, RENEW, "utf-8") as run:  # the only encoding that pytest-benchmark reads
        recorded_on = run["machine_info"]["gpu"].typed(str)
        cases = {test: _figures(case) for test, case in cases_of(run).items()}
    if gpu not in (None, recorded_on):
        raise BenchError(f"baseline {path} is for {recorded_on}, not for {gpu}; {RENEW}")
    if not cases:
        raise BenchError(f"baseline {path} holds no cases; {RENEW}")
    return Baseline(path, cases, run.value.get(RESULT_KEY))


def _figures(case: Entry) -> Figures:
    for name in _STATS:
        if name != "ops" or name in case["stats"]:  # pytest-benchmark derives a missing ops
            case["stats"][name].number()
    return Figures.from_json(case["extra_info"])


def renew(folder: Path, run: str) -> Path:
    """Make `run` the folder's latest run and its only baseline. Other saved runs stay."""
    runs = saved_runs(folder)
    older = [path for path in runs if path.stem[5:] == "baseline"]
    if older and older[-1] == runs[-1]:
        path = older.pop()
    else:
        path = folder / f"{next_number(folder)}_baseline.json"
    write_atomically(path, run.encode())
    for replaced in older:
        replaced.unlink()
    return path


def other_libraries(path: Path, versions: dict[str, str]) -> str:
    """Name the baseline's versions of PyTorch and Triton where they are not these."""
    recorded = json.loads(path.read_bytes())["machine_info"]
    names = [name for name in ("torch", "triton") if recorded.get(name) != versions.get(name)]
    return " and ".join(f"{name} {recorded.get(name)}" for name in names)


def extend(path: Path, run: str) -> Path:
    """Add the cases of `run` to a baseline."""
    baseline = json.loads(path.read_bytes())
    baseline["benchmarks"] += json.loads(run)["benchmarks"]
    write_atomically(path, f"{json.dumps(baseline, indent=1)}\n".encode())
    return path
