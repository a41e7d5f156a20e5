"""`max_counted` leaves ignored tokens out of the products, and never a counted one."""

import contextlib
import functools
import random
import subprocess
import sys
import warnings
from unittest import mock

import distillation
import numpy as np
import pytest
import torch
from budgets import assert_within, budgets, forget_plans, phases_of, program_of, quick_budgets
from harness import (
    ALL_DTYPES,
    COMPILED,
    CUBLAS,
    CUBLAS_BF16,
    CUBLAS_HALF,
    DEVICE,
    FAST_ROUTES,
    FUSED,
    LOSS_OPTIONS,
    PORTABLE,
    assert_results,
    check,
    compatible,
    loss_and_gradients,
    loss_options,
    make_batch,
    on_routes,
    planned,
    run_flce,
)
from scores import check_objective, check_scores, with_k_targets

import flce
from flce.backends import matmul
from flce.kernels.gemm.gather import _gather_rows
from flce.plan.linear import plan_linear


def count_of(batch):
    counted = batch.target != -100
    return int((counted.any(-1) if counted.ndim == batch.input.ndim else counted).sum())


@contextlib.contextmanager
def tokens_multiplied(head):
    """Yield a list that gets each product's work, in tokens against the whole head."""
    work, multiply = [], matmul._plain

    def counting(left, right, out, add):
        work.append(left.numel() * right.shape[1] / head.numel())
        multiply(left, right, out, add)

    forget_plans()  # their programs hold the function
    with mock.patch.object(matmul, "_plain", counting):
        yield work
    forget_plans()


@on_routes(CUBLAS, CUBLAS_HALF, PORTABLE)
@pytest.mark.parametrize(("max_counted", "rows"), [(None, 512), (208, 208), ("count", 144)])
@pytest.mark.parametrize("recompute", [False, True])
def test_only_so_many_tokens_are_multiplied(route, max_counted, rows, recompute):
    batch = make_batch(route.dtype, 512, ignored=0)
    batch.target[torch.randperm(512)[144:]] = -100
    with tokens_multiplied(batch.head) as work:
        check(batch, route, max_counted=max_counted, chunk_size=128, recompute=recompute)
    assert sum(work) == pytest.approx((3 + recompute) * rows)


@on_routes(CUBLAS_BF16)
def test_the_counted_tokens_are_shared_evenly_among_their_chunks(route):
    batch = make_batch(route.dtype, 1024, 64, 3000, ignored=0)
    batch.target[torch.randperm(1024)[530:]] = -100
    explain = functools.partial(planned, batch, route.backend, max_counted="count")
    budget = next(
        x for x in budgets(explain, 40) if phases_of(explain(max_scratch=x))[0].tokens == 512
    )
    step = explain(max_scratch=budget).passes[0]
    gathers = [
        x for x in program_of(step, 1024, most_counted=530).launches if x.kernel is _gather_rows
    ]
    assert [launch.arguments[1:3] for launch in gathers[:3]] == [(0, 384), (384, 384), (768, 256)]
    check(batch, route, max_counted="count", max_scratch=budget)


@on_routes(CUBLAS, PORTABLE)
@pytest.mark.parametrize(("max_counted", "products"), [("count", 3), (96, 4)])
def test_an_objective_multiplies_only_counted_tokens(route, max_counted, products):
    batch = make_batch(route.dtype, (3, 128), ignored=0)
    batch.target[0, 16:], batch.target[1, :80], batch.target[2, 32:] = -100, -100, -100
    with tokens_multiplied(batch.head) as work:
        check_objective(batch, route, max_counted=max_counted, chunk_size=128)
    assert sum(work) == pytest.approx(products * 96)


@on_routes(CUBLAS, PORTABLE)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_distillation_multiplies_only_counted_tokens(route, reduction):
    call = distillation.make_call(route.dtype, 64, reduction=reduction, cross_entropy_weight=0.3)
    call["teacher_input"], call["teacher_weight"] = -call["student_input"], call["student_weight"]
    with tokens_multiplied(call["student_weight"]) as work:
        distillation.check(call, route, max_counted="count", chunk_size=32)
    assert sum(work) == pytest.approx((4 if reduction == "mean" else 6) * 48)


