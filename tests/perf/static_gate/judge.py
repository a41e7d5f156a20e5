"""A case's figures against its stored values."""

from flce.problem import GPU_MODELS
from static_gate.stored import KERNEL_FIGURES, RENEW

SHARED_BYTES = GPU_MODELS["sm_90"].shared_bytes


def judge(values, case, figures, triton):
    """Return the failures and the warnings, a line each."""
    if case not in values:
        return [f"new or renamed: it has no stored values; add them with {RENEW}"], []
    stored = values[case]
    failures = [
        *_changes("plan's {}", stored["plan"], figures["plan"], None),
        *_changes("launches of {}", stored["launched"], figures["launched"], 0),
    ]
    growth, gains = _compare_kernels(stored["triton"], figures["kernels"], triton)
    warnings = [f"{case}: {gain}; keep the gain with {RENEW}" for gain in gains]
    if any(triton in entry["triton"] for entry in values.values()):
        failures += growth
    else:  # the compiler alone may be the cause
        warnings += [f"{case}: {line}" for line in growth]
        warnings.append(
            f"Triton {triton} has no stored values, so a new spill or more shared memory "
            f"only warns; add them with {RENEW}"
        )
    if failures:
        failures.append(f"If that is intended, renew the stored values with {RENEW}")
    return [*beyond_the_card(figures), *failures], warnings


def beyond_the_card(figures):
    return [
        f"shared_bytes of {name}: {used['shared_bytes']}, and sm_90 has {SHARED_BYTES}"
        for name, used in figures["kernels"].items()
        if used["shared_bytes"] > SHARED_BYTES
    ]


def _changes(label, stored, now, absent):
    return [
        f"{label.format(name)}: stored {stored.get(name, absent)}, now {now.get(name, absent)}"
        for name in sorted({*stored, *now})
        if stored.get(name, absent) != now.get(name, absent)
    ]


def _compare_kernels(versions, kernels, triton):
    """A kernel with no values under this Triton is held to its worst under any other."""
    growth, gains = [], []
    for name, used in sorted(kernels.items()):
        known = {version: stored[name] for version, stored in versions.items() if name in stored}
        for figure in KERNEL_FIGURES:
            worst = max(known, key=lambda version: known[version][figure], default=triton)
            version = triton if triton in known else worst
            old = known[version][figure] if known else 0
            source = "" if version == triton else f" (under {version})"
            line = f"{figure} of {name}, Triton {triton}: stored {old}{source}, now {used[figure]}"
            if used[figure] > old:
                growth.append(line)
            elif used[figure] < old and version == triton:
                gains.append(line)
    return growth, gains
