"""Under activation checkpointing, a call holds no gradient and repeats only its logits."""

import functools

import pytest
import torch
from gemms import counted_gemms
from harness import (
    CUBLAS_HALF,
    DEVICE,
    FUSED,
    FUSED_HALF,
    GRADIENT_BOUND,
    PORTABLE,
    assert_near,
    make_batch,
    on_routes,
    poisoned_memory,
)
from narrowing import FP8, fp8_at_any_size
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import flce

FACTOR = torch.tensor(0.7, device=DEVICE, requires_grad=True)


def cross_entropy(input, head, target, **options):
    return flce.linear_cross_entropy(input, head, target, **options).sum()


def logprobs(input, head, target, **options):
    scores = flce.linear_logprobs(input, head, target, entropy=True, **options)
    return scores.logprobs.exp().sum()


def objective(input, head, target, function=lambda x: x.logprobs.exp().mean(), **options):
    return flce.linear_objective(input, head, target, function, chunk_size=24, **options)[0]


def distillation(input, head, target, **options):
    return flce.linear_jsd(input, head, input.flip(0), head, target, **options)


def closing_over(scores):
    return FACTOR * scores.logprobs.sum()


# With the products that each takes under a checkpoint.
LOSSES = {
    "cross-entropy": (cross_entropy, 4),
    "for each token": (functools.partial(cross_entropy, reduction="none"), 5),
    "logprobs": (logprobs, 5),
    "objective": (objective, 4),
    "objective with a parameter": (functools.partial(objective, function=closing_over), 4),
    "distillation": (distillation, 6),
}
each_loss = pytest.mark.parametrize(("loss", "products"), LOSSES.values(), ids=LOSSES)
whole = functools.partial(checkpoint, use_reentrant=False)


def saving(is_saved):
    def policy(_, operator, *args, **kwargs):
        return CheckpointPolicy["MUST_SAVE" if is_saved(operator) else "PREFER_RECOMPUTE"]

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    return functools.partial(whole, context_fn=contexts)


POLICIES = {
    "flce's operator": saving(lambda operator: operator.namespace == "flce"),
    "mm": saving(lambda operator: operator is torch.ops.aten.mm.default),
    "everything": saving(lambda _: True),
}


def check(route, loss, wrap, frozen=False, **options):
    """Compare with the same call outside a checkpoint, and return the count of products."""
    batch = make_batch(route.dtype, (3, 12))

    def region(input, head):
        """The square makes the second run go on past the call."""
        return loss(input.sin(), head, batch.target, backend=route.backend, **options).square()

    def results(function):
        input, head, _ = batch.leaves()
        value = function(input, head.requires_grad_(not frozen))
        (3 * value).backward()
        return value.detach(), input.grad, *[head.grad] * (not frozen)

    with poisoned_memory(), counted_gemms() as gemms:
        ours = results(functools.partial(wrap, region))
    for found, expected in zip(ours, results(region), strict=True):
        assert_near(found, expected, GRADIENT_BOUND[route.dtype])
    return gemms.products


@each_loss
def test_a_checkpoint_adds_the_logits_once(route, loss, products):
    assert check(route, loss, whole) == products


@on_routes(PORTABLE)
@each_loss
def test_reentrant_and_nested_checkpoints(route, loss, products):
    assert check(route, loss, functools.partial(checkpoint, use_reentrant=True)) <= products
    check(route, loss, functools.partial(whole, whole))


@on_routes(FUSED, PORTABLE)
@each_loss
@pytest.mark.parametrize("policy", POLICIES)
def test_any_selective_policy_works(route, loss, products, policy):
    is_objective = getattr(loss, "func", loss) is objective  # which a mode gives a fourth product
    assert check(route, loss, POLICIES[policy]) <= products + is_objective


@on_routes(PORTABLE, FUSED_HALF, CUBLAS_HALF)
@each_loss
@pytest.mark.parametrize("options", [{"frozen": True}, {"max_scratch": "least"}], ids=str)
def test_other_schedules(route, loss, products, options):
    check(route, loss, whole, **options)


def test_an_objective_whose_rows_meet(route):
    check(route, objective, whole, function=lambda x: x.logprobs.mean().exp())


@on_routes(FUSED)
@pytest.mark.parametrize("loss", [cross_entropy, objective])
def test_fp8_gradients_keep_their_bits(route, loss):
    batch = make_batch(route.dtype, (3, 12))
    call = functools.partial(loss, target=batch.target, backend="triton", **FP8)
    with fp8_at_any_size():
        leaves = batch.leaves()[:2]
        found = [torch.autograd.grad(x, leaves) for x in (call(*leaves), whole(call, *leaves))]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def bytes_taken(work):
    """Return how many bytes on the CPU `work` leaves allocated, and the most at any time."""
    with torch.profiler.profile(profile_memory=True) as profile:
        kept = work()
    del kept
    events = [x for x in profile.profiler.kineto_results.events() if x.name() == "[memory]"]
    sizes = torch.tensor([x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())])
    return sizes.sum(), sizes.cumsum(0).max()


@each_loss
@pytest.mark.parametrize("wrap", [whole, POLICIES["flce's operator"]], ids=["whole", "selective"])
def test_nothing_the_size_of_dw_is_held(loss, products, wrap):
    input, head = (torch.randn(n, 512, requires_grad=True) for n in (32, 2000))
    call = functools.partial(loss, target=torch.randint(2000, (32,)))
    held, _ = bytes_taken(lambda: [wrap(call, input, head) for _ in range(7)])
    assert held < head.nbytes / 20


def test_backward_takes_the_recomputed_dw_without_a_copy():
    input, head = (torch.randn(n, 512, requires_grad=True) for n in (32, 2000))
    loss = whole(cross_entropy, input, head, torch.randint(2000, (32,)))
    assert head.nbytes < bytes_taken(loss.backward)[1] < 1.5 * head.nbytes


def test_every_backward_of_a_retained_graph(route):
    batch = make_batch(route.dtype)
    leaves = batch.leaves()[:2]
    loss = whole(cross_entropy, *leaves, batch.target, backend=route.backend)
    first, second = (torch.autograd.grad(x * loss, leaves, retain_graph=True) for x in (2, 4))
    torch.testing.assert_close([2 * x for x in first], list(second), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("options", "message"), [({"max_scratch": 10}, "too small"), (FP8, "needs the fused backend")]
)
def test_the_first_run_refuses_what_the_second_would(options, message):
    batch = make_batch(torch.float32)
    with pytest.raises(ValueError, match=message):
        whole(cross_entropy, *batch.leaves()[:2], batch.target, **options)
