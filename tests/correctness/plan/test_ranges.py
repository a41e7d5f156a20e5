"""One plan and one program serve a range of N."""

import functools
import gc
import random

import pytest
import torch
from budgets import (
    H100,
    explained_on,
    forget_plans,
    least_bytes,
    meta_call,
    planning_for,
    program_of,
)
from gemms import counted_gemms
from harness import (
    CUBLAS_BF16,
    CUBLAS_HALF,
    FUSED,
    FUSED_HALF,
    PORTABLE,
    check,
    make_batch,
    on_routes,
    planned,
)
from scores import check_objective, check_scores, weighted_sum, with_k_targets

import flce


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("options", [{}, {"max_scratch": "least"}, {"backend": "cublas"}], ids=str)
def test_a_new_n_needs_no_new_plan_or_program(options, frozen):
    def program(tokens):
        (plan,) = explained_on(H100, tokens, 2048, frozen=frozen, **options).passes
        return program_of(plan, tokens)

    assert program(2048) is program(2047) is program(1793)
    assert program(1792) is not program(2048)


def test_rows_of_a_new_length_need_no_new_plan():
    def explained(row):
        input, head, target = meta_call(16 * row)
        arguments = (input.view(16, row, -1), head, target.view(16, row), weighted_sum)
        with planning_for(H100):
            return flce.explain(*arguments, of=flce.linear_objective)

    assert explained(1024).passes == explained(1011).passes
    assert "8 chunks of 2022 tokens" in explained(1011).reason


def test_a_thousand_sizes_do_not_grow_the_process_without_bound():
    def objects_after(sizes):
        for tokens in sizes:
            (plan,) = explained_on(H100, tokens, 768, 50257, chunk_size=512).passes
            program_of(plan, tokens)
        gc.collect()
        return len(gc.get_objects())

    first = objects_after(range(1000, 40000, 78))
    assert objects_after(range(1001, 40000, 78)) < first + 20000


@pytest.mark.parametrize("seed", range(6))
def test_a_budget_holds_at_both_ends_of_a_range_and_its_least_is_the_calls_own(seed):
    choose = random.Random(seed)
    options = choose.choice([{}, {"recompute": True}, {"dtype": torch.float16}, {"frozen": True}])
    most = 256 * choose.randint(5, 20)
    for tokens in (most - 255, most):
        explain = functools.partial(explained_on, H100, tokens, 768, 50257, **options)
        least = least_bytes(explain)
        for budget in (least, least + 2**19, 2**25):
            assert explain(max_scratch=budget).scratch_bytes <= budget


def test_the_scratch_that_explain_gives_is_a_budget_for_the_same_plan():
    for tokens in (5889, 6001, 6144):
        plan = explained_on(H100, tokens)
        assert explained_on(H100, tokens, max_scratch=plan.scratch_bytes) == plan


@pytest.mark.sanitizer
@on_routes(FUSED, CUBLAS_BF16, FUSED_HALF, CUBLAS_HALF, PORTABLE)
@pytest.mark.parametrize("tokens", [129, 255])
def test_results_at_both_ends_of_a_range(route, tokens):
    batch = make_batch(route.dtype, tokens, bias=True)
    assert planned(batch, route.backend).passes[0].problem.tokens > tokens
    check(batch, route, label_smoothing=0.1, chunk_size=100)
    check(batch, route, reduction="none", upstream=torch.randn_like(batch.input[:, 0]))
    check_scores(with_k_targets(batch, 3), route)


@on_routes(FUSED, CUBLAS_BF16, PORTABLE)
@pytest.mark.parametrize("max_counted", [None, "count"])
def test_an_objective_whose_rows_are_shorter_than_its_plans(route, max_counted, monkeypatch):
    batch = with_k_targets(make_batch(route.dtype, (5, 67)), 2)
    input, head, _ = batch.leaves()
    options = {"entropy": True, "backend": route.backend, "max_counted": max_counted}
    arguments = (input, head, batch.target, weighted_sum)
    backend = type(
        flce.explain(input, head, batch.target[..., 0], backend=route.backend).passes[0].backend
    )
    monkeypatch.setattr(backend, "quickest_chunk", lambda *_: 140)
    forget_plans()
    plan = flce.explain(*arguments, of=flce.linear_objective, **options)
    assert plan.passes[0].problem.row_tokens == 68
    assert "3 chunks of 134 tokens" in plan.reason
    with counted_gemms() as gemms:
        check_objective(batch, route, max_counted=max_counted)
    assert (gemms.products, gemms.redone) == (3, 0)
    forget_plans()
