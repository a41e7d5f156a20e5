"""The gate's limits, and the comparison of a case's figures with its reference's."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from flce.bench.gate.figures import Figures
from flce.bench.gate.renames import renames
from flce.bench.measure import MIB

TIME_LIMIT = 0.04
MEMORY_LIMIT = 0.01
HOST_LIMIT = 0.75
COMPILE_LIMIT = 0.5
# An error may grow by a share of itself, plus what another order of float32 sums can change.
ERROR_LIMIT, ERROR_SLACK = 0.2, 1e-5
# How much one kernel may grow, and how much it may add to the call, as fractions of the case's time
# limit. A kernel fails only if it exceeds both, because small kernels jitter more.
KERNEL_GROWTH, KERNEL_COST = 0.75, 0.25
_MOST_KERNEL_SHARE = 0.75  # the call's own limit guards a larger one
_KERNELS_SHOWN = 3

GATED = {  # by figure: its name in messages
    "time_ratio": "time / calibration",
    "peak_bytes": "peak memory",
    "launches": "launches",
    "syncs": "host syncs",
    "host_ratio": "host time / calibration",
    "compilations": "compilations",
    "compile_ratio": "cold compile time / calibration",
    "kernel_seconds": "each kernel's time",
    "errors": "accuracy",
}


class Change(NamedTuple):
    figure: str  # a key of GATED
    what: str
    old: float
    new: float
    limit: float  # 0 for a count
    unit: str = ""

    @property
    def fraction(self) -> float:
        if self.figure == "errors":  # over its limit just where the error is over `_most_error`
            return ERROR_LIMIT * (self.new - self.old) / (_most_error(self.old) - self.old)
        return self.new / self.old - 1 if self.old else math.inf if self.new else 0.0

    @property
    def regressed(self) -> bool:
        return self.fraction > self.limit

    @property
    def gained(self) -> bool:
        # A kernel also looks quicker beside a slower one.
        return self.figure != "kernel_seconds" and self.fraction < -self.limit

    def __str__(self) -> str:
        if not self.limit:
            return f"{self.what}: baseline {self.old}, now {self.new}"
        if self.figure == "errors":
            limit = _most_error(self.old)
            return f"{self.what}: baseline {self.old:.3g}, now {self.new:.3g}, limit {limit:.3g}"
        return (
            f"{self.what}: baseline {self.old:.4g}{self.unit}, now {self.new:.4g}{self.unit}, "
            f"change {self.fraction:+.1%}, limit {round(100 * self.limit, 1):g}%"
        )


def _most_error(baseline: float) -> float:
    return baseline * (1 + ERROR_LIMIT) + ERROR_SLACK


def changes(old: Figures, new: Figures, time_limit: float) -> list[Change]:
    """Return one for each gated figure that both have."""
    peaks = (old.peak_bytes / MIB, new.peak_bytes / MIB)
    found = [
        Change("time_ratio", GATED["time_ratio"], old.time_ratio, new.time_ratio, time_limit),
        Change("peak_bytes", GATED["peak_bytes"], *peaks, MEMORY_LIMIT, " MiB"),
    ]
    limits = {"launches": 0, "syncs": 0, "compilations": 0, "compile_ratio": COMPILE_LIMIT}
    if not old.syncs:  # with a sync, the host's time includes the GPU's
        limits["host_ratio"] = HOST_LIMIT
    for name, limit in limits.items():
        before, now = getattr(old, name), getattr(new, name)
        if before is not None and now is not None:
            found.append(Change(name, GATED[name], before, now, limit))
    for name, before in (old.errors or {}).items():
        if (now := (new.errors or {}).get(name)) is not None:
            found.append(Change("errors", f"error of {name}", before, now, ERROR_LIMIT))
    if new.time_ratio >= old.time_ratio:  # a quicker call may move work between its kernels
        found += _kernel_changes(old, new, time_limit)
    return found


def _kernel_changes(old: Figures, new: Figures, time_limit: float) -> Iterator[Change]:
    """Compare each kernel with the rest of its call, since both run at the same GPU clock."""
    shares = _shares(new.kernel_seconds)
    for name, share in _under_new_names(_shares(old.kernel_seconds), old, new).items():
        if 0 < share <= _MOST_KERNEL_SHARE and (now := shares.get(name, 1)) < 1:
            limit = time_limit * max(KERNEL_GROWTH, KERNEL_COST / share)
            what = f"kernel {_short(name)} / the other kernels"
            yield Change("kernel_seconds", what, share / (1 - share), now / (1 - now), limit)


def ungated(old: Figures, new: Figures) -> list[str]:
    """Name the figures that were measured, but that the reference lacks."""
    lacking = [x for x in GATED if getattr(old, x) is None and getattr(new, x) is not None]
    if old.errors is not None and (new.errors or {}).keys() - old.errors.keys():
        lacking.append("errors")
    return [GATED[name] for name in lacking]


def lost_errors(old: Figures, new: Figures) -> list[str]:
    lost = [name for name in old.errors or () if name not in (new.errors or ())]
    return [f"no longer measures the error of {', '.join(lost)}"] if lost else []


def renamed_kernels(old: Figures, new: Figures) -> list[str]:
    return [f"{_short(before)} is now {_short(now)}" for before, now in _renames(old, new).items()]


def unmatched_kernels(old: Figures, new: Figures, time_limit: float) -> list[str]:
    """Return a complaint if kernels that only one side has could hide a regression."""
    if old.kernel_seconds is None:
        return []
    before = _under_new_names(_shares(old.kernel_seconds), old, new)
    now = _shares(new.kernel_seconds)
    gone = {name: share for name, share in before.items() if name not in now}
    added = {name: share for name, share in now.items() if name not in before}
    removed = (new.launches or 0) < (old.launches or 0)  # or their launches go by another name
    limit = time_limit * KERNEL_COST
    if sum(added.values()) <= limit and (removed or sum(gone.values()) <= limit):
        return []
    was, became = (
        ", ".join(f"{_short(name)} ({share:.1%})" for name, share in side.items()) or "none"
        for side in (gone, added)
    )
    return [f"unmatched kernels, over {limit:.1%} of the call: baseline {was}, now {became}"]


def unseen_compilations(old: Figures, new: Figures) -> list[str]:
    """Return a complaint if a Triton kernel still runs, but has dropped out of the compile time."""
    if old.kernel_compile_seconds is None or new.kernel_compile_seconds is None:
        return []
    running = old.kernel_compile_seconds.keys() & (new.kernel_seconds or {}).keys()
    if unseen := sorted(running - new.kernel_compile_seconds.keys()):
        return [f"launched past Triton's hooks, so without a compile time: {', '.join(unseen)}"]
    return []


def moved_kernels(old: Figures, new: Figures, compiling: bool) -> str:
    """Name the kernels whose time, or compile time, changed most relative to the calibration."""
    if compiling:
        unit, scale = "s", 1
        before, now = old.kernel_compile_seconds, new.kernel_compile_seconds
        old_ratio, new_ratio = old.compile_ratio or 0, new.compile_ratio or 0
    else:
        unit, scale = "ms", 1000
        before, now = old.kernel_seconds, new.kernel_seconds
        old_ratio, new_ratio = old.time_ratio, new.time_ratio
    before = before and _under_new_names(before, old, new)
    old_shares, new_shares = _shares(before), _shares(now)

    def movement(name: str) -> float:
        return abs(new_shares.get(name, 0) * new_ratio - old_shares.get(name, 0) * old_ratio)

    def state(name: str, seconds: Mapping[str, float] | None) -> str:
        if not seconds or name not in seconds:
            return "none"
        return f"{scale * seconds[name]:.4g} {unit} ({_shares(seconds)[name]:.1%})"

    names = sorted(old_shares | new_shares, key=movement, reverse=True)[:_KERNELS_SHOWN]
    if before is None:
        largest = ", ".join(f"{_short(name)} {state(name, now)}" for name in names)
        return f"largest kernels (the reference has no kernel times): {largest}"
    moved = (f"{_short(name)} {state(name, before)} -> {state(name, now)}" for name in names)
    return f"kernels that moved most: {', '.join(moved)}"


def _renames(old: Figures, new: Figures) -> dict[str, str]:
    return renames(old.kernel_seconds or {}, new.kernel_seconds or {})


def _under_new_names(values: Mapping[str, float], old: Figures, new: Figures) -> dict[str, float]:
    names = _renames(old, new)
    return {names.get(name, name): value for name, value in values.items()}


def _shares(seconds: Mapping[str, float] | None) -> dict[str, float]:
    total = sum((seconds or {}).values()) or 1
    return {name: each / total for name, each in (seconds or {}).items()}


def _short(kernel: str) -> str:
    """C++ templates run to hundreds of characters."""
    name = kernel.removeprefix("void ").replace("at::native::", "")
    return name if len(name) <= 80 else f"{name[:77]}..."
