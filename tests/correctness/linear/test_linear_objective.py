"""linear_objective: any loss over the scores, with the gradients of plain PyTorch."""

import functools
import random

import pytest
import torch
from budgets import H100, assert_within, explained_on, meta_call, planning_for, quick_budgets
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
    make_batch,
    on_routes,
)
from scores import (
    SCORES,
    assert_scores,
    check_objective,
    random_upstreams,
    run_objective,
    weighted_sum,
    with_k_targets,
)

import flce
from flce import reference
from flce.bench.measure import MIB


def total(scores):
    return scores.logprobs.sum()


def planned(batch, backend, **options):
    input, head, bias = batch.leaves()
    return flce.explain(
        input, head, batch.target, total, of=flce.linear_objective, linear_bias=bias,
        backend=backend, **options,
    )  # fmt: skip


@on_routes(*ALL_DTYPES, COMPILED)
def test_matches_float64_in_three_gemms(route):
    batch = make_batch(route.dtype, tokens=(5, 30))
    check_objective(batch, route, chunk_size=64)
    plan = planned(batch, route.backend, chunk_size=64)
    assert plan.products == (4 if route.dtype == torch.float16 else 3)


@pytest.mark.sanitizer
@pytest.mark.parametrize("through", SCORES)
def test_each_score_is_differentiable_alone(route, through):
    batch = make_batch(route.dtype, vocab=1300)
    check_objective(batch, route, random_upstreams(batch.target, [through]), temperature=0.7)


def test_lse_may_cancel_the_softmax(route):
    """What is left is the gradient of the target's logit."""
    batch = make_batch(route.dtype)
    upstream = torch.randn(batch.target.shape, device=DEVICE)
    check_objective(batch, route, {"logprobs": upstream, "lse": upstream})


def test_only_some_tokens_need_a_gradient_through_the_entropy(route):
    batch = make_batch(route.dtype, bias=True)
    upstreams = random_upstreams(batch.target)
    upstreams["entropy"][::3] = 0
    for upstream in upstreams.values():
        upstream[::5] = 0
    check_objective(batch, route, upstreams, logit_scale=1.5)


@pytest.mark.parametrize("softcap", [None, 70.0])
def test_extreme_logits(route, softcap):
    batch = make_batch(route.dtype, vocab=1300, bias=True)
    batch.bias[7], batch.bias[900:903], batch.bias[1000:] = -60, 60, -torch.inf
    batch.target.clamp_(max=999)[:9] = torch.tensor([7, 900, 901]).repeat(3)
    check_objective(batch, route, softcap=softcap)


@on_routes(FUSED, PORTABLE_BF16)
@pytest.mark.parametrize("through", ["logprobs", "entropy"])
@pytest.mark.parametrize("count", [None, 3])
def test_a_mean_that_the_rows_share_cancels(route, through, count):
    batch = with_k_targets(make_batch(route.dtype, 150, 64, 1500), count)
    batch.head = (2 * batch.head + 4 * torch.randn(64, device=DEVICE).sign()).to(route.dtype)
    upstreams = random_upstreams(batch.target, [through], batch.input.shape[:-1])
    ours = run_objective(batch, route.backend, upstreams)[4]
    input, head, _ = batch.leaves(torch.float64)
    score = reference.linear_logprobs(input, head, batch.target)[SCORES.index(through)]
    (exact,) = torch.autograd.grad(score, input, upstreams[through].double())
    assert_near(ours, exact, GRADIENT_BOUND[route.dtype])


def test_ignored_tokens_reach_no_result(route):
    batch = make_batch(route.dtype, (4, 40))
    batch.target[1] = -100
    ignored, upstreams = batch.target == -100, random_upstreams(batch.target)
    clean = run_objective(batch, route.backend, upstreams, chunk_size=40)
    for tensor in (batch.input, *upstreams.values()):
        tensor[ignored] = torch.nan
    dirty = run_objective(batch, route.backend, upstreams, chunk_size=40)
    torch.testing.assert_close(dirty, clean, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("shape", "chunk_size", "known_rows"),
    [((7, 2, 5), 25, [2, 4, 6, 7]), ((70,), 32, [32, 64, 70]), ((3, 30), 20, [3])],
)
def test_each_call_knows_one_more_chunk_of_whole_rows(route, shape, chunk_size, known_rows):
    batch, seen = make_batch(route.dtype, shape), []

    def objective(scores, labels, nothing):
        seen.append(([x.detach().clone() for x in scores], labels, nothing))
        return scores.logprobs.mul_(2).sum()

    loss, scores = flce.linear_objective(
        *batch.leaves()[:2], batch.target, objective, batch.target, None, entropy=True,
        chunk_size=chunk_size, backend=route.backend,
    )  # fmt: skip
    for rows, (given, labels, nothing) in zip(known_rows, seen, strict=True):
        assert torch.equal(labels, batch.target)
        assert nothing is None
        for own, whole in zip(given, scores, strict=True):
            assert own.shape == whole.shape
            assert torch.equal(own[:rows], whole[:rows])
            assert not whole.requires_grad
    assert_near(loss.detach(), 2 * scores.logprobs.sum(), 1e-5)


