"""Triton's interpreter takes the masks that its compiler takes."""

import pytest
import torch
import triton
import triton.language as tl
from harness import DEVICE

from flce.kernels.elementwise import load_wide


@triton.jit
def _copy_if_positive(source, out, condition):
    places, is_positive = tl.arange(0, 4), tl.load(condition) > 0
    tl.store(out + places, load_wide(source + places, (places < 3) & is_positive))
    tl.store(out + 4 + places, tl.load(source + places), mask=is_positive)
    tl.atomic_add(out + 8 + places, 1.0, mask=~is_positive | (places == 0))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("condition", "expected"),
    [(2, [1, 2, 3, 0, 1, 2, 3, 4, 1, 0, 0, 0]), (0, [0] * 8 + [1] * 4)],
)
def test_a_comparison_of_scalars_masks_a_block(dtype, condition, expected):
    source, out = torch.arange(1.0, 5.0, device=DEVICE), torch.zeros(12, device=DEVICE)
    _copy_if_positive[(1,)](source, out, torch.tensor(condition, dtype=dtype, device=DEVICE))
    assert out.tolist() == expected
