"""Run the recorder in a process that sees no GPU and no interpreter, whatever this one sees."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

PERF_FOLDER = Path(__file__).parents[1]


class Recording(NamedTuple):
    triton: str  # its version
    cases: list  # the id of every gate case, wanted or not
    figures: dict  # by case: "plan", "launched" and "kernels"
    errors: dict  # by case


def compiling_environment():
    """Return the environment of a process that compiles this checkout's kernels."""
    paths = [str(PERF_FOLDER.parents[1]), str(PERF_FOLDER), os.environ.get("PYTHONPATH")]
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "0",
        "TRITON_OVERRIDE_ARCH": "",
        "TRITON_STORE_BINARY_ONLY": "0",
        "TRITON_DEFAULT_FP_FUSION": "0",  # no kernel may depend on it
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }


def record(cases):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "recording.json")
        command = [
            sys.executable, "-m", "pytest", PERF_FOLDER, "--noconftest", "-q", "--tb=short",
            "-p", "no:cacheprovider", "-p", "static_gate.recorder",
            f"--wanted-cases={json.dumps(cases)}", f"--recording={path}",
        ]  # fmt: skip
        run = subprocess.run(command, capture_output=True, text=True, env=compiling_environment())
        if not path.exists():
            raise ChildProcessError(f"the cases could not be traced:\n{run.stdout}{run.stderr}")
        return Recording(**json.loads(path.read_text("utf-8")))
