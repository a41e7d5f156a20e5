"""linear_jsd: token weights, statistics, recompute and budgets, and data that is hard to store."""

import functools
import math
import random

import pytest
import torch
from budgets import H100, assert_within, least_bytes, phases_of, planning_for
from distillation import (
    OPTIONS,
    as_trained,
    assert_results,
    assert_stats,
    check,
    every_backend,
    make_call,
    results_of,
    run,
)
from harness import COMPILED, CUBLAS_BF16, DEVICE, FUSED, PORTABLE, on_routes, poisoned_memory

import flce

each_beta = pytest.mark.parametrize("beta", [0, 0.5, 1])
each_kl = pytest.mark.parametrize("beta", [0, 1])


@every_backend
@each_beta
@pytest.mark.parametrize("execution", [{}, {"recompute": True}, {"max_counted": "count"}], ids=str)
def test_token_weights(route, beta, execution):
    weights = torch.randn(10, device=DEVICE)
    weights[0], weights[1] = 0, math.nan  # the second token is ignored
    call = make_call(route.dtype, beta=beta, token_weights=weights)
    assert_results(run(call, route, chunk_size=4, **execution), call, route.dtype)


@every_backend
@each_beta
@pytest.mark.parametrize("more", [{}, {**OPTIONS, "cross_entropy_weight": 0.3}, OPTIONS], ids=len)
def test_the_statistics_cost_no_gemm(route, beta, more):
    weights = torch.rand(2, 5, device=DEVICE)
    call = make_call(route.dtype, (2, 5), 700, **{**more, "beta": beta}, token_weights=weights)
    explain, loss, leaves = as_trained(call, route)
    with poisoned_memory():
        stats = loss(return_stats=True, chunk_size=4, max_counted=8)
    assert_stats(stats, call)
    assert_results(
        [stats.loss.detach(), *torch.autograd.grad(stats.loss, leaves)], call, route.dtype
    )
    assert explain(return_stats=True).products == 4


@on_routes(FUSED, PORTABLE, pytest.param(COMPILED, marks=pytest.mark.slow))
def test_the_module_gives_statistics_under_a_compiler(route):
    torch.compiler.reset()
    call = make_call(route.dtype, token_weights=torch.rand(10, device=DEVICE))
    module = flce.LinearJSDLoss(beta=1, return_stats=True, recompute=True, backend=route.backend)
    step = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_stats(step(**call), {**call, "beta": 1})
    results = results_of(lambda **given: step(**given).loss, call)
    assert_results(results, {**call, "beta": 1}, route.dtype)


@every_backend
def test_recompute_holds_no_gradient_until_backward(route):
    explain, *_ = as_trained(make_call(route.dtype), route)
    plan = explain(recompute=True)
    assert (plan.products, plan.passes[0].makes_gradients) == (6, False)


@on_routes(FUSED, CUBLAS_BF16)
@each_beta
@pytest.mark.parametrize(
    "trained", [("student_input",), ("student_weight", "student_bias")], ids=len
)
def test_the_least_budget_slices_the_vocabulary(route, beta, trained):
    mixed = 0.3 * (beta == 0.5)
    call = make_call(route.dtype, 6, 700, beta=beta, student_bias=True, cross_entropy_weight=mixed)
    leaves = {name: call[name].detach().requires_grad_() for name in trained}
    options = {**call, **leaves, "backend": route.backend}
    heads = [options.pop(f"{x}_{y}") for x in ("student", "teacher") for y in ("input", "weight")]
    explain = functools.partial(
        flce.explain, *heads, options.pop("target"), of=flce.linear_jsd, **options
    )
    budget = least_bytes(explain)
    plan = explain(max_scratch=budget)
    assert any(phase.is_sliced or phase.classes.start for phase in phases_of(plan))
    assert_within(
        budget,
        plan,
        lambda: flce.linear_jsd(*heads, call["target"], **options, max_scratch=budget),
        [*leaves.values()],
    )
    check(call, route, trained=trained, max_scratch=budget)


