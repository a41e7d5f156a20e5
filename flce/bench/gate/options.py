"""The gate's command-line options, and which tests are its cases."""

from pathlib import Path

import pytest


def add_options(parser: pytest.Parser) -> None:
    group = parser.getgroup("flce", "flce's perf gate")
    group.addoption(
        "--renew-baseline",
        action="store_true",
        help="Measure all the cases and, if all of them pass, replace this GPU's baseline.",
    )
    group.addoption(
        "--extend-baseline",
        action="store_true",
        help="Measure only the cases that this GPU's baseline lacks, and add them to it.",
    )
    group.addoption(
        "--gate-against",
        metavar="REF",
        help="Measure a git revision and the working tree in turn, and fail what has regressed.",
    )
    group.addoption(
        "--gate-summary", type=Path, metavar="PATH", help="Write the results as a Markdown table."
    )


def is_static(item: pytest.Item) -> bool:
    return item.get_closest_marker("static") is not None


def is_ordinary_benchmark(item: pytest.Item) -> bool:
    fixtures = getattr(item, "fixturenames", ())
    return "benchmark" in fixtures and "_gate_run" not in fixtures


def is_case(item: pytest.Item) -> bool:
    """`gate` needs `_gate_run`; a project may well have something else named gate."""
    return "_gate_run" in getattr(item, "fixturenames", ()) and not is_static(item)
