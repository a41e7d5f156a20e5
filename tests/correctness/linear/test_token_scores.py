"""What RL asks of `linear_logprobs`: K targets, a temperature a token, and bits it can trust."""

import functools
import random

import pytest
import torch
from budgets import assert_within, budget_for, quick_budgets
from harness import (
    ALL_DTYPES,
    COMPILED,
    DEVICE,
    FUSED,
    GRADIENT_BOUND,
    LAYOUTS,
    PORTABLE,
    PORTABLE_BF16,
    assert_near,
    check_operators,
    make_batch,
    on_routes,
)
from scores import (
    SCORES,
    check_objective,
    check_scores,
    random_upstreams,
    run_objective,
    run_scores,
    with_k_targets,
)
from torch.utils.checkpoint import checkpoint

import flce
from flce import reference
from flce.ops import linear_logprobs as op

both_functions = pytest.mark.parametrize(
    "check", [check_scores, check_objective], ids=["logprobs", "objective"]
)


def random_temperatures(*shape):
    return torch.rand(shape, device=DEVICE) * 1.5 + 0.4


@on_routes(
    *(pytest.param(x, marks=pytest.mark.sanitizer) for x in ALL_DTYPES[:3]),
    *ALL_DTYPES[3:],
    COMPILED,
)
@both_functions
def test_k_targets_and_temperatures_match_float64(route, check):
    batch = with_k_targets(make_batch(route.dtype, (2, 35), bias=True), 9)
    check(batch, route, temperature=random_temperatures(2, 35), softcap=6.0, logit_scale=1.2)


@both_functions
def test_gradients_of_a_tokens_ids_may_cancel(route, check):
    batch = with_k_targets(make_batch(route.dtype, ignored=0), 2, ignored=0)
    upstream = torch.randn(70, 1, device=DEVICE) * torch.tensor([1, -1], device=DEVICE)
    check(batch, route, {"logprobs": upstream})


@pytest.mark.slow
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("check", "budget"),
    [(check_scores, None), (check_scores, "least"), (check_objective, None)],
    ids=["logprobs", "in slices", "objective"],
)
@pytest.mark.parametrize("count", [150, pytest.param(5001, marks=pytest.mark.gpu)])
def test_many_ids_with_long_runs_of_repeats(route, check, budget, count):
    batch = make_batch(route.dtype, 6, 16, 1500, ignored=0)
    batch.target = ids = torch.randint(1500, (6, count), device=DEVICE)
    ids[0], ids[1, 40:], ids[2, 1:], ids[3] = 1499, 0, -100, 250 + ids[3] % 12
    upstreams = {"logprobs": torch.rand(ids.shape, device=DEVICE)}
    first, again = (check(batch, route, upstreams, max_scratch=budget) for _ in range(2))
    assert all(map(torch.equal, first, again))


@on_routes(FUSED, PORTABLE_BF16)
def test_a_student_near_its_teacher_keeps_the_digits_of_its_gradient(route):
    batch = make_batch(route.dtype, vocab=600, ignored=0)
    batch.head *= 4
    input, head, _ = batch.leaves(torch.float64)
    teacher, batch.target = (input @ head.T).detach().softmax(1).topk(40)
    upstream = (teacher * (1 + 0.02 * torch.randn_like(teacher))).float()
    logprobs = reference.linear_logprobs(input, head, batch.target)[0]
    exact = torch.autograd.grad(logprobs, [input, head], upstream.double())
    for check in (check_scores, check_objective):
        for pair in zip(check(batch, route, {"logprobs": upstream})[4:], exact, strict=True):
            assert_near(*pair, GRADIENT_BOUND[route.dtype])


def test_one_id_a_token_gives_the_bits_of_a_plain_target(route):
    batch = make_batch(route.dtype)
    plain, single = (
        flce.linear_logprobs(batch.input, batch.head, target, entropy=True, backend=route.backend)
        for target in (batch.target, batch.target[:, None].int())
    )
    assert torch.equal(single.logprobs, plain.logprobs[:, None])
    assert all(map(torch.equal, single[1:], plain[1:]))


