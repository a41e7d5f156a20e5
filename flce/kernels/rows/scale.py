"""Multiply the gradients that forward precomputed by a scalar on the device, in one launch."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import load_wide, store_narrow
from flce.operands import GRADIENTS, Gradients
from flce.runtime.launch import Dynamic, Launch
from flce.runtime.passes import PassPlan, Run
from flce.runtime.workspace import Buffer

_BLOCK = tl.constexpr(4096)
PROGRAMS_AN_SM = 8

# A gradient's size, its dtype in forward, and its final dtype. The size of dX is per token.
Precomputed = tuple[int, torch.dtype, torch.dtype] | None


@triton.jit
def scale_one(values: tl.tensor, out: tl.tensor, size: tl.tensor, factor: tl.tensor) -> None:
    # grad_output is usually 1, and then scaling in place has nothing to do.
    if (factor != 1.0) | (values.dtype != out.dtype):
        for block in range(tl.program_id(0), size // _BLOCK, tl.num_programs(0)):
            at = tl.cast(block, tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
            store_narrow(out + at, load_wide(values + at, True) * factor, True)
        # Only the tail is masked: a mask of unknown alignment keeps loads from vectorizing.
        if tl.program_id(0) == 0:
            at = size // _BLOCK * _BLOCK + tl.arange(0, _BLOCK)
            store_narrow(out + at, load_wide(values + at, at < size) * factor, at < size)


@triton.jit(do_not_specialize=["input_size", "weight_size", "bias_size"])
def _scale(
    source: Gradients,
    out: Gradients,
    grad_output: tl.tensor,
    unit: "tl.tensor | None",
    input_size: tl.int64,
    weight_size: tl.int64,
    bias_size: tl.int64,
) -> None:
    factor = tl.load(grad_output)
    sizes = (input_size, weight_size, bias_size)
    for at in tl.static_range(3):
        if source[at] is not None:
            own = factor if unit is None else factor * tl.load(unit + at)
            scale_one(source[at], out[at], sizes[at], own)


def scaling(gradients: tuple[Precomputed, ...], has_unit: bool, sms: int) -> Launch:
    """Scale in place, unless float16's `unit` is given: then write to "scaled " + each name."""

    def buffers(owner: str, dtype_at: int) -> Gradients:
        given: Any = gradients
        return Gradients._make(
            x and Buffer(x[dtype_at], (1, x[0]), None, owner + name, by_token=name == GRADIENTS[0])
            for name, x in zip(GRADIENTS, given, strict=True)
        )

    width, *sizes = (each[0] if each else 0 for each in gradients)
    grad_output = Buffer(torch.float32, owner="grad_output")
    unit = Buffer(torch.float32, (3,), owner="unit") if has_unit else None
    return Launch(
        _scale, Dynamic(_grid, (width, max(sizes), sms)), buffers("", 1),
        buffers("scaled " * has_unit, 2), grad_output, unit, Dynamic(_elements, (width,)), *sizes,
        num_warps=8,
    )  # fmt: skip


def _elements(run: Run, width: int) -> int:
    return run.tokens * width


def _grid(run: Run, width: int, others: int, sms: int) -> tuple[int, int, int]:
    blocks = ceil_div(max(1, run.tokens * width, others), _BLOCK.value)
    return min(blocks, PROGRAMS_AN_SM * sms), 1, 1


def scaling_after(plan: PassPlan) -> list[Launch]:
    """Return backward's launches on this pass's gradients, so that both compile together."""
    problem, outputs = plan.problem, plan.memory.outputs
    is_scaled = plan.schedule in ("precompute", "save") and problem.options.reduction != "none"
    if not (is_scaled and plan.has_gradient_outputs):
        return []
    dtypes = {name: plan.memory.rounded.get(name, x.dtype) for name, x in outputs.items()}
    gradients = tuple(
        (math.prod(outputs[name].sizes), dtypes[name], dtypes[name]) if name in outputs else None
        for name in GRADIENTS
    )
    return [scaling(gradients, False, problem.device.sms)]
