"""The working tree's side of --gate-against: the base's files, its process, and requests to it."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest

from flce.bench.errors import BenchError
from flce.bench.gate import base_main, checkout
from flce.bench.gate.base_server import last_error
from flce.bench.gate.imports import stray_import, twin
from flce.bench.gate.meter import GateMeter, Sample

_EXIT_SECONDS = 10


class Base:
    def __init__(self, config: pytest.Config, meter: GateMeter, revision: str) -> None:
        self.config, self.meter = config, meter
        self.checkout = checkout.top_folder(config.rootpath)
        self.commit = checkout.resolve(self.checkout, revision)
        self.name = f"{revision} ({self.commit[:12]})"
        self.cases: set[str] = set()
        self.selected: set[str] = set()

    def start(self) -> None:
        """Start the process, which collects its tests until `wait` returns."""
        folder = tempfile.TemporaryDirectory(prefix="flce-gate-")
        self.config.add_cleanup(folder.cleanup)
        self.tree, self.log = (Path(folder.name).resolve() / name for name in ("base", "log"))
        checkout.export(self.checkout, self.commit, self.tree)
        order = {
            "checkout": self.checkout,
            "tree": self.tree,
            "arguments": self._arguments(),
            "sys_path": sys.path,
            "meter": _name_in_the_base(type(self.meter)),
        }
        self.connection, theirs = multiprocessing.Pipe()
        with theirs, self.log.open("wb") as log:
            self.process = subprocess.Popen(
                [sys.executable, base_main.__file__, str(theirs.fileno())],
                cwd=self._twin(self.config.rootpath),
                env={**os.environ, "PYTEST_ADDOPTS": ""},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )
        self.config.add_cleanup(self._stop)
        self.connection.send(order)

    def wait(self) -> None:
        self.cases, self.selected = map(set, self._answer("does not import"))

    def sample(self, test: str, with_errors: bool) -> Sample:
        self.meter.release()
        return Sample(**self._ask("sample", (test, with_errors)))

    def compile_seconds(self, kernels: Sequence[str]) -> dict[str, tuple[float, float]]:
        return self._ask("compile", kernels)

    def check_the_working_tree(self) -> None:
        if stray := stray_import(self.checkout):
            raise BenchError(f"the working tree is not what runs: {stray}; install it as editable")

    def _twin(self, path: str | Path) -> Path:
        found = twin(self.config.invocation_params.dir / path, self.checkout, self.tree)
        if found is None:
            raise BenchError(f"{path} is outside the repository {self.checkout}")
        return found

    def _arguments(self) -> list[str]:
        """Return the arguments that select the same tests in the base, which may lack some."""
        config, option = self.config, self.config.getoption
        files = [self._twin(argument.partition("::")[0]) for argument in config.args]
        paths = [str(path) for path in dict.fromkeys(files) if path.exists()]
        if not paths:
            raise BenchError(f"the base {self.name} has no {' or '.join(config.args)}")
        arguments = [*paths, f"--rootdir={self._twin(config.rootpath)}"]
        if option("inifilename"):
            arguments.append(f"--config-file={self._twin(option('inifilename'))}")
        arguments += ["-k", option("keyword"), "-m", option("markexpr")]
        arguments += [f"--import-mode={option('importmode')}"]
        arguments += [f"--override-ini={each}" for each in option("override_ini") or ()]
        arguments += [f"--deselect={each}" for each in option("deselect") or ()]
        arguments += [f"--ignore={self._twin(each)}" for each in option("ignore") or ()]
        arguments += [f"--ignore-glob={self._twin(each)}" for each in option("ignore_glob") or ()]
        return [*arguments, *(word for each in option("plugins") for word in ("-p", each))]

    def _ask(self, request: str, argument: Any) -> Any:
        with contextlib.suppress(OSError):  # if it has died, `_answer` says so
            self.connection.send((request, argument))
        return self._answer("has stopped")

    def _answer(self, if_silent: str) -> Any:
        try:
            result, error = self.connection.recv()
        except (EOFError, OSError):
            self._stop()
            cause = last_error(self.log.read_text("utf-8", "replace"))
            result, error = None, f"{if_silent}: {cause} (exit status {self.process.returncode})"
        if error:
            raise BenchError(f"the base {self.name} {error}".replace(f"{self.tree}/", ""))
        return result

    def _stop(self) -> None:
        self.connection.close()
        try:
            self.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def _name_in_the_base(meter: type) -> str:
    return f"{meter.__module__.replace('flce.bench', base_main.ALIAS, 1)}:{meter.__qualname__}"
