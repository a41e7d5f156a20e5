"""cross_entropy on logits. The linear tests run the same row steps through further cases."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from harness import (
    COMPILED,
    CUBLAS,
    CUBLAS_BF16,
    DEVICE,
    GRADIENT_BOUND,
    LAYOUTS,
    LOSS_OPTIONS,
    PORTABLE,
    UNFUSED_DTYPES,
    assert_near,
    check_operators,
    compatible,
    loss_and_gradients,
    loss_options,
    on_routes,
    poisoned_memory,
    reference_options,
)

import flce
from flce import reference
from flce.ops import cross_entropy as op

both_backends = on_routes(CUBLAS, PORTABLE)
TOGETHER = ["weight", "label_smoothing", "logit_scale", "softcap", "z_loss", "token_weights"]


def make_logits(dtype, tokens=(20,), vocab=300, ignored=0.25):
    target = torch.randint(vocab, tokens, device=DEVICE)
    target[torch.rand(tokens, device=DEVICE) < ignored] = -100
    return (3 * torch.randn(*tokens, vocab, device=DEVICE)).to(dtype), target


def run(logits, target, route, upstream=None, **options):
    leaf = logits.detach().requires_grad_()
    with poisoned_memory():
        loss = flce.cross_entropy(leaf, target, backend=route.row_backend, **options)
        return loss_and_gradients(loss, [leaf], upstream)


def assert_results(results, logits, target, upstream=None, **options):
    leaf = logits.detach().double().requires_grad_()
    exact = reference.cross_entropy(leaf, target, **reference_options(options, torch.float64))
    loss, gradient = loss_and_gradients(exact, [leaf], upstream)
    loss_dtype = torch.promote_types(logits.dtype, torch.float32)
    assert (results[0].dtype, results[1].dtype) == (loss_dtype, logits.dtype)
    assert_near(results[0], loss, GRADIENT_BOUND[loss_dtype], what="loss")
    assert_near(results[1], gradient, GRADIENT_BOUND[logits.dtype], what="gradient")


def check(logits, target, route, upstream=None, **options):
    before = logits.clone()
    results = run(logits, target, route, upstream, **options)
    assert_results(results, before, target, upstream, **options)
    assert options.get("inplace_backward") or torch.equal(logits, before)


@on_routes(*UNFUSED_DTYPES)
@pytest.mark.parametrize(
    ("tokens", "vocab"), [((), 2), ((8,), 15), ((3, 2, 23), 256), ((5,), 4097), ((2,), 50257)]
)
def test_shapes(route, tokens, vocab):
    check(*make_logits(route.dtype, tokens, vocab, ignored=0.25 * (len(tokens) > 1)), route)


@both_backends
@pytest.mark.parametrize(
    "names",
    [n for size in (1, 2) for n in itertools.combinations(LOSS_OPTIONS, size) if compatible(n)],
    ids="+".join,
)
def test_each_option_alone_and_in_pairs(route, names):
    logits, target = make_logits(route.dtype, (8,))
    check(logits, target, route, **loss_options(names, target, 300))


@pytest.mark.sanitizer
@on_routes(CUBLAS_BF16, PORTABLE, COMPILED)
@pytest.mark.parametrize("inplace", [False, True])
def test_options_together(route, inplace):
    logits, target = make_logits(route.dtype, (2, 9), 301)
    options = loss_options([*TOGETHER, "none"], target, 301)
    check(logits, target, route, inplace_backward=inplace, **options)


@both_backends
def test_matches_pytorchs_own_loss_and_gives_stats(route):
    logits, target = make_logits(route.dtype)
    weight, counted = torch.rand(300, device=DEVICE), target != -100
    module = flce.CrossEntropyLoss(
        weight=weight, label_smoothing=0.1, return_stats=True, backend=route.row_backend
    )
    stats = module(logits, target)
    assert_near(stats.loss, F.cross_entropy(logits, target, weight, label_smoothing=0.1), 1e-5)
    assert_near(stats.lse, logits.logsumexp(1) * counted, 1e-5)
    assert torch.equal(stats.argmax, logits.argmax(1).where(counted, -1))


@both_backends
def test_backward_any_number_of_times(route):
    logits, target = make_logits(route.dtype)
    loss = flce.cross_entropy(
        logits.requires_grad_(), target, reduction="none", backend=route.row_backend
    )
    for _ in range(3):
        upstream = torch.randn_like(loss)
        (gradient,) = torch.autograd.grad(loss, logits, upstream, retain_graph=True)
        assert_results([loss.detach(), gradient], logits, target, upstream, reduction="none")


@both_backends
def test_inplace_backward_reuses_the_logits_and_autograd_knows(route):
    leaf, target = make_logits(route.dtype, (2, 10))
    logits = leaf.requires_grad_() * 1
    other = logits.square().sum()
    loss = flce.cross_entropy(logits, target, inplace_backward=True, backend=route.row_backend)
    assert torch.equal(logits, leaf)
    (gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
    assert gradient.data_ptr() == logits.data_ptr()
    assert_results([loss.detach(), gradient], leaf, target)
    for later in (loss, other):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            later.backward()


@both_backends
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(route, layout, inplace):
    logits, target = make_logits(route.dtype, (12,), ignored=0)
    upstream = layout(torch.randn(12, device=DEVICE))
    options = {"reduction": "none", "inplace_backward": inplace}
    check(layout(logits), layout(target.int()), route, upstream, **options)


@both_backends
@pytest.mark.parametrize("tokens", [0, 9])
def test_nothing_counted(route, tokens):
    logits, target = make_logits(route.dtype, (tokens,), ignored=1)
    assert not any(result.any() for result in run(logits.fill_(math.nan), target, route))


@both_backends
@pytest.mark.parametrize("softcap", [None, 4.0])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("at_target", [False, True])
def test_a_real_nan_or_infinity_shows_in_its_own_token(route, value, softcap, at_target):
    logits, target = make_logits(route.dtype, ignored=0)
    logits[3, (target[3] + (not at_target)) % 300] = value
    loss, _ = run(logits, target, route, softcap=softcap, reduction="none")
    assert (~loss.isfinite()).nonzero().tolist() == [[3]]


@both_backends
@pytest.mark.parametrize("kind", ["confident", "huge", "masked", "offset"])
def test_extreme_logits(route, kind):
    logits, target = make_logits(route.dtype, (4,), 9000, ignored=0)
    target = target % 500 + 8500
    if kind == "confident":
        logits[range(4), target] = 28
    elif kind == "huge":
        logits *= 1e20
    elif kind == "masked":
        logits[:, :8500] = -math.inf
    else:
        logits -= 1e5
    check(logits, target, route)


@both_backends
def test_micro_batches_add_up_to_the_joined_batch(route):
    logits, target = make_logits(route.dtype, (16,), ignored=0)
    target[1:9] = -100
    parts = [run(logits[s], target[s], route, divisor=8) for s in (slice(8), slice(8, 16))]
    joined = [parts[0][0] + parts[1][0], torch.cat([parts[0][1], parts[1][1]])]
    assert_results(joined, logits, target)


@both_backends
@pytest.mark.parametrize("inplace", [False, True])
def test_traces_whole_and_once_for_every_n(route, inplace):
    torch._dynamo.reset()

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def step(logits, target):
        return flce.cross_entropy(
            logits * 1, target, inplace_backward=inplace, backend=route.row_backend
        )

    for tokens in (5, 12, 33):
        logits, target = make_logits(route.dtype, (tokens,))
        with torch._dynamo.config.patch(error_on_recompile=True):
            loss = step(logits.requires_grad_(), target)
        assert_results(loss_and_gradients(loss, [logits]), logits, target)


@both_backends
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_opcheck(route, reduction):
    logits, target = make_logits(route.dtype, (5,), 40)
    options = {"reduction": reduction, "return_stats": True, "backend": route.row_backend}
    check_operators(
        op.OPERATOR, op.check(logits.requires_grad_(), target, None, None, None, **options)
    )


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": torch.ones(2, 0)}, ValueError, r"input .*got \(2, 0\)"),
        ({"input": torch.ones(2, 5, 3)}, ValueError, r"target must have shape \(2, 5\)"),
        ({"target": torch.tensor([0, 5])}, IndexError, "target .*got 5"),
        ({"softcap": [1.0]}, TypeError, r"softcap .*got \[1.0\]"),
        ({"backend": "cublas"}, ValueError, "backend .*'cublas' where there is no head"),
        ({"inplace_backward": 1}, TypeError, "inplace_backward .*got 1"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        flce.cross_entropy(**{"input": torch.ones(2, 5), "target": torch.tensor([0, 1]), **changes})


def test_double_backward_raises():
    logits, target = make_logits(torch.float32)
    loss = flce.cross_entropy(logits.requires_grad_(), target)
    with pytest.raises(RuntimeError, match="cross_entropy does not support double backward"):
        torch.autograd.grad(loss, logits, create_graph=True)


@pytest.mark.gpu
@pytest.mark.usefixtures("_most_of_the_memory")
@on_routes(CUBLAS_BF16)
@pytest.mark.parametrize(("tokens", "vocab"), [(42731, 50257), (70000, 128)])
def test_real_sizes(route, tokens, vocab):
    logits, target = make_logits(route.dtype, (tokens,), vocab)
    first, second = (run(logits, target, route, reduction="none") for _ in range(2))
    assert all(map(torch.equal, first, second))
    for rows in (slice(1000), slice(-1000, None)):
        results = [result[rows] for result in first]
        assert_results(results, logits[rows], target[rows], reduction="none")


@pytest.mark.gpu
@both_backends
def test_a_cuda_graph_replays_with_other_labels(route):
    logits, target = make_logits(route.dtype)
    run(logits, target, route)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(logits, target, route)
    target.copy_(make_logits(route.dtype, ignored=0.6)[1])
    graph.replay()
    assert_results(results, logits, target)
