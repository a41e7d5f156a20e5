"""The kernels compile for real GPUs, and fit them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_BYTES = {80: 166912, 90: 232448, 100: 232448}
ROW_KERNELS = {
    "_row_statistics",
    "_row_gradient",
    "_scale",
    "_divergence_rows",
    "_distillation_rows",
}
PRODUCTS = {"_exp_product", "_gradient_product", "_input_product", "_weight_product"}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_kernels_compile_fit_and_serve_every_n(capability):
    script = Path(__file__).with_name("ahead_of_time.py")
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": str(script.parents[2])}
    command = [sys.executable, script, str(capability)]
    run = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert run.returncode == 0, run.stderr
    kernels = json.loads(run.stdout)

    assert {kernel["kernel"] for kernel in kernels} >= ROW_KERNELS
    on_tensor_cores = {kernel["kernel"] for kernel in kernels if kernel["tensor_cores"]}
    assert on_tensor_cores == (PRODUCTS if capability == 90 else set())
    assert [kernel for kernel in kernels if kernel["shared"] > SHARED_BYTES[capability]] == []
    assert [kernel for kernel in kernels if kernel["call"] == "again"] == []
    usual = [kernel for kernel in kernels if kernel["call"] == "usual"]
    assert [kernel for kernel in usual if kernel["tensor_cores"] and kernel["spilled"]] == []
