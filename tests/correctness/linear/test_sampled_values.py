"""grad_precision="sampled": exact scores, exact large terms, and gradients without bias."""

import dataclasses
import random

import pytest
import torch
from harness import (
    ALL_DTYPES,
    COMPILED,
    CUBLAS,
    CUBLAS_BF16,
    CUBLAS_HALF,
    DEVICE,
    FAST_ROUTES,
    FUSED,
    FUSED_HALF,
    GRADIENT_BOUND,
    LAYOUTS,
    LOSS_OPTIONS,
    PORTABLE,
    assert_bare_bound,
    assert_near,
    check,
    compatible,
    loss_options,
    make_batch,
    on_routes,
    poisoned_memory,
    relative_errors,
    run_flce,
    run_reference,
)
from sampled import (
    FEW_SAMPLES,
    KEEPS_ALL,
    assert_square_root_law,
    batch_of_large_terms,
    copies_of,
    errors_of_the_mean,
    many_copies,
    repeated,
    with_ids_among_unmasked,
)
from scores import (
    check_objective,
    check_scores,
    exact_scores,
    random_upstreams,
    run_scores,
    with_k_targets,
)

import flce
from flce.ops import linear_logprobs
from flce.ops.run import run_pass

# Large terms


@on_routes(*ALL_DTYPES, COMPILED)
def test_large_terms_are_exact(route):
    check(batch_of_large_terms(route.dtype), route, **KEEPS_ALL)


