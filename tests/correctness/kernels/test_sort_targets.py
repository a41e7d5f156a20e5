"""Each token's K ids are sorted, with repeats in their given order."""

import pytest
import torch
from harness import DEVICE

from flce.kernels.gemm.sort_targets import NO_KEY, sort_targets
from flce.runtime.launch import TokenRange, run_now


@pytest.mark.parametrize("ignore_index", [-100, 3])
@pytest.mark.parametrize(
    ("tokens", "count"), [(1100, 1), (3, 2), (300, 7), (17, 64), (9, 129), (2, 1500)]
)
def test_keys_match_a_stable_sort(tokens, count, ignore_index):
    ids = torch.randint(2 * count + 3, (tokens, count), device=DEVICE)
    ids[0, 0] = 2**31 - 2
    ids[torch.rand(ids.shape, device=DEVICE) < 0.1] = ignore_index
    keys = torch.full((tokens + 1, count), -1, device=DEVICE)
    run_now(sort_targets(ids, TokenRange(0, tokens, tokens + 9), ignore_index, keys[:tokens]))
    ordered, places = ids.where(ids != ignore_index, 2**31).sort(dim=1, stable=True)
    expected = (ordered * 2**32 + places).where(ordered < 2**31, NO_KEY.value)
    assert torch.equal(keys[:tokens], expected)
    assert (keys[tokens] == -1).all()
