"""Baselines: pytest-benchmark's files, in one folder a GPU model, with flce's figures added."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pytest_benchmark.stats import normalize_stats

from flce.bench.errors import BenchError
from flce.bench.files import write_atomically

FORMAT_KEY, FORMAT_VERSION = "flce_format", 1
RENEW = "record one with `make baseline`"
_RUNS = "[0-9][0-9][0-9][0-9]_*.json"


class Figures(NamedTuple):
    """What the gate compares. They stand in each benchmark's `extra_info` under these names."""

    time_ratio: float  # to the calibration workload
    peak_bytes: int


class Baseline(NamedTuple):
    path: Path
    cases: dict[str, Figures]  # by test id


def latest_run(folder: Path, gpu: str) -> Path:
    runs = sorted(folder.glob(_RUNS))
    if not runs:
        raise BenchError(f"no baseline for {gpu} in {folder}; {RENEW}")
    return runs[-1]


def named_run(name: str, matches: Sequence[Path]) -> Path:
    if len(matches) != 1:
        raise BenchError(f"--benchmark-compare={name} must match one run, got {len(matches)}")
    return matches[0]


def load(path: Path, gpu: str) -> Baseline:
    """Read a run whole or not at all: pytest-benchmark would skip a broken one for an older."""
    try:
        run = json.loads(path.read_text("utf-8"))
        version = run[FORMAT_KEY]
        if version != FORMAT_VERSION:
            raise BenchError(f"{path} has format {version}; this flce reads {FORMAT_VERSION}")
        recorded_on = run["machine_info"]["gpu"]
        cases = {case["fullname"]: _figures(case) for case in run["benchmarks"]}
    except (OSError, ValueError, TypeError) as error:
        raise BenchError(f"baseline {path} is damaged ({error}); {RENEW}") from None
    except KeyError as error:
        raise BenchError(f"baseline {path} has no {error} entry; {RENEW}") from None
    if recorded_on != gpu:
        raise BenchError(f"baseline {path} is for {recorded_on}, not for {gpu}; {RENEW}")
    if not cases:
        raise BenchError(f"baseline {path} holds no cases; {RENEW}")
    return Baseline(path, cases)


def _figures(case: dict[str, Any]) -> Figures:
    figures = Figures(*(case["extra_info"][name] for name in Figures._fields))
    normalize_stats(case["stats"])  # as pytest-benchmark will, to show the run in its table
    if not (0 < figures.time_ratio < math.inf and 0 <= figures.peak_bytes < math.inf):
        raise ValueError(f"{case['fullname']} has {figures}")
    return figures


def renew(folder: Path, run: str) -> Path:
    """Make `run` the folder's latest run and its only baseline. Other saved runs stay."""
    runs = sorted(folder.glob(_RUNS))
    older = [path for path in runs if path.stem[5:] == "baseline"]
    if older and older[-1] == runs[-1]:
        path = older.pop()
    else:
        path = folder / f"{int(runs[-1].name[:4]) + 1 if runs else 1:04}_baseline.json"
    write_atomically(path, run.encode())
    for replaced in older:
        replaced.unlink()
    return path
