"""jsd on log-probabilities."""

import math

import pytest
import torch
import torch.nn.functional as F
from harness import (
    COMPILED,
    CUBLAS,
    DEVICE,
    GRADIENT_BOUND,
    LAYOUTS,
    PORTABLE,
    UNFUSED_DTYPES,
    assert_near,
    check_operators,
    loss_and_gradients,
    on_routes,
    poisoned_memory,
)

import flce
from flce import reference
from flce.ops.jsd import OPERATOR, check_jsd

both_backends = on_routes(CUBLAS, PORTABLE)
every_kind_of_beta = pytest.mark.parametrize("beta", [0, 0.01, 0.3, 1])


def make_pair(dtype, tokens=(12,), vocab=300):
    pair = (2 * torch.randn(2, *tokens, vocab, device=DEVICE)).log_softmax(-1).to(dtype)
    target = torch.randint(vocab, tokens, device=DEVICE)
    target.view(-1)[1::4] = -100
    return pair[0].clone(), pair[1].clone(), target


def run(log_q, log_p, target, route, upstream=None, **options):
    leaf = log_q.detach().requires_grad_()
    with poisoned_memory():
        loss = flce.jsd(leaf, log_p, target, backend=route.row_backend, **options)
        return loss_and_gradients(loss, [leaf], upstream)


def assert_results(results, log_q, log_p, target, upstream=None, **options):
    leaf = log_q.detach().double().requires_grad_()
    exact = reference.jsd(leaf, log_p.double(), target, **options)
    loss, gradient = loss_and_gradients(exact, [leaf], upstream)
    loss_dtype = torch.promote_types(log_q.dtype, torch.float32)
    assert (results[0].dtype, results[1].dtype) == (loss_dtype, log_q.dtype)
    assert_near(results[0], loss, GRADIENT_BOUND[loss_dtype], what="loss")
    assert_near(results[1], gradient, GRADIENT_BOUND[log_q.dtype], what="gradient")


def check(log_q, log_p, target, route, upstream=None, **options):
    before = log_q.clone(), log_p.clone()
    results = run(log_q, log_p, target, route, upstream, **options)
    assert_results(results, *before, target, upstream, **options)
    assert all(map(torch.equal, before, (log_q, log_p)))


@on_routes(*UNFUSED_DTYPES)
@pytest.mark.parametrize(("tokens", "vocab"), [((), 2), ((3, 2, 11), 33), ((3,), 4097)])
def test_shapes(route, tokens, vocab):
    check(*make_pair(route.dtype, tokens, vocab), route)


@pytest.mark.sanitizer
@both_backends
@pytest.mark.parametrize("beta", [0, 1e-3, 0.5, 0.9, 1])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("labelled", [False, True])
def test_options(route, beta, reduction, labelled):
    log_q, log_p, target = make_pair(route.dtype)
    target = target.where(target >= 0, 7) if labelled else None
    upstream = torch.randn((12,) if reduction == "none" else (), device=DEVICE)
    check(log_q, log_p, target, route, upstream, beta=beta, reduction=reduction, ignore_index=7)


@pytest.mark.slow
@on_routes(COMPILED)
def test_the_compile_backend(route):
    for tokens in (12, 1):
        check(*make_pair(route.dtype, (tokens,)), route)


@both_backends
def test_the_ends_of_beta_are_pytorchs_kl_divergences(route):
    log_q, log_p, _ = make_pair(route.dtype)
    for beta, arguments in ((0, (log_q, log_p)), (1, (log_p, log_q))):
        ours = flce.JSDLoss(beta=beta, backend=route.row_backend)(log_q, log_p)
        assert_near(ours, F.kl_div(*arguments, reduction="batchmean", log_target=True), 1e-5)


@both_backends
@every_kind_of_beta
def test_equal_models_give_zero(route, beta):
    log_q, _, target = make_pair(route.dtype)
    log_q[:, :5] = -math.inf
    assert run(log_q, log_q, target, route, beta=beta)[0] == 0


@both_backends
@pytest.mark.parametrize("beta", [1e-7, 1e-5, 0.049, 0.05, 1 - 1e-5, 1 - 1e-7])
def test_a_lopsided_mixture_keeps_its_digits(route, beta):
    check(*make_pair(route.dtype), route, beta=beta)


@both_backends
def test_nearly_equal_models_keep_their_digits(route):
    log_q, _, target = make_pair(route.dtype)
    log_p = (log_q + 1e-3 * torch.randn_like(log_q)).log_softmax(-1)
    loss = run(log_q, log_p, target, route)[0]
    assert_near(loss, reference.jsd(log_q.double(), log_p.double(), target), 1e-3)


@both_backends
@every_kind_of_beta
def test_impossible_classes(route, beta):
    log_q, log_p, target = make_pair(route.dtype)
    log_q[:, :10] = log_p[:, :10] = -math.inf
    if beta != 0:
        log_q[:, 10:20] = -math.inf
    if beta != 1:
        log_p[:, 20:30] = -math.inf
    check(log_q, log_p, target, route, beta=beta)


