"""On the fused backend, forward adds up dW in float16 before it knows the loss scale."""

import random

import pytest
import torch
from budgets import H100, explained_on
from harness import (
    DEVICE,
    FUSED_HALF,
    assert_bare_bound,
    make_batch,
    on_routes,
    planned,
    run_flce,
    run_reference,
)

pytestmark = on_routes(FUSED_HALF)


def check(batch, route, **options):
    """Take the loss scale that a GradScaler would grow to."""
    plan = planned(batch, route.backend, **options)
    assert plan.passes[0].workspace.gradients.weight.dtype == torch.float16
    gradients = run_reference(batch, torch.float64, **options)[1:]
    scale = (2**14 / max(x.abs().max() for x in gradients)).float()
    assert_bare_bound(
        run_flce(batch, route.backend, scale, **options), batch, 1e-3, scale, 1e-5, **options
    )


@pytest.mark.sanitizer
@pytest.mark.parametrize("seed", range(8))
def test_chunks_of_very_different_sizes(route, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    batch = make_batch(route.dtype, 64, 32, 300, bias=seed % 2, ignored=0)
    sizes = torch.tensor([choose.choice([0, 1e-4, 1e-2, 1, 100]) for _ in range(7)] + [1])
    weights = sizes[torch.randperm(8)].repeat_interleave(8).to(DEVICE)
    more = choose.choice([{}, {"label_smoothing": 0.2}, {"z_loss": 0.1}, {"softcap": 3.0}])
    check(batch, route, token_weights=weights, chunk_size=8, **more)


@pytest.mark.parametrize("size", [1e-3, 1, 2000])
def test_every_token_pushes_one_element_the_same_way(route, size):
    batch = make_batch(route.dtype, 200, 16, 100, ignored=0)
    batch.input *= min(size, 1)
    batch.input[:, 0], batch.head[:, 0], batch.target[:] = size, 0, 7
    check(batch, route, chunk_size=32, reduction="sum")


def test_confident_tokens_with_a_large_input(route):
    batch = make_batch(route.dtype, 64, 16, 300, bias=True, ignored=0)
    batch.input[:, 0], batch.head[:, 0], batch.target[:] = 100, 0, 7
    batch.bias.zero_()[7] = 21
    check(batch, route, chunk_size=16)


def test_too_large_a_loss_scale_overflows_for_the_scaler_to_see(route):
    batch = make_batch(route.dtype)
    assert (
        not run_flce(batch, route.backend, torch.tensor(2.0**30, device=DEVICE))[2].isfinite().all()
    )


def test_a_real_head_takes_no_float32_dw(route):
    plan = explained_on(H100, 8192, dtype=route.dtype)
    assert (plan.route, plan.products) == ("fused", 3)
    assert plan.scratch_bytes < 128256 * 4096 * 2
