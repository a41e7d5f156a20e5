import os

import pytest
import torch

pytest_plugins = ["flce.bench.gate.plugin", "pytester"]

HAS_GPU = torch.cuda.is_available()

if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # for workers, whose NumPy would fight for cores
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")


def pytest_collection_modifyitems(config, items):
    if "exhaustive" not in config.getoption("markexpr"):
        opt_in = [item for item in items if item.get_closest_marker("exhaustive")]
        config.hook.pytest_deselected(items=opt_in)
        items[:] = [item for item in items if item not in opt_in]
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU, and none is available"))