@both_backends
def test_a_kl_against_an_impossible_class_is_infinite(route):
    log_q, log_p, target = make_pair(route.dtype)
    log_q[0, 0] = log_p[0, 1] = -math.inf
    assert [run(log_q, log_p, target, route, beta=b)[0] for b in (0, 1)] == [math.inf] * 2


@both_backends
@every_kind_of_beta
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_real_nan_or_infinity_shows_only_in_a_counted_token(route, beta, side, value):
    *pair, target = make_pair(route.dtype)
    pair[1 - side][:2, 5] = -math.inf
    pair[side][:2, 5] = value  # token 1 is ignored
    loss, gradient = run(*pair, target, route, beta=beta, reduction="none")
    assert (~loss.isfinite()).nonzero().tolist() == [[0]]
    assert not gradient[1].any()


@both_backends
@pytest.mark.parametrize("tokens", [0, 9])
def test_nothing_counted(route, tokens):
    log_q, log_p, target = make_pair(route.dtype, (tokens,))
    for labels in [target.fill_(-100)] + [None] * (not tokens):
        assert not any(result.any() for result in run(log_q, log_p, labels, route))


@both_backends
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(route, layout):
    log_q, log_p, target = map(layout, make_pair(route.dtype))
    check(
        log_q, log_p, target.int(), route, layout(torch.randn(12, device=DEVICE)), reduction="none"
    )


@both_backends
def test_backward_twice_and_the_teacher_gets_nothing(route):
    log_q, log_p, target = make_pair(route.dtype)
    teacher = log_p.bfloat16().requires_grad_()
    loss = flce.jsd(log_q.requires_grad_(), teacher, target, backend=route.row_backend)
    for factor in torch.tensor([2.5, -3.0], device=DEVICE):
        log_q.grad = None
        (factor * loss).backward(retain_graph=True)
        assert_results([loss.detach(), log_q.grad], log_q, teacher, target, factor)
    assert teacher.grad is None


@on_routes(*(route for route in UNFUSED_DTYPES if route.dtype == torch.float16))
def test_float16_gradients_survive_until_the_loss_scale(route):
    check(*make_pair(route.dtype, (64,), 2000), route, torch.tensor(65536.0, device=DEVICE))


@both_backends
@pytest.mark.parametrize("labelled", [False, True])
def test_traces_whole_and_once_for_every_n(route, labelled):
    torch._dynamo.reset()
    module = flce.JSDLoss(beta=0.3, backend=route.row_backend)
    step = torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (5, 12, 33):
        log_q, log_p, target = make_pair(route.dtype, (tokens,))
        target = target if labelled else None
        with torch._dynamo.config.patch(error_on_recompile=True):
            loss = step(log_q.requires_grad_(), log_p, target)
        assert_results(loss_and_gradients(loss, [log_q]), log_q, log_p, target, beta=0.3)


@both_backends
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_opcheck(route, reduction):
    log_q, log_p, target = make_pair(route.dtype, (5,), 40)
    options = {"reduction": reduction, "backend": route.row_backend}
    check_operators(OPERATOR, check_jsd(log_q.requires_grad_(), log_p, target, **options))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"log_p": torch.ones(2, 4)}, ValueError, r"log_p .*got \(2, 4\)"),
        ({"log_p": torch.ones(2, 5).double()}, TypeError, "log_p .*got torch.float64"),
        ({"target": torch.ones(3).long()}, ValueError, r"target .*got \(3,\)"),
        ({"beta": 1.5}, ValueError, "beta .*got 1.5"),
        ({"reduction": "batchmean"}, ValueError, "reduction .*got 'batchmean'"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        flce.jsd(**{"log_q": torch.ones(2, 5), "log_p": torch.ones(2, 5), **changes})


@pytest.mark.gpu
@pytest.mark.usefixtures("_most_of_the_memory")
@pytest.mark.parametrize(("tokens", "vocab"), [(42731, 50257), (70000, 128)])
def test_real_sizes(tokens, vocab):
    log_q, log_p, target = make_pair(torch.bfloat16, (1000,), vocab)
    whole = [tensor[torch.arange(-tokens, 0) % 1000] for tensor in (log_q, log_p, target)]
    first, second = (run(*whole, CUBLAS, reduction="none") for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_results([result[-1000:] for result in first], log_q, log_p, target, reduction="none")


@pytest.mark.gpu
@both_backends
@pytest.mark.parametrize("labelled", [False, True])
def test_a_cuda_graph_replays_with_other_inputs(route, labelled):
    log_q, log_p, target = make_pair(route.dtype)
    labels = target if labelled else None
    run(log_q, log_p, labels, route)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(log_q, log_p, labels, route)
    target[:6] = -100
    log_p.copy_(log_p.flip(1))
    graph.replay()
    assert_results(results, log_q, log_p, labels)
