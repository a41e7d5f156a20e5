"""linear_logprobs: its scores, and gradients through each of them."""

import pytest
import torch
import torch.nn.functional as F
from harness import (
    ALL_DTYPES,
    COMPILED,
    FAST_ROUTES,
    FUSED,
    GRADIENT_BOUND,
    PORTABLE,
    Products,
    assert_near,
    check_operators,
    make_batch,
    on_routes,
    transposed,
)
from scores import SCORES, assert_scores, check_scores, random_upstreams, scores_and_gradients

import flce
from flce import reference
from flce.ops import linear_logprobs as op


def check(*arguments, **options):
    return flce.TokenScores(*check_scores(*arguments, **options)[:4])


def entropy_and_exact(batch, route):
    input, head, bias = batch.leaves(torch.float64)
    exact = reference.linear_logprobs(input, head, batch.target, linear_bias=bias)[2]
    scores = flce.linear_logprobs(
        batch.input, batch.head, batch.target, linear_bias=batch.bias, entropy=True,
        backend=route.backend,
    )  # fmt: skip
    return scores.entropy, exact.detach()


@on_routes(*ALL_DTYPES, COMPILED)
def test_scores_and_gradients_match_float64(route):
    check(make_batch(route.dtype, tokens=(2, 35)), route)


@pytest.mark.parametrize("through", SCORES)
def test_each_score_is_differentiable_alone(route, through):
    batch = make_batch(route.dtype)
    check(batch, route, random_upstreams(batch.target, [through]), temperature=0.7)


def test_temperature_comes_after_bias_scale_and_softcap(route):
    batch = make_batch(route.dtype, tokens=150, vocab=1100, bias=True)
    check(batch, route, logit_scale=1.7, softcap=4.0, temperature=0.6, chunk_size=128)


def test_masked_classes_add_no_entropy(route):
    batch = make_batch(route.dtype, vocab=600, bias=True)
    batch.bias[200:] = -torch.inf
    batch.target.clamp_(max=199)
    assert check(batch, route).entropy.isfinite().all()


def test_a_hopeless_target_leaves_the_entropy_right(route):
    batch = make_batch(route.dtype, vocab=600, bias=True)
    batch.bias[7], batch.target[:20] = -60, 7
    assert check(batch, route).logprobs.min() < -60


@on_routes(FUSED, PORTABLE)
def test_a_confident_token_keeps_the_digits_of_its_entropy(route):
    batch = make_batch(route.dtype, bias=True, ignored=0)
    batch.bias[7], batch.target[:] = 45, 7
    entropy, exact = entropy_and_exact(batch, route)
    assert exact.max() < 1e-7
    assert_near(entropy, exact, 1e-4)


@pytest.mark.parametrize("lead", [8, 16, 25, 30, 60])
def test_a_confidently_wrong_tokens_entropy_has_a_small_absolute_error(route, lead):
    batch = make_batch(route.dtype, bias=True, ignored=0)
    batch.bias.zero_()
    batch.bias[7], batch.target[:] = lead, 8
    entropy, exact = entropy_and_exact(batch, route)
    assert entropy.min() >= 0
    assert (entropy - exact).abs().max() < 3e-5


def test_ignored_tokens_reach_no_result(route):
    batch = make_batch(route.dtype)
    ignored, upstreams = batch.target == -100, random_upstreams(batch.target)

    def run():
        input, head, _ = leaves = batch.leaves()
        scores = flce.linear_logprobs(
            input, head, batch.target, entropy=True, backend=route.backend
        )
        return scores_and_gradients(scores, leaves, upstreams)

    clean = run()
    for tensor in (batch.input, *upstreams.values()):
        tensor[ignored] = torch.nan
    torch.testing.assert_close(run(), clean, rtol=0, atol=0)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_an_infinite_hidden_state_gives_no_plausible_score(route, softcap):
    batch = make_batch(route.dtype, ignored=0)
    batch.input[3, 0] = torch.inf
    scores = flce.linear_logprobs(
        batch.input, batch.head, batch.target, softcap=softcap, entropy=True, backend=route.backend
    )
    for score in scores[:3]:
        assert (~score.isfinite()).nonzero().flatten().tolist() == [3]


