"""Vocabulary parallelism on real processes, against one process. On a GPU the ranks share it."""

import functools

import pytest
import torch
import torch.distributed as dist
from budgets import least_bytes
from harness import (
    CUBLAS,
    CUBLAS_HALF,
    DEVICE,
    FUSED,
    FUSED_HALF,
    PORTABLE,
    assert_bare_bound,
    assert_near,
    assert_results,
    loss_and_gradients,
    loss_options,
    make_batch,
    on_routes,
    poisoned_memory,
)
from narrowing import FP8, fp8_at_any_size
from ranks import WORLD
from scores import (
    assert_scores,
    random_upstreams,
    scores_and_gradients,
    weighted_sum,
    with_k_targets,
)
from shards import SIZES, joined, loss_of, own_leaves

import flce
from flce import reference
from flce.integrations import verl


def check(batch, route, upstream=None, sizes=SIZES, group=None, **options):
    input, head, bias = leaves = own_leaves(batch, sizes, group)
    with poisoned_memory():
        loss = loss_of(
            input, head, batch.target, group=group, linear_bias=bias, backend=route.backend,
            **options,
        )  # fmt: skip
        results = loss_and_gradients(loss, leaves, upstream)
    assert_results(joined(results, 2, group), batch, route, upstream, **options)


def check_options(route, names):
    batch = make_batch(route.dtype, vocab=sum(SIZES), bias="bias" in names)
    batch.target[:4] = torch.tensor([299, 300, 301, 431])  # each side of each border
    check(batch, route, **loss_options(names, batch.target, sum(SIZES)))


@pytest.mark.parametrize(
    "names",
    [
        "",
        "bias weight label_smoothing z_loss token_weights logit_scale divisor",
        "bias weight label_smoothing z_loss none",
        "softcap sum",
    ],
)
def test_loss_options(ranks, route, names):
    ranks.run(check_options, route, names.split())


@on_routes(FUSED_HALF, CUBLAS_HALF)
def test_float16(ranks, route):
    ranks.run(check_options, route, ["weight", "sum"])


def check_fp8(route, names):
    batch = make_batch(route.dtype, vocab=sum(SIZES), bias="bias" in names)
    with fp8_at_any_size():
        check(batch, route, **FP8, **loss_options(names, batch.target, sum(SIZES)))
        call = (*own_leaves(batch)[:2], batch.target)
        plan = flce.explain(*call, of=loss_of, shard_sizes=SIZES, backend="triton", **FP8)
    assert "run in FP8" in plan.reason


@on_routes(FUSED)
@pytest.mark.parametrize("names", ["bias label_smoothing", "softcap"])
def test_fp8(ranks, route, names):
    ranks.run(check_fp8, route, names.split())


def check_counted(route, max_counted):
    batch = make_batch(route.dtype, 300, vocab=sum(SIZES), ignored=0.7)
    check(batch, route, max_counted=max_counted, chunk_size=64)


@pytest.mark.parametrize("max_counted", [130, "count"])
def test_only_counted_tokens(ranks, route, max_counted):
    ranks.run(check_counted, route, max_counted)


def check_budgets(route, names, sizes):
    batch = make_batch(route.dtype, 140, 256, sum(sizes), bias="bias" in names)
    if "bias" in names:  # an overflow from another shard, after this one's slices
        batch.bias[-3:] = 50
    options = {"shard_sizes": sizes, **loss_options(names, batch.target, sum(sizes))}
    upstream, (input, head, bias) = options.pop("upstream", None), own_leaves(batch, sizes)
    arguments, options = (input, head, batch.target), {"backend": route.backend, **options}
    explain = functools.partial(flce.explain, *arguments, of=loss_of, linear_bias=bias, **options)
    least = least_bytes(explain)
    everyone = [None] * WORLD
    dist.all_gather_object(everyone, least)
    assert everyone == [least] * WORLD
    for budget in (round(1.1 * least) if route == FUSED else 3 * least, 2**30):
        assert explain(max_scratch=budget).scratch_bytes <= budget
        with poisoned_memory():
            loss = loss_of(*arguments, linear_bias=bias, max_scratch=budget, **options)
            results = loss_and_gradients(loss, [input, head, bias], upstream)
        plain = {name: value for name, value in options.items() if name != "shard_sizes"}
        assert_results(joined(results, 2), batch, route, upstream, **plain)


