"""Markdown that reads well in a terminal too."""

import re
from collections.abc import Sequence


def code(text: str) -> str:
    """Return a code span, in which whatever a user wrote stays text."""
    text = " ".join(text.splitlines())
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence, padding = "`" * (longest + 1), " " if longest else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    return [
        "| " + " | ".join(map(str.ljust, row, widths)) + " |"
        for row in (headings, ["-" * width for width in widths], *rows)
    ]
