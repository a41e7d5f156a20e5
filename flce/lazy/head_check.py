"""Tell, without running it, whether a module can be fused as an LM head."""

import dis
from typing import Any

from torch import nn

from flce.lazy.projection import obstacle

_PRODUCTS = {"linear", "matmul", "super"}


def why_not_fused(head: nn.Module) -> str | None:
    """A head that passes may still fail at its first call."""
    for module in head.modules():
        # Not `module.weight`, which would run a parametrization, or make ZeRO-3 gather.
        for name, operand in module.named_parameters(recurse=False):
            if name in ("weight", "bias") and (cause := obstacle(name, operand)):
                return cause
    if any(_may_multiply(type(module), type(module).forward) for module in head.modules()):
        return None
    if any("forward" in vars(module) for module in head.modules()):
        return None
    return "its forward calls no F.linear"


def _may_multiply(kind: type, function: Any, depth: int = 2) -> bool:
    """Look for a product in a function, and in the functions and methods that it names."""
    code = getattr(function, "__code__", None)
    if code is None:
        return False
    if _PRODUCTS & set(code.co_names) or _has_matmul_operator(code):
        return True
    named = [function.__globals__.get(name, getattr(kind, name, None)) for name in code.co_names]
    named.append(getattr(function, "__wrapped__", None))
    return depth > 0 and any(_may_multiply(kind, each, depth - 1) for each in named)


def _has_matmul_operator(code: Any) -> bool:
    steps = dis.get_instructions(code)
    return any(step.argrepr == "@" or step.opname == "BINARY_MATRIX_MULTIPLY" for step in steps)
