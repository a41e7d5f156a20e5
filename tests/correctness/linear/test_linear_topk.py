"""linear_topk: each token's likeliest classes, and their differentiable log-probabilities."""

import functools
import math
import random

import numpy as np
import pytest
import torch
from budgets import assert_within, least_bytes
from harness import (
    ALL_DTYPES,
    COMPILED,
    CUBLAS_BF16,
    DEVICE,
    EXECUTION_OPTIONS,
    FUSED,
    GRADIENT_BOUND,
    LAYOUTS,
    PORTABLE,
    Batch,
    assert_near,
    loss_and_gradients,
    make_batch,
    on_routes,
    poisoned_memory,
)
from torch.utils.checkpoint import checkpoint

import flce
from flce import reference


def top_k(batch, route, k, function=flce.linear_topk, **options):
    input, head, bias = leaves = batch.leaves()
    return function(input, head, k, linear_bias=bias, backend=route.backend, **options), leaves


def check(batch, route, k, has_ties=False, **options):
    """Without ties, float32 may still swap two classes that float64 only just tells apart."""
    with poisoned_memory():
        top, leaves = top_k(batch, route, k, **options)
        upstream = torch.randn_like(top.logprobs) * top.logprobs.isfinite()
        logprobs, *gradients = loss_and_gradients(top.logprobs, leaves, upstream)
    options = {x: y for x, y in options.items() if x not in (*EXECUTION_OPTIONS, "function")}
    input, head, bias = exact = batch.leaves(torch.float64)
    expected, indices = reference.linear_topk(input, head, k, linear_bias=bias, **options)
    assert top.indices.shape == indices.shape
    assert torch.equal(top.indices, indices) or not has_ties
    assert (top.indices.sort(-1).values.diff() > 0).all()
    assert (logprobs[..., 1:] <= logprobs[..., :-1]).all()
    own = reference.linear_logprobs(input, head, top.indices, linear_bias=bias, **options)[0]
    finite = logprobs.isfinite()
    assert torch.equal(finite, expected.isfinite())
    for values in (expected, own):
        assert_near(logprobs[finite], values.detach()[finite], GRADIENT_BOUND[logprobs.dtype])
    for pair in zip(gradients, loss_and_gradients(own, exact, upstream)[1:], strict=True):
        assert_near(*pair, GRADIENT_BOUND[route.dtype])


@pytest.mark.sanitizer
@on_routes(*ALL_DTYPES)
@pytest.mark.parametrize(
    ("tokens", "vocab", "k"), [((), 2, 1), ((2, 3), 33, 33), (130, 257, 5), (5, 9000, 17)]
)
def test_shapes(route, tokens, vocab, k):
    check(make_batch(route.dtype, tokens, 32, vocab), route, k)


def test_the_largest_k(route):
    check(make_batch(route.dtype, 2, 16, 1500), route, 1024)


