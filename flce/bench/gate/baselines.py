"""Baselines: pytest-benchmark's files, in one folder a GPU model, with flce's figures added."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_benchmark.stats import normalize_stats

from flce.bench.errors import BenchError
from flce.bench.files import write_atomically
from flce.bench.gate.figures import Figures, check_number

FORMAT_KEY, FORMAT_VERSION = "flce_format", 1
RESULT_KEY, RENEWED = "flce_result", "renewed"  # or "passed", "partial" or "failed"
ORDINARY_KEY = "flce_ordinary"  # the benchmarks of a file that are no cases
RENEW = "record one with --renew-baseline"
_NUMBER = "[0-9][0-9][0-9][0-9]"
_STATS = ("min", "max", "mean", "stddev", "median", "iqr", "rounds", "iterations")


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
    """Return the reference of a bare compare. Only a renewal moves it, so it cannot drift."""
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
    """Read a run whole or not at all: pytest-benchmark would skip a broken one for an older."""
    try:
        run = _a(dict, "the file", json.loads(path.read_text("utf-8")))
        version = run[FORMAT_KEY]
        if version != FORMAT_VERSION:
            raise BenchError(f"{path} has format {version!r}; this flce reads {FORMAT_VERSION}")
        recorded_on = _a(dict, "machine_info", run["machine_info"])["gpu"]
        ordinary = _a(list, ORDINARY_KEY, run.get(ORDINARY_KEY, []))
        cases = _cases(_a(list, "benchmarks", run["benchmarks"]), ordinary)
    except (OSError, ValueError, RecursionError) as error:
        raise BenchError(f"baseline {path} is damaged ({error}); {RENEW}") from None
    except KeyError as error:
        raise BenchError(f"baseline {path} has no {error} entry; {RENEW}") from None
    if gpu not in (None, recorded_on):
        raise BenchError(f"baseline {path} is for {recorded_on}, not for {gpu}; {RENEW}")
    if not cases:
        raise BenchError(f"baseline {path} holds no cases; {RENEW}")
    return Baseline(path, cases, run.get(RESULT_KEY))


def _a(kind: type, name: str, value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"{name} must be a {kind.__name__}, got {type(value).__name__}")
    return value


def _cases(benchmarks: list[Any], ordinary: list[Any]) -> dict[str, Figures]:
    cases = {}
    for case in benchmarks:
        test = _a(str, "fullname", _a(dict, "a benchmark", case)["fullname"])
        if test in ordinary:
            continue
        if test in cases:
            raise ValueError(f"{test} is there twice")
        try:
            cases[test] = Figures.from_json(_a(dict, "extra_info", case["extra_info"]))
            for name in _STATS:  # pytest-benchmark shows them in its table
                check_number(name, _a(dict, "stats", case["stats"])[name])
            check_number("ops", normalize_stats(case["stats"])["ops"])
        except ValueError as error:
            raise ValueError(f"{test}: {error}") from None
    return cases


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
