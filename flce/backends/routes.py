"""Which implementation serves a call."""

import functools
import importlib.util
from typing import Literal

import torch
from torch import Tensor

from flce.options import BaseOptions, Options

RowRoute = Literal["rowwise", "torch", "compile"]
Route = Literal["fused"] | RowRoute

_HOPPER = 9
_TMA_ALIGNMENT = 16  # bytes


@functools.cache
def _triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def _interpreted() -> bool:
    from flce.kernels.interpreter import INTERPRETED

    return bool(INTERPRETED)


def uses_triton(device: torch.device, options: BaseOptions) -> bool:
    """Resolve `options.backend`. Raise if it names Triton and Triton cannot serve."""
    wide = options.compute_dtype == torch.float64
    if options.backend == "auto":
        return device.type == "cuda" and not wide and _triton_installed()
    if options.backend != "triton":
        return False
    if not _triton_installed():
        raise ValueError("backend='triton' needs the triton package, which is not installed")
    if wide:
        raise TypeError("backend='triton' does not take torch.float64; use backend='torch'")
    if device.type != "cuda" and not (device.type == "cpu" and _interpreted()):
        raise ValueError(
            f"backend='triton' needs CUDA tensors, got {device} "
            "(set TRITON_INTERPRET=1 before starting Python to run the kernels on the CPU)"
        )
    return True


def choose_row_route(device: torch.device, options: BaseOptions) -> RowRoute:
    if uses_triton(device, options):
        return "rowwise"
    return "compile" if options.backend == "compile" else "torch"


def choose_route(weight: Tensor, options: Options) -> Route:
    """Pick the route for a head whose weight is already in the compute dtype."""
    route = choose_row_route(weight.device, options)
    fusable = (
        route == "rowwise"
        and weight.dtype == torch.bfloat16
        and _has_fused_kernels(weight.device)
        and _tma_reads(weight)
        # Under a softcap, the smoothing term of the gradient is no longer of rank one.
        and not (options.label_smoothing and options.softcap)
    )
    return "fused" if fusable else route


@functools.cache
def _has_fused_kernels(device: torch.device) -> bool:
    if device.type != "cuda":
        return True  # the interpreter
    return torch.version.hip is None and torch.cuda.get_device_capability(device)[0] == _HOPPER


def _tma_reads(weight: Tensor) -> bool:
    row_bytes, stride_bytes = weight.shape[1] * weight.itemsize, weight.stride(0) * weight.itemsize
    return (
        weight.stride(1) == 1
        and stride_bytes >= row_bytes
        and all(size % _TMA_ALIGNMENT == 0 for size in (weight.data_ptr(), row_bytes, stride_bytes))
    )
