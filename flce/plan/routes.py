"""Which implementation serves a call, and why."""

from typing import Literal

import torch

from flce.options import BaseOptions, Options
from flce.plan.buffers import Buffer
from flce.plan.devices import GPU_MODELS, Device
from flce.plan.spec import ALIGNMENT

Route = Literal["fused", "cublas", "torch", "compile"]


def choose_row_route(device: Device, options: BaseOptions) -> tuple[Route, str]:
    """Resolve `options.backend`: "fused" stands for Triton. Raise if it names what cannot serve."""
    backend, wide = options.backend, options.compute_dtype == torch.float64
    if backend in ("torch", "compile"):
        return "torch" if backend == "torch" else "compile", f"backend={backend!r} was asked for"
    if backend == "auto":
        if device.kind != "cuda":
            return "torch", f"the tensors are on the {device.kind}, not on a CUDA GPU"
        if wide or not device.has_triton:
            return "torch", "the kernels take no float64" if wide else "Triton is not installed"
    elif not device.has_triton:
        raise ValueError(f"backend={backend!r} needs the triton package, which is not installed")
    elif wide:
        raise TypeError(f"backend={backend!r} does not take torch.float64; use backend='torch'")
    elif device.kind != "cuda" and not device.interpreted:
        raise ValueError(
            f"backend={backend!r} needs CUDA tensors, got {device.kind} "
            "(set TRITON_INTERPRET=1 before starting Python to run the kernels on the CPU)"
        )
    return "fused", "Triton's kernels serve this device and dtype"


def choose_route(device: Device, weight: Buffer, options: Options) -> tuple[Route, str]:
    """Pick the route of a head, whose weight is given as the products will read it."""
    route, reason = choose_row_route(device, options)
    if route != "fused":
        return route, reason
    if options.backend == "cublas":
        return "cublas", "backend='cublas' was asked for"
    if not device.has_fused_kernels:
        if device.architecture not in GPU_MODELS:
            return "cublas", f"this GPU, {device.architecture}, is unknown to flce and untested"
        return "cublas", f"the fused products need a Hopper GPU, not {device.architecture}"
    if weight.dtype != torch.bfloat16:
        return "cublas", f"the fused products need bfloat16, not {weight.dtype}"
    if not _tma_reads(weight):
        return "cublas", "the fused products need dense, 16-byte aligned rows of the weight"
    if options.label_smoothing and options.softcap:
        return "cublas", "under a softcap, the fused products cannot smooth labels"
    return "fused", "the head is bfloat16, on a Hopper GPU or its interpreter"


def _tma_reads(weight: Buffer) -> bool:
    row_bytes, stride_bytes = weight.shape[1] * weight.itemsize, weight.stride(0) * weight.itemsize
    return (
        weight.stride(1) == 1
        and stride_bytes >= row_bytes
        and all(size % ALIGNMENT == 0 for size in (weight.data_ptr(), row_bytes, stride_bytes))
    )
