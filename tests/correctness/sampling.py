"""Choose the cases that `make test` runs, and mark the others `slow`.

Of a parametrized test it runs enough cases to take each value of each parameter once, and not
every combination. The marker `quick_cases(n)` lowers that to n cases.
"""

import collections
import math

import pytest

_NOT_SAMPLED = ("gpu", "exhaustive", "slow")
_SEEDS = 3  # one seed is as good as another, so they need not all run


def mark_slow_cases(items):
    tests = collections.defaultdict(list)
    for item in items:
        if hasattr(item, "callspec") and not any(map(item.get_closest_marker, _NOT_SAMPLED)):
            tests[item.nodeid.partition("[")[0]].append(item)
    for cases in tests.values():
        marker = cases[0].get_closest_marker("quick_cases")
        quick = _covering(cases, marker.args[0] if marker else math.inf)
        for case in set(cases) - quick:
            case.add_marker(pytest.mark.slow)


def _covering(cases, most):
    """Take the case whose values have run least, until all have run."""
    values = {case: {(k, repr(v)) for k, v in case.callspec.params.items()} for case in cases}
    runs, quick = collections.Counter(), set()
    wanted = {value for each in values.values() for value in each if value[0] != "seed"}
    least = min(_SEEDS, len(cases)) if "seed" in cases[0].callspec.params else 1
    while len(quick) < most and (len(quick) < least or wanted - runs.keys()):
        case = min(
            values, key=lambda x: (-len(values[x] - runs.keys()), sum(runs[v] for v in values[x]))
        )
        runs.update(values.pop(case))
        quick.add(case)
    return quick
