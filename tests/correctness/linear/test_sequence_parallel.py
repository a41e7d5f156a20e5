"""`sequence_parallel=True` against one process, and the collectives that it runs."""

import contextlib
import functools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from budgets import least_bytes
from harness import (
    CUBLAS_HALF,
    FUSED,
    FUSED_HALF,
    GRADIENT_BOUND,
    PORTABLE,
    assert_near,
    assert_results,
    loss_and_gradients,
    make_batch,
    on_routes,
    poisoned_memory,
)
from narrowing import FP8, fp8_at_any_size
from ranks import WORLD
from shards import SIZES, loss_of, own_leaves
from torch.utils.checkpoint import checkpoint

import flce
from flce import reference
from flce.backends.portable.chunks import ChunkSteps

SLICED = {"shard_sizes": SIZES, "sequence_parallel": True}


def own(tensor):
    return tensor.chunk(WORLD)[dist.get_rank()]


def operands(batch):
    input, head, _ = own_leaves(batch)
    return own(input).detach().clone().requires_grad_(), head, batch.target


def cross_entropy(*call, **options):
    return loss_of(*call, reduction="sum", **SLICED, **options)


def logprobs(*call, **options):
    return -flce.vocab_parallel_linear_logprobs(*call, **SLICED, **options).logprobs.sum()


def objective(*call, of=lambda scores: -scores.logprobs.sum(), **options):
    return flce.vocab_parallel_linear_objective(*call, of, **SLICED, **options)[0]


def assert_one_process(loss, batch, outer=lambda total: total, bound=None, **options):
    input, head, _ = batch.leaves(torch.float64)
    expected = outer(reference.linear_cross_entropy(input, head, batch.target, reduction="sum"))
    expected.backward()
    call, bound = operands(batch), bound or GRADIENT_BOUND[batch.input.dtype]
    with poisoned_memory():
        (found := loss(*call, **options)).backward()
    assert_near(found, expected, 1e-5)
    assert_near(call[0].grad, own(input.grad), bound, what="dX")
    if len(call[1]) > 1:  # a single row's error is not an average
        assert_near(call[1].grad, head.grad.split(SIZES)[dist.get_rank()], bound, what="dW")


def check_function(route, loss, options):
    """The chunks end inside the ranks' slices, and ignored tokens move the others between them."""
    batch = make_batch(route.dtype, (25 * WORLD, 2), vocab=sum(SIZES), ignored=0.4)
    assert_one_process(loss, batch, backend=route.backend, chunk_size=64, **options)


@pytest.mark.parametrize("options", [{}, {"max_counted": "count"}], ids=["all", "counted"])
@pytest.mark.parametrize("loss", [cross_entropy, logprobs, objective])
def test_each_function(ranks, route, loss, options):
    ranks.run(check_function, route, loss, options)


@on_routes(FUSED_HALF, CUBLAS_HALF)
def test_float16(ranks, route):
    ranks.run(check_function, route, cross_entropy, {})


def check_rows_that_meet(route):
    batch = make_batch(route.dtype, 50 * WORLD, vocab=sum(SIZES))
    loss = functools.partial(objective, of=lambda scores: scores.logprobs.sum().square())
    assert_one_process(loss, batch, torch.square, backend=route.backend, chunk_size=64)


def test_an_objective_whose_first_gradients_are_wrong(ranks, route):
    ranks.run(check_rows_that_meet, route)


def check_approximate(route):
    batch = make_batch(route.dtype, 30 * WORLD, vocab=sum(SIZES))
    for loss in (cross_entropy, objective):
        with fp8_at_any_size():
            assert_one_process(loss, batch, bound=5e-2, backend=route.backend, **FP8)
    # With the same offsets, the samples are those of a call on the whole input.
    options = {"grad_precision": "sampled", "grad_samples": 16, "backend": route.backend}
    sliced, whole = operands(batch), own_leaves(batch)[:2]
    torch.manual_seed(1)
    cross_entropy(*sliced, **options).backward()
    torch.manual_seed(1)
    loss_of(*whole, batch.target, reduction="sum", **options).backward()
    assert_near(sliced[0].grad, own(whole[0].grad), GRADIENT_BOUND[route.dtype])
    assert_near(sliced[1].grad, whole[1].grad, GRADIENT_BOUND[route.dtype])


