"""Calls that meet the default's cap give the reference's values. A low cap stands in for it."""

import pytest
import torch
from budgets import forget_plans, least_bytes, phases_of
from harness import (
    CUBLAS_BF16,
    CUBLAS_HALF,
    FUSED,
    FUSED_HALF,
    GRADIENT_BOUND,
    PORTABLE,
    PORTABLE_HALF,
    Batch,
    assert_near,
    assert_results,
    check,
    loss_and_gradients,
    make_batch,
    on_routes,
    planned,
    run_flce,
)
from torch.utils.checkpoint import checkpoint

import flce
from flce import reference


@pytest.fixture
def replan(monkeypatch):
    """Return a function that sets a constant of the planners."""

    def set_constant(name, value):
        monkeypatch.setattr(f"flce.plan.{name}", value)
        forget_plans()

    yield set_constant
    forget_plans()


def halve_the_cap(replan, explain):
    uncapped = explain().scratch_bytes
    replan("planner.DEFAULT_CAP", uncapped // 2)
    assert explain().scratch_bytes < 0.6 * uncapped


@on_routes(FUSED, CUBLAS_BF16, FUSED_HALF, CUBLAS_HALF, PORTABLE)
def test_cross_entropy(replan, route):
    batch = make_batch(route.dtype, 600, 64, 2000, bias=True)
    halve_the_cap(replan, lambda: planned(batch, route.backend))
    check(batch, route)


@pytest.mark.slow
@on_routes(FUSED_HALF, CUBLAS_HALF, PORTABLE_HALF)
def test_a_compiled_float16_call_keeps_its_results_in_smaller_chunks(replan, route):
    batch = make_batch(route.dtype, 600, 64, 2000)
    halve_the_cap(replan, lambda: planned(batch, route.backend))
    input, head, _ = leaves = batch.leaves()
    function = torch.compile(flce.linear_cross_entropy, fullgraph=True, backend="aot_eager")
    loss = function(input, head, batch.target, reduction="sum", backend=route.backend)
    assert_results(loss_and_gradients(loss, leaves), batch, route, reduction="sum")


@on_routes(FUSED, PORTABLE_HALF)
@pytest.mark.parametrize("chunk_size", [None, "auto"])
def test_under_a_checkpoint(replan, route, chunk_size):
    batch = make_batch(route.dtype, 300, 64, 1000)
    replan("planner.DEFAULT_CAP", planned(batch, route.backend).scratch_bytes // 2)
    input, head, _ = leaves = batch.leaves()
    loss = checkpoint(
        flce.linear_cross_entropy, input, head, batch.target, use_reentrant=False,
        reduction="sum", chunk_size=chunk_size, backend=route.backend,
    )  # fmt: skip
    assert_results(loss_and_gradients(loss, leaves), batch, route, reduction="sum")


@on_routes(FUSED, PORTABLE)
@pytest.mark.parametrize("tokens", [(2, 300), (20, 30)], ids=["long rows", "short rows"])
def test_an_objective(replan, route, tokens):
    batch = make_batch(route.dtype, tokens, 64, 2000)
    input, head, _ = leaves = batch.leaves()
    call = (input, head, batch.target, lambda scores: -scores.logprobs.sum())
    options = {"backend": route.backend}
    halve_the_cap(replan, lambda: flce.explain(*call, of=flce.linear_objective, **options))
    results = loss_and_gradients(flce.linear_objective(*call, **options)[0], leaves)
    assert_results(results, batch, route, reduction="sum")


@on_routes(PORTABLE)
def test_distillation(replan, route):
    student, teacher = (make_batch(route.dtype, 300, 64, 2000) for _ in range(2))
    leaves, exact = student.leaves()[:2], student.leaves(torch.float64)[:2]
    call, options = (*leaves, teacher.input, teacher.head), {"backend": route.backend}
    halve_the_cap(replan, lambda: flce.explain(*call, of=flce.linear_jsd, **options))
    expected = reference.linear_jsd(*exact, teacher.input.double(), teacher.head.double())
    ours = loss_and_gradients(flce.linear_jsd(*call, **options), leaves)
    for found, wanted in zip(ours, loss_and_gradients(expected, exact), strict=True):
        assert_near(found, wanted, 3 * GRADIENT_BOUND[route.dtype])


@pytest.mark.slow
@on_routes(FUSED, CUBLAS_BF16)
def test_recompute_with_its_own_accumulator_in_several_slices(replan, route):
    replan("search._SHORT_CHAIN", 0)
    batch = make_batch(route.dtype, 1300, 64, 3000, bias=True)

    def explain(**options):
        return planned(batch, route.backend, accum_dtype=torch.float32, **options)

    def has_them(budget):
        later = phases_of(explain(max_scratch=budget))[1:]
        return any(phase.accumulator and phase.is_sliced and phase.classes.start for phase in later)

    least = least_bytes(explain)
    budget = next(filter(has_them, range(least, 4 * least, least // 8)))
    check(batch, route, accum_dtype=torch.float32, max_scratch=budget)


@pytest.mark.gpu
@pytest.mark.usefixtures("_most_of_the_memory")
@on_routes(FUSED, CUBLAS_BF16)
def test_ten_million_classes(route):
    """A bias masks all but the first and last classes, so a small reference speaks for them."""
    vocab, kept = 10**7, 500
    small = make_batch(route.dtype, 8192, 64, 2 * kept, bias=True, ignored=0)
    classes = torch.arange(-kept, kept, device=small.target.device) % vocab
    head, bias = small.head.new_zeros(vocab, 64), small.bias.new_full((vocab,), -torch.inf)
    head[classes], bias[classes] = small.head, small.bias
    batch = Batch(small.input, head, classes[small.target], bias)
    assert planned(batch, route.backend).scratch_bytes < 16.1 * 2**30
    loss, of_input, of_head, of_bias = run_flce(batch, route.backend)
    assert not of_head[kept:-kept].any()
    assert_results([loss, of_input, of_head[classes], of_bias[classes]], small, route)


@pytest.mark.gpu
@on_routes(FUSED, CUBLAS_BF16)
def test_the_largest_chunk_size_compiles(route):
    check(make_batch(route.dtype, 300), route, chunk_size=2**20)
