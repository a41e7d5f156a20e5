"""The rounding that is written in PTX agrees with PyTorch's."""

import torch
import triton
import triton.language as tl
from harness import DEVICE, FUSED, on_routes

from flce.kernels.interpreter import split_bfloat16


@triton.jit
def _split(source, rounded, remainders):
    places = tl.arange(0, 1024)
    parts = split_bfloat16(tl.load(source + places))
    tl.store(rounded + places, parts[0])
    tl.store(remainders + places, parts[1])


@on_routes(FUSED)
def test_a_float32_splits_into_its_nearest_bfloat16_and_the_rest(route):
    values = torch.randn(1024, device=DEVICE) * (8 * torch.randn(1024, device=DEVICE)).exp()
    values[:4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 0.0])  # ties go to even
    rounded, remainders = torch.empty_like(values, dtype=route.dtype), torch.empty_like(values)
    _split[(1,)](values, rounded, remainders)
    assert torch.equal(rounded, values.to(route.dtype))
    assert torch.equal(remainders, values - rounded.float())
