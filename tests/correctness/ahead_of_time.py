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


def calls(capability):
    """Yield (name, dtype, tokens, options). Names that start with "again" differ in N alone."""
    every_option = dict(
        linear_bias=True,
        weight=torch.rand(VOCAB),
        logit_scale=0.5,
        z_loss=1e-4,
        return_stats=True,
    )
    plain = dict(chunk_size=128)
    yield "plain", torch.bfloat16, 300, plain
    yield "recompute", torch.bfloat16, 300, dict(plain, recompute=True)
    for tokens in (1, 16, 129, 257, 1024):
        yield f"again {tokens}", torch.bfloat16, tokens, plain
        yield f"again {tokens} recompute", torch.bfloat16, tokens, dict(plain, recompute=True)
    yield "smoothing", torch.bfloat16, 100, dict(every_option, label_smoothing=0.1)
    yield "softcap", torch.bfloat16, 100, dict(every_option, softcap=30.0)
    yield "float16", torch.float16, 100, dict(every_option, softcap=30.0, label_smoothing=0.1)
    yield "float32", torch.float32, 100, {}
    if capability == 90:
        yield "wide sums", torch.bfloat16, 300, dict(plain, accum_dtype=torch.float32)
        yield "softcap sweep", torch.bfloat16, 100, dict(every_option, softcap=30.0, recompute=True)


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
        for name, dtype, tokens, options in calls:  # noqa: B007  (compile_only reads the name)
            input = torch.zeros(tokens, HIDDEN, dtype=dtype, requires_grad=True)
            head = torch.zeros(VOCAB, HIDDEN, dtype=dtype, requires_grad=True)
            if options.get("linear_bias"):
                bias = torch.zeros(VOCAB, dtype=dtype, requires_grad=True)
                options = dict(options, linear_bias=bias)
            target = torch.zeros(tokens, dtype=torch.int64)
            out = flce.linear_cross_entropy(input, head, target, backend="triton", **options)
            (out.loss if isinstance(out, flce.LossStats) else out).backward()
    return kernels


if __name__ == "__main__":
    capability = int(sys.argv[1])
    kernels = compile_all(capability, calls(capability))
    print(json.dumps([{"call": name, **resources(kernel)} for kernel, name in kernels.items()]))