@pytest.mark.parametrize("run", [run_scores, run_objective])
def test_ignored_ids_and_tokens_reach_no_result(route, run):
    batch = with_k_targets(make_batch(route.dtype), 5)
    upstreams, temperature = random_upstreams(batch.target, tokens=(70,)), random_temperatures(70)
    clean = run(batch, route.backend, upstreams, temperature=temperature)
    upstreams["logprobs"][batch.target == -100] = torch.nan
    ignored = (batch.target == -100).all(1)
    batch.input[ignored], temperature[ignored] = torch.nan, 0
    dirty = run(batch, route.backend, upstreams, temperature=temperature)
    torch.testing.assert_close(dirty, clean, rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(), (2, 1), (1, 35)], ids=str)
def test_temperatures_may_be_shared(shape):
    batch = make_batch(PORTABLE.dtype, (2, 35))
    check_scores(batch, PORTABLE, temperature=random_temperatures(*shape).bfloat16())


@pytest.mark.quick_cases(2)
@on_routes(*ALL_DTYPES[:4])
@pytest.mark.parametrize("softcap", [None, 6.0])
def test_temperatures_on_a_frozen_head_in_slices(route, softcap):
    batch = make_batch(route.dtype, 150, 64, 2900, bias=True)
    options = {"temperature": random_temperatures(150), "softcap": softcap}
    upstreams = random_upstreams(batch.target, ["logprobs"])
    check_scores(batch, route, upstreams, frozen=True, **options)
    explain = functools.partial(
        flce.explain, batch.leaves()[0], batch.head, batch.target, of=flce.linear_logprobs,
        linear_bias=batch.bias, entropy=True, backend=route.backend, **options,
    )  # fmt: skip
    if route.dtype != torch.float16:  # which under a budget leaves dX to backward
        budget = budget_for(explain, "sliced dX")
        check_scores(batch, route, upstreams, frozen=True, max_scratch=budget, **options)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("route", "seed"),
    [
        (route, f"{route} {seed}")
        for route in ALL_DTYPES
        for seed in range(8 if route is FUSED else 3)
    ],
    ids=str,
    indirect=["route"],
)
def test_random_scores(route, seed):
    choose = random.Random(seed)
    tokens, vocab = choose.choice([1, 40, 200]), choose.choice([3, 257, 1500])
    batch = make_batch(route.dtype, tokens, choose.choice([8, 136]), vocab, choose.random() < 0.5)
    batch.target[0] = 0
    batch = with_k_targets(batch, choose.choice([None, 2, 7, 33]))
    batch.target = choose.choice([torch.clone, *LAYOUTS[:4]])(batch.target)
    options = {
        "temperature": choose.choice(LAYOUTS[:3])(random_temperatures(tokens)),
        "softcap": choose.choice([None, 5.0]),
    }
    input, head, bias = leaves = batch.leaves()
    given = {"linear_bias": bias, "entropy": True, "backend": route.backend, **options}
    explain = functools.partial(
        flce.explain, input, head, batch.target, of=flce.linear_logprobs, **given
    )
    budget = choose.choice(quick_budgets(explain, route))
    call = functools.partial(
        flce.linear_logprobs, input, head, batch.target, max_scratch=budget, **given
    )
    assert_within(budget, explain(max_scratch=budget), call, [x for x in leaves if x is not None])
    upstreams = random_upstreams(batch.target, choose.choice([SCORES[:1], SCORES]), (tokens,))
    check_scores(batch, route, upstreams, max_scratch=budget, **options)


def test_a_checkpoint_serves_a_gradient_through_the_entropy():
    batch = with_k_targets(make_batch(torch.float32), 3)

    def loss_of(input, head):
        scores = flce.linear_logprobs(input.sin(), head, batch.target, entropy=True)
        return scores.logprobs.sum() + scores.entropy.sum()

    found = []
    for function in (loss_of, functools.partial(checkpoint, loss_of, use_reentrant=False)):
        leaves = batch.leaves()[:2]
        found.append(torch.autograd.grad(function(*leaves), leaves))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_the_operator_passes_opcheck():
    batch = with_k_targets(make_batch(torch.float32, tokens=9), 3)
    input, head, _ = batch.leaves()
    call = op.check(input, head, batch.target, None, temperature=random_temperatures(9))
    check_operators(op.OPERATOR, call)


