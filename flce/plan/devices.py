"""What a plan knows of a device."""

import functools
import importlib.util
from typing import NamedTuple

import torch

from flce import _compat

_INTERPRETER_SMS = 4  # few, so that small tests loop and split as large problems do


class Device(NamedTuple):
    kind: str  # as in torch.device
    has_triton: bool = False
    interpreted: bool = False  # a CPU on which Triton's interpreter runs the kernels
    capability: int = 0  # 90 is sm_90; 0 where it is no NVIDIA GPU
    sms: int = _INTERPRETER_SMS

    @property
    def has_fused_kernels(self) -> bool:
        return self.interpreted or self.capability // 10 == 9


@functools.cache
def describe(device: torch.device, backend: str) -> Device:
    has_triton = importlib.util.find_spec("triton") is not None
    if device.type != "cuda":
        # Asking imports Triton, which only a backend that names it may do.
        asks = has_triton and device.type == "cpu" and backend in ("triton", "cublas")
        return Device(device.type, has_triton, asks and _compat.triton_interprets())
    properties = torch.cuda.get_device_properties(device)
    capability = 10 * properties.major + properties.minor if torch.version.hip is None else 0
    return Device("cuda", has_triton, False, capability, properties.multi_processor_count)