@pytest.mark.slow
@on_routes(FUSED)
def test_fp8_and_sampled_gradients(ranks, route):
    ranks.run(check_approximate, route)


def check_random_calls():
    draw = random.Random(0)
    for _ in range(24):
        tokens, ignored = WORLD * draw.randint(1, 40), draw.choice([0, 0.3, 0.9])
        batch = make_batch(torch.float32, tokens, vocab=sum(SIZES), ignored=ignored)
        options = draw.choice([{"chunk_size": draw.randint(1, 8) * 8}, {"max_scratch": "least"}])
        options |= {"max_counted": draw.choice([None, "count"]), "backend": "torch"}
        assert_one_process(draw.choice([cross_entropy, logprobs, objective]), batch, **options)


def test_random_calls(ranks):
    ranks.run(check_random_calls)


def check_budget(route):
    batch = make_batch(route.dtype, 50 * WORLD, 256, sum(SIZES))
    explain = functools.partial(flce.explain, *operands(batch), of=loss_of, backend=route.backend)
    everyone = [None] * WORLD
    dist.all_gather_object(everyone, least_bytes(functools.partial(explain, **SLICED)))
    assert_one_process(cross_entropy, batch, backend=route.backend, max_scratch=max(everyone))


@pytest.mark.slow
def test_the_least_budget(ranks, route):
    ranks.run(check_budget, route)


def check_wrapped():
    batch = make_batch(torch.float32, (2 * WORLD, 3), vocab=sum(SIZES))
    loss = functools.partial(cross_entropy, backend="torch")
    assert_one_process(torch.compile(loss, backend="aot_eager", fullgraph=True), batch)
    for reentrant in (False, True):
        assert_one_process(functools.partial(checkpoint, loss, use_reentrant=reentrant), batch)


def test_compiled_and_checkpointed(ranks):
    ranks.run(check_wrapped)


def check_one_rank(route, backend, chunk_size):
    group = dist.new_group([0], backend=backend)
    if dist.get_rank() > 0:
        return
    batch = make_batch(route.dtype, 200)
    input, head, _ = leaves = batch.leaves()

    def step():
        loss = loss_of(
            input, head, batch.target, group=group, shard_sizes=[len(head)], sequence_parallel=True,
            chunk_size=chunk_size, backend=route.backend,
        )  # fmt: skip
        return loss_and_gradients(loss, leaves)

    assert_results(step(), batch, route)
    if backend == "nccl":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            results = step()
        batch.target[::3] = -100
        graph.replay()
        assert_results(results, batch, route)


@on_routes(FUSED)
@pytest.mark.parametrize("chunk_size", [128, None])
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_one_rank_and_with_nccl_a_cuda_graph(ranks, route, backend, chunk_size):
    ranks.run(check_one_rank, route, backend, chunk_size)


def check_dtensors():
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    whole = [torch.randn(size, 8, requires_grad=True) for size in (2 * WORLD, 31)]
    target = torch.randint(31, (2 * WORLD,))
    sharded = [distribute_tensor(x.detach(), mesh, [Shard(0)]).requires_grad_() for x in whole]
    loss_of(*sharded, target, sequence_parallel=True).backward()
    reference.linear_cross_entropy(*whole, target).backward()
    for found, expected in zip(sharded, whole, strict=True):
        assert_near(found.grad.full_tensor(), expected.grad, 1e-5)
    replicated = sharded[0].redistribute(mesh, [Replicate()])
    with pytest.raises(ValueError, match=r"input must be a DTensor with Shard\(0\)"):
        loss_of(replicated, sharded[1], target, sequence_parallel=True)


