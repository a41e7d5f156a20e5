"""CSV as spreadsheets save it and as they open it."""

import csv
import io
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import charset_normalizer

from flce.bench.errors import BenchError
from flce.bench.files import write_atomically

_NOT_TEXT = "is not text in a known encoding; save it as CSV in UTF-8"
_DELIMITERS = ",;\t|"
_FORMULA = re.compile(r"'*\s*[=+\-@]|'*[\t\r]")
_PLAIN_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
_GROUPING_SPACE = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3})")
_NUMBER_WITH = {
    mark: re.compile(rf"[+-]?([1-9]\d{{0,2}}(\{group}\d{{3}})+|\d*)(\{mark}\d*)?([eE][+-]?\d+)?")
    for mark, group in (".,", ",.")
}


def write_table(path: Path, first_columns: Sequence[str], rows: list[dict[str, str]]) -> None:
    columns = list(dict.fromkeys(itertools.chain(first_columns, *rows)))
    lines = [columns, *([row.get(name, "") for name in columns] for row in rows)]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_text, cells) for cells in lines)
    write_atomically(path, text.getvalue().encode())


def _as_text(cell: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run. `read_table` takes it off."""
    return f"'{cell}" if _FORMULA.match(cell) and not _PLAIN_NUMBER.fullmatch(cell) else cell


def _from_text(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def read_table(
    path: Path, required: Sequence[str], numbers: Sequence[str], numbers_or_names: Sequence[str]
) -> list[dict[str, str]]:
    """Return each row by column name, with the cells of the number columns in plain spelling."""
    delimiter, header, lines = _split(path, _decode(path), required)
    rows: dict[int, dict[str, str]] = {}
    for line, cells in lines:
        if any(cells[len(header) :]) or len(cells) <= max(map(header.index, numbers)):
            raise BenchError(
                f"{path}, line {line}: {len(cells)} cells under {len(header)} columns; "
                f"is the file cut short, or a {delimiter!r} inside a cell not quoted?"
            )
        pairs = itertools.zip_longest(header, map(_from_text, cells), fillvalue="")
        rows[line] = {
            name or f"column {at}": cell for at, (name, cell) in enumerate(pairs, 1) if name or cell
        }
    _respell_numbers(path, rows, numbers, numbers_or_names, delimiter)
    return list(rows.values())


def _decode(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise BenchError(f"cannot read {path}: {error.strerror}") from None
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise BenchError(f"{path} is a workbook, not a CSV file; save it as CSV")
    # With no sample to score, the first encoding that fits wins: a byte-order mark's, UTF-8, then
    # Windows-1252. Scores misread short files with a few symbols, and a merge would save that.
    match = charset_normalizer.from_bytes(
        data,
        cp_isolation=["utf_8", "utf_16", "cp1252"],
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,  # a cell that says "charset=..." declares nothing
    ).best()
    if match is None:
        raise BenchError(f"{path} {_NOT_TEXT}")
    return str(match)


def _split(
    path: Path, text: str, required: Sequence[str]
) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """Find the header, below any title, and return the delimiter, it, and the numbered rows."""

    def named(cells: list[str]) -> list[str]:
        plain = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
        return [
            name if name in required else _from_text(cell.strip())
            for name, cell in zip(plain, cells, strict=True)
        ]

    lines = io.StringIO(text, newline="").readlines()
    found, at, delimiter = min(
        (-len(set(required) & set(named(line.replace('"', "").split(mark)))), at, mark)
        for (at, line), mark in itertools.product(enumerate(lines[:50] or [""]), _DELIMITERS)
    )
    if not found:
        raise BenchError(f"{path} has no column named {', '.join(required)}, or {_NOT_TEXT}")
    reader = csv.reader(lines[at:], delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        header = named(next(reader, []))
        rows = [(at + reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise BenchError(
            f"{path}, line {at + reader.line_num}: {error}; is the file cut short?"
        ) from None
    if missing := [name for name in required if name not in header]:
        raise BenchError(f"{path} has no column named {', '.join(missing)}")
    if repeated := sorted({name for name in header if name and header.count(name) > 1}):
        raise BenchError(f"{path} has more than one column named {', '.join(repeated)}")
    # Two files joined end to end repeat the header.
    return delimiter, header, [row for row in rows if any(row[1]) and named(row[1]) != header]


def _readings(cell: str) -> dict[str, str]:
    """Parse `cell` with each decimal mark, and return the readings that are valid numbers."""
    cell = _GROUPING_SPACE.sub("", cell).replace("\u2212", "-")
    readings = {
        mark: cell.replace("," if mark == "." else ".", "").replace(mark, ".")
        for mark, pattern in _NUMBER_WITH.items()
        if pattern.fullmatch(cell)
    }
    return {mark: plain for mark, plain in readings.items() if _PLAIN_NUMBER.fullmatch(plain)}


def _respell_numbers(
    path: Path,
    rows: dict[int, dict[str, str]],
    numbers: Sequence[str],
    numbers_or_names: Sequence[str],
    delimiter: str,
) -> None:
    cells = [
        (line, name, _readings(row[name]))
        for line, row in rows.items()
        for name in (*numbers, *numbers_or_names)
    ]
    # "1,234" can mean two things, so the file's other numbers decide.
    marks = {mark for _, _, readings in cells if len(readings) == 1 for mark in readings}
    for line, name, readings in cells:
        cell, where = rows[line][name], f"{path}, line {line}"
        if not readings:
            if cell and name in numbers and not _NOT_FINITE.fullmatch(cell):
                raise BenchError(f"{where}: {name} must be a number, got {cell!r}")
            continue
        if len(set(readings.values())) == 1:
            plain = next(iter(readings.values()))
        elif len(marks) == 1:
            plain = readings[next(iter(marks))]
        elif not marks and delimiter == "," and "," not in cell:
            plain = readings["."]
        else:
            raise BenchError(
                f"{where}: {name} {cell!r} could be {' or '.join(readings.values())}; "
                "save the file with one decimal mark and no thousands separators"
            )
        whole = name in numbers_or_names and float(plain).is_integer()
        rows[line][name] = str(int(float(plain))) if whole else plain
