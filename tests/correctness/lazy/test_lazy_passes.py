"""Questions about the same rows share a pass, and the pieces of a split share a backward."""

import contextlib
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, FUSED, GRADIENT_BOUND, assert_near, on_routes
from patched import lazy_linear
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import flce
from flce.lazy.head import Head

TOKENS, HIDDEN, CLASSES = (4, 24), 32, 200


@contextlib.contextmanager
def passes():
    """Yield a list that gets the number of tokens that count in each fused call."""
    counts, call = [], Head._call

    def counting(head, function, target, *args, **options):
        if isinstance(target, int):  # the k of a topk
            counts.append(head.tokens)
        else:
            counted = target.view(len(target), -1) != options.get("ignore_index", -100)
            counts.append(int(counted.any(1).sum()))
        return call(head, function, target, *args, **options)

    with mock.patch.object(Head, "_call", counting):
        yield counts


def operands(dtype=torch.float32):
    shapes = [(*TOKENS, HIDDEN), (CLASSES, HIDDEN)]
    head = [(torch.randn(shape, device=DEVICE) / 2).to(dtype).requires_grad_() for shape in shapes]
    return head, torch.randint(CLASSES, TOKENS, device=DEVICE)


def logprobs(z, y):
    return z.float().log_softmax(-1).gather(-1, y[..., None]).mean()


def accuracy(z, y):
    return 0 * (z.argmax(-1) == y).float().mean()


def top_5_accuracy(z, y):
    return 0 * (z.topk(5).indices == y[..., None]).any(-1).float().mean()


def top_values(z):
    return z.float().topk(8).values.square().mean()


def mean(z, y):
    return F.cross_entropy(z.float().flatten(0, -2), y.flatten())


def in_pieces(z, y, reduction="none"):
    pairs = zip(z.flatten(0, 1).split(16), y.flatten().split(16), strict=True)
    return sum(F.cross_entropy(z.float(), y, reduction=reduction).sum() for z, y in pairs) / 96


def by_slices(z, y):
    return sum(mean(z[:, at : at + 6], y[:, at : at + 6]) for at in range(0, 24, 6))


def half_ignored(y):
    return y.masked_fill(torch.arange(24, device=DEVICE) < 12, -100)