@pytest.mark.parametrize(
    ("names", "sizes"),
    [
        ("bias z_loss", [1100, 1000, 1030]),
        ("none", [1100, 1, 600]),
        ("label_smoothing", [900, 1100, 300]),
    ],
    ids=str,
)
def test_all_ranks_keep_to_a_budget(ranks, route, names, sizes):
    ranks.run(check_budgets, route, names.split(), sizes)


def check_scores(route):
    batch = make_batch(route.dtype, vocab=sum(SIZES), bias=True)
    input, head, bias = leaves = own_leaves(batch)
    upstreams, options = random_upstreams(batch.target), {"temperature": 0.7, "softcap": 9.0}
    scores = flce.vocab_parallel_linear_logprobs(
        input, head, batch.target, linear_bias=bias, entropy=True, backend=route.backend, **options
    )
    results = joined(scores_and_gradients(scores, leaves, upstreams), 5)
    assert_scores(results, batch, route, upstreams, **options)


def test_scores(ranks, route):
    ranks.run(check_scores, route)


def check_k_targets_and_objectives(route, count, budget):
    sizes = [700, 1, 500]
    batch = with_k_targets(make_batch(route.dtype, (4, 35), 128, sum(sizes), bias=True), count)
    batch.bias[-2:] = 40  # an overflow from another shard
    input, head, bias = leaves = own_leaves(batch, sizes)
    upstreams = random_upstreams(batch.target, tokens=(4, 35))
    temperature = torch.rand(4, 35, device=DEVICE) + 0.5
    arguments = (input, head, batch.target, weighted_sum, *upstreams.values())
    options = {
        "linear_bias": bias, "entropy": True, "temperature": temperature, "shard_sizes": sizes,
        "backend": route.backend, "chunk_size": 70,
    }  # fmt: skip
    if budget:
        plan = flce.explain(*arguments, of=flce.vocab_parallel_linear_objective, **options)
        dist.broadcast_object_list(shared := [plan.scratch_bytes], 0)
        options["max_scratch"] = round(0.9 * shared[0])
    with poisoned_memory():
        scores = flce.vocab_parallel_linear_logprobs(*arguments[:3], **options)
        after = scores_and_gradients(scores, leaves, upstreams)
        loss, scores = flce.vocab_parallel_linear_objective(*arguments, **options)
        inside = [*scores, *torch.autograd.grad(loss, leaves)]
    for results in (after, inside):
        assert_scores(joined(results, 5), batch, route, upstreams, temperature=temperature)


@pytest.mark.parametrize(("count", "budget"), [(None, False), (5, False), (None, True)])
def test_k_targets_and_objectives(ranks, route, count, budget):
    ranks.run(check_k_targets_and_objectives, route, count, budget)


def check_extreme_logits(route):
    batch = make_batch(route.dtype, vocab=sum(SIZES), bias=True)
    batch.bias[300], batch.bias[400] = -torch.inf, 120  # a masked shard; an overflow from another
    batch.target.masked_fill_(batch.target == 300, 0)
    check(batch, route)

    batch.bias[400], batch.target[:] = 38, 400
    input, head, bias = own_leaves(batch)
    scores = flce.vocab_parallel_linear_logprobs(
        input, head, batch.target, linear_bias=bias, entropy=True, backend=route.backend
    )
    input, head, bias = batch.leaves(torch.float64)
    exact = reference.linear_logprobs(input, head, batch.target, linear_bias=bias)
    assert exact[0].abs().max() < 1e-7
    assert_near(scores.logprobs.detach(), exact[0].detach(), 1e-3)
    assert_near(scores.entropy.detach(), exact[2].detach(), 1e-3)


def test_extreme_logits(ranks, route):
    ranks.run(check_extreme_logits, route)