@on_routes(*ALL_DTYPES)
@pytest.mark.parametrize("seed", range(8))
def test_random_calls(route, seed):
    choose = random.Random(f"{route} {seed}")
    tokens, hidden = choose.choice([30, 140, 400]), choose.choice([64, 512])
    batch = make_batch(route.dtype, tokens, hidden, 900, seed % 2, choose.choice([0.1, 0.6, 0.9]))
    batch.target[-1] = 0
    names = choose.sample([*LOSS_OPTIONS, "recompute"], choose.randrange(3))
    options = loss_options(names if compatible(names) else names[:1], batch.target, 900)
    options["max_counted"] = choose.choice(["count", count_of(batch), count_of(batch) + 9, 10**9])
    upstream = options.pop("upstream", None)
    explain = functools.partial(planned, batch, route.backend, **options)
    if seed > 3:
        options["max_scratch"] = budget = choose.choice(quick_budgets(explain, route))
        input, head, bias = leaves = batch.leaves()
        call = functools.partial(
            flce.linear_cross_entropy, input, head, batch.target, linear_bias=bias,
            backend=route.backend, **options,
        )  # fmt: skip
        assert_within(budget, explain(max_scratch=budget), call, leaves[: 2 + seed % 2])

    clean, batch.input = batch.input, batch.input.where(batch.target[:, None] >= 0, torch.nan)
    results = run_flce(batch, route.backend, upstream, **options)
    batch.input = clean
    assert_results(results, batch, route, upstream, **options)


@on_routes(*FAST_ROUTES, CUBLAS_BF16)
@pytest.mark.parametrize("checked", [check_scores, check_objective], ids=["logprobs", "objective"])
@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize("is_read", [False, True])
def test_scores_with_a_chunk_of_ignored_tokens_first(route, checked, count, is_read):
    batch = make_batch(route.dtype, (6, 30), bias=True, ignored=0.3)
    batch.target[:2] = -100
    batch, temperature = with_k_targets(batch, count), torch.rand(6, 30, device=DEVICE) + 0.5
    max_counted = "count" if is_read else count_of(batch)
    checked(batch, route, max_counted=max_counted, chunk_size=60, temperature=temperature)


@on_routes(*FAST_ROUTES, CUBLAS_HALF)
@pytest.mark.parametrize("max_counted", [0, "count"])
@pytest.mark.parametrize("tokens", [0, 20, 300])
def test_nothing_counted(route, max_counted, tokens):
    batch = make_batch(route.dtype, tokens, 512, bias=True, ignored=2)
    batch.input.fill_(torch.nan)
    assert not any(x.any() for x in run_flce(batch, route.backend, max_counted=max_counted))


def test_the_statistics_of_tokens_that_are_left_out(route):
    batch = make_batch(route.dtype, 200, ignored=0.7)
    call = functools.partial(
        flce.linear_cross_entropy, batch.input, batch.head, batch.target, return_stats=True,
        reduction="none", z_loss=0.1, backend=route.backend, chunk_size=64,
    )  # fmt: skip
    torch.testing.assert_close(call(max_counted="count"), call())


@pytest.mark.slow
@on_routes(COMPILED)
def test_the_compile_backend(route):
    check(make_batch(route.dtype), route, max_counted="count")


@pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU it is a device assert")
def test_one_token_too_many_is_an_error(route):
    batch = make_batch(route.dtype)
    count = count_of(batch)
    heads, options = (batch.input, batch.head), {"max_counted": count - 1, "backend": route.backend}
    for call in (
        functools.partial(flce.linear_cross_entropy, *heads, batch.target),
        functools.partial(flce.linear_logprobs, *heads, with_k_targets(batch, 2).target),
        functools.partial(flce.linear_objective, *batch.leaves()[:2], batch.target, torch.sum),
        functools.partial(flce.linear_jsd, *heads, *heads, batch.target),
    ):
        with pytest.raises(ValueError, match=f"max_counted={count - 1} is too small: {count} tok"):
            call(**options)


