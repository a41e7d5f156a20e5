"""Inputs at the edges of floating point, of the vocabulary, and of what counts."""

import math

import pytest
import torch
from harness import (
    ALL_DTYPES,
    CUBLAS_BF16,
    CUBLAS_HALF,
    DEVICE,
    FUSED,
    FUSED_HALF,
    GRADIENT_BOUND,
    PORTABLE,
    PORTABLE_BF16,
    Batch,
    Route,
    assert_bare_bound,
    assert_near,
    both_schedules,
    check,
    loss_options,
    make_batch,
    on_routes,
    run_flce,
    run_reference,
)

from flce.backends.base import MOST_ROUNDINGS


def check_without_eagers_allowance(batch, route, loss_bound=1e-5, **options):
    """Eager rounds its logits to 16 bits, so on hard inputs twice its error would pass anything."""
    ours = run_flce(batch, route.backend, **options)
    assert_bare_bound(ours, batch, GRADIENT_BOUND[torch.bfloat16], loss_bound=loss_bound, **options)


@on_routes(*ALL_DTYPES)
@both_schedules
@pytest.mark.parametrize("tokens", [0, 9])
def test_nothing_counted(route, recompute, tokens):
    batch = make_batch(route.dtype, tokens, bias=True, ignored=1.0)
    for result in run_flce(batch, route.backend, recompute=recompute):
        assert not result.any()


@pytest.mark.parametrize("names", [["weight", "label_smoothing"], ["none"], ["token_weights"]])
@pytest.mark.parametrize("tokens", [0, 9])
def test_nothing_counted_with_options(route, names, tokens):
    batch = make_batch(route.dtype, tokens, ignored=1.0)
    for result in run_flce(batch, route.backend, **loss_options(names, batch.target, 300)):
        assert not result.any()


def test_nothing_counted_and_a_divisor_of_zero(route):
    divisor = torch.zeros((), dtype=torch.int64, device=DEVICE)
    for result in run_flce(make_batch(route.dtype, ignored=1.0), route.backend, divisor=divisor):
        assert not result.any()


@both_schedules
@pytest.mark.parametrize("chunk", [0, 1, 2])
def test_a_whole_chunk_ignored(route, recompute, chunk):
    batch = make_batch(route.dtype, 96, bias=True)
    batch.target[32 * chunk : 32 * chunk + 32] = -100
    check(batch, route, chunk_size=32, recompute=recompute)


@both_schedules
def test_ignored_tokens_never_affect_a_result(route, recompute):
    batch = make_batch(route.dtype, bias=True)
    options = loss_options(["token_weights", "softcap"], batch.target, 300)
    clean = run_flce(batch, route.backend, recompute=recompute, **options)
    ignored = batch.target == -100
    batch.input[ignored] = math.nan
    batch.input[ignored, 0] = math.inf
    options["token_weights"][ignored] = math.nan
    dirty = run_flce(batch, route.backend, recompute=recompute, **options)
    assert all(map(torch.equal, clean, dirty))


@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_real_nan_or_infinity_gives_a_loss_that_is_not_finite(route, value, softcap):
    batch = make_batch(route.dtype, ignored=0)
    batch.input[3, 5] = value
    assert not run_flce(batch, route.backend, softcap=softcap)[0].isfinite()
    per_token = run_flce(batch, route.backend, softcap=softcap, reduction="none")[0]
    assert (~per_token.isfinite()).nonzero().tolist() == [[3]]


def test_a_nan_in_the_head_reaches_the_loss(route):
    batch = make_batch(route.dtype)
    batch.target[batch.target == 299] = 0
    batch.head[299, 0] = math.nan
    assert run_flce(batch, route.backend)[0].isnan()


@both_schedules
@pytest.mark.parametrize("vocab", [257, 4097, 50257])
def test_padding_holds_no_probability(route, recompute, vocab):
    batch = make_batch(route.dtype, 6, 16, vocab, ignored=0)
    batch.input[:, 0], batch.head[:, 0] = 8, -8  # every logit is near -64; padding would be 0
    batch.target[0] = vocab - 1
    ours = run_flce(batch, route.backend, recompute=recompute)
    exact = run_reference(batch, torch.float64)
    assert_near(ours[0], exact[0], 1e-5)
    assert_near(ours[2], exact[2], max(GRADIENT_BOUND[route.dtype], 1e-4))


@pytest.mark.slow
def test_a_vocabulary_of_129920(route):
    check(make_batch(route.dtype, 4, 16, 129920, ignored=0), route)


@both_schedules
def test_one_class(route, recompute):
    for result in run_flce(make_batch(route.dtype, vocab=1), route.backend, recompute=recompute):
        assert not result.any()


@both_schedules
def test_very_confident_targets_keep_their_digits(route, recompute):
    batch = make_batch(route.dtype, bias=True, ignored=0)
    batch.target[:] = 7
    batch.bias[7] = 30
    assert 0 < run_reference(batch, torch.float64)[0] < 1e-5
    check_without_eagers_allowance(batch, route, loss_bound=1e-4, recompute=recompute)


@pytest.mark.sanitizer
@both_schedules
@pytest.mark.parametrize("size", [10, 1000])
def test_huge_losses_overflow_nothing(route, recompute, size):
    batch = make_batch(route.dtype, 150, vocab=1300)
    batch.input[::2] *= size  # the rows in between need no repair
    check_without_eagers_allowance(batch, route, recompute=recompute)


