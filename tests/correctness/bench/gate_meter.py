"""A made-up GPU. The base's process imports it too, so it imports nothing of flce."""

import collections
from dataclasses import dataclass, field
from types import SimpleNamespace


@dataclass
class Cost:
    seconds: float = 0.03
    mib: int = 100
    kernels: dict = field(default_factory=lambda: {"one": 1, "two": 1, "three": 1, "tiny": 0.03})
    launches: int = 4
    syncs: int = 0
    host: float = 3e-4
    error: float = 2e-3
    load: float = 0  # another process's share of the card
    compiles: dict = field(default_factory=lambda: {"one": 2.0, "two": 1.0})

    def slow_down(self, kernel, factor):
        before = sum(self.kernels.values())
        self.kernels[kernel] *= factor
        self.seconds *= sum(self.kernels.values()) / before
        return self


class SuppliedMeter:
    """A step returns its `Cost`, or a name under which `costs` has it."""

    def __init__(self):
        self.name, self.slowness, self.host_slowness = "Test GPU", 1.0, 1.0
        self.costs = collections.defaultdict(
            Cost,
            calibration=Cost(0.010),
            small=Cost(0.011),
            large=Cost(0.020, 1000, compiles={"one": 2.0, "three": 4.0}),
            marked=Cost(0.030, 10),
        )
        self.loads, self.jitter = [], 0  # the loads of the next samples
        self.hiccups, self.compile_hiccups, self.windows, self.compiled = [], [], [], []

    def _cost(self, step):
        cost = step.run()
        return self.costs[cost] if isinstance(cost, str) else cost

    def versions(self):
        return {"torch": "2.11", "triton": "3.6", "cuda": "13.0", "driver": "580"}

    def start(self):
        pass

    def release(self):
        pass

    def window(self, steps, seconds):
        calibration, case = map(self._cost, steps)
        self.load = case.load
        self.windows.append(steps[1].run())
        hiccup = self.hiccups.pop(0) if self.hiccups else 1
        return [
            [each * self.slowness * (1 + self.jitter * side / 2) for side in (-1, -1, 0, 1, 1)]
            for each in (calibration.seconds, case.seconds * hiccup)
        ]

    def probe_seconds(self):
        load = self.loads.pop(0) if self.loads else self.load
        return [2e-4] * 9 + [2e-4 + 2e-3 * load / (1 - load)]

    def peak_bytes(self, step):
        return self._cost(step).mib * 2**20

    def profile(self, step, calls):
        cost = self._cost(step)
        scale = self.slowness * cost.seconds / sum(cost.kernels.values())
        seconds = {name: scale * weight for name, weight in cost.kernels.items()}
        return SimpleNamespace(kernel_seconds=seconds, launches=cost.launches, syncs=cost.syncs)

    def host_seconds(self, step, calls):
        return self._cost(step).host * self.host_slowness, 1e-4 * self.host_slowness

    def watch(self, step):
        cost = self._cost(step)
        kernels = {f"{name} {seconds}": name for name, seconds in cost.compiles.items()}
        return ["loss.py:7"] * cost.syncs, kernels

    def compile_seconds(self, kernels):
        self.compiled += kernels
        hiccup = self.compile_hiccups.pop(0) if self.compile_hiccups else 1
        slow = self.host_slowness
        return {each: (float(each.split()[1]) * slow * hiccup, 0.5 * slow) for each in kernels}
