"""The per-token losses behind `patch_megatron`, which need no Megatron."""

import contextlib
import functools

import pytest
import torch
from gemms import counted_gemms
from harness import CUBLAS, DEVICE, PORTABLE, assert_near, make_batch, on_routes

import flce
from flce import reference
from flce.integrations.masked_losses import token_losses

# Each with its GEMMs. Forward makes three for the masked sum, whatever comes.
LOSSES = {
    "masked mean": (lambda losses, mask: (losses * mask).sum() / mask.sum().clamp_min(1), 3),
    "scaled": (lambda losses, mask: -65536 * (losses * mask).sum() / 7, 3),
    "zero": (lambda losses, mask: 0 * losses.sum(), 3),
    "by sequence": (lambda losses, mask: (losses * mask).sum(0).square().sum(), 6),
    "nearly the sum": (lambda losses, mask: (losses * mask).sum() + 1e-4 * losses[1].sum(), 6),
}


def results(losses_of, loss_of, batch, mask, dtype=None):
    input, head, _ = batch.leaves(dtype)
    losses = losses_of(input, head, batch.target, mask)
    return losses.detach(), *torch.autograd.grad(loss_of(losses, mask), [input, head])


def exact_losses(input, head, target, mask):
    return reference.linear_cross_entropy(input, head, target, reduction="none") * (mask != 0)


@pytest.mark.parametrize("loss", LOSSES)
@on_routes(CUBLAS, PORTABLE)
def test_any_loss_gets_its_gradients(route, loss):
    loss_of, gemms = LOSSES[loss]
    batch = make_batch(torch.float32, tokens=(40, 3))
    mask = torch.randint(4, (40, 3), device=DEVICE) / 3
    warning = pytest.warns(UserWarning, match="twice") if gemms > 3 else contextlib.nullcontext()
    with counted_gemms() as count, warning:
        losses_of = functools.partial(token_losses, chunk_size=32, backend=route.backend)
        found = results(losses_of, loss_of, batch, mask)
    assert count.products == gemms
    expected = results(exact_losses, loss_of, batch, mask, torch.float64)
    for value, wanted in zip(found, expected, strict=True):
        assert_near(value, wanted, 1e-5)


def test_sampled_gradients_are_those_of_linear_logprobs():
    batch, loss_of = make_batch(torch.float32, 20, ignored=0), LOSSES["by sequence"][0]
    mask, options = torch.ones(20, device=DEVICE), {"grad_precision": "sampled", "grad_samples": 16}

    def direct(input, head, target, mask):
        return -flce.linear_logprobs(input, head, target, **options).logprobs

    def seeded(losses_of):
        torch.manual_seed(1)
        return results(losses_of, loss_of, batch, mask)

    found = seeded(functools.partial(token_losses, **options))
    torch.testing.assert_close(found, seeded(direct))
    assert not found[1].allclose(seeded(exact_losses)[1], rtol=1e-2)


@pytest.mark.parametrize("tokens", [0, 5])
def test_nothing_counts(tokens):
    batch, mask = make_batch(torch.float32, tokens), torch.zeros(tokens, device=DEVICE)
    assert not any(x.any() for x in results(token_losses, LOSSES["scaled"][0], batch, mask))


@pytest.mark.filterwarnings("ignore:flce")
@pytest.mark.parametrize("scale", [torch.inf, torch.nan])
def test_an_overflow_reaches_the_gradients(scale):
    batch, mask = make_batch(torch.float32, 5, ignored=0), torch.ones(5, device=DEVICE)
    _, *gradients = results(token_losses, lambda losses, _: scale * losses.sum(), batch, mask)
    assert not any(x.isfinite().all() for x in gradients)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_another_mask():
    batch, loss_of = make_batch(torch.float32, tokens=(40, 3)), LOSSES["masked mean"][0]
    mask = torch.ones(40, 3, device=DEVICE)
    results(lambda *x: token_losses(*x, may_wait=False), loss_of, batch, mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = results(token_losses, loss_of, batch, mask)
    mask[::2] = 0
    graph.replay()
    expected = results(exact_losses, loss_of, batch, mask, torch.float64)
    for value, wanted in zip(found, expected, strict=True):
        assert_near(value, wanted, 1e-5)