@pytest.mark.parametrize(
    ("target", "temperature", "message"),
    [
        ((4, 5, 0), 1.0, "at least one id a token"),
        ((4, 6, 2), 1.0, r"shape \(4, 5\), or one more dimension .* got \(4, 6, 2\)"),
        ((4, 5), torch.ones(5), r"temperature must have shape \(4, 5\).* got \(5,\)"),
        ((4, 5), torch.ones(4, 5, requires_grad=True), "temperature gets no gradient"),
    ],
)
def test_a_bad_shape_is_named(target, temperature, message):
    input, head = torch.ones(4, 5, 8), torch.ones(9, 8)
    with pytest.raises(ValueError, match=message):
        flce.linear_logprobs(input, head, torch.zeros(target).long(), temperature=temperature)


def test_a_bad_value_is_named_on_the_cpu():
    input, head, ids = torch.ones(2, 8), torch.ones(9, 8), torch.tensor([[0, 1], [-100, 2]])
    with pytest.raises(IndexError, match="got 9"):
        flce.linear_logprobs(input, head, ids.where(ids != 1, 9))
    for value in (0.0, -1.0, torch.nan, torch.inf):
        with pytest.raises(ValueError, match=f"positive and finite, got {value}"):
            flce.linear_logprobs(input, head, ids, temperature=torch.tensor([1.0, value]))


@pytest.mark.quick_cases(2)
@on_routes(FUSED)
@pytest.mark.parametrize("kind", ["plain", "temperature", "bias softcap", "K targets"])
def test_a_log_probability_has_the_same_bits_in_any_batch(route, kind):
    """So the ratio of a policy to itself is exactly 1."""
    tokens, hidden, vocab = (3000, 1024, 50257) if DEVICE == "cuda" else (140, 64, 700)
    batch = make_batch(route.dtype, tokens, hidden, vocab, bias="bias" in kind)
    batch = with_k_targets(batch, 5 if kind == "K targets" else None)
    options = {"temperature": {"temperature": 0.7}, "bias softcap": {"softcap": 9.0}}.get(kind, {})
    wide = torch.nn.functional.pad(batch.input, (0, 8))

    def logprobs(rows, trained="", objective=(), input=batch.input, **more):
        function = flce.linear_objective if objective else flce.linear_logprobs
        scores = function(
            input[rows].detach().requires_grad_("input" in trained),
            batch.head.detach().requires_grad_("head" in trained), batch.target[rows], *objective,
            linear_bias=batch.bias, backend="triton", **options, **more,
        )  # fmt: skip
        return (scores[1] if objective else scores).logprobs

    everything, shuffled = slice(None), torch.randperm(tokens, device=DEVICE)[: tokens // 2 + 3]
    with torch.no_grad():
        expected = logprobs(everything)
    for rows, arguments in [
        (shuffled, {}),
        (slice(7, 8), {}),
        (slice(1, None), {"input": wide[:, :hidden], "entropy": True}),
        (everything, {"trained": "input", "max_scratch": "least"}),
        (everything, {"trained": "input head", "max_scratch": 2**31}),
        (shuffled, {"trained": "input head", "chunk_size": 50}),
        (everything, {"trained": "input head", "objective": [lambda x: x.logprobs.sum()]}),
    ]:
        assert torch.equal(logprobs(rows, **arguments), expected[rows]), arguments


@pytest.mark.parametrize("tokens", [(), (0,), (2, 0)], ids=str)
def test_one_token_or_none(route, tokens):
    batch = with_k_targets(make_batch(route.dtype, tokens, ignored=0), 3)
    upstreams = {"logprobs": torch.ones(batch.target.shape, device=DEVICE)}
    results = run_scores(batch, route.backend, upstreams, temperature=random_temperatures(*tokens))
    assert [x.shape for x in results[:4]] == [(*tokens, 3), tokens, tokens, tokens]
    assert bool(results[-1].any()) == (tokens == ())