@pytest.mark.parametrize("seed", range(8))
def test_random_calls(route, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    batch = make_batch(route.dtype, 9, 32, choose.choice([100, 5000]), bias=choose.random() < 0.5)
    options = {"logit_scale": 1.7, "softcap": 9.0, "chunk_size": 4}
    options["temperature"] = choose.choice([0.6, 0.5 + torch.rand(9, device=DEVICE)])
    options = {name: value for name, value in options.items() if choose.random() < 0.5}
    check(batch, route, choose.choice([1, 3, 16, 40]), **options)


@pytest.mark.slow
@on_routes(COMPILED)
def test_the_compile_backend(route):
    check(make_batch(route.dtype, 9, bias=True), route, 4, softcap=9.0, chunk_size=4)


def with_logits(route, logits):
    """Return a batch whose tokens all have exactly these logits."""
    batch = make_batch(route.dtype, 3, 16, len(logits))
    batch.input[:, 8:], batch.head[:, :8] = 0, 0
    return Batch(batch.input, batch.head, batch.target, logits.to(DEVICE))


@pytest.mark.parametrize("k", [1, 7, 40])
@pytest.mark.parametrize("values", [1, 3, 500])
def test_ties_go_to_the_lower_class(route, k, values):
    check(with_logits(route, -torch.randint(values, (6000,)) / 8), route, k, has_ties=True)


@pytest.mark.parametrize("step", [1, 16, 256])
@pytest.mark.parametrize("from_the_end", [False, True])
def test_the_largest_classes_may_lie_together_or_apart(route, step, from_the_end):
    logits = torch.randn(5377) - 200
    logits[::step][:20] += 10
    check(with_logits(route, logits.flip(0) if from_the_end else logits), route, 20, has_ties=True)


def test_masked_classes_come_last(route):
    logits = torch.full((700,), -math.inf)
    logits[[3, 300, 699]] = torch.tensor([0.5, -1.0, 2.0])
    check(with_logits(route, logits), route, 6, has_ties=True, softcap=5.0)


def test_a_confident_token_keeps_its_digits(route):
    logits = torch.randn(700)
    logits[400] = 30
    top, (*_, bias) = top_k(with_logits(route, logits), route, 2)
    rest = (logits.double() - 30).exp().index_fill(0, torch.tensor(400), 0).sum().to(DEVICE)
    assert_near(top.logprobs[0, 0].detach(), -rest, 1e-5)
    assert_near(torch.autograd.grad(top.logprobs[0, 0], bias)[0][400], rest, 6e-3)


@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("sign", [False, True], ids=["mixed", "one sign"])
def test_a_nan_or_an_infinity_shows_in_its_own_token(route, value, softcap, sign):
    batch = make_batch(route.dtype, 5, 16, 300)
    batch.input[3, 5], batch.head = value, batch.head.abs() if sign else batch.head
    with poisoned_memory():
        top, _ = top_k(batch, route, 20, softcap=softcap)
    assert top.logprobs.isfinite().any(1).tolist() == [True, True, True, False, True]
    assert ((top.indices >= 0) & (top.indices < 300)).all()
    top.logprobs.sum().backward()


def test_no_tokens(route):
    top, leaves = top_k(make_batch(route.dtype, 0), route, 4)
    assert top.logprobs.shape == top.indices.shape == (0, 4)
    assert not loss_and_gradients(top.logprobs, leaves)[2].any()


@pytest.mark.parametrize("layout", LAYOUTS[:-1])
def test_layouts(route, layout):
    batch = make_batch(route.dtype, 6, bias=True)
    check(
        Batch(layout(batch.input), layout(batch.head), batch.target, layout(batch.bias)), route, 3
    )


@pytest.mark.parametrize("trained", [False, True])
def test_the_least_budget(route, trained):
    batch = make_batch(route.dtype, 140, 32, 600)
    leaves = batch.leaves()[:2] * trained
    call = (*(leaves or (batch.input, batch.head)), 4)
    explain = functools.partial(flce.explain, *call, of=flce.linear_topk, backend=route.backend)
    budget = least_bytes(explain)
    assert budget < explain().scratch_bytes
    assert explain().products == (4 if trained else 1)
    within = functools.partial(flce.linear_topk, *call, max_scratch=budget, backend=route.backend)
    assert_within(budget, explain(max_scratch=budget), within, leaves)
    if trained:
        check(batch, route, 4, max_scratch=budget)


def test_traces_whole_and_once_for_every_n(route):
    torch.compiler.reset()
    step = torch.compile(
        lambda input, head, _, **options: flce.linear_topk(input, head, 3, **options),
        backend="aot_eager", fullgraph=True, dynamic=True,
    )  # fmt: skip
    for at, tokens in enumerate((5, 12)):
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            check(make_batch(route.dtype, tokens), route, 3, function=step)


@on_routes(FUSED, PORTABLE)
def test_under_a_checkpoint(route):
    function = functools.partial(checkpoint, flce.linear_topk, use_reentrant=False)
    check(make_batch(route.dtype, 5), route, 3, function=function)


def test_the_caller_may_change_the_logprobs_but_not_the_indices():
    batch = make_batch(torch.float32, 5)
    (top, leaves), (same, others) = (top_k(batch, PORTABLE, np.int64(3)) for _ in range(2))
    top.logprobs.mul_(2).sum().backward(retain_graph=True)
    (2 * same.logprobs).sum().backward()
    assert torch.equal(leaves[0].grad, others[0].grad)
    top.indices.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        top.logprobs.sum().backward()


@pytest.mark.parametrize(
    ("k", "error", "message"),
    [
        (0, ValueError, "k must be from 1 to the head's 2000 classes, got 0"),
        (2001, ValueError, "k must be from 1 to"),
        (1025, ValueError, "k must be at most 1024"),
        (2.0, TypeError, "k must be an integer, got 2.0"),
        (True, TypeError, "k must be an integer"),
    ],
)
def test_a_bad_k(k, error, message):
    with pytest.raises(error, match=message):
        top_k(make_batch(torch.float32, 2, 8, 2000), PORTABLE, k)


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU asserts instead")
def test_a_bad_temperature():
    with pytest.raises(ValueError, match="temperature must be positive and finite, got 0"):
        top_k(make_batch(torch.float32, 2), PORTABLE, 3, temperature=torch.tensor([1.0, 0.0]))


@pytest.mark.gpu
@pytest.mark.usefixtures("_most_of_the_memory")
@on_routes(FUSED, CUBLAS_BF16)
@pytest.mark.parametrize(("tokens", "vocab", "k"), [(1500, 128256, 64), (300, 50257, 1024)])
def test_real_sizes(route, tokens, vocab, k):
    check(make_batch(route.dtype, tokens, 256, vocab), route, k)


@pytest.mark.gpu
def test_a_cuda_graph_replays_with_other_inputs(route):
    batch = make_batch(route.dtype)

    def step():
        top, leaves = top_k(batch, route, 5)
        return top.indices, *loss_and_gradients(top.logprobs, leaves)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    batch.input.normal_()
    graph.replay()
    assert all(map(torch.equal, results, step()))
