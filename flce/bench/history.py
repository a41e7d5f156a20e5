"""A history: a folder with one file for each run of the gate, in the format of its baselines."""

from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from flce.bench.errors import BenchError
from flce.bench.measure import MIB
from flce.bench.run_file import Entry, cases_of, reading

FIGURES = {  # each one's label and unit
    "time_ratio": ("time / calibration", 1),
    "peak_bytes": ("peak memory (MiB)", MIB),
    "launches": ("launches", 1),
    "host_ratio": ("host time ratio", 1),
    "compile_seconds": ("compile time (s)", 1),
}
_REQUIRED_FIGURES = ("time_ratio", "peak_bytes")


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
    with reading(path, "fix it or move it away") as run:
        return Run(
            gpu=run["machine_info"]["gpu"].typed(str),
            commit=run["commit_info"]["id"].typed(str, nullable=True),
            dirty=run["commit_info"]["dirty"].typed(bool, nullable=True),
            time=_utc_time(run["datetime"]),
            cases={test: _figures(case["extra_info"]) for test, case in cases_of(run).items()},
        )


def _utc_time(stamp: Entry) -> datetime:
    text = stamp.typed(str).replace("Z", "+00:00")  # Python 3.10 cannot parse the Z
    try:
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc)
    except (ValueError, OverflowError):
        raise stamp.error("a date and time") from None


def _figures(info: Entry) -> dict[str, float]:
    present = {name for name, value in info.typed(dict).items() if value is not None}
    return {name: info[name].number() for name in FIGURES if name in {*present, *_REQUIRED_FIGURES}}