def test_dtensors(ranks):
    ranks.run(check_dtensors)


@contextlib.contextmanager
def recorded(hidden):
    """Yield a log of wgrad on the portable backend, and of what moves rows of the input."""
    log = []

    def recording(owner, name, entry):
        function = getattr(owner, name)

        def record(*args, **kwargs):
            if (noted := entry(*args, **kwargs)) is not None:
                log.append(noted)
            return function(*args, **kwargs)

        return mock.patch.object(owner, name, record)

    def of_rows(name, at=0):
        def entry(*args, async_op=False, group_dst=None, **_):
            if args[at].shape[-1] != hidden:
                return None
            assert async_op or name == "all_gather_into_tensor"
            return (name, len(args[at]), *[group_dst] * (group_dst is not None))

        return recording(dist, name, entry)

    with (
        of_rows("all_reduce"),
        of_rows("reduce"),
        of_rows("reduce_scatter_tensor", 1),
        of_rows("all_gather_into_tensor", 1),
        recording(ChunkSteps, "wgrad", lambda *_: "wgrad"),
    ):
        yield log


def collectives(route, loss, chunk_size, ignored):
    batch = make_batch(route.dtype, 70 * WORLD, vocab=sum(SIZES), ignored=ignored)
    with recorded(batch.input.shape[-1]) as log:
        loss(*operands(batch), backend=route.backend, chunk_size=chunk_size).backward()
    return log


@on_routes(FUSED, PORTABLE)
@pytest.mark.parametrize("loss", [cross_entropy, objective])
@pytest.mark.parametrize("ignored", [0, 1])
def test_a_chunks_rows_leave_before_its_wgrad_whatever_the_data(ranks, route, loss, ignored):
    gather, wgrad = ("all_gather_into_tensor", 70), ["wgrad"] * (route == PORTABLE)
    first, second = [("reduce", 70, 0), ("reduce", 58, 1)], [("reduce", 12, 1), ("reduce", 70, 2)]
    expected = [gather, *first, *wgrad, *second, *wgrad]
    assert ranks.run(collectives, route, loss, 128, ignored) == [expected] * WORLD


@on_routes(PORTABLE)
def test_a_single_chunk_takes_one_reduce_scatter(ranks, route):
    expected = [("all_gather_into_tensor", 70), ("reduce_scatter_tensor", 210), "wgrad"]
    assert ranks.run(collectives, route, cross_entropy, 256, 0.3) == [expected] * WORLD


def check_arguments(route):
    batch = make_batch(route.dtype, 2 * WORLD, vocab=sum(SIZES))
    input, head, target = call = operands(batch)
    explain = functools.partial(flce.explain, of=loss_of, backend=route.backend)
    with recorded(input.shape[-1]) as log:
        plan = explain(*call, **SLICED)
    whole = explain(*own_leaves(batch)[:2], target, shard_sizes=SIZES)
    assert log == []
    assert "reduce-scattered chunk by chunk" in plan.reason
    assert (plan.peak_bytes, plan.launches) == (whole.peak_bytes, whole.launches + 2)
    for error, message, arguments, options in [
        (ValueError, "rows of all 3 ranks", (input, head, own(target)), {}),
        (ValueError, r"shape \(rows, \.\.\., H\)", (input[0], head, target[0]), {}),
        (ValueError, "whole_gradient must be None or True", call, {"whole_gradient": False}),
        (TypeError, "sequence_parallel must be True or False", call, {"sequence_parallel": "no"}),
    ]:
        with pytest.raises(error, match=message):
            loss_of(*arguments, **SLICED | options)
    nothing = input[:0]
    assert not torch.autograd.grad(cross_entropy(nothing, head, target[:0]), head)[0].any()


def test_explain_bad_arguments_and_no_tokens(ranks, route):
    ranks.run(check_arguments, route)
