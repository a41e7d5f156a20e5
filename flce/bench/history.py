"""A history: a folder with one file for each run of the gate, in the format of its baselines."""

import json
import math
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, NamedTuple

from flce.bench.errors import BenchError
from flce.bench.measure import MIB

FIGURES = {  # each one's label and unit
    "time_ratio": ("time / calibration", 1),
    "peak_bytes": ("peak memory (MiB)", MIB),
    "launches": ("launches", 1),
    "host_ratio": ("host time ratio", 1),
    "compile_seconds": ("compile time (s)", 1),
}
_REQUIRED_FIGURES = ("time_ratio", "peak_bytes")
_TYPES = {str: "string", bool: "boolean", float: "number", list: "list", dict: "dictionary"}


class Run(NamedTuple):
    gpu: str
    commit: str | None
    dirty: bool | None
    time: datetime  # in UTC
    cases: dict[str, dict[str, float]]  # each one's figures


def read_runs(folder: Path) -> list[Run]:
    """Return every run under `folder`, oldest first."""
    files = [path for path in sorted(folder.rglob("[!.]*")) if path.is_file()]
    runs = [_read_run(path) for path in files if _is_json(path)]
    if not any(run.cases for run in runs):
        raise BenchError(f"{folder} holds no JSON file of the gate's with a measured case")
    return sorted(runs, key=lambda run: run.time)


def _is_json(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".json" or file.read(1) == b"{"


def _read_run(path: Path) -> Run:
    try:
        return _parse(json.loads(path.read_bytes(), parse_int=float))
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        cause = f"not JSON: {error}"
    except ValueError as error:
        cause = str(error)
    raise BenchError(f"{path} is not a readable run ({cause}); mend it or move it away")


def _field(value: Any, where: str, kind: type, nullable: bool = False) -> Any:
    """Return the value at a dotted path. A number must be a figure: finite, and not negative."""
    try:
        for key in filter(None, where.split(".")):
            value = value[int(key) if key.isdigit() else key]
    except (LookupError, TypeError):
        raise ValueError(f"{where}: Field required") from None
    if not (isinstance(value, kind) or (nullable and value is None)):
        raise ValueError(f"{where or 'top level'}: Input should be a valid {_TYPES[kind]}")
    if isinstance(value, float) and not 0 <= value < math.inf:
        raise ValueError(f"{where}: Input should be a finite number, at least 0")
    return value


def _parse(run: Any) -> Run:
    if _field(run, "", dict).get("flce_format") != 1:
        raise ValueError("flce_format: Input should be 1")
    gpu, stamp = _field(run, "machine_info.gpu", str), _field(run, "datetime", str)
    commit = _field(run, "commit_info.id", str, nullable=True)
    dirty = _field(run, "commit_info.dirty", bool, nullable=True)
    try:
        time = datetime.fromisoformat(stamp.replace("Z", "+00:00"))  # Python 3.10 takes no Z
        time = time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        raise ValueError(f"datetime: Input should be a valid datetime, got {stamp!r}") from None
    cases = {}
    ordinary = _field(run, "flce_ordinary", list) if "flce_ordinary" in run else []
    for at in range(len(_field(run, "benchmarks", list))):
        if (name := _field(run, f"benchmarks.{at}.fullname", str)) in cases:
            raise ValueError(f"it repeats the case {name!r}")
        if name in ordinary:
            continue
        held = _field(run, where := f"benchmarks.{at}.extra_info", dict)
        figures = [f for f in FIGURES if f in _REQUIRED_FIGURES or held.get(f) is not None]
        cases[name] = {figure: _field(run, f"{where}.{figure}", float) for figure in figures}
    return Run(gpu, commit, dirty, time, cases)
