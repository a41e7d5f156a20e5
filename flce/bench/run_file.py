"""Read and validate the JSON file of one run of the gate: a baseline, or an entry of a history."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flce.bench.errors import BenchError

FORMAT_KEY, FORMAT_VERSION = "flce_format", 1
ORDINARY_KEY = "flce_ordinary"  # lists the benchmarks that are not cases of the gate
_JSON_TYPES = {str: "a string", bool: "a boolean", list: "a list", dict: "an object"}


class Entry:
    """A JSON value and its path in the file. Every failed check is a ValueError that names it."""

    def __init__(self, value: Any, path: str = "") -> None:
        self.value, self.path = value, path

    def __contains__(self, key: str) -> bool:
        return key in self.typed(dict)

    def __getitem__(self, key: str) -> "Entry":
        path = f"{self.path}.{key}" if self.path else key
        if key not in self:
            raise ValueError(f"{path} is missing")
        return Entry(self.value[key], path)

    def elements(self) -> list["Entry"]:
        return [Entry(value, f"{self.path}.{at}") for at, value in enumerate(self.typed(list))]

    def typed(self, kind: type, nullable: bool = False) -> Any:
        if not (isinstance(self.value, kind) or (nullable and self.value is None)):
            raise self.error(_JSON_TYPES[kind])
        return self.value

    def number(self) -> Any:
        if type(self.value) not in (int, float) or not 0 <= self.value <= sys.float_info.max:
            raise self.error("a finite number, at least 0")
        return self.value

    def error(self, expected: str) -> ValueError:
        return ValueError(f"{self.path or 'the file'} must be {expected}, got {self.value!r:.60}")


@contextlib.contextmanager
def reading(path: Path, advice: str, encoding: str | None = None) -> Iterator[Entry]:
    """Yield the file's content. Any failed check inside becomes one line that ends in `advice`."""
    try:
        run = Entry(json.loads(path.read_text(encoding) if encoding else path.read_bytes()))
        if (version := run[FORMAT_KEY].value) != FORMAT_VERSION:
            raise BenchError(f"{path} has format {version!r}; this flce reads {FORMAT_VERSION}")
        yield run
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise BenchError(f"{path} is damaged (not JSON: {error}); {advice}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise BenchError(f"{path} is damaged ({error}); {advice}") from None


def cases_of(run: Entry) -> dict[str, Entry]:
    """Return the gate's cases by test id, without the ordinary benchmarks."""
    ordinary = run[ORDINARY_KEY].typed(list) if ORDINARY_KEY in run else []
    cases = {}
    for benchmark in run["benchmarks"].elements():
        if (test := benchmark["fullname"].typed(str)) in cases:
            raise ValueError(f"{test} is there twice")
        if test not in ordinary:
            cases[test] = Entry(benchmark.value, test)
    return cases
