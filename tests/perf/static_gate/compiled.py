"""What a compiled kernel takes of an SM."""

import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import triton


def resources(kernel):
    registers, spilled = (_of_a_cubin if "cubin" in kernel.asm else _of_amd_assembly)(kernel.asm)
    return {
        "kernel": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": registers,
        "spilled": spilled,
        "fp_fusion": kernel.metadata.enable_fp_fusion,
        "tensor_cores": "wgmma" in kernel.asm.get("ptx", ""),
    }


def waits_for_each_product(kernel):
    """Return whether ptxas has serialized a GEMM's wgmma instructions. Triton does not warn."""
    if "wgmma" not in kernel.asm.get("ptx", ""):
        return False
    return "DEPBAR.LE gsb0, 0x1" not in _inspect(
        kernel.asm, triton.knobs.nvidia.nvdisasm.path, "-c"
    )


def _inspect(code, *command):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(code["cubin"])
        cubin.flush()
        run = subprocess.run([*command, cubin.name], capture_output=True, text=True, check=True)
    return run.stdout


def _of_a_cubin(code):
    usage = _inspect(code, triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    return [int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK")]


def _of_amd_assembly(code):
    names = ("vgpr_count", "private_segment_fixed_size")
    return [int(re.search(rf"\.{name}:\s+(\d+)", code["amdgcn"])[1]) for name in names]


def compile_each_once(launches):
    """Return a finished future of the resources for each variant, so that errors stay apart."""
    distinct = {launch.variant(): launch for launch in launches}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return {
            variant: pool.submit(lambda each: resources(each.compile()), launch)
            for variant, launch in distinct.items()
        }
