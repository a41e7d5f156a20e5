"""Reach each schedule through `max_scratch`, and measure what a call really takes."""

import contextlib
import re
from unittest import mock

import pytest
import torch
from harness import DEVICE

import flce.backends.matmul  # before `planning_for` replaces a function that it imports
from flce.bench.measure import CpuMeter, GpuMeter, Step
from flce.plan import ranges
from flce.plan.linear import plan_linear
from flce.problem import Device
from flce.runtime.program import PROGRAMS
from flce.runtime.workspace import FREE_ROWS, buffers_of

H100 = Device("cuda", has_triton=True, architecture="sm_90", sms=132)


def meta_call(tokens=16384, hidden=4096, vocab=128256, dtype=torch.bfloat16, frozen=False):
    input, head = (
        torch.empty(rows, hidden, dtype=dtype, device="meta") for rows in (tokens, vocab)
    )
    target = torch.empty(tokens, dtype=torch.int64, device="meta")
    return input.requires_grad_(), head.requires_grad_(not frozen), target


@contextlib.contextmanager
def planning_for(device):
    """Let `explain` plan for a device that need not be there."""
    with mock.patch("flce.problem.describe", return_value=device):
        yield


def explained_on(device, *sizes, dtype=torch.bfloat16, frozen=False, **options):
    with planning_for(device):
        return flce.explain(*meta_call(*sizes, dtype=dtype, frozen=frozen), **options)


def forget_plans():
    for cached in (
        ranges.plan_pass,
        ranges.plan_with_objective,
        ranges._cached,
        plan_linear,
    ):
        cached.cache_clear()
    PROGRAMS.programs.clear()


def program_of(plan, tokens, **counts):
    return plan.backend.program(plan, plan.run_of(tokens)._replace(**counts))


def phases_of(plan):
    return [placed.phase for step in plan.passes for placed in step.phases]


def traits_of(plan):
    """Name what is special in a plan's phases."""
    phases = phases_of(plan)
    first, recomputes = phases[0], [x for x in phases if x.kind == "recompute"]
    traits = {
        "sliced dX": first.with_dgrad and first.is_sliced,
        "sliced loss": not first.makes_gradients and first.is_sliced,
        "two passes": 0 < len(first.wgrad_classes) < len(first.classes) and not first.saves_exps,
        "in place": first.saved_at is not None,
        "moved": any(part.copied for phase in phases for part in phase.slices),
        "saved": plan.passes[0].schedule == "save",
        "own accumulator": any(phase.accumulator for phase in phases),
        "free rows": first.saved_at is not None
        or any(
            x.owner == FREE_ROWS
            for s in plan.passes
            for p in s.phases
            for x in buffers_of(p.scratch)
        ),
        "shrinking phases": len(recomputes) > 1,
    }
    return {name for name, is_so in traits.items() if is_so}


def least_bytes(explain):
    with pytest.raises(ValueError, match="max_scratch=0 is too small") as refusal:
        explain(max_scratch=0)
    return int(re.search(r"at least (\d+) bytes", str(refusal.value))[1])


def budgets(explain, count):
    """Return so many budgets, evenly on a log scale, from the least to above the default's."""
    least = least_bytes(explain)
    most = 1.5 * max(least, explain().scratch_bytes)
    return [round(least * (most / least) ** (at / (count - 1))) for at in range(count)]


def is_interpreted(route):
    return DEVICE == "cpu" and route in ("fused", "cublas")


def quick_budgets(explain, route):
    """Leave out the budgets whose many launches would take the test minutes."""
    most = 200 if is_interpreted(route.name) else 5000
    choices = budgets(explain, 8)
    return [x for x in choices[:-1] if explain(max_scratch=x).launches <= most] + choices[-1:]


def budget_for(explain, *traits):
    for budget in budgets(explain, 24):
        if set(traits) <= traits_of(explain(max_scratch=budget)):
            return budget
    raise AssertionError(f"no budget gives a plan with {traits}")


def measured_scratch(call, leaves):
    """Return the peak of `call` and its backward, less the results and the gradients."""
    returned, upstream = [], []

    def run():
        results = call()
        results = [results] if isinstance(results, torch.Tensor) else list(results)
        if not upstream:
            upstream.append(torch.ones_like(results[0]))
        if leaves:
            results += torch.autograd.grad(results[0], leaves, upstream)
        returned.append(sum(x.nbytes for x in results if x is not None))

    meter = GpuMeter() if DEVICE == "cuda" else CpuMeter()
    with torch.autograd.set_multithreading_enabled(False):  # its thread frees a gradient late
        run()
        return meter.peak_bytes(Step(run)) - returned[0]


def assert_within(budget, plan, call, leaves):
    assert plan.scratch_bytes <= budget
    if not is_interpreted(plan.route):  # the interpreter holds on to tensors
        assert measured_scratch(call, leaves) <= plan.scratch_bytes, phases_of(plan)
