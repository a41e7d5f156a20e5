"""Loss and gradients over shapes, dtypes, options and routes."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from harness import (
    ALL_DTYPES,
    COMPILED,
    CUBLAS_BF16,
    CUBLAS_HALF,
    DEVICE,
    FAST_ROUTES,
    FUSED,
    FUSED_HALF,
    GRADIENT_BOUND,
    LOSS_OPTIONS,
    Route,
    assert_near,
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
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import flce
from flce import reference

OPTIONS = ["bias", *LOSS_OPTIONS, "recompute"]
ALONE_AND_IN_PAIRS = [
    names for size in (1, 2) for names in itertools.combinations(OPTIONS, size) if compatible(names)
]
TOGETHER = ["bias", "weight", "logit_scale", "z_loss", "token_weights"]


def check_options(route, names, **shape):
    batch = make_batch(route.dtype, bias="bias" in names, **shape)
    check(batch, route, chunk_size=40, **loss_options(names, batch.target, len(batch.head)))


@on_routes(*ALL_DTYPES)
@pytest.mark.parametrize("recompute", [False, True], ids=["precompute", "recompute"])
@pytest.mark.parametrize(
    ("tokens", "hidden", "vocab"),
    [(1, 16, 2), (8, 16, 15), (129, 64, 257), ((3, 2, 23), 264, 512), (260, 80, 1025)],
)
def test_shapes(route, recompute, tokens, hidden, vocab):
    batch = make_batch(route.dtype, tokens, hidden, vocab, ignored=0.25 * (tokens != 1))
    check(batch, route, recompute=recompute)
    assert planned(batch, route.backend, recompute=recompute).route == route.name


@pytest.mark.sanitizer
@on_routes(FUSED)
@pytest.mark.parametrize("ending", ["divisor", "none"])
@pytest.mark.parametrize("hidden", [392, 576, 3208], ids=["ragged", "half a tile", "two bands"])
def test_heads_of_several_tiles(route, hidden, ending):
    check_options(route, [*TOGETHER, "label_smoothing", ending], hidden=hidden)


@on_routes(FUSED)
@pytest.mark.parametrize("recompute", [False, True], ids=["precompute", "recompute"])
def test_split_sums_of_tokens_that_end_inside_a_tile(route, recompute):
    check(make_batch(route.dtype, 300, 64, 2100, ignored=0.0), route, recompute=recompute)


@pytest.mark.parametrize("hidden", [1, 10, 33])
def test_hidden_sizes_that_tma_refuses_go_to_cublas(hidden):
    batch = make_batch(torch.bfloat16, hidden=hidden)
    assert planned(batch, "triton").route == "cublas"
    assert_results(run_flce(batch, "triton"), batch, CUBLAS_BF16)


@pytest.mark.parametrize("names", ALONE_AND_IN_PAIRS, ids="+".join)
def test_each_option_alone_and_in_pairs(route, names):
    check_options(route, names)


@on_routes(*ALL_DTYPES, COMPILED)
@pytest.mark.parametrize("ending", ["divisor", "none"])
@pytest.mark.parametrize("rare", ["softcap", "label_smoothing", "softcap+label_smoothing"])
def test_options_together(route, rare, ending):
    check_options(route, [*TOGETHER, *rare.split("+"), ending], tokens=80)


@pytest.mark.sanitizer
@on_routes(FUSED, FUSED_HALF, CUBLAS_HALF)
@pytest.mark.parametrize("ending", ["divisor", "none"])
def test_ragged_everywhere(route, ending):
    names = [*TOGETHER, "label_smoothing", ending]
    check_options(route, names, tokens=131, hidden=272, vocab=1031)


@pytest.mark.parametrize("names", [[], [*TOGETHER, "label_smoothing"]], ids=["plain", "options"])
def test_recompute_over_several_slices_of_the_vocabulary(route, names):
    batch = make_batch(route.dtype, 40, 16, 17003, bias=bool(names))
    check(batch, route, recompute=True, chunk_size=24, **loss_options(names, batch.target, 17003))


@pytest.mark.parametrize("chunk_size", [1, 7, 128, 10_000, "auto"])
def test_chunk_sizes(route, chunk_size):
    check(make_batch(route.dtype, 20 if chunk_size == 1 else 150), route, chunk_size=chunk_size)


@on_routes(FUSED, CUBLAS_BF16, Route("torch", torch.bfloat16))
def test_accum_dtype_decides_how_often_dw_is_rounded(route):
    batch = make_batch(route.dtype, 64, vocab=32, ignored=0)
    whole = run_flce(batch, route.backend)[2]
    wide, narrow = (
        check(batch, route, chunk_size=8, accum_dtype=dtype)[2]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert (wide != whole).float().mean() < 0.02 < (narrow != whole).float().mean()


@pytest.mark.parametrize("ignore_index", [0, 5, -1, 2**40])
def test_ignore_index(route, ignore_index):
    batch = make_batch(route.dtype)
    batch.target[batch.target == -100] = ignore_index
    check(batch, route, ignore_index=ignore_index)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_matches_pytorchs_own_loss(route, reduction):
    batch = make_batch(route.dtype, bias=True)
    options = {"reduction": reduction, "label_smoothing": 0.1}
    weight = torch.rand(300, device=DEVICE)
    leaves = batch.leaves(torch.float32)
    theirs = F.cross_entropy(F.linear(*leaves), batch.target, weight, **options)
    ours = run_flce(batch, route.backend, weight=weight, **options)
    for actual, expected in zip(ours, loss_and_gradients(theirs, leaves), strict=True):
        assert_near(actual, expected, GRADIENT_BOUND[route.dtype])


@on_routes(*FAST_ROUTES, COMPILED)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_stats(route, reduction):
    batch = make_batch(route.dtype, (2, 35), vocab=1300, bias=True)
    counted, token_weights = batch.target != -100, torch.rand(2, 35, device=DEVICE)
    options = {"reduction": reduction, "token_weights": token_weights, "softcap": 20.0}
    input, head, bias = batch.leaves()
    stats = flce.linear_cross_entropy(
        input, head, batch.target, linear_bias=bias, z_loss=0.01, return_stats=True,
        backend=route.backend, **options,
    )  # fmt: skip
    logits = F.linear(*batch.leaves(torch.float64)).detach()
    with_z, without_z = (
        reference.cross_entropy(logits, batch.target, z_loss=z, **options) for z in (0.01, 0.0)
    )
    logits = reference.transform_logits(logits, 1.0, 20.0)
    assert_near(stats.loss.detach(), with_z, 1e-5)
    assert_near(stats.z_loss, with_z - without_z, 1e-5)
    assert_near(stats.lse, logits.logsumexp(-1) * counted, 1e-5)
    assert torch.equal(stats.argmax, logits.argmax(-1).where(counted, -1))
    assert stats.counted_tokens == counted.sum()
    assert [value.requires_grad for value in stats] == [True, False, False, False, False]


def test_argmax_takes_the_first_of_equal_logits(route):
    batch = make_batch(route.dtype, 9, vocab=5000, bias=True, ignored=0)
    batch.input.zero_()
    batch.bias[[300, 301, 1500, 4999]] = 50
    stats = flce.linear_cross_entropy(
        batch.input, batch.head, batch.target, linear_bias=batch.bias, return_stats=True,
        backend=route.backend,
    )  # fmt: skip
    assert stats.argmax.tolist() == [300] * 9


def test_module_holds_the_options(route):
    batch, weight = make_batch(route.dtype, bias=True), torch.rand(300)
    module = flce.LinearCrossEntropyLoss(weight=weight, softcap=4.0, backend=route.backend)
    module.to(DEVICE).z_loss = 0.02
    input, head, bias = leaves = batch.leaves()
    loss = module(input, head, batch.target, linear_bias=bias, divisor=3)
    options = {"weight": weight.to(DEVICE), "softcap": 4.0, "z_loss": 0.02, "divisor": 3}
    assert_results(loss_and_gradients(loss, leaves), batch, route, **options)
    assert list(module.state_dict()) == ["weight"]
    assert "softcap=4.0" in repr(module)


def test_same_bits_every_run(route):
    batch = make_batch(route.dtype, 200, vocab=1500, bias=True)
    first, second = (run_flce(batch, route.backend, chunk_size=128) for _ in range(2))
    assert all(map(torch.equal, first, second))


@settings(
    max_examples=6 if DEVICE == "cuda" else 20,  # on a GPU, nearly every example compiles
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    seed=st.integers(0, 2**16),
    tokens=st.integers(8, 200),
    hidden=st.integers(2, 20).map(lambda eighths: 8 * eighths),
    vocab=st.integers(8, 700),
    ignored=st.sampled_from([0.0, 0.1, 0.5]),
    chunk_size=st.none() | st.integers(30, 200),
    names=st.sets(st.sampled_from(OPTIONS), max_size=5).map(sorted).filter(compatible),
)
def test_random_calls(route, seed, tokens, hidden, vocab, ignored, chunk_size, names):
    torch.manual_seed(seed)
    batch = make_batch(route.dtype, tokens, hidden, vocab, "bias" in names, ignored)
    check(batch, route, chunk_size=chunk_size, **loss_options(names, batch.target, vocab))
