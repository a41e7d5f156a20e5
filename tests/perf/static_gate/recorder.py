"""The plugin of the child pytest, which runs the gate's own tests with a `gate` that only traces.

It writes the id of every case there is, and the figures or the error of each wanted one.
"""

import json
from collections import Counter
from pathlib import Path

import pytest
import triton

from static_gate import absent_gpu
from static_gate.compiled import compile_each_once

_PLAN_FIGURES = ("products", "launches", "scratch_bytes", "peak_bytes")
_cases, _traces, _errors = [], {}, {}


def pytest_addoption(parser):
    parser.addoption("--wanted-cases", type=json.loads)
    parser.addoption("--recording", type=Path)


def pytest_configure(config):
    # Without a GPU autocast turns itself off, and the trace would be that of another call.
    config.addinivalue_line("filterwarnings", "error:.*CUDA is not available")
    absent_gpu.install("sm_90")


def pytest_collection_modifyitems(config, items):
    _cases.extend(item.nodeid for item in items if "gate" in item.fixturenames)
    items[:] = [item for item in items if item.nodeid in config.option.wanted_cases]


@pytest.fixture
def gate(request):
    def trace(step, calibration, *_, errors=None, **__):
        assert errors, "a case of this suite must give gate() its errors; see docs/gate.md"
        with absent_gpu.Trace():
            step()  # the gate, too, measures a warm step
        with absent_gpu.Trace() as _traces[request.node.nodeid]:
            step()

    with absent_gpu.cuda_as_meta():
        yield trace


def pytest_runtest_logreport(report):
    if not report.passed:
        _errors[report.nodeid] = f"{report.outcome} on meta tensors:\n{report.longreprtext}"


def pytest_sessionfinish(session, exitstatus):
    if exitstatus not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        return
    compiled = compile_each_once(each for trace in _traces.values() for each in trace.launches)
    figures = {}
    for case in set(session.config.option.wanted_cases) - _errors.keys():
        if case not in _traces or not _traces[case].plans:
            _errors[case] = "never called gate() with a step that calls a function of flce"
            continue
        try:
            figures[case] = _figures(_traces[case], compiled)
        except Exception as error:
            _errors[case] = f"a kernel does not compile for sm_90: {error!r}"
    recording = dict(triton=triton.__version__, cases=_cases, figures=figures, errors=_errors)
    session.config.option.recording.write_text(json.dumps(recording))


def _figures(trace, compiled):
    """A kernel's variants count as one: their spills add up, so that none hides another's."""
    plan = {name: sum(getattr(plan, name) for plan in trace.plans) for name in _PLAN_FIGURES}
    launched = [each.kernel.fn.__name__ for each in trace.launches] + trace.operators
    kernels = {}
    for variant in {each.variant() for each in trace.launches}:
        used = compiled[variant].result()
        kernel = kernels.setdefault(used["kernel"], {"spilled_bytes": 0, "shared_bytes": 0})
        kernel["spilled_bytes"] += used["spilled"]
        kernel["shared_bytes"] = max(kernel["shared_bytes"], used["shared"])
    return {
        "plan": {"route": "+".join(plan.route for plan in trace.plans), **plan},
        "launched": Counter(launched),
        "kernels": kernels,
    }
