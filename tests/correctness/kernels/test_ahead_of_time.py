"""The kernels compile for each GPU model, and fit it."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "perf"))

from static_gate.recording import compiling_environment

import flce
from flce.problem import GPU_MODELS

PRODUCTS = {"_logits_gemm", "_recompute_gemm", "_dgrad", "_wgrad"}
PRODUCTS |= {"_fp8_dgrad", "_fp8_wgrad", "_kl_gemm"}
AROUND_THE_PRODUCTS = {"_decide_redo", "_token_bounds", "_fit_range"}
AROUND_THE_PRODUCTS |= {"_sum_tiles", "_tile_factors", "_combine_tiles"}


def every_kernel(folder="."):
    sources = (Path(flce.__file__).parent / "kernels" / folder).rglob("*.py")
    return {
        x for path in sources for x in re.findall(r"Launch\(\s*(_\w+)", path.read_text("utf-8"))
    }


@pytest.mark.slow
@pytest.mark.parametrize("architecture", GPU_MODELS)
def test_kernels_compile_fit_and_serve_every_n(architecture):
    command = [sys.executable, Path(__file__).with_name("ahead_of_time.py"), architecture]
    run = subprocess.run(command, capture_output=True, text=True, env=compiling_environment())
    assert run.returncode == 0, run.stderr
    kernels, model = json.loads(run.stdout), GPU_MODELS[architecture]

    products = PRODUCTS if model.has_fused_kernels else set()
    only_fused = PRODUCTS | every_kernel("fp8") | AROUND_THE_PRODUCTS
    absent = set() if model.has_fused_kernels else only_fused
    assert {kernel["kernel"] for kernel in kernels} == every_kernel() - absent
    assert {kernel["kernel"] for kernel in kernels if kernel["tensor_cores"]} == products
    assert [kernel for kernel in kernels if kernel["shared"] > model.shared_bytes] == []
    assert [kernel for kernel in kernels if kernel["call"] == "again"] == []
    assert [kernel for kernel in kernels if not kernel["fp_fusion"]] == []
    assert [kernel for kernel in kernels if kernel["serialized"]] == []
    usual = [kernel for kernel in kernels if kernel["call"] == "usual"]
    assert [kernel for kernel in usual if kernel["tensor_cores"] and kernel["spilled"]] == []
