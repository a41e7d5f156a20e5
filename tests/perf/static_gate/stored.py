"""The file of stored values: by case, its "plan", what it "launched", and "triton" by version."""

import json
import re

from flce.bench.files import write_atomically

RENEW = "`make static-values` (pytest tests/perf -m static --renew-static)"
KERNEL_FIGURES = ("spilled_bytes", "shared_bytes")


def load(path):
    try:
        values = json.loads(path.read_text("utf-8"), object_pairs_hook=_without_repeats)
        for case, entry in values.items():
            kernels = [each for version in entry["triton"].values() for each in version.values()]
            counts = [each[figure] for each in kernels for figure in KERNEL_FIGURES]
            counts += entry["launched"].values()
            if not entry["plan"].keys() or any(type(count) is not int for count in counts):
                raise ValueError(f"{case} has no plan, or a count that is no integer")
    except FileNotFoundError:
        raise ValueError(f"{path.name} is missing; restore it, or make it with {RENEW}") from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{type(error).__name__}: {error}"
        raise ValueError(f"{path.name} is damaged ({cause}); restore it from git") from None
    return values


def _without_repeats(pairs):
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"{repeated[0]} is there twice")
    return dict(pairs)


def without_values(values, triton):
    """Return a line if some case was never stored under this Triton."""
    missing = [case for case, entry in values.items() if triton not in entry["triton"]]
    count = f"{len(missing)} of {len(values)} cases have no values for Triton {triton}"
    return [f"{count}; add them with {RENEW}"] if missing else []


def renewed(values, recording):
    """Return the recording's values, with other Tritons' for the kernels that still run."""
    if left_out := set(recording.cases) - recording.figures.keys():
        count = f"{len(left_out)} of {len(recording.cases)} cases were left out"
        raise ValueError(f"--renew-static needs all of tests/perf, and {count}")
    new = {}
    for case, figures in recording.figures.items():
        versions = {
            version: {name: used for name, used in kernels.items() if name in figures["kernels"]}
            for version, kernels in values.get(case, {}).get("triton", {}).items()
        }
        versions[recording.triton] = figures["kernels"]
        new[case] = {"plan": figures["plan"], "launched": figures["launched"], "triton": versions}
    return new


def save(path, values):
    text = json.dumps(values, indent=1, sort_keys=True)
    # A line for each kernel's figures, so that a diff names the kernel.
    text = re.sub(r'\{\s+("shared_bytes": \d+,)\s+("spilled_bytes": \d+)\s+\}', r"{\1 \2}", text)
    write_atomically(path, f"{text}\n".encode())
