"""Heads, weights and masks as real data has them, against the bare error bounds."""

import math

import pytest
import torch
from harness import (
    COMPILED,
    CUBLAS_BF16,
    CUBLAS_HALF,
    DEVICE,
    FAST_ROUTES,
    FUSED,
    FUSED_HALF,
    GRADIENT_BOUND,
    PORTABLE_BF16,
    PORTABLE_HALF,
    Batch,
    assert_bare_bound,
    assert_near,
    both_schedules,
    check,
    loss_and_gradients,
    loss_options,
    make_batch,
    on_routes,
    run_flce,
    run_reference,
)

import flce
from flce import reference


def assert_within_the_bare_bound(batch, route, upstream=None, **options):
    ours = run_flce(batch, route.backend, upstream, **options)
    assert_bare_bound(ours, batch, GRADIENT_BOUND[route.dtype], upstream, **options)


def with_a_common_mean(head, times):
    return head + times * head.std() * torch.randn_like(head[0])


@on_routes(FUSED, CUBLAS_BF16, FUSED_HALF, CUBLAS_HALF, PORTABLE_BF16, PORTABLE_HALF)
@both_schedules
@pytest.mark.parametrize("sharpness", [0.1, 3, 30], ids=["flat", "peaked", "overflowing"])
@pytest.mark.parametrize("times", [8, 60])
def test_a_head_with_a_large_common_mean(route, recompute, sharpness, times):
    batch = make_batch(route.dtype, vocab=700)
    batch.input *= sharpness
    batch.head = with_a_common_mean(batch.head, times)
    assert_within_the_bare_bound(batch, route, recompute=recompute, reduction="sum")


@pytest.mark.slow
@on_routes(FUSED, COMPILED)
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.3}, {"softcap": 1e4}, {"chunk_size": 32}], ids=str
)
def test_a_common_mean_under_options(route, options):
    batch = make_batch(route.dtype, vocab=700)
    batch.head = with_a_common_mean(batch.head, 30)
    assert_within_the_bare_bound(batch, route, **options)


@on_routes(FUSED, CUBLAS_BF16, FUSED_HALF, CUBLAS_HALF, PORTABLE_BF16)
@pytest.mark.parametrize("sharpness", [0.3, 1, 2, 3, 20])
def test_a_common_mean_over_many_tiles(route, sharpness):
    """Only some tiles of a row then hold a large probability."""
    batch = make_batch(route.dtype, 40, vocab=9000)
    batch.input *= sharpness
    batch.head = with_a_common_mean(batch.head, 60)
    assert_within_the_bare_bound(batch, route)


@on_routes(FUSED, CUBLAS_BF16, FUSED_HALF, CUBLAS_HALF, PORTABLE_BF16)
def test_one_huge_row_of_the_head_spoils_no_other_token(route):
    batch = make_batch(route.dtype, ignored=0, bias=True)
    batch.target.clamp_(min=1)
    batch.head[0], batch.bias[0] = 1e3 * batch.head[0], -math.inf
    assert_within_the_bare_bound(batch, route)


@on_routes(CUBLAS_BF16, PORTABLE_BF16, COMPILED)
def test_a_student_with_a_large_common_mean(route):
    student, teacher = make_batch(route.dtype), make_batch(route.dtype)
    student.head = with_a_common_mean(student.head, 30)
    leaves, wide = student.leaves()[:2], student.leaves(torch.float64)[:2]
    ours = flce.linear_jsd(*leaves, teacher.input, teacher.head, backend=route.backend)
    exact = reference.linear_jsd(*wide, teacher.input.double(), teacher.head.double())
    pairs = zip(loss_and_gradients(ours, leaves), loss_and_gradients(exact, wide), strict=True)
    for actual, expected in pairs:
        assert_near(actual, expected, GRADIENT_BOUND[route.dtype])


@on_routes(FUSED, CUBLAS_BF16, FUSED_HALF, CUBLAS_HALF, PORTABLE_BF16)
@pytest.mark.parametrize("smoothing", [0.5, 0.99, 1])
@pytest.mark.parametrize("vocab", [10, 300])
def test_heavy_smoothing_of_a_nearly_flat_softmax(route, smoothing, vocab):
    batch = make_batch(route.dtype, vocab=vocab, bias=True)
    batch.head *= 0.01
    batch.bias *= 0.01
    loss_scale = torch.tensor(4096.0, device=DEVICE)  # float16 cannot hold these gradients without
    assert_within_the_bare_bound(batch, route, loss_scale, label_smoothing=smoothing)


