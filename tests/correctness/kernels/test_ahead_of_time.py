"""The kernels compile for real GPUs, and fit them."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "perf"))

from static_gate.judge import SHARED_BYTES
from static_gate.recording import compiling_environment

ROW_KERNELS = {
    "_row_statistics",
    "_row_gradient",
    "_scale",
    "_divergence_rows",
    "_distillation_rows",
}
PRODUCTS = {"_exp_product", "_gradient_product", "_input_product", "_weight_product"}


def compile_for(capability):
    script = Path(__file__).with_name("ahead_of_time.py")
    command = [sys.executable, script, str(capability)]
    return subprocess.run(command, capture_output=True, text=True, env=compiling_environment())


def test_kernels_compile_fit_and_serve_every_n():
    with ThreadPoolExecutor() as pool:
        runs = dict(zip(SHARED_BYTES, pool.map(compile_for, SHARED_BYTES), strict=True))
    for capability, run in runs.items():
        assert run.returncode == 0, f"sm_{capability}: {run.stderr}"
        check_kernels(capability, json.loads(run.stdout))


def check_kernels(capability, kernels):
    assert {kernel["kernel"] for kernel in kernels} >= ROW_KERNELS
    on_tensor_cores = {kernel["kernel"] for kernel in kernels if kernel["tensor_cores"]}
    assert on_tensor_cores == (PRODUCTS if capability == 90 else set())
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[capability]] == []
    assert [kernel for kernel in kernels if kernel["call"] == "again"] == []
    assert [kernel for kernel in kernels if not kernel["fp_fusion"]] == []
    usual = [kernel for kernel in kernels if kernel["call"] == "usual"]
    assert [kernel for kernel in usual if kernel["tensor_cores"] and kernel["spilled"]] == []