def check_unkind_data(route, options):
    batch = make_batch(route.dtype, vocab=sum(SIZES), bias=True)
    batch.head += 30 * batch.head.std() * torch.randn_like(batch.head[0])
    batch.bias[200:350] = -torch.inf  # a whole shard, and a part of each other one
    batch.target[(batch.target >= 200) & (batch.target < 350)] = 0
    input, head, bias = leaves = own_leaves(batch)
    loss = loss_of(input, head, batch.target, linear_bias=bias, backend=route.backend, **options)
    results = joined(loss_and_gradients(loss, leaves), 2)
    assert_bare_bound(results, batch, 6e-3, **options)


@pytest.mark.parametrize(
    "options", [{"label_smoothing": 0.2}, {"label_smoothing": 1.0}, {"softcap": 500.0}], ids=str
)
def test_masked_classes_and_a_common_mean(ranks, route, options):
    ranks.run(check_unkind_data, route, options)


def check_subgroup(route, members, backend):
    group = dist.new_group(members, backend=backend)
    if dist.get_rank() in members:
        sizes = [1001] * len(members)
        batch = make_batch(route.dtype, tokens=300 if DEVICE == "cuda" else 40, vocab=sum(sizes))
        check(batch, route, sizes=sizes, group=group, chunk_size=128)


@on_routes(FUSED, PORTABLE)
def test_two_shards_of_1001_in_a_subgroup(ranks, route):
    ranks.run(check_subgroup, route, [1, 2], "gloo")


@pytest.mark.gpu
@on_routes(FUSED, CUBLAS)
def test_one_nccl_rank(ranks, route):
    ranks.run(check_subgroup, route, [0], "nccl")


def check_least_memory_chunks():
    check(make_batch(torch.float32, vocab=sum(SIZES)), PORTABLE, chunk_size="auto")


def test_uneven_shards_cut_the_same_chunks(ranks):
    ranks.run(check_least_memory_chunks)


def distributed(tensor, placement):
    from torch.distributed.tensor import DeviceMesh, distribute_tensor

    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE)
    return distribute_tensor(tensor, mesh, [placement], src_data_rank=None).requires_grad_()


def check_dtensors(compiled):
    from torch.distributed.tensor import Replicate, Shard

    batch = make_batch(torch.float32, vocab=301, bias=True)
    input = distributed(batch.input, Replicate())
    head, bias = distributed(batch.head, Shard(0)), distributed(batch.bias, Shard(0))
    function = torch.compile(loss_of, fullgraph=True, backend="aot_eager") if compiled else loss_of
    loss = function(input, head, batch.target, linear_bias=bias, backend="torch")
    loss, *gradients = loss_and_gradients(loss, [input, head, bias])
    assert [gradient.placements for gradient in gradients] == [(Replicate(),), *[(Shard(0),)] * 2]
    assert_results(joined([loss, *(x.to_local() for x in gradients)], 2), batch, PORTABLE)


@pytest.mark.parametrize("compiled", [False, True])
def test_dtensors(ranks, compiled):
    ranks.run(check_dtensors, compiled)


def check_verl():
    batch = make_batch(torch.float32, vocab=100 * WORLD, ignored=0)
    input, head, _ = leaves = own_leaves(batch, [100] * WORLD)
    scores = verl.linear_cross_entropy(input, head, batch.target, 0.8, "none", dist.group.WORLD)
    _, of_input, of_head = loss_and_gradients(scores[0] + scores[1], leaves)

    input, head, _ = leaves = batch.leaves()
    logprobs, _, entropy, _ = reference.linear_logprobs(input, head, batch.target, temperature=0.8)
    expected = [logprobs, entropy, *loss_and_gradients(logprobs + entropy, leaves)[1:]]
    results = joined([*(score.detach() for score in scores), of_input, of_head], 3)
    for found, wanted in zip(results, expected, strict=True):
        assert_near(found, wanted.detach(), 1e-5)


def test_verls_process_group(ranks):
    ranks.run(check_verl)