@pytest.mark.parametrize("names", [["bias", "z_loss"], ["label_smoothing"], ["softcap"]])
def test_huge_losses_with_options(route, names):
    batch = make_batch(route.dtype, vocab=600, bias="bias" in names)
    batch.input *= 20
    options = {"softcap": 60.0} if "softcap" in names else loss_options(names, batch.target, 600)
    check_without_eagers_allowance(batch, route, **options)


@both_schedules
def test_astronomic_logits_stay_finite(route, recompute):
    batch = make_batch(route.dtype, ignored=0)
    batch.input *= 1e15
    batch.target[::2] = (batch.input.double() @ batch.head.double().T).argmax(1)[::2]
    ours = run_flce(batch, route.backend, recompute=recompute)
    assert all(result.isfinite().all() for result in ours)
    assert_near(ours[0], run_reference(batch, torch.float64)[0], 1e-5)


@both_schedules
@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.bfloat16).min, -1e4])
def test_masked_classes(route, recompute, mask):
    batch = make_batch(route.dtype, vocab=5000, bias=True, ignored=0)
    batch.bias[:4500] = mask  # whole tiles and blocks of them
    batch.target = batch.target % 500 + 4500
    check(batch, route, recompute=recompute)


@both_schedules
def test_a_masked_target_has_an_infinite_loss_and_finite_gradients(route, recompute):
    batch = make_batch(route.dtype, bias=True, ignored=0)
    batch.bias[batch.target[0]] = -math.inf
    ours = run_flce(batch, route.backend, recompute=recompute)
    assert ours[0] == math.inf
    for actual, expected in zip(ours[1:], run_reference(batch, torch.float64)[1:], strict=True):
        assert_near(actual, expected, GRADIENT_BOUND[route.dtype])


@both_schedules
@pytest.mark.parametrize("offset", [-1000, 1000])
def test_a_large_offset(route, recompute, offset):
    batch = make_batch(route.dtype, bias=True)
    batch.bias.fill_(offset)
    check_without_eagers_allowance(batch, route, recompute=recompute)


def test_a_z_loss_that_cancels_the_softmax_term(route):
    """With lse = -1 and z_loss = 1/2, the factor 1 + 2 * z_loss * lse of p is exactly 0."""
    batch = make_batch(route.dtype, vocab=2, bias=True, ignored=0)
    batch.input.zero_()
    batch.target.zero_()
    batch.bias = torch.tensor([-1, -200], dtype=route.dtype, device=DEVICE)
    check(batch, route, z_loss=0.5)


def test_a_large_softcap_changes_little(route):
    check_without_eagers_allowance(make_batch(route.dtype), route, softcap=1e5)


def test_classes_and_tokens_of_weight_zero(route):
    batch = make_batch(route.dtype, vocab=20)
    options = loss_options(["weight", "token_weights"], batch.target, 20)
    options["weight"][:10] = 0
    options["token_weights"][:10] = 0
    check(batch, route, **options)


@on_routes(FUSED, CUBLAS_BF16, PORTABLE_BF16)
@pytest.mark.parametrize("chunks", [MOST_ROUNDINGS, 1024])
def test_many_chunks_do_not_pile_up_rounding(route, chunks):
    if chunks == 1024 and route.name != "torch" and DEVICE == "cpu":
        chunks = 96  # twice what bfloat16 sums survive; the interpreter would take minutes
    check(make_batch(route.dtype, 2 * chunks, 32, 16, ignored=0), route, chunk_size=2)


@on_routes(FUSED_HALF, CUBLAS_HALF, Route("torch", torch.float16))
@both_schedules
def test_float16_gradients_survive_until_the_loss_scale(route, recompute):
    """The divisor stands in for the 1/N of a large batch."""
    batch = make_batch(route.dtype, 16, 32, 20000, ignored=0)
    loss_scale = torch.tensor(65536.0, device=DEVICE)
    ours = check(batch, route, loss_scale, divisor=8192, recompute=recompute)
    exact, eager = (
        run_reference(batch, dtype, loss_scale, divisor=8192)
        for dtype in (torch.float64, torch.float16)
    )
    others = torch.ones(20000, dtype=torch.bool, device=DEVICE).index_fill(0, batch.target, False)
    assert_near(ours[2][others], exact[2][others], 1e-3, eager[2][others])


@on_routes(FUSED_HALF, CUBLAS_HALF, Route("torch", torch.float16))
def test_float16_sums_do_not_overflow_before_the_mean(route):
    batch = make_batch(route.dtype, 128, ignored=0)
    batch.target[:] = 3
    batch.input[:, 0], batch.head[:, 0] = 2000, 0
    check(batch, route, token_weights=torch.full((128,), 8.0, device=DEVICE), z_loss=0.1)


@pytest.mark.slow
@pytest.mark.network
@on_routes(FUSED, CUBLAS_BF16, FUSED_HALF, CUBLAS_HALF, PORTABLE_BF16, PORTABLE)
def test_a_pretrained_models_hidden_states_and_head(route, distilgpt2_batch):
    hidden, head, target = (tensor.to(DEVICE) for tensor in distilgpt2_batch)
    logits = hidden @ head.T
    assert logits.min() < -150
    assert logits.max() > 30
    batch = Batch(hidden.to(route.dtype), head.to(route.dtype), target)
    check_without_eagers_allowance(batch, route)