@pytest.mark.parametrize("trained", ["input head", "input", "head", ""])
def test_per_row_tensors_get_their_gradients_in_every_backward(route, trained):
    batch = make_batch(route.dtype, (6, 20))

    def objective(scores, weights, unused):
        return (weights * scores.logprobs.mean(1).exp()).sum() + (weights * scores.lse[:, 0]).sum()

    def gradients(function, dtype):
        input, head, _ = batch.leaves(dtype)
        input.requires_grad_("input" in trained), head.requires_grad_("head" in trained)
        weights = torch.linspace(1, 9, 6, device=DEVICE, requires_grad=True)
        loss = function(input, head, weights.square(), weights + 1)
        leaves = [x for x in (input, head, weights) if x.requires_grad]
        return [x for by in (3, -2) for x in torch.autograd.grad(by * loss, leaves, None, True)]

    def ours(input, head, *per_row):
        return flce.linear_objective(
            input, head, batch.target, objective, *per_row, chunk_size=40, backend=route.backend
        )[0]

    def plain(input, head, *per_row):
        scores = reference.linear_logprobs(input, head, batch.target)
        return objective(flce.TokenScores(*scores), *per_row)

    for pair in zip(gradients(ours, None), gradients(plain, torch.float64), strict=True):
        assert_near(*pair, GRADIENT_BOUND[route.dtype])


def test_an_objective_may_return_a_constant(route):
    batch = make_batch(route.dtype, (2, 20))
    input, head, _ = batch.leaves()
    loss, _ = flce.linear_objective(
        input, head, batch.target, lambda _: torch.tensor(2.0), chunk_size=20, backend=route.backend
    )
    loss.backward()
    assert loss == 2
    assert not input.grad.any()
    assert not head.grad.any()


@on_routes(FUSED, PORTABLE_BF16)
def test_the_objective_runs_under_the_callers_autocast(route):
    batch, seen = make_batch(torch.float32), []

    def objective(scores):
        seen.append(torch.is_autocast_enabled(DEVICE))
        return total(scores)

    input, head, _ = batch.leaves()
    with torch.autocast(DEVICE, route.dtype):
        loss, _ = flce.linear_objective(input, head, batch.target, objective, backend=route.backend)
    loss.backward()
    assert (seen, input.grad.dtype, head.grad.dtype) == ([True], torch.float32, torch.float32)


def test_no_tokens_and_no_grad_mode():
    input, head, _ = make_batch(torch.float32, tokens=(0, 4)).leaves()
    flce.linear_objective(input, head, input.new_zeros(0, 4).long(), total)[0].backward()
    assert not head.grad.any()
    batch = make_batch(torch.float32)
    with torch.no_grad():
        loss, scores = flce.linear_objective(*batch.leaves()[:2], batch.target, total)
        assert planned(batch, "auto").products == 1
    assert loss == scores.logprobs.sum()


@on_routes(FUSED, PORTABLE)
def test_compiles_whole_for_every_n(route):
    torch.compiler.reset()

    def step(input, head, target, temperature, *upstreams):
        return flce.linear_objective(
            input, head, target, weighted_sum, *upstreams, entropy=True, temperature=temperature,
            backend=route.backend,
        )  # fmt: skip

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for at, tokens in enumerate([(3, 9), (5, 11)]):
        batch = with_k_targets(make_batch(route.dtype, tokens), 4)
        upstreams, leaves = random_upstreams(batch.target, tokens=tokens), batch.leaves()[:2]
        temperature = torch.rand(tokens, device=DEVICE) + 0.5
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            loss, scores = compiled(*leaves, batch.target, temperature, *upstreams.values())
        results = [*scores, *torch.autograd.grad(loss, leaves)]
        assert_scores(results, batch, route, upstreams, temperature=temperature)


@pytest.mark.parametrize("chunk_size", [None, 5, 2], ids=["one chunk", "four", "after the pass"])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ([lambda x: x.logprobs], ValueError, r"must return a scalar.* got shape \(4, 5\)"),
        ([lambda x: 0.0], TypeError, "must return a floating-point scalar tensor, got float"),
        ([lambda x: x.argmax.sum()], TypeError, "scalar tensor, got torch.int64"),
        ([total, torch.ones(20)], ValueError, r"per_row\[0\] must have .* 4 rows .* \(20,\)"),
        ([total, None, torch.ones(())], ValueError, r"per_row\[1\] must have"),
        ([total, 0.2], TypeError, r"per_row\[0\] must be a tensor or None, got float"),
        ([torch.ones(4)], TypeError, "objective must be a function, got Tensor"),
    ],
)
def test_a_bad_objective_is_named(arguments, error, message, chunk_size):
    batch = make_batch(torch.float32, (4, 5))
    with pytest.raises(error, match=message):
        flce.linear_objective(*batch.leaves()[:2], batch.target, *arguments, chunk_size=chunk_size)


