"""Multiply the stored gradients by a scalar on the device, in one launch."""

import math

import torch
import triton
import triton.language as tl

from flce.integers import ceil_div
from flce.kernels.elementwise import load_wide, store_narrow
from flce.kernels.launch import Launch
from flce.operands import GRADIENTS, Gradients
from flce.plan.buffers import Buffer
from flce.plan.passes import Pass

_BLOCK = tl.constexpr(4096)
_PROGRAMS_AN_SM = 8

# A gradient's size, its stored dtype and its final one; or None.
Stored = tuple[int, torch.dtype, torch.dtype] | None


@triton.jit
def _scale_one(values: tl.tensor, out: tl.tensor, size: tl.tensor, factor: tl.tensor) -> None:
    # In place, a factor of 1, the usual grad_output, moves no memory.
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
    stored: Gradients,
    out: Gradients,
    grad_output: tl.tensor,
    unit: "tl.tensor | None",
    input_size: tl.int64,
    weight_size: tl.int64,
    bias_size: tl.int64,
) -> None:
    factor = tl.load(grad_output)
    if unit is not None:
        factor *= tl.load(unit)
    if stored.input is not None:
        _scale_one(stored.input, out.input, input_size, factor)
    if stored.weight is not None:
        _scale_one(stored.weight, out.weight, weight_size, factor)
    if stored.bias is not None:
        _scale_one(stored.bias, out.bias, bias_size, factor)


def scaling(gradients: tuple[Stored, ...], has_unit: bool, sms: int) -> Launch:
    """With a unit, as in float16, each result goes to "scaled " and its name. Else in place."""
    present = {name: each for name, each in zip(GRADIENTS, gradients, strict=True) if each}
    stored = {name: Buffer(name, each[1], each[:1]) for name, each in present.items()}
    owner = "scaled {}" if has_unit else "{}"
    out = {name: Buffer(owner.format(name), each[2], each[:1]) for name, each in present.items()}
    grad_output = Buffer("grad_output", torch.float32, ())
    unit = Buffer("unit", torch.float32, ()) if has_unit else None
    sizes = [each[0] if each else 0 for each in gradients]
    programs = min(max(1, ceil_div(max(sizes), _BLOCK.value)), _PROGRAMS_AN_SM * sms)
    arguments = (Gradients.of(stored), Gradients.of(out), grad_output, unit, *sizes)
    return Launch(_scale, (programs,), *arguments, num_warps=8)


def scaling_after(step: Pass) -> list[Launch]:
    """Return what backward will launch on the gradients of this pass, to compile beside it."""
    if step.schedule not in ("stored", "kept") or step.options.reduction == "none":
        return []
    gradients = tuple(_in_place(step, name) if name in step.outputs else None for name in GRADIENTS)
    return [scaling(gradients, False, step.spec.device.sms)] if any(gradients) else []


def _in_place(step: Pass, name: str) -> Stored:
    shape, dtype = step.outputs[name]
    return math.prod(shape), step.rounded.get(name, dtype), step.rounded.get(name, dtype)
