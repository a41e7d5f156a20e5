"""Gradients that forward has made, for backward to multiply by grad_output."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from flce import _compat
from flce.backends.select import runs_kernels
from flce.operands import GRADIENTS, Operands, Results, Wanted
from flce.ops import tracing
from flce.options import BaseOptions
from flce.problem import describe
from flce.runtime.passes import Run

_CPU_ROWS = 32


class Precomputed:
    """It gets ready in forward: on autograd's own thread, the same Python takes twice as long."""

    holds: Wanted | None = None  # which gradients it has, once it is only a part

    def __init__(self, operands: Operands, results: Results, options: BaseOptions) -> None:
        self.gradients, self.unit, self.program = results[-3:], results.unit, None
        self.saved = results.saved
        self.dtypes = [None if tensor is None else tensor.dtype for tensor in operands[:3]]
        if options.reduction != "none" and not tracing.is_traced(operands):
            shape = operands.input.shape
            sizes = (shape[-1], *[0 if x is None else x.numel() for x in self.gradients[1:]])
            triples = zip(self.gradients, sizes, self.dtypes, strict=True)
            kinds = tuple([None if x is None else (size, x.dtype, to) for x, size, to in triples])
            place = (operands.input.device, options.compute_dtype, options.backend)
            self.program = _program(kinds, self.unit is not None, *place)
            self.run = Run(shape[:-1].numel(), 0, dict(zip(GRADIENTS, self.gradients, strict=True)))

    def part(self, holds: Wanted) -> "Precomputed":
        part = copy.copy(self)
        part.holds, part.program = holds, None
        pairs = zip(self.gradients, holds, strict=True)
        of_input, of_weight, of_bias = (x if is_held else None for x, is_held in pairs)
        part.gradients = (of_input, of_weight, of_bias)
        part.saved = self.saved if any(holds[1:]) else None
        vars(part).pop("run", None)
        return part

    def times(self, grad_output: Tensor) -> Any:
        scaled = self._scaled(grad_output)
        if self.saved is None:
            return scaled
        saved, self.saved = self.saved, None
        return scaled[0], *saved(grad_output.contiguous())[-2:]

    def _scaled(self, grad_output: Tensor) -> Any:
        """Return the products, in the gradients' own memory where the dtype allows."""
        is_traced = tracing.is_traced((grad_output, *self.gradients))
        if self.program is None or is_traced:
            return self._times_in_pytorch(grad_output, is_traced)
        memory, scaled = self.run.tensors, self.gradients
        memory["grad_output"] = grad_output
        if self.unit is not None:
            scaled = tuple(map(_memory_for, self.gradients, self.dtypes))
            memory.update(zip([f"scaled {name}" for name in GRADIENTS], scaled, strict=True))
            memory["unit"] = self.unit
        self.program.run(self.run)
        return scaled

    def _times_in_pytorch(self, grad_output: Tensor, is_traced: bool) -> list[Tensor | None]:
        # PyTorch would round a factor without dimensions to the 16 bits of the other operand.
        factor, scaled = torch.atleast_1d(grad_output), list[Tensor | None]()
        for at, (gradient, dtype) in enumerate(zip(self.gradients, self.dtypes, strict=True)):
            if self.unit is not None and gradient is not None:
                factor = torch.atleast_1d(grad_output * self.unit[at])
            if gradient is None:
                scaled.append(None)
            elif is_traced:  # the compiler reuses the memory by itself
                scaled.append((gradient.to(factor.dtype) * factor).to(dtype))
            else:
                scaled.append(_multiply(gradient, factor, _memory_for(gradient, dtype)))
        return scaled


def take(ctx: Any) -> Precomputed | None:
    """Take what this backward asks for from `ctx.precomputed`, if all of that is there.

    A zero-bubble pipeline asks for dX, and in a later backward for the head's gradients.
    """
    whole, ctx.precomputed = ctx.precomputed, None
    if whole is None or torch.compiler.is_compiling():
        return whole if whole is None or whole.holds is None else None
    if whole.holds is None and not _compat.keeps_graph():
        return whole
    needed = ctx.needs_input_grad[:3]
    of_input, *of_head = (
        is_needed and _compat.is_asked_for(ctx.next_functions[at][0])
        for at, is_needed in enumerate(needed)
    )
    asked = (of_input, *(x and any(of_head) for x in needed[1:]))
    if whole.holds is None and asked == needed:
        return whole
    pairs = list(zip(whole.holds or needed, asked, strict=True))
    if any(is_asked and not is_held for is_held, is_asked in pairs):
        return None
    rest = tuple(is_held and not is_asked for is_held, is_asked in pairs)
    if any(rest) and _compat.keeps_graph():
        ctx.precomputed = whole.part(rest)
    return whole.part(asked)


def _multiply(gradient: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    if not gradient.is_cpu or gradient.dtype == factor.dtype == out.dtype:
        return torch.mul(gradient, factor, out=out)
    # Across dtypes, a CPU would make wide copies of the whole gradient.
    if factor.numel() == 1:
        return out.copy_(gradient.mul_(factor.item()))
    pieces = (x.reshape(-1, x.shape[-1]).split(_CPU_ROWS) for x in (gradient, factor, out))
    for rows, factors, results in zip(*pieces, strict=True):
        torch.mul(rows, factors, out=results)
    return out


def _memory_for(gradient: Any, dtype: Any) -> Any:
    if gradient is None or gradient.dtype == dtype:
        return gradient
    return torch.empty_like(gradient, dtype=dtype)


@functools.lru_cache(maxsize=256)
def _program(
    kinds: Any, has_unit: bool, device: torch.device, dtype: torch.dtype, backend: str
) -> Any:
    described, options = describe(device, backend), BaseOptions(dtype, backend=backend)
    if not runs_kernels(described, options) or not any(kinds):
        return None
    from flce.kernels.rows.scale import scaling
    from flce.runtime.program import Program

    return Program([scaling(kinds, has_unit, described.sms)])
