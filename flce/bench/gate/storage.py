"""Store the gate's cases through pytest-benchmark, without affecting ordinary benchmarks."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
from pytest_benchmark.utils import safe_dumps

from flce.bench.errors import BenchError
from flce.bench.files import slug, write_atomically
from flce.bench.gate import baselines, checkout
from flce.bench.gate.meter import GateMeter
from flce.bench.run_file import FORMAT_KEY, FORMAT_VERSION, ORDINARY_KEY


def benchmark_session(config: pytest.Config) -> Any:
    return config._benchmarksession  # type: ignore[attr-defined]


def load_for_comparison(config: pytest.Config, run: str | bool) -> None:
    """Add a run to those that pytest-benchmark shows and checks under --benchmark-compare-fail."""
    session = benchmark_session(config)
    earlier, session.compare = session.compared_mapping, run
    session.handle_loading()
    # One file may hold both kinds, and be named in two ways.
    runs = {**earlier, **session.compared_mapping}
    root = getattr(session.storage, "path", Path())
    distinct = {(root / x if (root / x).exists() else Path(x)).resolve(): x for x in runs}
    session.compared_mapping = {path: runs[path] for path in distinct.values()}


class Storage:
    """pytest-benchmark files its runs by Python version; what matters to a case is the GPU."""

    def __init__(self, config: pytest.Config, meter: GateMeter) -> None:
        self.config, self.meter, self.session = config, meter, benchmark_session(config)
        if not hasattr(self.session.storage, "path"):
            raise BenchError("the gate needs a folder as --benchmark-storage")
        self.folder = Path(self.session.storage.path) / slug(meter.name)
        self.commit = checkout.Commit()
        self.entries: dict[str, Any] = {FORMAT_KEY: FORMAT_VERSION}
        self.cases: Collection[str] = ()

    @contextmanager
    def for_cases(self) -> Iterator[None]:
        """Inside, pytest-benchmark uses the GPU's folder and writes the gate's format."""
        session, own = self.session, self.session.machine_id
        session.machine_id = session.storage.default_machine_id = self.folder.name
        self.config.pluginmanager.register(self)
        try:
            yield
        finally:
            self.config.pluginmanager.unregister(self)
            session.machine_id = session.storage.default_machine_id = own

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, str]:
        return {"gpu": self.meter.name, **self.meter.versions()}  # and no host name

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_generate_commit_info(self) -> dict[str, Any]:
        return self.commit._asdict()

    @pytest.hookimpl(optionalhook=True)
    def pytest_benchmark_update_json(self, output_json: dict[str, Any]) -> None:
        output_json.update(self.entries)
        names = [each["fullname"] for each in output_json["benchmarks"]]
        if ordinary := [name for name in names if name not in self.cases]:
            output_json[ORDINARY_KEY] = ordinary

    def write_baseline(self, extends: bool) -> Path:
        with self.for_cases():
            run = self._run(self._benchmarks(cases=True), include_data=False)
        run[baselines.RESULT_KEY] = baselines.RENEWED
        text = f"{safe_dumps(run, indent=1)}\n"
        if extends:
            return baselines.extend(
                baselines.renewed_baseline(self.folder, self.meter.name).path, text
            )
        return baselines.renew(self.folder, text)

    def save_kinds_apart(self) -> None:
        """Save a run of both kinds as one file in each kind's folder, under one number."""
        session = self.session
        name, ordinary = session.save or session.autosave, self._benchmarks(cases=False)
        if not (name and ordinary):
            return
        session.save = session.autosave = None  # or pytest-benchmark would save it again
        folder = self.folder.with_name(session.machine_id)
        runs = {folder: self._run(ordinary, session.save_data)}
        if cases := self._benchmarks(cases=True):
            with self.for_cases():
                runs[self.folder] = self._run(cases, session.save_data)
        number = max(map(baselines.next_number, runs))
        for folder, run in runs.items():
            path = folder / f"{number}_{name}.json"
            write_atomically(path, safe_dumps(run, ensure_ascii=True, indent=4).encode())
            session.logger.info(f"Saved benchmark data in: {path}")

    def _benchmarks(self, cases: bool) -> list[Any]:
        return [each for each in self.session.benchmarks if (each.fullname in self.cases) == cases]

    def _run(self, benchmarks: list[Any], include_data: bool) -> dict[str, Any]:
        config, hook = self.config, self.config.hook
        commit = hook.pytest_benchmark_generate_commit_info(config=config)
        hook.pytest_benchmark_update_commit_info(config=config, commit_info=commit)
        run = hook.pytest_benchmark_generate_json(
            config=config,
            benchmarks=benchmarks,
            include_data=include_data,
            machine_info=self.session.get_machine_info(),
            commit_info=commit,
        )
        hook.pytest_benchmark_update_json(config=config, benchmarks=benchmarks, output_json=run)
        return run