def test_without_labels_every_token_counts():
    batch = make_batch(torch.float32)
    with pytest.raises(ValueError, match="max_counted=69 is too small: 70 tokens count"):
        flce.linear_jsd(batch.input, batch.head, batch.input, batch.head, max_counted=69)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "cublas", "torch"])
def test_one_token_too_many_is_a_device_assert(backend):
    program = f"""
import torch, flce
input, head = (torch.randn(n, 48, device="cuda", dtype=torch.bfloat16) for n in (4, 300))
target = torch.tensor([0, -100, 1, 2], device="cuda")
for most in (3, 2):
    loss = flce.linear_cross_entropy(input, head, target, max_counted=most, backend="{backend}")
    print(most, loss.isfinite().item())
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.returncode != 0, run.stdout) == (True, "3 True\n")
    assert "more tokens count than max_counted allows" in run.stderr


@pytest.mark.parametrize(
    ("value", "error"), [(-1, ValueError), ("all", ValueError), (2.5, TypeError), (True, TypeError)]
)
def test_bad_values(value, error):
    with pytest.raises(error, match="max_counted must be a number of tokens, 'count' or None"):
        run_flce(make_batch(torch.float32), "auto", max_counted=value)


def test_a_module_passes_it_on():
    batch = make_batch(torch.float32, ignored=0.5)
    module = flce.LinearCrossEntropyLoss(max_counted=np.int64(48), backend="torch")
    with tokens_multiplied(batch.head) as work:
        module(batch.input, batch.head, batch.target)
    assert sum(work) == 48


def test_a_new_number_needs_no_new_plan(route):
    batch = make_batch(route.dtype, 200, ignored=0.7)
    run_flce(batch, route.backend, max_counted=100)
    misses = plan_linear.cache_info().misses
    run_flce(batch, route.backend, max_counted=101)
    assert plan_linear.cache_info().misses == misses


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("is_read", [False, True])
@torch._dynamo.config.patch(error_on_recompile=True)
def test_a_new_count_needs_no_new_graph(route, is_read, recompute):
    torch._dynamo.reset()
    loss = functools.partial(flce.linear_cross_entropy, backend=route.backend, recompute=recompute)
    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for ignored in (0.2, 0.5, 0.8):
        batch = make_batch(route.dtype, ignored=ignored)
        leaves, max_counted = batch.leaves(), "count" if is_read else count_of(batch)
        result = compiled(*leaves[:2], batch.target, max_counted=max_counted)
        assert_results(loss_and_gradients(result, leaves), batch, route)


@pytest.mark.gpu
@pytest.mark.parametrize("max_counted", [60, "count"])
@pytest.mark.parametrize("recompute", [False, True])
def test_only_a_count_that_the_backend_needs_waits_and_only_once(route, max_counted, recompute):
    batch = make_batch(route.dtype, ignored=0.5)
    run = functools.partial(run_flce, batch, route.backend, max_counted=max_counted)
    run(recompute=recompute)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run(recompute=recompute)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = [each for each in caught if "called a synchronizing" in str(each.message)]
    assert len(syncs) == (max_counted == "count" and route is not FUSED)


@pytest.mark.gpu
def test_a_cuda_graph_takes_a_number(route):
    batch = make_batch(route.dtype, 300, ignored=0.5)

    def step(max_counted):
        leaves = batch.leaves()
        loss = flce.linear_cross_entropy(
            *leaves[:2], batch.target, max_counted=max_counted, backend=route.backend
        )
        return loss_and_gradients(loss, leaves)

    step(200)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(200)
        if route is not FUSED:
            with pytest.raises(RuntimeError, match="a CUDA graph cannot capture"):
                step("count")
    for ignored in (0.5, 0.9):
        batch.target.copy_(make_batch(route.dtype, 300, ignored=ignored).target)
        graph.replay()
        assert_results(results, batch, route)
