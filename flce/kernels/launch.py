"""What the launchers share."""

import functools

import torch

from flce.integers import next_power_of_two

# Every launch says this: the results' bits depend on it, and Triton's releases differ in it.
FUSED_MULTIPLY_ADD = {"enable_fp_fusion": True}
# Triton drops device asserts without `debug`, which would also check every integer operation.
WITH_ASSERTS = {"debug": True, "sanitize_overflow": False, **FUSED_MULTIPLY_ADD}

_INTERPRETER_PROCESSORS = 4  # few, so that small tests loop and split as large problems do


@functools.cache
def processor_count(device: torch.device) -> int:
    if device.type != "cuda":
        return _INTERPRETER_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


@functools.cache
def row_block(vocab: int, elements: int) -> tuple[int, int]:
    """Return the rows and columns that a program takes at once: several narrow rows."""
    columns = min(next_power_of_two(vocab), elements)
    return min(elements // columns, 64), columns


def token_stride(upstream: torch.Tensor | None) -> int:
    """Return the step between tokens in an upstream gradient, which may be one scalar."""
    return upstream.stride(0) if upstream is not None and upstream.ndim else 0
