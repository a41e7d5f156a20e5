"""linear_jsd over vocabulary shards on real processes, against one process."""

import functools
import math

import pytest
import torch
import torch.distributed as dist
from budgets import least_bytes
from distillation import (
    HEADS,
    OPTIONS,
    STUDENT,
    assert_results,
    assert_stats,
    every_backend,
    make_call,
)
from harness import DEVICE, FUSED, PORTABLE, loss_and_gradients, on_routes, poisoned_memory
from ranks import WORLD
from shards import SIZES, joined
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import flce

SHARDED = ("student_weight", "student_bias", "teacher_weight", "teacher_bias")
loss_of = flce.vocab_parallel_linear_jsd


def own_part(call, sliced=False):
    """Return this rank's arguments, and the student's leaves among them."""
    own, rank = dict(call), dist.get_rank()
    own.update({x: call[x].split(SIZES)[rank].clone() for x in SHARDED if call[x] is not None})
    if sliced:
        own.update({x: call[x].chunk(WORLD)[rank] for x in ("student_input", "teacher_input")})
    own.update({x: own[x].detach().requires_grad_() for x in STUDENT if own[x] is not None})
    return own, [own[name] for name in STUDENT]


def check(route, options, execution):
    call = make_call(route.dtype, 12, sum(SIZES), **options)
    call["target"][[0, 2, 3, 4]] = torch.tensor([299, 300, 301, 431], device=DEVICE)
    if call["student_bias"] is not None:  # the second shard is masked whole
        call["student_bias"][300] = call["teacher_bias"][300] = -math.inf
        call["target"][2] = 7
    call["token_weights"] = torch.rand(12, device=DEVICE)
    is_sliced = execution.get("sequence_parallel", False)
    own, leaves = own_part(call, is_sliced)
    own.update(execution, backend=route.backend, shard_sizes=SIZES, return_stats=True)
    heads = [own.pop(name) for name in (*HEADS, "target")]
    explain = functools.partial(flce.explain, *heads, of=loss_of, **own)
    if own.get("max_scratch") == 0:
        own["max_scratch"] = least_bytes(explain)
    assert explain(max_scratch=own.get("max_scratch")).route == route.name
    with poisoned_memory():
        stats = loss_of(*heads, **own)
        results = loss_and_gradients(stats.loss, leaves)
    assert_stats(stats, call)
    assert_results(joined(results, 1 if is_sliced else 2), call, route.dtype)


@every_backend
@pytest.mark.parametrize(
    "options",
    [{"beta": 0}, {**OPTIONS, "beta": 1}, {**OPTIONS, "cross_entropy_weight": 0.3}],
    ids=["forward KL", "reverse KL", "mixed"],
)
@pytest.mark.parametrize(
    "execution",
    [{}, {"sequence_parallel": True, "chunk_size": 5}, {"recompute": True}, {"max_scratch": 0}],
    ids=str,
)
def test_it_matches_one_process(ranks, route, options, execution):
    ranks.run(check, route, options, execution)


def check_dtensors(route):
    call = {**make_call(route.dtype, 6, 100, beta=1), "target": None}
    mesh, own = init_device_mesh(DEVICE, (WORLD,)), dict(call)
    for name in ("student_weight", "teacher_weight"):
        own[name] = distribute_tensor(call[name], mesh, [Shard(0)], src_data_rank=None)
    leaves = [own[name].requires_grad_() for name in STUDENT[:2]]
    loss, of_input, of_weight = loss_and_gradients(loss_of(**own, backend=route.backend), leaves)
    assert_results(joined([loss, of_input, of_weight.to_local()], 2), call, route.dtype)


@on_routes(FUSED, PORTABLE)
def test_dtensor_heads_without_labels(ranks, route):
    ranks.run(check_dtensors, route)


def check_compiled():
    call = make_call(torch.float32, 6, sum(SIZES))
    own, leaves = own_part(call)
    step = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    loss = step(**own, shard_sizes=SIZES, whole_gradient=True)
    assert_results(joined(loss_and_gradients(loss, leaves), 2), call, torch.float32)


@pytest.mark.slow
def test_it_traces_whole(ranks):
    ranks.run(check_compiled)


def check_refusals():
    call = make_call(torch.float32, 6, sum(SIZES))
    own, _ = own_part(call)
    with pytest.raises(ValueError, match="must have the same vocabulary"):
        loss_of(**{**own, "teacher_weight": call["teacher_weight"]})
    sliced, _ = own_part(call, sliced=True)
    with pytest.raises(ValueError, match="teacher_input must hold the tokens of student_input"):
        loss_of(**{**sliced, "teacher_input": call["teacher_input"]}, sequence_parallel=True)


def test_a_teacher_that_is_cut_otherwise_is_refused(ranks):
    ranks.run(check_refusals)


def check_batches_without_labels():
    own, _ = own_part({**make_call(torch.float32, (2, 3), sum(SIZES)), "target": None})
    noise = dist.get_rank() * torch.randn_like(own["student_input"])
    assert loss_of(**{**own, "student_input": own["student_input"] + 1e-3 * noise}).isfinite()
    with pytest.raises(ValueError, match="needs the same tokens"):
        loss_of(**{**own, "student_input": own["student_input"] + noise})


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU asserts instead")
def test_ranks_with_batches_of_their_own_are_refused_without_labels_too(ranks):
    ranks.run(check_batches_without_labels)
