"""When grad_precision="sampled" samples, what it refuses, and the memory that it takes."""

import functools

import pytest
import torch
from budgets import (
    H100,
    assert_within,
    budgets,
    explained_on,
    least_bytes,
    meta_call,
    planning_for,
)
from harness import (
    DEVICE,
    FAST_ROUTES,
    PORTABLE_BF16,
    assert_results,
    make_batch,
    on_routes,
    run_flce,
)
from sampled import FEW_SAMPLES, KEEPS_ALL, batch_of_large_terms
from scores import weighted_sum, with_k_targets

import flce
from flce.integers import MIB

sampled_on_h100 = functools.partial(explained_on, H100, grad_precision="sampled")


@pytest.mark.parametrize("backend", ["auto", "cublas", "torch"])
def test_a_large_head_takes_one_gemm(backend):
    plan = sampled_on_h100(backend=backend)
    assert plan.products == 1.002
    assert "draws 128 samples" in plan.reason


def test_a_small_head_is_exact_unless_the_samples_are_given():
    plan = sampled_on_h100(4096, 256, 4096)
    assert plan.products == 3
    assert "the gradients are exact, since sampling would not pay" in plan.reason
    assert "draws 32 samples" in sampled_on_h100(4096, 256, 4096, grad_samples=32).reason


def test_an_exact_plan_gives_the_defaults_bits_and_leaves_the_generator_alone(route):
    batch, state = make_batch(route.dtype), torch.get_rng_state()
    ours = run_flce(batch, route.backend, grad_precision="sampled")
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, ours, run_flce(batch, route.backend)))


def test_smoothing_under_a_softcap_is_exact(route):
    options = {"label_smoothing": 0.1, "softcap": 4.0}
    assert (
        "under a softcap has no sparse form" in sampled_on_h100(grad_samples=64, **options).reason
    )
    batch = make_batch(route.dtype)
    assert_results(
        run_flce(batch, route.backend, **options, **FEW_SAMPLES), batch, route, **options
    )


def test_any_objective_takes_one_gemm():
    with planning_for(H100):
        plan = flce.explain(
            *meta_call(), weighted_sum, of=flce.linear_objective, grad_precision="sampled"
        )
    assert plan.products == 1.002


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((16384, 4096, 128256), {}),
        ((512, 4096, 128256), {}),
        ((2048, 2048, 128256), {}),
        ((16384, 1024, 151936), {}),
        ((32768, 768, 128256), {}),
        ((8192, 4096, 128256), {"frozen": True}),
        ((16384, 4096, 128256), {"reduction": "none"}),
        ((8192, 4096, 128256), {"backend": "cublas"}),
    ],
    ids=str,
)
def test_the_peak_is_at_most_that_of_exact_gradients(sizes, options):
    assert (
        sampled_on_h100(*sizes, **options).peak_bytes
        <= explained_on(H100, *sizes, **options).peak_bytes
    )


def test_a_large_head_takes_little_beside_its_gradients():
    assert sampled_on_h100().scratch_bytes < 100 * MIB


@pytest.mark.parametrize("frozen", [False, True])
def test_a_budget_is_kept_or_refused_and_never_drops_the_samples(frozen):
    explain = functools.partial(sampled_on_h100, 4096, frozen=frozen)
    least = least_bytes(explain)
    for budget in budgets(explain, 4):
        assert explain(max_scratch=budget).scratch_bytes <= budget
    for options in ({"max_scratch": least}, {"max_scratch": "least"}, {"chunk_size": "auto"}):
        assert explain(**options).products < 1.01
    with pytest.raises(ValueError, match=f"needs at least {least} bytes"):
        explain(max_scratch=least - 1)


@on_routes(*FAST_ROUTES, PORTABLE_BF16)
@pytest.mark.parametrize("name", ["loss", "frozen", "smoothed", "scores"])
def test_a_call_takes_no_more_than_explain_says(route, name):
    if DEVICE == "cpu" and route.name != "torch":
        pytest.skip("the interpreter holds on to tensors")
    batch = make_batch(route.dtype, 3000 if DEVICE == "cuda" else 300, 136, 5000, bias=True)
    leaves = [
        leaf.requires_grad_(name != "frozen" or not at) for at, leaf in enumerate(batch.leaves())
    ]
    options = {
        "linear_bias": leaves[2],
        "backend": route.backend,
        "grad_precision": "sampled",
        "grad_samples": 128,
    }
    function, arguments = flce.linear_cross_entropy, (*leaves[:2], batch.target)
    if name == "smoothed":
        options["label_smoothing"] = 0.1
    if name == "scores":
        function, options = flce.linear_logprobs, {**options, "entropy": True, "softcap": 9.0}
        arguments = (*leaves[:2], with_k_targets(batch, 8).target)
    explain = functools.partial(flce.explain, *arguments, of=function, **options)
    for budget in budgets(explain, 2):
        call = functools.partial(function, *arguments, max_scratch=budget, **options)
        assert_within(
            budget, explain(max_scratch=budget), call, [x for x in leaves if x.requires_grad]
        )


def test_the_least_scratch_gives_the_same_gradients(route):
    batch = batch_of_large_terms(route.dtype)
    assert_results(run_flce(batch, route.backend, max_scratch="least", **KEEPS_ALL), batch, route)


@pytest.mark.parametrize("samples", [0, 8, 100, 8192, 128.0, True, "128"], ids=repr)
def test_a_bad_number_of_samples_is_refused(samples):
    error = ValueError if type(samples) is int else TypeError
    with pytest.raises(error, match=f"power of two from 16 to 4096 or None, got {samples!r}"):
        sampled_on_h100(grad_samples=samples)


@pytest.mark.parametrize("precision", [None, "fp8"])
def test_samples_without_sampling_are_refused(precision):
    with pytest.raises(ValueError, match="needs grad_precision='sampled'"):
        sampled_on_h100(grad_precision=precision, grad_samples=128)


def test_too_many_samples_in_all_are_refused():
    with pytest.raises(
        ValueError, match="number of samples and targets of all tokens must be at most"
    ):
        sampled_on_h100(2**18, grad_samples=4096)


def test_distillation_refuses_it():
    input, head, target = meta_call()
    with pytest.raises(ValueError, match="serves cross-entropies, not a divergence"):
        flce.linear_jsd(input, head, input, head, target, grad_precision="sampled")
