"""The results file: a CSV with the columns of Liger's benchmark data."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from flce.bench.errors import BenchError
from flce.bench.files import writing
from flce.bench.spreadsheet import read_table, write_table

Y_COLUMNS = ("y_value_50", "y_value_20", "y_value_80")
COLUMNS = (
    "kernel_name",
    "kernel_provider",
    "kernel_operation_mode",
    "metric_name",
    "metric_unit",
    "x_name",
    "x_label",
    "x_value",
    *Y_COLUMNS,
    "extra_benchmark_config_str",
    "gpu_name",
    "timestamp",
    "liger_version",
)
# The metric of a provider that gave no figures. The reason stands in metric_unit.
STATUS = "status"

Row = dict[str, str]


def read_rows(path: Path) -> list[Row]:
    """Return the rows with their numbers spelled as Python spells them, and any other columns."""
    rows = read_table(path, COLUMNS, numbers=Y_COLUMNS, numbers_or_names=("x_value",))
    for row in rows:
        if row["y_value_50"] and not (row["kernel_provider"] and row["metric_name"]):
            raise BenchError(
                f"{path}: the row {row['kernel_name']!r} with y_value_50 {row['y_value_50']} has "
                "no kernel_provider or metric_name; if it is a total, remove it"
            )
    return rows


@contextlib.contextmanager
def locked_rows(path: Path) -> Iterator[list[Row]]:
    """Yield the rows of a file to merge into, which may be missing, while other writers wait."""
    with writing(path) as target:
        tempfile.TemporaryFile(dir=target.parent).close()  # check that the folder is writable
        # Lock a separate file, since each merge replaces the results. Any user may take the lock.
        with FileLock(target.with_name(f".{target.name}.lock"), mode=0o666):
            yield read_rows(path) if target.exists() and target.stat().st_size else []


def canonical_config(row: Row) -> str:
    config = row["extra_benchmark_config_str"]
    try:
        return json.dumps(json.loads(config), sort_keys=True)
    except ValueError:
        return config


def _case(row: Row) -> tuple[str, ...]:
    names = ("kernel_name", "kernel_provider", "kernel_operation_mode", "x_name", "x_value")
    return (*(row[name] for name in names), canonical_config(row), row["gpu_name"])


def merge_rows(path: Path, new_rows: list[Row], overwrite: bool) -> int:
    """Add rows to the file, and return how many were skipped because it already had them."""
    retried, kept = {_case(row) for row in new_rows}, 0
    with locked_rows(path) as rows:
        # A note that a provider failed is not a result, so any newer attempt replaces it.
        rows = [row for row in rows if row["metric_name"] != STATUS or _case(row) not in retried]
        existing = {(_case(row), row["metric_name"]): row for row in rows}
        for row in new_rows:
            if (older := existing.get((_case(row), row["metric_name"]))) is None:
                rows.append(row)
            elif overwrite:
                older.update(row)
            else:
                kept += 1
        write_table(path, COLUMNS, rows)
    return kept