# With the tokens of each call in forward, and in backward beyond the calls' own.
LOSSES = {
    "mean, accuracy": (lambda z, y: mean(z, y) + accuracy(z, y), [96], []),
    "ignored rows": (lambda z, y: mean(z, half_ignored(y)) + accuracy(z, y), [48, 48], []),
    "gather, accuracy": (lambda z, y: logprobs(z, y) + accuracy(z[:, 1:], y[:, 1:]), [96], []),
    "gather, lse": (
        lambda z, y: logprobs(z, y) + z.float().logsumexp(-1).square().mean(),
        [96],
        [],
    ),
    "accuracy, gather": (lambda z, y: accuracy(z, y) + logprobs(z, y), [96], [96]),
    "lse, mean": (lambda z, y: z.float().logsumexp(-1).mean() + mean(z, y), [96], [96]),
    "mean, top 5": (lambda z, y: mean(z, y) + top_5_accuracy(z, y), [96, 96], []),
    "top values, mean": (lambda z, y: top_values(z) + mean(z, y) + accuracy(z, y), [96], [96]),
    "top values of pieces": (lambda z, y: sum(map(top_values, z.split(2))), [48, 48], [96]),
    "some rows": (lambda z, y: mean(z[:, 18:], y[:, 18:]), [24], []),
    "pieces": (in_pieces, [96], [96]),
    "summed pieces": (lambda z, y: in_pieces(z, half_ignored(y), "sum"), [96], [48]),
    "scaled pieces": (lambda z, y: sum(map(logprobs, [x / 0.7 for x in z], y)), [96], [96]),
    "slices": (by_slices, [24, 72], [72]),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_passes_that_a_loss_takes(name):
    (head, target), (loss, forward, backward) = operands(), LOSSES[name]
    with passes() as counts:
        value = loss(lazy_linear(*head), target)
        # On a GPU, the host cannot know that a pass would find nothing left to do.
        assert [count for count in counts if count or DEVICE == "cpu"] == forward
        counts.clear()
        ours = torch.autograd.grad(value, head)
        assert counts == backward
    for pair in zip(ours, torch.autograd.grad(loss(F.linear(*head), target), head), strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("name", ["mean, accuracy", "gather, lse", "lse, mean", "pieces"])
def test_on_each_backend(route, name):
    (head, target), loss = operands(route.dtype), LOSSES[name][0]
    value = loss(lazy_linear(*head, backend=route.backend), target)
    wide = [x.detach().float().requires_grad_() for x in head]
    expected = loss(F.linear(*wide), target)
    assert_near(value.detach(), expected.detach(), 1e-5)
    for pair in zip(*map(torch.autograd.grad, (value, expected), (head, wide)), strict=True):
        assert_near(*pair, GRADIENT_BOUND[route.dtype])


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", ["mean, accuracy", "lse, mean"])
def test_classes_masked_with_the_least_number(route, name):
    (head, target), results = operands(route.dtype), []
    wide = [x.detach().float().requires_grad_() for x in head]
    for z, leaves in ((lazy_linear(*head, backend=route.backend), head), (F.linear(*wide), wide)):
        z[..., 150:] = torch.finfo(route.dtype).min
        results.append(torch.autograd.grad(LOSSES[name][0](z, target % 150), leaves))
    for pair in zip(*results, strict=True):
        assert_near(*pair, GRADIENT_BOUND[route.dtype])


@pytest.mark.parametrize("name", ["lse, mean", "pieces"])
def test_float16_under_a_loss_scale(name):
    (head, target), loss = operands(torch.float16), LOSSES[name][0]
    wide = [x.detach().float().requires_grad_() for x in head]
    values = [2**14 * loss(z, target) for z in (lazy_linear(*head), F.linear(*wide))]
    for pair in zip(*map(torch.autograd.grad, values, (head, wide)), strict=True):
        assert_near(*pair, GRADIENT_BOUND[torch.float16])


@pytest.mark.parametrize("name", ["mean, accuracy", "gather, lse", "lse, mean", "pieces"])
def test_the_options_reach_every_call(name):
    (head, target), seen = operands(), []
    options = {"grad_precision": "sampled", "grad_samples": 4096, "max_scratch": 2**30}
    call = Head._call
    with mock.patch.object(Head, "_call", lambda *a, **k: seen.append(k) or call(*a, **k)):
        ours = torch.autograd.grad(LOSSES[name][0](lazy_linear(*head, **options), target), head)
    exact = torch.autograd.grad(LOSSES[name][0](F.linear(*head), target), head)
    for pair in zip(ours, exact, strict=True):
        assert_near(*pair, 1e-2)  # only terms under 1 / 4096 are drawn
    assert seen
    assert all(each.items() >= options.items() for each in seen)


@on_routes(FUSED)
def test_pieces_with_fp8_gradients(route):
    head, target = operands(route.dtype)
    wide = [x.detach().float().requires_grad_() for x in head]
    logits = lazy_linear(*head, backend=route.backend, grad_precision="fp8")
    values = [in_pieces(z, target) for z in (logits, F.linear(*wide))]
    for pair in zip(*map(torch.autograd.grad, values, (head, wide)), strict=True):
        assert_near(*pair, GRADIENT_BOUND[route.dtype])


SAMPLED = {"grad_precision": "sampled", "grad_samples": 16}


def all_equal(tensors, others):
    return all(torch.equal(*pair) for pair in zip(tensors, others, strict=True))


@pytest.mark.parametrize("name", ["pieces", "lse, mean"])
def test_a_shared_backward_takes_the_draw_of_its_forward(name):
    head, target = operands()

    def loss(seed):
        torch.manual_seed(seed)
        return LOSSES[name][0](lazy_linear(*head, **SAMPLED), target)

    value = loss(0)
    first = torch.autograd.grad(value, head, retain_graph=True)
    assert not all_equal(torch.autograd.grad(loss(1), head), first)
    assert all_equal(torch.autograd.grad(value, head), first)
    value = loss(0)
    next_numbers = torch.rand(8, device=DEVICE)
    assert all_equal(torch.autograd.grad(value, head), first)
    torch.autograd.grad(loss(0), head)
    assert torch.equal(torch.rand(8, device=DEVICE), next_numbers)  # backward takes none


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_keeps_the_draw_of_a_shared_backward(reentrant):
    head, target = operands()

    def loss(*head):
        lse = lazy_linear(*head, **SAMPLED).logsumexp(-1)
        return F.dropout(lse * target, 0.5).mean()  # the mask shows how far the generator has come

    def gradients(run):
        torch.manual_seed(0)
        leaves = [x.detach().requires_grad_() for x in head]
        run(*leaves).backward()
        return [x.grad for x in leaves]

    checkpointed = gradients(lambda *head: checkpoint(loss, *head, use_reentrant=reentrant))
    assert all_equal(checkpointed, gradients(loss))


@pytest.mark.gpu
def test_each_replay_draws_anew_for_a_shared_backward():
    head, target = operands(torch.bfloat16)

    def step():
        leaves = [x.detach().requires_grad_() for x in head]
        value = in_pieces(lazy_linear(*leaves, **SAMPLED), target)
        return [torch.autograd.grad(value, leaves, retain_graph=True)[1] for _ in range(2)]

    step()  # compiles the kernels
    graph, replays = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        first, second = step()
    for _ in range(2):
        graph.replay()
        assert torch.equal(first, second)
        replays.append(first.clone())
    assert not torch.equal(*replays)


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.count += isinstance(result, torch.Tensor) and not operator.is_view
        return result


def test_a_piece_takes_seven_launches():
    """Those of 128 pieces then fit into CUDA's queue."""
    (head, target), counts = operands(), []
    for size in (24, 8):
        with Launches() as launches:
            logits = lazy_linear(*head).flatten(0, 1)
            pairs = zip(logits.split(size), target.flatten().split(size), strict=True)
            loss = torch.cat([F.cross_entropy(*pair, reduction="none") for pair in pairs]).mean()
            torch.autograd.grad(loss, head)
        counts.append(launches.count)
    assert counts[1] - counts[0] == 7 * (12 - 4)


def test_pieces_whose_gradients_have_values():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, z: 2 * z)
        backward = staticmethod(lambda ctx, gradient: 2 * gradient)

    def loss(z):
        first, second, third, _ = z.split(6, 1)
        foreign = Doubled.apply(first).square().mean() + Doubled.apply(third).sin().mean()
        return foreign + mean(second, target[:, :6]) + mean(third, target[:, :6])

    head, target = operands()
    with pytest.warns(UserWarning, match="needs the values"):
        ours = torch.autograd.grad(loss(lazy_linear(*head, strict=False)), head)
    for pair in zip(ours, torch.autograd.grad(loss(F.linear(*head)), head), strict=True):
        assert_near(*pair, 1e-5)


class Chunked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(HIDDEN, CLASSES, device=DEVICE)

    def forward(self, hidden):
        return [(self.head(piece) / 3).tanh() * 3 for piece in hidden.split(4, 1)]


@pytest.mark.parametrize("copied", [False, True])
def test_many_calls_of_a_head_share_its_weight_and_its_passes(copied):
    ((hidden, _), target), model = operands(), Chunked()
    if copied:
        model.head.register_forward_hook(lambda *_: None)

    def gradients():
        loss = sum(map(mean, model(hidden), target.split(4, 1)))
        return torch.autograd.grad(loss, [hidden, *model.parameters()])

    expected = gradients()
    flce.patch(model, head="head", strict=True)
    with passes() as counts:
        for pair in zip(gradients(), expected, strict=True):
            assert_near(*pair, 1e-5)
    assert counts == ([16, 80, 80] if copied else [96, 96])


def test_a_weight_changed_between_two_calls_of_a_head():
    model, hidden = Chunked().cpu().requires_grad_(False), torch.randn(1, 16, HIDDEN)
    start = model.head.weight.clone()
    model.head.register_forward_hook(lambda head, *_: head.weight.data.mul_(1.5).shape and None)
    expected = torch.cat(model(hidden), 1).logsumexp(-1)
    model.head.weight.copy_(start)
    pieces = flce.patch(model, head="head", strict=True)(hidden)
    assert_near(torch.cat([piece.logsumexp(-1) for piece in pieces], 1), expected, 1e-5)


def test_each_backward_takes_only_its_own_questions():
    head, target = operands()
    results = []
    for linear in (lazy_linear, F.linear):
        losses = list(map(mean, linear(*head), target))
        ways = (losses[0], losses[1] + 2 * losses[2], losses[0])
        results.append([torch.autograd.grad(x, head[1], retain_graph=True)[0] for x in ways])
    for pair in zip(*results, strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.parametrize("name", ["mean, accuracy", "lse, mean", "pieces"])
def test_a_loss_in_a_checkpoint(name):
    (head, target), loss = operands(), LOSSES[name][0]
    ours = checkpoint(loss, lazy_linear(*head), target, use_reentrant=False)
    pairs = [torch.autograd.grad(x, head) for x in (ours, loss(F.linear(*head), target))]
    for pair in zip(*pairs, strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_metric_before_the_loss(mode):
    head, target = operands()
    logits = lazy_linear(*head)
    with mode():
        accuracy(logits, target)
    pairs = [torch.autograd.grad(logprobs(z, target), head) for z in (logits, F.linear(*head))]
    for pair in zip(*pairs, strict=True):
        assert_near(*pair, 1e-5)


@pytest.mark.filterwarnings("ignore:flce")
@pytest.mark.parametrize("loss", [mean, in_pieces, lambda z, y: mean(z[:].clamp_(-1, 1), y)])
def test_a_loss_holds_no_copy_after_its_backward(loss):
    head, target = operands()
    gc.disable()
    try:
        with torch.autocast(DEVICE, torch.bfloat16):
            logits = lazy_linear(*head, strict=False)
        copies = [weakref.ref(x) for x in logits.formula.head.tensors()]
        value = loss(logits, target)
        value.backward()
        del logits
        assert [each() is None for each in copies] == [True, True]
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ignored rows", "gather, accuracy", "summed pieces"])
def test_nothing_waits_for_the_gpu(name):
    (head, target), loss = operands(torch.bfloat16), LOSSES[name][0]
    loss(lazy_linear(*head), target).backward()  # compiles the kernels
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss(lazy_linear(*head), target).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