def test_ignored_tokens_are_free_on_a_hopper_gpu():
    head = [torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta") for rows in (8192, 128256)]
    target = torch.empty(8192, dtype=torch.int64, device="meta")
    with planning_for(H100):
        plan = flce.explain(*head, *head, target, of=flce.linear_jsd, max_counted="count")
    assert plan.route == "fused"
    assert "nothing waits" in plan.reason


def test_a_teacher_that_the_fused_gemms_cannot_read_takes_cublas():
    call = make_call(FUSED.dtype, beta=1)
    call.update({name: call[name][:, :31] for name in ("teacher_input", "teacher_weight")})
    assert as_trained(call, FUSED)[0]().route == "cublas"
    check(call, FUSED)


def near_twins(route, beta, spread, distance):
    """The teacher is the student, with a small bias."""
    call = make_call(route.dtype, 16, 1500, 64, beta=beta)
    call["student_weight"] *= spread / 2
    call.update(teacher_input=call["student_input"], teacher_weight=call["student_weight"])
    return {**call, "teacher_bias": distance * torch.randn(1500, device=DEVICE)}


@on_routes(FUSED, CUBLAS_BF16)
@each_beta
@pytest.mark.parametrize(("spread", "distance"), [(0.1, 0.02), (3, 0.02), (12, 0.02), (30, 0.5)])
def test_nearly_equal_models_keep_the_bound(route, beta, spread, distance):
    """Their loss is about 1e-4, and float32 logits leave it three digits."""
    call = near_twins(route, beta, spread, distance)
    assert_results(run(call, route), call, route.dtype, loss_bound=5e-3)


@on_routes(FUSED, CUBLAS_BF16)
@each_kl
@pytest.mark.parametrize("seed", range(6))
def test_models_that_differ_by_whole_tiles_or_within_them(route, beta, seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    call = near_twins(route, beta, choose.choice([0.1, 2, 8]), choose.choice([0, 1]))
    by_tile = torch.randn(12, device=DEVICE).repeat_interleave(128)[:1500]
    call["teacher_bias"] += choose.choice([0.3, 3, 40]) * by_tile
    call["student_bias"] = torch.full_like(by_tile, choose.choice([0, -150, 30]))
    check(call, route)


@on_routes(FUSED, CUBLAS_BF16, PORTABLE)
@each_kl
@pytest.mark.parametrize("mask", [-1e4, -1e9, -math.inf])
@pytest.mark.parametrize("side", ["student", "teacher"])
def test_classes_that_one_side_masks(route, beta, mask, side):
    call = make_call(route.dtype, 4, 600, beta=beta)
    call[f"{side}_bias"] = torch.zeros(600, device=DEVICE)
    call[f"{side}_bias"][100:400] = mask
    if mask == -math.inf and (side == "teacher") == bool(beta):
        assert run(call, route)[0] == math.inf
    else:
        check(call, route)


@on_routes(FUSED, CUBLAS_BF16)
@each_beta
def test_a_mean_that_the_students_rows_share_cancels(route, beta):
    call = make_call(route.dtype, 16, 600, 64, beta=beta)
    call["student_weight"] += 2
    call["student_weight"][5] *= -100  # it must not stand for the mean
    call["student_input"] = call["student_input"] * 0.5
    call["student_bias"] = torch.zeros(600, device=DEVICE).index_fill(
        0, call["target"].new_tensor(5), -math.inf
    )
    call["teacher_bias"] = call["student_bias"]
    check(call, route)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"token_weights": torch.ones(9)}, ValueError, r"token_weights must have shape \(10,\)"),
        ({"token_weights": torch.ones(10, requires_grad=True)}, ValueError, "gets no gradient"),
        ({"return_stats": 1}, TypeError, "return_stats must be True or False"),
        ({"recompute": "yes"}, TypeError, "recompute must be True or False"),
    ],
)
def test_bad_arguments(changes, error, message):
    changes = {k: v.to(DEVICE) if torch.is_tensor(v) else v for k, v in changes.items()}
    with pytest.raises(error, match=message):
        flce.linear_jsd(**make_call(torch.float32), **changes)
