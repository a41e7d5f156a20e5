"""A history: a folder with one file for each run of the gate, in the format of its baselines."""

import json
from collections import Counter
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AliasPath, BaseModel, Field, ValidationError, field_validator

from flce.bench.errors import BenchError

_Figure = Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)]


class Figures(BaseModel):
    time_ratio: _Figure
    peak_bytes: _Figure
    launches: _Figure | None = None
    host_ratio: _Figure | None = None
    compile_seconds: _Figure | None = None


class Case(BaseModel):
    fullname: str
    extra_info: Figures


class Run(BaseModel):
    flce_format: Literal[1]
    gpu: str = Field(validation_alias=AliasPath("machine_info", "gpu"))
    commit: str | None = Field(validation_alias=AliasPath("commit_info", "id"))
    dirty: bool | None = Field(validation_alias=AliasPath("commit_info", "dirty"))
    time: datetime = Field(validation_alias="datetime")
    benchmarks: list[Case]

    @field_validator("time")
    @classmethod
    def _in_utc(cls, time: datetime) -> datetime:
        return time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc)


def read_runs(folder: Path) -> list[Run]:
    """Return every run under `folder`, oldest first."""
    files = [path for path in sorted(folder.rglob("[!.]*")) if path.is_file()]
    runs = [_read_run(path) for path in files if _is_json(path)]
    if not any(run.benchmarks for run in runs):
        raise BenchError(f"{folder} holds no JSON file of the gate's with a measured case")
    return sorted(runs, key=lambda run: run.time)


def _is_json(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() == ".json" or file.read(1) == b"{"


def _read_run(path: Path) -> Run:
    try:
        run = Run.model_validate(json.loads(path.read_bytes()))
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc'])) or 'top level'}: {first['msg']}"
    except ValueError as error:
        cause = f"not JSON: {error}"
    else:
        counts = Counter(case.fullname for case in run.benchmarks)
        if not (repeated := [name for name, count in counts.items() if count > 1]):
            return run
        cause = f"it repeats the case {repeated[0]!r}"
    raise BenchError(f"{path} is not a readable run ({cause}); mend it or move it away")
