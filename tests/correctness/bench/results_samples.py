"""Rows of a results file, and the text that holds them."""

import csv
import io

from flce.bench.results import COLUMNS


def row(**changes):
    values = [
        *("cross_entropy", "flce", "full", "speed", "ms", "V", "vocabulary size", "4096"),
        *("1234.5", "0.25", "1300.125", '{"N": 8, "dtype": "torch.bfloat16"}', "GPU é"),
        *("2026-01-02 03:04:05", "0.8.7"),
    ]
    return {**dict(zip(COLUMNS, values, strict=True)), **changes}


def as_csv(*rows, delimiter=",", newline="\n"):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, lineterminator=newline)
    writer.writerows([rows[0].keys(), *(each.values() for each in rows)])
    return text.getvalue()
