"""The planner keeps to `max_scratch`, at real sizes too, and no two live buffers overlap."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
from budgets import H100, budgets, explained_on, least_bytes, meta_call, phases_of, traits_of
from harness import (
    DEVICE,
    FUSED,
    assert_results,
    loss_and_gradients,
    make_batch,
    on_routes,
    run_flce,
)

import flce
from flce.bench.measure import MIB
from flce.kernels.config import GEMM
from flce.runtime.workspace import FREE_ROWS, buffers_of

on_h100 = functools.partial(explained_on, H100)
LLAMA = (4096, 128256)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    "sizes", [(16384, *LLAMA), (4096, *LLAMA), (6001, 3584, 256000), (32768, 768, 50257)], ids=str
)
@pytest.mark.parametrize("options", [{}, {"dtype": torch.float16}, {"reduction": "none"}], ids=str)
def test_least_is_at_most_32_mib(sizes, options, frozen):
    assert on_h100(*sizes, frozen=frozen, max_scratch="least", **options).scratch_bytes <= 32 * MIB


def test_least_grows_by_a_few_numbers_a_token():
    plan = on_h100(163840, *LLAMA, max_scratch="least")
    assert plan.scratch_bytes <= 29 * MIB + 32 * 163840
    assert plan.products < 4


@pytest.mark.parametrize(
    ("sizes", "trait", "most_mib"),
    [
        ((3500, *LLAMA), "in place", 65),
        ((2048, *LLAMA), "in place", 52),
        ((128, 2048, 32000), "saved", 16),
    ],
)
def test_a_leaner_schedule_is_the_default(sizes, trait, most_mib):
    plan = on_h100(*sizes)
    assert trait in traits_of(plan)
    assert plan.scratch_bytes <= most_mib * MIB
    assert plan.products == 3


@pytest.mark.parametrize("tokens", [1024, 3000, 8192, 50000])
def test_a_wide_frozen_head_goes_in_slices_by_default(tokens):
    plan = on_h100(tokens, *LLAMA, frozen=True)
    assert "sliced dX" in traits_of(plan)
    assert plan.scratch_bytes <= 100 * MIB
    assert (plan.products, len(plan.passes)) == (2, 1)
    assert "sliced dX" not in traits_of(on_h100(tokens, 768, 50257, frozen=True))


def test_a_large_budget_keeps_e_for_any_grad_output():
    explain = functools.partial(on_h100, 16384, *LLAMA, reduction="none")
    assert [explain(max_scratch=x).products for x in (None, 2**30, 2**33)] == [4, 4, 3]
    assert explain(max_scratch=2**33, recompute=True).products == 4


def random_call(seed):
    choose = random.Random(seed)
    sizes = (
        choose.choice([300, 2048, 4095, 6001, 16384, 50000]),
        choose.choice([576, 768, 2048, 4096, 8192]),
        choose.choice([32000, 50257, 128256, 262208]),
    )
    options = choose.choice(
        [{}, {}, {}, {"frozen": True}, {"reduction": "none"}, {"label_smoothing": 0.1},
         {"backend": "cublas"}, {"dtype": torch.float16}, {"backend": "torch"}]
    )  # fmt: skip
    return functools.partial(on_h100, *sizes, **options)


@pytest.mark.parametrize("seed", range(12))
def test_more_budget_is_never_planned_slower(seed):
    explain = random_call(seed)
    plans = {budget: explain(max_scratch=budget) for budget in budgets(explain, 8)}
    assert all(plan.scratch_bytes <= budget for budget, plan in plans.items())
    # The usual schedule is taken wherever it fits: its sizes were measured, not estimated.
    searched = [plan for plan in plans.values() if plan.scratch_bytes < explain().scratch_bytes]
    seconds = [sum(step.seconds for step in plan.passes) for plan in searched]
    assert all(later <= 1.01 * sooner for sooner, later in itertools.pairwise(seconds)), seconds


@pytest.mark.parametrize("seed", range(6))
def test_the_least_that_a_refusal_names_would_do(seed):
    explain = random_call(seed)
    least = least_bytes(explain)
    assert explain(max_scratch=least).scratch_bytes <= least
    with pytest.raises(ValueError, match=f"at least {least} bytes"):
        explain(max_scratch=least - 1)
    own = explain(max_scratch="least").scratch_bytes
    assert explain(max_scratch=own).scratch_bytes <= own


def span(buffer):
    reach = sum(
        (size - 1) * stride for size, stride in zip(buffer.shape, buffer.strides, strict=True)
    )
    return buffer.offset, buffer.offset + (reach + 1) * buffer.itemsize


@pytest.mark.parametrize("seed", range(24))
def test_nothing_in_dw_is_overwritten_before_it_is_read(seed):
    explain = random_call(100 + seed)
    budget = random.Random(seed).choice(["least", 48 * MIB, 200 * MIB])
    plan = explain(max_scratch=budget, frozen=False)
    with_dw = [step for step in plan.passes if "grad_weight" in step.memory.outputs]
    assert with_dw
    for step in with_dw:
        dtype, (vocab, hidden), _ = step.memory.outputs["grad_weight"]
        row_bytes, written = hidden * dtype.itemsize, 0
        for phase, scratch, *_ in step.phases:
            if not phase.saves_exps and phase.wgrad_classes:
                assert phase.wgrad_classes.start == written
                written = phase.wgrad_classes.stop
            in_dw = [span(x) for x in buffers_of(scratch) if x.owner == FREE_ROWS]
            saved = [] if phase.saved_at is None else [span(step.workspace.saved.exps)]
            spans = sorted([*in_dw, *saved, (vocab * row_bytes,) * 2])
            assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))
            assert all(start >= written * row_bytes for start, _ in in_dw)
            for classes, copied in phase.slices if saved else ():
                unread = classes.stop if copied else classes.start
                index = unread // GEMM.block_n if step.backend.is_tiled else unread
                if unread < written:
                    assert classes.stop * row_bytes <= step.workspace.saved.exps[index].offset
        assert written == vocab


def test_chunk_size_keeps_its_meaning_or_raises():
    plan = on_h100(16384, *LLAMA, chunk_size=1024, max_scratch=64 * MIB)
    assert {phase.tokens for phase in phases_of(plan)} == {1024}
    with pytest.raises(ValueError, match=r"needs at least \d+ bytes .* with chunk_size=16384"):
        on_h100(16384, *LLAMA, chunk_size=16384, max_scratch=64 * MIB)


def test_a_refusal_names_the_copy_that_autocast_needs():
    batch = make_batch(torch.float32, 8, 512, 4000)
    with (
        torch.autocast(DEVICE, torch.bfloat16),
        pytest.raises(ValueError, match="a copy of linear_weight"),
    ):
        flce.linear_cross_entropy(*batch.leaves()[:2], batch.target, max_scratch=MIB)


@pytest.mark.parametrize(
    "value", [-1, float("nan"), float("inf"), "Least", "32MiB", True, [1]], ids=str
)
def test_a_bad_budget_is_named(value):
    with pytest.raises(
        (TypeError, ValueError), match="max_scratch must be a number of bytes, 'least'"
    ):
        flce.explain(*meta_call(), max_scratch=value)


@pytest.mark.parametrize("value", [1e9, np.int64(10**9), 10**30], ids=str)
def test_any_number_is_a_budget(value):
    assert flce.explain(*meta_call(64, 64, 1000), max_scratch=value).products == 3


def test_a_call_without_tokens_needs_no_budget():
    batch = make_batch(torch.float32, 0)
    assert not any(x.any() for x in run_flce(batch, "auto", max_scratch=0))


def test_the_modules_take_a_budget():
    batch = make_batch(torch.float32)
    with pytest.raises(ValueError, match="max_scratch=1 is too small"):
        flce.LinearCrossEntropyLoss(max_scratch=1)(batch.input, batch.head, batch.target)
    with pytest.raises(ValueError, match="max_scratch=1 is too small"):
        flce.LinearJSDLoss(max_scratch=1)(batch.input, batch.head, batch.input, batch.head)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("max_scratch", [400_000, 2**30])
def test_one_graph_serves_every_n_under_a_budget(route, max_scratch, reduction):
    torch.compiler.reset()
    options = {"max_scratch": max_scratch, "reduction": reduction}
    function = functools.partial(flce.linear_cross_entropy, backend=route.backend, **options)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for at, tokens in enumerate([9, 150]):
        batch = make_batch(route.dtype, tokens, 64, 1100)
        leaves = batch.leaves()
        with torch.compiler.set_stance("fail_on_recompile" if at else "default"):
            results = loss_and_gradients(compiled(*leaves[:2], batch.target), leaves)
        assert_results(results, batch, route, **options)


@pytest.mark.gpu
@on_routes(FUSED)
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((4096, 1024, 50257), {"max_scratch": "least"}),
        ((1000, 1024, 50257), {"max_scratch": "least"}),
        ((2000, 4096, 50257), {}),
        ((100, 1024, 50257), {}),
    ],
    ids=str,
)
def test_a_cuda_graph_replays_each_schedule_with_other_labels(route, sizes, options):
    batch = make_batch(route.dtype, *sizes)
    leaves = batch.leaves()

    def step():
        return loss_and_gradients(
            flce.linear_cross_entropy(*leaves[:2], batch.target, **options), leaves
        )

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step()
    batch.target.copy_(make_batch(route.dtype, *sizes, ignored=0.6).target)
    graph.replay()
    assert_results(results, batch, route)
