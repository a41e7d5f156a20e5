"""Which backend serves a call, and why. Only a backend that runs kernels imports Triton."""

from typing import Any

import torch

from flce.backends.base import HeadBackend
from flce.options import BaseOptions, DivergenceOptions, Options, fp8_refusal
from flce.problem import ALIGNMENT, GPU_MODELS, Device, Problem
from flce.runtime.passes import BackendName
from flce.runtime.workspace import Allocator, Buffer


def row_backend(device: Device, options: BaseOptions) -> tuple[BackendName, str]:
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


def runs_kernels(device: Device, options: BaseOptions) -> bool:
    return row_backend(device, options)[0] == "fused"


def head_backend(problem: Problem) -> HeadBackend:
    backend, reason = row_backend(problem.device, problem.options)
    has_teacher = problem.operands.teacher_weight is not None
    if backend == "fused":
        reason = "the head is 16-bit, on a Hopper GPU or its interpreter"
        for of_teacher in (False, True)[: 1 + has_teacher]:
            weight = HeadBackend.read_weight(problem, Allocator(problem), of_teacher)
            if obstacle := _why_not_fused(problem.device, weight, problem.options):
                backend, reason = "cublas", obstacle
    if has_teacher:
        kind = _distillation(backend, problem.options)
    elif problem.options.top_k:
        kind = _top_k(backend)
    elif problem.is_sampled:
        kind = _sampled(backend, problem.is_backward)
    else:
        kind = _exact(backend, problem.options.compute_dtype)
    return kind(problem, backend, reason)


def _exact(backend: BackendName, dtype: torch.dtype) -> type[HeadBackend]:
    if backend == "fused":
        from flce.backends.fused import FusedBackend
        from flce.backends.fused_float16 import Float16Backend

        return Float16Backend if dtype == torch.float16 else FusedBackend
    if backend == "cublas":
        from flce.backends.cublas import CublasBackend

        return CublasBackend
    from flce.backends.portable.linear import PortableBackend

    return PortableBackend


def _distillation(backend: BackendName, options: DivergenceOptions) -> type[HeadBackend]:
    if backend not in ("fused", "cublas"):
        from flce.backends.portable.distillation import PortableDistillation

        return PortableDistillation
    from flce.backends.distillation import CublasDistillation, FusedDistillation
    from flce.backends.kl import FusedKl

    if backend == "cublas":
        return CublasDistillation
    is_kl = options.beta in (0, 1) and not options.cross_entropy_weight
    return (
        FusedKl if is_kl and options.teacher_dtype == options.compute_dtype else FusedDistillation
    )


def _top_k(backend: BackendName) -> type[HeadBackend]:
    if backend not in ("fused", "cublas"):
        from flce.backends.portable.top_k import PortableTopK

        return PortableTopK
    from flce.backends import top_k

    return top_k.FusedTopK if backend == "fused" else top_k.CublasTopK


def _sampled(backend: BackendName, is_backward: bool) -> type[HeadBackend]:
    if backend not in ("fused", "cublas"):
        from flce.backends.sampled import portable

        return portable.PortableSparse if is_backward else portable.PortableDraw
    from flce.backends.sampled import draw, sparse

    if is_backward:
        return sparse.TritonSparse
    return draw.FusedDraw if backend == "fused" else draw.CublasDraw


def approximate_backend(exact: HeadBackend) -> Any:
    """Return the backend that `grad_precision` asks for, or None. See `Fp8Backend`."""
    if not exact.asks_for_fp8:
        return None
    if exact.name != "fused":
        raise fp8_refusal(f"it needs the fused backend, and {exact.reason}")
    if exact.dtype != torch.bfloat16:
        raise fp8_refusal(f"it needs bfloat16, not {exact.dtype}")
    from flce.backends.fp8 import Fp8Backend

    return Fp8Backend(exact.problem, exact.name, exact.reason)


def _why_not_fused(device: Device, weight: Buffer, options: Any) -> str:
    if options.backend == "cublas":
        return "backend='cublas' was asked for"
    if not device.has_fused_kernels:
        if device.architecture not in GPU_MODELS:
            return f"this GPU, {device.architecture}, is unknown to flce and untested"
        return f"the fused GEMMs need a Hopper GPU, not {device.architecture}"
    if weight.itemsize != 2:
        return f"the fused GEMMs need bfloat16 or float16, not {weight.dtype}"
    row_bytes, stride_bytes = weight.shape[1] * weight.itemsize, weight.stride(0) * weight.itemsize
    is_aligned = not any(x % ALIGNMENT for x in (weight.data_ptr(), row_bytes, stride_bytes))
    if weight.stride(1) != 1 or stride_bytes < row_bytes or not is_aligned:  # for TMA
        return "the fused GEMMs need dense, 16-byte aligned rows of the weight"
    if isinstance(options, Options) and options.label_smoothing and options.softcap:
        return "under a softcap, the fused GEMMs cannot smooth labels"
    return ""
