"""What the ranks of a vocabulary-parallel call exchange, and the calls that they all refuse."""

import contextlib
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import FUSED, PORTABLE, make_batch, misaligned, on_routes
from ranks import WORLD
from shards import SIZES, loss_of, own_leaves

import flce


@contextlib.contextmanager
def recorded_collectives():
    """Yield a list that gets the name of each collective, and how many numbers a rank sends."""
    log = []

    def recording(name, at):
        collective = getattr(dist, name)

        def record(*args, **kwargs):
            log.append((name, args[at].numel()))
            return collective(*args, **kwargs)

        return mock.patch.object(dist, name, record)

    with recording("all_reduce", 0), recording("all_gather", 1):
        yield log


def collectives_of_a_step(route, ignored):
    batch = make_batch(route.dtype, tokens=200, vocab=sum(SIZES), ignored=ignored)
    input, head, _ = own_leaves(batch)
    head = misaligned(head) if dist.get_rank() == 1 else head  # which must not change its route
    with recorded_collectives() as log:
        loss = loss_of(
            input, head, batch.target, shard_sizes=SIZES, chunk_size=128, backend=route.backend
        )
        loss.backward()
    assert bool(loss) == bool(input.grad.any()) == (ignored < 1)
    return log


@on_routes(FUSED, PORTABLE)
@pytest.mark.parametrize("ignored", [0, 1])
def test_ranks_exchange_per_token_numbers_and_one_sum_whatever_the_data(ranks, route, ignored):
    chunks = [("all_gather", 3 * 128), ("all_gather", 3 * 72)]
    if route == FUSED:
        chunks = [("all_reduce", 128), ("all_gather", 3 * 128)] * 2
    expected = [("all_gather", 2), *chunks, ("all_reduce", 200 * 48)]
    assert ranks.run(collectives_of_a_step, route, ignored) == [expected] * WORLD


def check_explain(route):
    batch = make_batch(route.dtype, vocab=sum(SIZES))
    arguments = (*own_leaves(batch)[:2], batch.target)
    with recorded_collectives() as log:
        for function, products in ((loss_of, 3), (flce.vocab_parallel_linear_logprobs, 3)):
            plan = flce.explain(*arguments, of=function, shard_sizes=SIZES, backend=route.backend)
            assert (plan.route, plan.products) == (route.name, products)
        with pytest.raises(ValueError, match="local rows need shard_sizes"):
            flce.explain(*arguments, of=loss_of)
    assert log == []


def test_explain_asks_no_other_rank(ranks, route):
    ranks.run(check_explain, route)


def check_errors():
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    input, head, target = torch.randn(5, 8), torch.randn(6, 8), torch.arange(5)
    rank, mesh = dist.get_rank(), DeviceMesh.from_group(dist.group.WORLD, "cpu")
    rows, columns = (distribute_tensor(head, mesh, [Shard(at)]) for at in (0, 1))
    for error, message, arguments, options in [
        (ValueError, "same tokens, targets", (input, rows, target.roll(rank)), {}),
        (ValueError, "same tokens, targets", (input[rank:], head, target[rank:]), {}),
        (IndexError, r"classes in \[0, 18\).* got 18", (input, head, target + 14), {}),
        (ValueError, r"must hold a row .* \[0, 1, 2\]", (input, head[:rank], target), {}),
        (ValueError, "rows of 3 ranks", (input, head, target), {"shard_sizes": [6, 6]}),
        (ValueError, r"linear_weight .* Shard\(0\)", (input, columns, target), {}),
        (ValueError, "linear_bias .* DTensor", (input, rows, target), {"linear_bias": target}),
        (ValueError, r"weight .* shape \(18,", (input, head, target), {"weight": head[:, 0]}),
        (TypeError, "group must be a process group", (input, head, target), {"group": mesh}),
    ]:  # fmt: skip
        with pytest.raises(error, match=message):
            loss_of(*arguments, **options)


def test_bad_input_raises_on_every_rank(ranks):
    ranks.run(check_errors)


def test_needs_a_process_group():
    batch = make_batch(torch.float32)
    with pytest.raises(RuntimeError, match="init_process_group"):
        loss_of(batch.input, batch.head, batch.target)
