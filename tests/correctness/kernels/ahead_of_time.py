"""Compile what the plans would launch, for a GPU that need not be there.

Run as a script, without TRITON_INTERPRET: `ahead_of_time.py CAPABILITY`. It prints one JSON list
with the resources of each kernel variant, and the call that first needed it.
"""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import flce
from flce.kernels import launch
from flce.linear import distillation
from flce.linear.engines import fused, unfused
from flce.memory import carry_out
from flce.operands import Operands
from flce.plan.call import plan_call
from flce.plan.devices import Device
from flce.plan.divergence import plan_divergence
from flce.plan.linear import plan_linear
from flce.plan.rowwise import plan_cross_entropy
from flce.plan.spec import Layout
from flce.rowwise import passes

VOCAB, HIDDEN = 20001, 128


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def linear(tokens, dtype=torch.bfloat16, bias=False, shift=0, **options):
    head = (zeros(tokens, HIDDEN, dtype=dtype), zeros(VOCAB, HIDDEN, dtype=dtype))
    options["linear_bias"] = zeros(VOCAB, dtype=dtype) if bias else None
    return flce.explain(*head, labels(tokens, shift), **options)


def labels(tokens, shift=0):
    return torch.zeros(shift + tokens, dtype=torch.int64)[shift:]


def usual_calls(tokens, shift):
    logits, head = (
        zeros(shift + tokens, VOCAB)[shift:],
        (zeros(tokens, HIDDEN), zeros(VOCAB, HIDDEN)),
    )
    target, weights = labels(tokens, shift), torch.ones(shift + tokens)[shift:]
    yield plan_linear, linear(tokens, shift=shift, chunk_size=128)
    yield plan_linear, linear(tokens, shift=shift, chunk_size=128, recompute=True)
    yield (
        plan_cross_entropy,
        flce.explain(logits, target, token_weights=weights, of=flce.cross_entropy),
    )
    yield plan_divergence, flce.explain(logits, logits, target, of=flce.jsd)
    yield plan_divergence, flce.explain(*head, *head, target, chunk_size=128, of=flce.linear_jsd)


def rare_calls(capability):
    options = dict(
        bias=True, weight=torch.rand(VOCAB), logit_scale=0.5, z_loss=1e-4, return_stats=True
    )
    yield plan_linear, linear(100, label_smoothing=0.1, **options)
    yield plan_linear, linear(100, softcap=30.0, **options)
    yield plan_linear, linear(100, torch.float16, softcap=30.0, label_smoothing=0.1, **options)
    yield plan_linear, linear(100, torch.float32)
    logits, head = zeros(100, VOCAB), (zeros(100, HIDDEN), zeros(VOCAB, HIDDEN))
    yield plan_divergence, flce.explain(logits, logits, beta=1e-3, of=flce.jsd)
    yield plan_divergence, flce.explain(*head, *head, beta=1e-3, of=flce.linear_jsd)
    scores = flce.explain(*head, labels(100), entropy=True, of=flce.linear_logprobs)
    yield plan_linear, scores
    if capability == 90:
        yield plan_linear, linear(100, softcap=30.0, recompute=True, **options)


def calls(capability):
    """Yield a name, and its calls. "again" differs from "usual" in N and alignment alone."""
    yield "usual", usual_calls(100, 0)
    for shift, tokens in enumerate((1, 16, 129, 257, 1024, 1300)):
        yield "again", usual_calls(tokens, shift)
    yield "rare", rare_calls(capability)


def passes_on(device, planner, plan):
    """Return the passes of the same call on another device. The scores' entropy gets a gradient."""
    for step in plan_call(planner, plan.passes[0].spec._replace(device=device)).passes:
        yield step
        if "grad_output" in step.layouts and getattr(step.options, "entropy", False):
            factors = Layout.dense(torch.float32, step.tokens, 2)
            yield from planner(step.spec.with_layouts(score_factors=factors))


def launches_of(step):
    """Return what a first call compiles: its own launches, and those it prepares for."""
    has_head = "linear_weight" in step.layouts
    if step.route == "fused":
        program = (fused if has_head else passes).program(step)
        return [*program.launches, *program.also_compile()]
    # Between PyTorch's products, the launches come one by one.
    launches, tensors = (
        [],
        {k: torch.zeros(x.shape, dtype=x.dtype) for k, x in step.layouts.items()},
    )
    engine = distillation._run_pass if "teacher_weight" in tensors else unfused.run
    launch.run_now.collected = launches
    carry_out([step], Operands(**tensors), engine)
    return launches


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "fp_fusion": kernel.metadata.enable_fp_fusion,
        "tensor_cores": "wgmma" in kernel.asm["ptx"],
    }


def compile_all(capability, calls):
    """Return each compiled kernel with the name of the call that first needed it."""
    driver = mock.Mock()
    driver.get_current_device.return_value = 0
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    launch.run_now = lambda each: launch.run_now.collected.append(each)
    device, kernels, variants = Device("cuda", True, False, capability, 132), {}, {}
    for name, plans in calls:
        for planner, plan in plans:
            for step in passes_on(device, planner, plan):
                for each in launches_of(step):
                    kernel = each.compile()
                    assert variants.setdefault(each.variant(), kernel) is kernel, kernel.name
                    kernels.setdefault(kernel, name)
    return kernels


if __name__ == "__main__":
    capability = int(sys.argv[1])
    kernels = compile_all(capability, calls(capability))
    print(json.dumps([{"call": name, **resources(kernel)} for kernel, name in kernels.items()]))
