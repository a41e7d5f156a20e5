"""Which cases the suite has, and which of them the command line chose."""

import fnmatch
import glob
from collections.abc import Iterable
from pathlib import Path

import pytest

from flce.bench.gate.options import is_case


class Selection:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.collected: set[str] = set()
        self.selected: set[str] = set()
        self.skipped_files: set[str] = set()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if is_case(item):
            self.collected.add(item.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.skipped:
            self.skipped_files.add(report.nodeid)

    def _arguments(self) -> list[Path]:
        return [(self.config.invocation_params.dir / each).resolve() for each in self.config.args]

    def _file(self, test: str) -> Path:
        return (self.config.rootpath / test.partition("::")[0]).resolve()

    def _is_asked_for(self, test: str) -> bool:
        """Return whether the command line names the test's file whole, or a folder above it."""
        return any(self._file(test).is_relative_to(each) for each in self._arguments())

    def is_ignored(self, test: str) -> bool:
        option, start = self.config.getoption, self.config.invocation_params.dir
        paths = [glob.escape(str((start / each).resolve())) for each in option("ignore") or ()]
        patterns = [str((start / each).resolve()) for each in option("ignore_glob") or ()]
        places = [str(place) for place in (self._file(test), *self._file(test).parents)]
        return any(fnmatch.filter(places, each) for each in (*paths, *patterns))

    def is_skipped(self, test: str) -> bool:
        return test.partition("::")[0] in self.skipped_files

    def lost(self, known: Iterable[str]) -> list[str]:
        """Return those of the `known` cases that this run should have found, and has not."""
        return sorted(filter(self._is_asked_for, set(known) - self.collected))

    def is_whole(self, known: Iterable[str]) -> bool:
        """Return whether whole folders are selected, with every `known` case that still exists."""
        return (
            self.selected == self.collected
            and all(each.is_dir() for each in self._arguments())
            and not any(self.config.getoption(x, None) for x in ("ignore", "ignore_glob", "lf"))
            and not any(
                self.is_skipped(test)
                or (self._file(test).exists() and not self._is_asked_for(test))
                for test in known
            )
        )