@pytest.mark.parametrize(("through", "recomputes"), [(["logprobs"], 0), (SCORES, 1)])
def test_a_frozen_head_recomputes_only_for_lse_and_entropy(route, through, recomputes):
    batch = make_batch(route.dtype)
    upstreams = random_upstreams(batch.target, through)
    check(batch, route, upstreams, frozen=True, temperature=1.3)
    with Products() as products:
        check(batch, route, upstreams, frozen=True)
    assert products.passes == ["loss input", *["input"] * recomputes]


def test_takes_any_layout_of_upstream_gradients():
    batch = make_batch(PORTABLE.dtype, tokens=(5, 7))
    upstreams = {name: transposed(value) for name, value in random_upstreams(batch.target).items()}
    check(batch, PORTABLE, upstreams)


def test_no_tokens_give_empty_scores_and_zero_gradients():
    input, head, _ = make_batch(torch.float32, tokens=0).leaves()
    scores = flce.linear_logprobs(input, head, input.new_zeros(0).long(), entropy=True)
    (scores.logprobs + scores.entropy).sum().backward()
    assert [score.shape for score in scores] == [(0,)] * 4
    assert not head.grad.any()


def test_scores_are_ordinary_tensors_and_entropy_is_opt_in():
    batch = make_batch(torch.float32, ignored=0)
    input, head, _ = batch.leaves()
    scores = flce.linear_logprobs(input, head, batch.target)
    scores.logprobs.mul_(2).add_(scores.lse.mul_(2)).sum().backward()  # twice the target's logit
    assert scores.entropy is None
    assert_near(input.grad, 2 * F.embedding(batch.target, batch.head), 1e-5)


@on_routes(*FAST_ROUTES[::2])
def test_compiles_whole(route):
    def objective(input, head, target):
        scores = flce.linear_logprobs(
            input, head, target, temperature=0.7, entropy=True, backend=route.backend
        )
        return (scores.logprobs + 0.5 * scores.entropy - scores.lse).sum()

    compiled = torch.compile(objective, fullgraph=True, dynamic=True, backend="aot_eager")
    batch, found = make_batch(route.dtype), []
    for function in (compiled, objective):
        input, head, _ = batch.leaves()
        found.append(torch.autograd.grad(function(input, head, batch.target), [input, head]))
    for ours, expected in zip(*found, strict=True):
        assert_near(ours, expected, GRADIENT_BOUND[torch.float32])


def test_operators_pass_opcheck():
    batch = make_batch(torch.float32, tokens=9, bias=True)
    input, head, bias = batch.leaves()
    call = op.check(input, head, batch.target, bias, entropy=True, backend="torch")
    check_operators(op.OPERATOR, call)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"temperature": 0}, ValueError, "temperature must be positive and finite, got 0"),
        ({"temperature": "1"}, TypeError, "temperature must be a number"),
        ({"logit_scale": -2, "temperature": 2}, ValueError, "logit_scale .* got -2$"),
        ({"entropy": 1}, TypeError, "entropy must be True or False, got 1"),
    ],
)
def test_bad_options_are_named(options, error, message):
    batch = make_batch(torch.float32)
    with pytest.raises(error, match=message):
        flce.linear_logprobs(batch.input, batch.head, batch.target, **options)


@pytest.mark.gpu
@on_routes(FUSED)
def test_a_real_head_matches_float64_without_a_host_sync(route):
    batch = make_batch(route.dtype, tokens=2500, hidden=1024, vocab=50257)
    check(batch, route, temperature=0.8)  # on poisoned memory
    leaves, upstreams = batch.leaves(), random_upstreams(batch.target)
    torch.cuda.set_sync_debug_mode("error")
    try:
        scores = flce.linear_logprobs(*leaves[:2], batch.target, temperature=0.8, entropy=True)
        results = scores_and_gradients(scores, leaves, upstreams)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_scores(results, batch, route, upstreams, temperature=0.8)
