"""Compile what the launchers would launch, for a GPU that need not be there.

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
from flce.backends import routes

VOCAB, HIDDEN = 20001, 128


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def linear(tokens, dtype=torch.bfloat16, bias=False, **options):
    return flce.linear_cross_entropy(
        zeros(tokens, HIDDEN, dtype=dtype), zeros(VOCAB, HIDDEN, dtype=dtype), labels(tokens),
        linear_bias=zeros(VOCAB, dtype=dtype) if bias else None, backend="triton", **options,
    )  # fmt: skip


def labels(tokens):
    return torch.zeros(tokens, dtype=torch.int64)


def usual_losses(tokens):
    logits, head = zeros(tokens, VOCAB), (zeros(tokens, HIDDEN), zeros(VOCAB, HIDDEN))
    yield linear(tokens, chunk_size=128)
    yield linear(tokens, chunk_size=128, recompute=True)
    yield flce.cross_entropy(logits, labels(tokens), backend="triton")
    yield flce.jsd(logits, logits, labels(tokens), backend="triton")
    yield flce.linear_jsd(*head, *head, chunk_size=128, backend="triton")


def rare_losses(capability):
    options = dict(
        bias=True, weight=torch.rand(VOCAB), logit_scale=0.5, z_loss=1e-4, return_stats=True
    )
    yield linear(100, label_smoothing=0.1, **options).loss
    yield linear(100, softcap=30.0, **options).loss
    yield linear(100, torch.float16, softcap=30.0, label_smoothing=0.1, **options).loss
    yield linear(100, torch.float32)
    logits, head = zeros(100, VOCAB), (zeros(100, HIDDEN), zeros(VOCAB, HIDDEN))
    yield flce.jsd(logits, logits, beta=1e-3, backend="triton")
    yield flce.linear_jsd(*head, *head, beta=1e-3, backend="triton")
    scores = flce.linear_logprobs(*head, labels(100), entropy=True, backend="triton")
    yield scores.entropy.sum()
    if capability == 90:
        yield linear(300, chunk_size=128, accum_dtype=torch.float32)
        yield linear(100, label_smoothing=0.1, accum_dtype=torch.float32, **options).loss
        yield linear(100, softcap=30.0, recompute=True, **options).loss


def calls(capability):
    """Yield a name, and losses to compute under it. "again" differs from "usual" in N alone."""
    yield "usual", usual_losses(300)
    for tokens in (1, 16, 129, 257, 1024):
        yield "again", usual_losses(tokens)
    yield "rare", rare_losses(capability)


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
    run, kernels = triton.JITFunction.run, {}

    def compile_only(function, *args, warmup, **kwargs):
        kernels.setdefault(run(function, *args, warmup=True, **kwargs), name)

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(routes, "_interpreted", return_value=True),
        mock.patch.object(routes, "_has_fused_kernels", return_value=capability == 90),
    ):
        for name, losses in calls:  # noqa: B007  (compile_only reads the name)
            for loss in losses:
                loss.backward()
    return kernels


if __name__ == "__main__":
    capability = int(sys.argv[1])
    kernels = compile_all(capability, calls(capability))
    print(json.dumps([{"call": name, **resources(kernel)} for kernel, name in kernels.items()]))
