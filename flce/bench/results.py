"""The results file: a CSV with the columns of Liger's benchmark data."""

import csv
import io
import json
from pathlib import Path

from flce.bench.errors import BenchError
from flce.bench.files import write_atomically
from flce.bench.spreadsheet import as_text, read_table

COLUMNS = (
    "kernel_name",
    "kernel_provider",
    "kernel_operation_mode",
    "metric_name",
    "metric_unit",
    "x_name",
    "x_label",
    "x_value",
    "y_value_50",
    "y_value_20",
    "y_value_80",
    "extra_benchmark_config_str",
    "gpu_name",
    "timestamp",
    "liger_version",
)
Y_COLUMNS = ("y_value_50", "y_value_20", "y_value_80")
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


def rows_so_far(path: Path) -> list[Row]:
    """Like `read_rows`, for a file to merge into, which may be missing or empty."""
    return read_rows(path) if path.exists() and path.stat().st_size else []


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
    """Add rows to the file, and return how many gave way to a row that it already held."""
    rows, kept = rows_so_far(path), 0
    # A note that a provider failed is no result: any newer attempt replaces it.
    retried = {_case(row) for row in new_rows}
    rows = [row for row in rows if row["metric_name"] != STATUS or _case(row) not in retried]
    places = {(_case(row), row["metric_name"]): at for at, row in enumerate(rows)}
    for row in new_rows:
        at = places.get((_case(row), row["metric_name"]))
        if at is None:
            rows.append(row)
        elif overwrite:
            rows[at] = {**rows[at], **row}
        else:
            kept += 1

    columns = list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)]))
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [as_text(cell) for cell in cells]
        for cells in [columns, *([row.get(name, "") for name in columns] for row in rows)]
    )
    write_atomically(path, text.getvalue().encode())
    return kept
