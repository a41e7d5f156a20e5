"""What a compiled kernel takes of an SM."""

import os
import re
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import triton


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


def compile_each_once(launches):
    """Return a finished future of the resources for each variant, so that errors stay apart."""
    distinct = {launch.variant(): launch for launch in launches}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return {
            variant: pool.submit(lambda each: resources(each.compile()), launch)
            for variant, launch in distinct.items()
        }