@on_routes(*FAST_ROUTES, COMPILED)
@both_schedules
@pytest.mark.parametrize(
    "names",
    [["softcap"], ["label_smoothing"], ["label_smoothing", "weight", "z_loss"]],
    ids="+".join,
)
def test_a_masked_class_is_as_good_as_absent(route, recompute, names):
    whole = make_batch(route.dtype, vocab=700, bias=True)
    whole.bias[100:], whole.target[whole.target >= 100] = -math.inf, 99
    options = loss_options(names, whole.target, 700)
    ours = run_flce(whole, route.backend, recompute=recompute, **options)
    by_definition = run_reference(whole, torch.float64, **options)
    if "weight" in options:
        options["weight"] = options["weight"][:100]
    kept = Batch(whole.input, whole.head[:100], whole.target, whole.bias[:100])
    exact = run_reference(kept, torch.float64, **options)
    exact[2:] = [torch.cat([rows, rows.new_zeros(600, *rows.shape[1:])]) for rows in exact[2:]]
    for actual, defined, expected in zip(ours, by_definition, exact, strict=True):
        assert_near(actual, expected, GRADIENT_BOUND[route.dtype])
        assert_near(defined, expected, 1e-12)


def test_a_class_stays_masked_under_the_softcap_of_scores_and_divergences(route):
    batch = make_batch(route.dtype, bias=True, ignored=0)
    batch.bias[100:], target = -math.inf, batch.target % 100
    results = []
    for rows in (slice(None), slice(100)):
        input, head, bias = batch.leaves()
        head, bias = head[rows], bias[rows]
        scores = flce.linear_logprobs(
            input, head, target, linear_bias=bias, softcap=2.0, entropy=True, backend=route.backend
        )
        divergence = flce.linear_jsd(
            input, head, batch.input.flip(0), head, student_bias=bias, teacher_bias=bias,
            student_softcap=2.0, teacher_softcap=3.0, backend=route.backend,
        )  # fmt: skip
        results.append([*loss_and_gradients(scores.entropy, [input])])
        results[-1] += loss_and_gradients(divergence, [input])
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, GRADIENT_BOUND[route.dtype])


@on_routes(FUSED_HALF, CUBLAS_HALF, PORTABLE_HALF)
@pytest.mark.parametrize("divisor", [100, 10_000])
def test_a_float16_backward_without_a_loss_scale_underflows_no_worse_than_eager(route, divisor):
    batch = make_batch(route.dtype, 16, 32, 5000, ignored=0)
    batch.input *= 0.2
    check(batch, route, divisor=divisor, recompute=True)

    # A teacher that is sure of the target makes the divergence a cross-entropy.
    teacher = 50 * torch.nn.functional.one_hot(batch.target, 5000).T.to(route.dtype)
    sure = (torch.eye(16, device=DEVICE, dtype=route.dtype), teacher.contiguous(), batch.target)
    leaves = batch.leaves()
    loss = flce.linear_jsd(*leaves[:2], *sure, beta=0, divisor=divisor, backend=route.backend)
    exact, eager = (run_reference(batch, x, divisor=divisor) for x in (torch.float64, route.dtype))
    assert_near(loss_and_gradients(loss, leaves)[1], exact[1], 1e-3, eager[1])


@on_routes(FUSED_HALF, CUBLAS_HALF, PORTABLE_HALF)
@pytest.mark.parametrize("absent", [1e8, 1e30, math.inf])
def test_float16_with_huge_weights_on_absent_classes_and_ignored_tokens(route, absent):
    batch = make_batch(route.dtype, 256, 32, 1000)
    batch.target = batch.target.where(batch.target < 0, 1 + batch.target % 20)
    counts = torch.bincount(batch.target.clamp_min(0), minlength=1000).index_fill(
        0, torch.tensor(0, device=DEVICE), 0
    )
    weight = (1 / counts).clamp(max=absent)
    token_weights = torch.ones(256, device=DEVICE).masked_fill(batch.target < 0, absent)
    loss_scale = torch.tensor(1024.0, device=DEVICE)
    assert_within_the_bare_bound(
        batch, route, loss_scale, weight=weight, token_weights=token_weights
    )


@on_routes(FUSED, CUBLAS_BF16, FUSED_HALF, CUBLAS_HALF, PORTABLE_BF16, PORTABLE_HALF)
@both_schedules
def test_a_float32_bias_on_a_16_bit_head_is_not_rounded(route, recompute):
    batch = make_batch(route.dtype)
    batch.bias = 1000 + torch.randn(300, device=DEVICE)
    assert run_flce(batch, route.backend)[3].dtype == torch.float32
    assert_within_the_bare_bound(batch, route, recompute=recompute, reduction="sum")
