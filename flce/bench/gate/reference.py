"""What a run compares with: nothing, a stored run, or a git revision that it measures as well."""

import contextlib
import functools
import shlex
from pathlib import Path

import pytest

from flce.bench.errors import BenchError
from flce.bench.gate import baselines
from flce.bench.gate.against import Base
from flce.bench.gate.figures import Figures
from flce.bench.gate.judge import Sampler
from flce.bench.gate.markdown import code
from flce.bench.gate.meter import GateMeter
from flce.bench.gate.selection import Selection
from flce.bench.gate.storage import Storage, load_for_comparison

_RENEW = "renew the baseline with --renew-baseline"
_EXTEND = "add it with --extend-baseline, or replace all with --renew-baseline"


class Reference:
    """No reference: the run only measures."""

    name: str | None = None
    base: Base | None = None

    def __init__(self, config: pytest.Config, meter: GateMeter) -> None:
        self.config, self.meter = config, meter
        self.notes: list[str] = []
        self.storage = Storage(config, meter)
        self.folder = self.storage.folder

    def shown(self, path: Path) -> str:
        path, root = path.resolve(), self.config.rootpath.resolve()
        return str(path.relative_to(root) if path.is_relative_to(root) else path)

    def recorded_cases(self) -> list[str]:
        with contextlib.suppress(BenchError):  # a renewal is how one replaces a damaged baseline
            return list(baselines.renewed_baseline(self.folder, self.meter.name).cases)
        return []

    def start(self, selection: Selection) -> dict[str, str]:
        """Get ready to measure. Return a failure message for each missing case."""
        self.meter.start()
        return {}

    def of(self, test: str) -> Figures | Sampler | None:
        return None

    def check(self, test: str) -> None:
        """Raise if a case that was just measured cannot be trusted to have passed."""


class StoredRun(Reference):
    def __init__(self, config: pytest.Config, meter: GateMeter, compare: str | bool) -> None:
        super().__init__(config, meter)
        if isinstance(compare, str):
            with self.storage.for_cases():
                path = baselines.named_run(compare, self.storage.session.storage.query(compare))
            self.run = baselines.load(path, meter.name)
        else:
            self.run = baselines.renewed_baseline(self.folder, meter.name)
            if (latest := baselines.saved_runs(self.folder)[-1]) != self.run.path:
                self.notes.append(
                    f"The later run {code(latest.name)} is no baseline; "
                    f"--benchmark-compare={latest.name[:4]} compares with it."
                )
        self.name = self.shown(self.run.path)
        if self.run.result is None:
            self.notes.append("The reference does not say whether its own run passed.")
        elif self.run.result not in (baselines.RENEWED, "passed"):
            self.notes.append(f"The reference's own run is marked {code(str(self.run.result))}.")

    def start(self, selection: Selection) -> dict[str, str]:
        with self.storage.for_cases():
            load_for_comparison(self.config, str(self.run.path))
        lost = selection.lost(self.run.cases)
        if left_out := self.run.cases.keys() - selection.selected - set(lost):
            self.notes.append(f"Not selected, so not checked: {len(left_out)} baseline cases.")
        self.meter.start()
        return dict.fromkeys(lost, f"in the baseline, but removed or renamed; {_RENEW}")

    def of(self, test: str) -> Figures | None:
        return self.run.cases.get(test)

    def check(self, test: str) -> None:
        if test not in self.run.cases:
            raise BenchError(f"new or renamed: not in {self.run.path.name}; {_EXTEND}")


class Extension(Reference):
    """The run measures only what the baseline lacks, so the other cases' figures do not move."""

    def start(self, selection: Selection) -> dict[str, str]:
        baseline = baselines.renewed_baseline(self.folder, self.meter.name)
        if changed := baselines.other_libraries(baseline.path, self.meter.versions()):
            raise BenchError(f"{baseline.path.name} was measured with {changed}; {_RENEW}")
        selection.selected -= baseline.cases.keys()
        if not selection.selected:
            raise BenchError(f"{baseline.path.name} already has all the selected cases")
        return super().start(selection)


class Revision(Reference):
    base: Base

    def __init__(self, config: pytest.Config, meter: GateMeter, revision: str) -> None:
        super().__init__(config, meter)
        self.base = Base(config, meter, revision)
        self.name = self.base.name

    def start(self, selection: Selection) -> dict[str, str]:
        self.base.check_the_working_tree()
        self.base.start()
        self.meter.start()
        self.base.wait()
        if not selection.selected & self.base.cases:
            raise BenchError(f"the base {self.name} has none of the selected cases")
        added = sorted(selection.selected - self.base.cases)
        self.notes += [f"Only in the working tree, so not compared: {code(x)}" for x in added]
        if left_out := selection.collected - selection.selected:
            self.notes.append(f"Not selected, so not checked: {len(left_out)} cases.")
        return {
            test: "its file is skipped, which --gate-against forbids"
            if selection.is_skipped(test)
            else "in the base, but removed or renamed; if that is intended, "
            f"pass --deselect {shlex.quote(test)}"
            for test in selection.lost(self.base.selected)
        }

    def of(self, test: str) -> Sampler | None:
        return functools.partial(self.base.sample, test) if test in self.base.cases else None

    def check(self, test: str) -> None:
        self.base.check_the_working_tree()  # a test may import only once it runs