def explained_on_h100(*tokens, **options):
    input, head, target = meta_call(torch.Size(tokens).numel())
    arguments = (input.view(*tokens, -1), head, target.view(tokens), total)
    with planning_for(H100):
        return flce.explain(*arguments, of=flce.linear_objective, **options)


@pytest.mark.parametrize("tokens", [(16384,), (16, 1024), (8, 2, 1024)], ids=str)
def test_the_default_takes_the_memory_of_a_cross_entropy(tokens):
    plan = explained_on_h100(*tokens, entropy=True)
    assert plan.products == 3
    assert plan.peak_bytes <= explained_on(H100).peak_bytes + 3 * MIB


@pytest.mark.parametrize(
    ("tokens", "options", "why"),
    [
        ((1, 32768), {}, "a row outgrows the default's memory"),
        ((2, 8192), {"max_scratch": 2**28}, "a row outgrow max_scratch"),
        ((16, 1024), {"chunk_size": 512}, "a row outgrows chunk_size"),
    ],
)
def test_a_row_that_is_too_long_takes_four_gemms(tokens, options, why):
    plan = explained_on_h100(*tokens, **options)
    assert plan.products >= 4
    assert why in plan.reason


def test_least_keeps_the_logits_in_dw():
    plan = explained_on_h100(16, 1024, max_scratch="least")
    assert plan.scratch_bytes <= 32 * MIB
    assert 3 < plan.products < 4


@pytest.mark.parametrize(
    ("route", "seed"),
    [
        (route, f"{route} {seed}")
        for route in ALL_DTYPES
        for seed in range(16 if route is FUSED else 5)
    ],
    ids=str,
    indirect=["route"],
)
def test_random_objectives(route, seed):
    choose = random.Random(seed)
    tokens = choose.choice([(1,), (130,), (300,), (3, 50), (5, 2, 13), (2, 140)])
    hidden, vocab = choose.choice([8, 136, 320]), choose.choice([2, 257, 1024, 2561])
    batch = make_batch(route.dtype, tokens, hidden, vocab, choose.random() < 0.4)
    batch.target.view(-1)[0] = 0
    batch = with_k_targets(batch, choose.choice([None, None, 1, 6]))
    if choose.random() < 0.2:
        batch.input = choose.choice(LAYOUTS[:4])(batch.input)
    options = {
        "temperature": choose.choice([1.0, torch.rand(tokens, device=DEVICE) + 0.5]),
        **choose.choice([{}, {}, {"softcap": 5.0, "logit_scale": 1.3}]),
    }
    explain = functools.partial(planned, batch, route.backend, entropy=True, **options)
    budget = options["max_scratch"] = choose.choice(quick_budgets(explain, route))
    input, head, bias = leaves = batch.leaves()
    call = functools.partial(
        flce.linear_objective, input, head, batch.target, total, linear_bias=bias, entropy=True,
        backend=route.backend, **options,
    )  # fmt: skip

    def flat_results():
        loss, scores = call()
        return loss, *scores

    leaves = [leaf for leaf in leaves if leaf is not None]
    assert_within(budget, explain(max_scratch=budget), flat_results, leaves)
    names = choose.choice([SCORES[:1], SCORES[:2], SCORES])
    check_objective(batch, route, random_upstreams(batch.target, names, tokens), **options)


@pytest.mark.gpu
@pytest.mark.usefixtures("_most_of_the_memory")
@pytest.mark.parametrize(
    ("count", "options"), [(None, {}), (40, {}), (None, {"max_scratch": "least"})], ids=str
)
def test_a_cuda_graph_replays_a_real_head_with_other_labels(route, count, options):
    """Capture also fails on any host sync."""
    sizes = ((10, 300), 1024, 50257)
    batch = with_k_targets(make_batch(route.dtype, *sizes), count)
    upstreams = random_upstreams(batch.target, tokens=sizes[0])
    options = {**options, "temperature": torch.rand(10, 1, device=DEVICE) + 0.5}
    if route == PORTABLE:
        options.pop("max_scratch", None)  # its many launches would take minutes
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        run_objective(batch, route.backend, upstreams, **options)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = run_objective(batch, route.backend, upstreams, **options)
    batch.target[3:5, 100:] = -100
    graph.replay()
    assert_scores(results, batch, route, upstreams, **options)