@pytest.mark.parametrize("name", LOSS_OPTIONS)
def test_large_terms_are_exact_with_each_option(route, name):
    batch = batch_of_large_terms(route.dtype)
    check(batch, route, **loss_options([name], batch.target, 600), **KEEPS_ALL)


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("seed", range(12))
def test_large_terms_are_exact_for_random_calls(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    route = draw.choice([x for x in ALL_DTYPES if x != FUSED or _has_fused_kernels()])
    vocab, hidden = draw.choice([13, 256, 257, 1100]), draw.choice([8, 72, 136])
    batch = batch_of_large_terms(route.dtype, (2, draw.randint(2, 9)), hidden, vocab)
    while not compatible(names := draw.sample(LOSS_OPTIONS, 4)):
        pass
    options = loss_options(names, batch.target, vocab)
    options.update(chunk_size=draw.choice([None, 5]), max_counted=draw.choice([None, "count"]))
    check(batch, route, **options, **KEEPS_ALL)


def _has_fused_kernels():
    return flce.problem.describe(torch.device(DEVICE), "triton").has_fused_kernels


@pytest.mark.parametrize("k_targets", [None, 5])
@pytest.mark.parametrize("softcap", [None, 1.0])
@pytest.mark.parametrize("compare", [check_scores, check_objective], ids=["scores", "objective"])
def test_large_terms_are_exact_through_every_score(route, compare, softcap, k_targets):
    batch = batch_of_large_terms(route.dtype)
    batch = with_ids_among_unmasked(batch, k_targets) if k_targets else batch
    temperature = torch.rand(12, device=DEVICE) + 0.8
    options = {"softcap": softcap, "temperature": temperature, "logit_scale": 1.3}
    compare(batch, route, **options, **KEEPS_ALL)


@on_routes(FUSED, FUSED_HALF, CUBLAS_HALF)
@pytest.mark.parametrize("shrink", [1, 25], ids=["spread 0.25", "spread 0.01"])
def test_the_entropys_gradient_alone_keeps_the_bound_on_a_flat_softmax(route, shrink):
    batch = batch_of_large_terms(route.dtype)
    batch = dataclasses.replace(batch, head=batch.head / shrink, bias=batch.bias / shrink)
    upstreams = {"entropy": torch.full((12,), 1024.0, device=DEVICE)}
    ours, exact = (
        run_scores(batch, route.backend, upstreams, **KEEPS_ALL),
        exact_scores(batch, upstreams),
    )
    for gradient, expected in zip(ours[4:], exact[4:], strict=True):
        assert_near(gradient, expected, GRADIENT_BOUND[route.dtype])


@on_routes(FUSED, CUBLAS_BF16)
def test_a_smoothing_of_one_keeps_the_bound_on_a_flat_softmax(route):
    batch = batch_of_large_terms(route.dtype)
    batch = dataclasses.replace(batch, head=batch.head / 8, bias=batch.bias / 8)
    results = run_flce(batch, route.backend, label_smoothing=1.0, **KEEPS_ALL)
    assert_bare_bound(results, batch, GRADIENT_BOUND[route.dtype], label_smoothing=1.0)


@on_routes(FUSED, FUSED_HALF, CUBLAS_HALF, PORTABLE)
@pytest.mark.parametrize("lead", [25.0, -60.0], ids=["confident", "hopeless"])
def test_large_terms_are_exact_beside_an_extreme_target(route, lead):
    batch = batch_of_large_terms(route.dtype, vocab=300, ignored=0)
    batch.target[:], batch.bias[299] = 299, lead
    batch.bias[296:299] = torch.tensor([0.1, 0.3, 0.2])  # in the target's own tile
    upstream = torch.full((12,), 2.0**36 if lead > 0 else 1.0, device=DEVICE)
    results = run_flce(batch, route.backend, upstream, reduction="none", **KEEPS_ALL)
    assert_bare_bound(results, batch, GRADIENT_BOUND[route.dtype], upstream, reduction="none")


def test_a_class_in_every_token_is_summed_in_windows(route):
    tokens = 8000 if DEVICE == "cuda" else 300
    batch = batch_of_large_terms(route.dtype, tokens, vocab=40, classes=4)
    check(batch, route, grad_precision="sampled", grad_samples=64)


@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_any_layout_gives_the_same_gradients(route, layout):
    batch = batch_of_large_terms(route.dtype)
    upstream = layout(torch.randn(12, device=DEVICE))
    batch = dataclasses.replace(batch, input=layout(batch.input), head=layout(batch.head))
    results = run_flce(batch, route.backend, upstream, reduction="none", **KEEPS_ALL)
    exact = run_reference(batch, torch.float64, upstream, reduction="none")
    for at in (0, 2, 3) if 0 in batch.head.stride() else range(4):  # equal rows make dX 0
        assert_near(results[at], exact[at], GRADIENT_BOUND[route.dtype])


@pytest.mark.parametrize("trained", [(0,), (1,), (2,), (0, 2), (1, 2)], ids=str)
def test_frozen_parts_leave_the_other_gradients_alone(route, trained):
    batch = batch_of_large_terms(route.dtype)
    leaves = [leaf.requires_grad_(at in trained) for at, leaf in enumerate(batch.leaves())]
    with poisoned_memory():
        flce.linear_cross_entropy(
            *leaves[:2], batch.target, linear_bias=leaves[2], label_smoothing=0.2,
            backend=route.backend, **KEEPS_ALL,
        ).backward()  # fmt: skip
    exact = run_reference(batch, torch.float64, label_smoothing=0.2)[1:]
    for at in trained:
        assert_near(leaves[at].grad, exact[at], GRADIENT_BOUND[route.dtype])


def test_autocast_gives_float32_gradients_of_the_rounded_operands(route):
    batch = batch_of_large_terms(torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        results = run_flce(batch, route.backend, **KEEPS_ALL)
    assert {result.dtype for result in results} == {torch.float32}
    input, head, bias = batch.leaves(torch.bfloat16)
    rounded = dataclasses.replace(batch, input=input, head=head, bias=bias)
    assert_bare_bound(results, rounded, GRADIENT_BOUND[torch.bfloat16])


# Small terms


def _samples(batch, backend, offsets, count):
    input, head, bias = batch.leaves()
    operands, options, _ = linear_logprobs.check(
        input, head, batch.target, bias, entropy=True, backend=backend, grad_precision="sampled",
        grad_samples=count,
    )  # fmt: skip
    with torch.no_grad(), poisoned_memory():
        return run_pass(operands._replace(offsets=offsets), (True,) * 3, options).samples


def _as_softmax(samples, vocab):
    classes, estimates, _ = samples.double().unbind(1)
    dense = estimates.new_zeros(len(samples), vocab + 1)
    return dense.scatter_add_(1, classes.long() + 1, estimates)[:, 1:]


@on_routes(*FAST_ROUTES, FUSED_HALF, CUBLAS_HALF)
@pytest.mark.parametrize("count", [16, 128])
def test_the_lists_are_those_of_systematic_sampling(route, count):
    batch = make_batch(route.dtype, 40, vocab=1300, bias=True, ignored=0)
    offsets = torch.rand(40, device=DEVICE)
    samples = _samples(batch, route.backend, offsets, count)
    input, head, bias = (leaf.detach() for leaf in batch.leaves(torch.float64))
    others = (input @ head.T + bias).softmax(1).scatter(1, batch.target[:, None], 0)
    spacing = others.sum(1, keepdim=True) / count
    ends = others.cumsum(1) / spacing - offsets[:, None]  # the points lie at the whole numbers
    is_hit = ends.ceil().diff(prepend=torch.zeros_like(spacing)) > 0
    # Only a point within a rounding of a class's end may fall into its neighbour.
    rounding = count * (2**-11 if route.dtype.itemsize == 2 else 1e-6)
    bounds = torch.stack([ends, ends - others / spacing])
    may_differ = ((bounds - bounds.round()).abs() < rounding).any(0)

    ours = _as_softmax(samples, 1300)
    assert_near(ours.sum(1), others.sum(1), 1e-6)
    ours.scatter_(1, batch.target[:, None], 0)
    assert (((ours > 0) == is_hit) | may_differ).all()
    assert (ours > 0)[others > 1.01 * spacing].all()
    assert_near(ours, others.maximum(spacing).where(ours > 0, 0), GRADIENT_BOUND[route.dtype])


def _errors_of_scores(batch, backend, upstreams, copies, options):
    many = {name: repeated(x, copies) for name, x in upstreams.items()}
    if torch.is_tensor(temperature := options.get("temperature")):
        options = {**options, "temperature": repeated(temperature, copies)}
    copied = copies_of(batch, copies)
    ours = run_scores(copied, backend, many, **options, **FEW_SAMPLES)[4:]
    return errors_of_the_mean(ours, exact_scores(copied, many, **options)[4:], copies)


@on_routes(*FAST_ROUTES, FUSED_HALF, CUBLAS_HALF)
@pytest.mark.parametrize("score", ["logprobs", "lse", "entropy", "capped", "k targets"])
def test_the_mean_of_many_draws_converges_through_each_score(route, score):
    batch, options = make_batch(route.dtype, 16, vocab=600, bias=True, ignored=0), {}
    batch.bias /= 6
    if score == "capped":
        options = {"softcap": 3.0, "temperature": torch.rand(16, device=DEVICE) + 0.5}
    batch = with_k_targets(batch, 4 if score == "k targets" else None)
    names = [score] if score in ("logprobs", "lse", "entropy") else ["logprobs", "entropy"]
    upstreams, copies = random_upstreams(batch.target, names, (16,)), many_copies(route)
    few, many = (
        _errors_of_scores(batch, route.backend, upstreams, x, options) for x in (1, copies)
    )
    assert_square_root_law(few, many, copies)


def test_the_mean_of_many_draws_converges_with_the_losss_options(route):
    batch, copies = make_batch(route.dtype, 24, vocab=600, bias=True), many_copies(route)
    batch.bias /= 6
    names = ["weight", "label_smoothing", "logit_scale", "z_loss", "token_weights"]
    options = loss_options(names, batch.target, 600)

    def errors(copies):
        copied = copies_of(batch, copies)
        own = {**options, "token_weights": repeated(options["token_weights"], copies)}
        ours = run_flce(copied, route.backend, **own, **FEW_SAMPLES)[1:]
        return errors_of_the_mean(ours, run_reference(copied, torch.float64, **own)[1:], copies)

    assert_square_root_law(errors(1), errors(copies), copies)


def test_a_mean_that_the_heads_rows_share_adds_no_noise(route):
    batch = make_batch(route.dtype, vocab=600)
    shifted = dataclasses.replace(batch, head=batch.head + 8)
    errors = []
    for each in (batch, shifted):
        ours, exact = (
            run_flce(each, route.backend, **FEW_SAMPLES),
            run_reference(each, torch.float64),
        )
        errors.append(relative_errors(ours[1], exact[1])[0])
    assert errors[1] < 1.2 * errors[0]


# Scores, ignored tokens and NaN


@on_routes(FUSED, CUBLAS, CUBLAS_BF16)
def test_the_loss_and_the_scores_keep_their_bits(route):
    batch = make_batch(route.dtype, vocab=700, bias=True)
    upstreams, options = random_upstreams(batch.target), {"softcap": 9.0, "logit_scale": 1.5}
    exact, sampled = (
        run_scores(batch, route.backend, upstreams, **options, **x) for x in ({}, FEW_SAMPLES)
    )
    torch.testing.assert_close(sampled[:4], exact[:4], rtol=0, atol=0)
    exact, sampled = (run_flce(batch, route.backend, **x)[0] for x in ({}, FEW_SAMPLES))
    assert torch.equal(sampled, exact)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_an_ignored_token_affects_nothing(route, smoothing):
    batch, results = make_batch(route.dtype, bias=True), []
    ignored, upstream = batch.target == -100, torch.randn(70, device=DEVICE)
    for value in (1.0, torch.nan):
        batch.input[ignored], upstream[ignored] = value, value
        torch.manual_seed(1)
        options = {"reduction": "none", "label_smoothing": smoothing, **FEW_SAMPLES}
        results.append(run_flce(batch, route.backend, upstream, **options))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert not results[0][1][ignored].any()


@pytest.mark.parametrize(("tokens", "ignored"), [(0, 0), (9, 1)], ids=["no tokens", "all ignored"])
def test_nothing_counted_gives_zeros(route, tokens, ignored):
    batch = make_batch(route.dtype, tokens, bias=True, ignored=ignored)
    assert not any(x.any() for x in run_flce(batch, route.backend, **FEW_SAMPLES))


@on_routes(*FAST_ROUTES, FUSED_HALF, CUBLAS_HALF)
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", ["input", "head", "upstream"])
def test_a_real_nan_reaches_the_gradients(route, place, value):
    batch, upstream = make_batch(route.dtype, 9, ignored=0), torch.ones(9, device=DEVICE)
    {"input": batch.input[3], "head": batch.head[7], "upstream": upstream}[place][0] = value
    loss, *gradients = run_flce(batch, route.backend, upstream, reduction="none", **FEW_SAMPLES)
    assert place == "upstream" or not loss.isfinite().all()
    assert not any(gradient.isfinite().all() for gradient in gradients)


@on_routes(FUSED_HALF, CUBLAS_HALF)
def test_float16_does_not_underflow_the_terms(route):
    """Each term is under float16's range, and their sum is not."""
    batch = batch_of_large_terms(route.dtype)
    batch = dataclasses.replace(batch, input=batch.input * 2048, head=batch.head / 2048)
    upstream = torch.tensor(2.0**-19, device=DEVICE)
    ours = run_flce(batch, route.backend, upstream, **KEEPS_ALL)
    assert_near(
        ours[2], run_reference(batch, torch.float64, upstream)[2], GRADIENT_BOUND[route.dtype]
    )
