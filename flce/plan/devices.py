"""What a plan knows of a device."""

import functools
import importlib.util
import os
from typing import NamedTuple

import torch

from flce import _compat

HOPPER_SMS = 132  # of an H100 SXM and an H200
_INTERPRETER_SMS = 4  # few, so that small tests loop and split as large problems do
_KIB = 1024


class GpuModel(NamedTuple):
    shared_bytes: int  # that one program may take
    has_fused_kernels: bool = False


# A test compiles every kernel that the plans of each would launch.
GPU_MODELS = {
    "sm_70": GpuModel(96 * _KIB),  # V100
    "sm_75": GpuModel(64 * _KIB),  # T4, RTX 20
    "sm_80": GpuModel(163 * _KIB),  # A100
    "sm_86": GpuModel(99 * _KIB),  # A10, RTX 30
    "sm_89": GpuModel(99 * _KIB),  # L4, L40, RTX 40
    "sm_90": GpuModel(227 * _KIB, has_fused_kernels=True),  # H100, H200
    "sm_100": GpuModel(227 * _KIB),  # B200
    "sm_120": GpuModel(99 * _KIB),  # RTX 50
    "gfx942": GpuModel(64 * _KIB),  # MI300
}


class Device(NamedTuple):
    kind: str  # as in torch.device
    has_triton: bool = False
    interpreted: bool = False  # a CPU on which Triton's interpreter runs the kernels
    architecture: str = ""  # of a GPU; it may be none of `GPU_MODELS`
    sms: int = _INTERPRETER_SMS

    @property
    def has_fused_kernels(self) -> bool:
        model = GPU_MODELS.get(self.architecture)
        return self.interpreted or (model is not None and model.has_fused_kernels)

    def widens(self, dtype: torch.dtype) -> bool:
        """Return whether PyTorch lacks a product from this dtype into float32 here."""
        if self.kind != "cuda":
            return dtype.itemsize == 2
        vendor, _, capability = self.architecture.partition("_")
        return dtype == torch.bfloat16 and vendor == "sm" and int(capability) < 80


@functools.cache
def describe(device: torch.device, backend: str) -> Device:
    has_triton = importlib.util.find_spec("triton") is not None
    if device.type != "cuda":
        # Asking imports Triton, which only a backend that names it may do.
        asks = has_triton and device.type == "cpu" and backend in ("triton", "cublas")
        return Device(device.type, has_triton, asks and _compat.triton_interprets())
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip is None:
        own = f"sm{properties.major}{properties.minor}"
    else:
        own = properties.gcnArchName.partition(":")[0]
    architecture = (os.environ.get("TRITON_OVERRIDE_ARCH") or own).replace("sm", "sm_")
    return Device("cuda", has_triton, False, architecture, properties.multi_processor_count)
