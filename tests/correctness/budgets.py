"""Reach each schedule through `max_scratch`, and measure what a call really takes."""

import dataclasses
import re

import pytest
import torch
from harness import DEVICE

import flce
from flce.bench.measure import CpuMeter, GpuMeter, Step
from flce.plan.call import plan_call
from flce.plan.devices import Device
from flce.plan.linear import plan_linear

H100 = Device("cuda", has_triton=True, architecture="sm_90", sms=132)


def meta_call(tokens=16384, hidden=4096, vocab=128256, dtype=torch.bfloat16, frozen=False):
    input, head = (
        torch.empty(rows, hidden, dtype=dtype, device="meta") for rows in (tokens, vocab)
    )
    target = torch.empty(tokens, dtype=torch.int64, device="meta")
    return input.requires_grad_(), head.requires_grad_(not frozen), target


def explained_on(device, *sizes, dtype=torch.bfloat16, frozen=False, max_scratch=None, **options):
    """Return the plan of `linear_cross_entropy` on a device that need not be there."""
    call = meta_call(*sizes, dtype=dtype, frozen=frozen)
    spec = flce.explain(*call, **{**options, "backend": "auto"}).passes[0].spec
    budget = {"least_scratch": True} if max_scratch == "least" else {"max_scratch": max_scratch}
    checked = dataclasses.replace(spec.options, backend=options.get("backend", "auto"), **budget)
    return plan_call(plan_linear, spec._replace(device=device, options=checked))


def stages_of(plan):
    return [placed.stage for step in plan.passes for placed in step.stages]


def traits_of(plan):
    """Name what is special in a plan's stages."""
    stages = stages_of(plan)
    first, sweeps = stages[0], [x for x in stages if x.kind == "sweep"]
    traits = {
        "sliced dX": first.with_input and first.is_sliced,
        "sliced loss": not first.makes_gradients and first.is_sliced,
        "two passes": 0 < len(first.trained) < len(first.classes) and not first.keeps,
        "in place": first.kept_at is not None,
        "moved": any(part.moved for stage in stages for part in stage.cuts),
        "kept": plan.passes[0].schedule == "kept",
        "own sums": any(stage.sums for stage in stages),
        "room": any(
            x.owner == "room" for s in plan.passes for p in s.stages for x in p.buffers.values()
        ),
        "shrinking sweeps": len(sweeps) > 1,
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
        assert measured_scratch(call, leaves) <= plan.scratch_bytes, stages_of(plan)
