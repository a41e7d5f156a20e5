"""Everything that a plan depends on. It holds no tensor, so it can be the key of a cache."""

import dataclasses
import functools
import importlib.util
import itertools
import math
import os
from typing import Any, NamedTuple

import torch

from flce import _compat
from flce.operands import BY_TOKEN, Operands, Wanted

ALIGNMENT = 16  # bytes: what TMA needs, and what Triton specializes kernels for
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
        """Return whether PyTorch lacks a GEMM from this dtype into float32 here."""
        if self.kind != "cuda":
            return dtype.itemsize == 2
        vendor, _, capability = self.architecture.partition("_")
        return dtype == torch.bfloat16 and vendor == "sm" and int(capability) < 80


@functools.cache
def describe(device: torch.device, backend: str) -> Device:
    has_triton = importlib.util.find_spec("triton") is not None
    if device.type != "cuda":
        # The question imports Triton, so it is only asked for a backend that needs Triton.
        asks = has_triton and device.type == "cpu" and backend in ("triton", "cublas")
        return Device(device.type, has_triton, asks and _compat.triton_interprets())
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip is None:
        own = f"sm{properties.major}{properties.minor}"
    else:
        own = properties.gcnArchName.partition(":")[0]
    architecture = (os.environ.get("TRITON_OVERRIDE_ARCH") or own).replace("sm", "sm_")
    return Device("cuda", has_triton, False, architecture, properties.multi_processor_count)


@functools.lru_cache(maxsize=256)
def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[at + 1 :]) for at in range(len(shape)))


Signature = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], bool]


def signatures(operands: Operands) -> tuple[Any, ...]:
    """Return the dtype, shape, strides and alignment of each operand that is given."""
    return tuple([
        None if x is None else (x.dtype, x.shape, x.stride(), not x.data_ptr() % ALIGNMENT)
        for x in operands
    ])  # fmt: skip


class Layout(NamedTuple):
    """An operand. The dimensions of its tokens are left out, so that N does not show."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    token_stride: int | None  # None if no single stride steps through the tokens
    aligned: bool = True

    @classmethod
    def of(cls, name: str, signature: Signature, token_dims: int) -> "Layout":
        dtype, whole, strides, aligned = signature
        shape = whole[token_dims:]
        if 0 in whole or strides == dense_strides(whole):  # a scalar grad_output gets a stride of 0
            token_stride = math.prod(shape) * (len(whole) >= token_dims)
            return cls(name, dtype, shape, dense_strides(shape), token_stride, aligned)
        flat = _flat_stride(whole[:token_dims], strides, math.prod(shape))
        return cls(name, dtype, shape, strides[token_dims:], flat, aligned)

    @classmethod
    def dense(cls, name: str, dtype: torch.dtype, *shape: int) -> "Layout":
        return cls(name, dtype, shape, dense_strides(shape), math.prod(shape))

    @property
    def is_dense(self) -> bool:
        inner = _flat_stride(self.shape, self.strides, 1)
        return inner == 1 and (
            self.name not in BY_TOKEN or self.token_stride == math.prod(self.shape)
        )


def _flat_stride(shape: tuple[int, ...], strides: tuple[int, ...], if_single: int) -> int | None:
    """Return the one stride that steps through these dimensions, if a view has one."""
    steps = [(size, stride) for size, stride in zip(shape, strides, strict=False) if size != 1]
    for (_, outer), (size, inner) in itertools.pairwise(steps):
        if outer != size * inner:
            return None
    return steps[-1][1] if steps else if_single


class Problem(NamedTuple):
    """One pass, for any number of tokens from `least_tokens` to `tokens`."""

    device: Device
    operands: Any  # an `Operands` of layouts
    wanted: Wanted
    options: Any
    tokens: int
    least_tokens: int
    row_tokens: int = 1  # the most in a row of dimension 0, which an objective never splits
    is_exact: bool = True  # or it stands for a whole range of calls
    is_sparse: bool = False  # `max_counted` promises that under 3/4 of the tokens count

    @classmethod
    def of(cls, operands: Operands, wanted: Wanted, options: Any) -> "Problem":
        """Return the problem of exactly these operands."""
        device = describe(operands.input.device, options.backend)
        return cls._of_signatures(device, signatures(operands), wanted, options)

    @classmethod
    @functools.lru_cache(maxsize=256)
    def _of_signatures(
        cls, device: Device, given: tuple[Any, ...], wanted: Wanted, options: Any
    ) -> "Problem":
        token_shape, is_sparse = given[0][1][:-1], False
        tokens = math.prod(token_shape)
        layouts = [
            x and Layout.of(name, x, len(token_shape) if name in BY_TOKEN else 0)
            for name, x in zip(Operands._fields, given, strict=True)
        ]
        if (most := options.max_counted) is not None:  # it may be new in every call
            is_sparse = 4 * most < 3 * tokens
            options = dataclasses.replace(options, max_counted=None)
        return cls(
            device, Operands._make(layouts), wanted, options, tokens, tokens, 1, True, is_sparse
        )

    @property
    def is_backward(self) -> bool:
        return self.operands.grad_output is not None

    @property
    def is_sampled(self) -> bool:
        """Whether forward draws samples, or backward has some. An exported graph may have none."""
        if self.is_backward:
            return self.operands.samples is not None
        return bool(self.options.grad_samples) and any(self.wanted)

    @property
    def k_targets(self) -> int:
        return 0 if self.operands.gather_ids is None else self.operands.gather_ids.shape[-1]

    def with_operands(self, *layouts: Layout) -> "Problem":
        return self._replace(operands=self.operands._replace(**{x.name: x for x in layouts}))

    def with_options(self, **changes: Any) -> "Problem":
        return self._replace(options=dataclasses.replace(self.options, **changes))

    def with_tokens(self, tokens: int) -> "Problem":
        return self._replace(tokens=tokens, least_tokens=tokens, row_tokens=1, is_exact=True)
