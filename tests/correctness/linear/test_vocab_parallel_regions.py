"""dX is one process's below each region that sums it, and below none. Ranks share any GPU."""

import contextlib
import functools
import importlib.util
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, assert_near, make_batch
from ranks import Ranks
from torch.utils.checkpoint import checkpoint

import flce
from flce import reference
from flce.integrations import verl

RANKS, TOKENS, ROWS = 2, (6, 4), 40
LAYOUT = {"shard_sizes": [ROWS] * RANKS, "backend": "torch"}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Ranks of their own: importing Megatron changes what a compiled call does."""
    if importlib.util.find_spec("megatron") is None:
        pytest.skip("needs megatron-core, which needs Python 3.12")
    ranks = Ranks(lambda: tmp_path_factory.mktemp("ranks"), RANKS)
    yield ranks
    ranks.stop()


def with_megatron(check, *args):
    from megatron.core.tensor_parallel import mappings

    # Its gathers allocate on the current GPU.
    on_the_cpu = mock.patch.object(mappings, "torch", TorchWithoutGpu())
    with on_the_cpu if DEVICE == "cpu" else contextlib.nullcontext():
        check(mappings, *args)


class TorchWithoutGpu:
    cuda = mock.Mock(current_device=lambda: "cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def cross_entropy(input, rows, target, **options):
    return flce.vocab_parallel_linear_cross_entropy(
        input, rows, target, reduction="sum", **LAYOUT | options
    )


def logprobs(input, rows, target, **options):
    scores = flce.vocab_parallel_linear_logprobs(input, rows, target, **LAYOUT | options)
    return -scores.logprobs.sum()


def objective(input, rows, target, **options):
    return flce.vocab_parallel_linear_objective(
        input, rows, target, lambda scores: -scores.logprobs.sum(), **LAYOUT | options
    )[0]


def verls(input, rows, target, **options):
    group = dist.group.WORLD
    return -verl.linear_cross_entropy(input, rows, target, 1.0, "sum", group, **options)[0]


def of_dtensors(mesh, input, rows, target):
    from torch.distributed.tensor import DTensor, Replicate, Shard

    input = DTensor.from_local(input, mesh, [Replicate()])
    return cross_entropy(
        input, DTensor.from_local(rows, mesh, [Shard(0)]), target, shard_sizes=None
    )


LOSSES = [cross_entropy, logprobs, objective, verls]


def unchanged(tensor):
    return tensor


def assert_summed_once(loss, above=unchanged, cut=None, between=unchanged, device=DEVICE):
    """Each rank's leaf is the whole input, or its part of dimension `cut`."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    batch = make_batch(torch.float32, TOKENS, vocab=ROWS * ranks, ignored=0)
    batch.input, batch.head = batch.input.to(device), batch.head.to(device)
    input, head, _ = batch.leaves(torch.float64)
    target = torch.randint(len(head), between(input).shape[:-1], device=device)
    reference.linear_cross_entropy(
        between(input).double(), head, target, reduction="sum"
    ).backward()

    def own(tensor):
        return tensor if cut is None else tensor.chunk(ranks, cut)[rank]

    leaf = own(batch.input).clone().requires_grad_()
    rows = batch.head.chunk(ranks)[rank].clone().requires_grad_()
    loss(between(above(leaf)).float(), rows, target).backward()
    assert_near(leaf.grad, own(input.grad), 2e-5)
    assert_near(rows.grad, head.grad.chunk(ranks)[rank], 2e-5)


def megatrons_regions(mappings):
    """Return each as a function of the leaf, with the dimension that the ranks have cut."""
    group, twin, alone = dist.group.WORLD, dist.new_group(), dist.new_subgroups(1)[0]
    copy, gather = (
        mappings.copy_to_tensor_model_parallel_region,
        mappings.gather_from_sequence_parallel_region,
    )
    last = mappings.all_gather_last_dim_from_tensor_parallel_region
    return {
        "none": (unchanged, None),
        "copy": (lambda x: copy(x, group), None),
        "gather": (lambda x: gather(x, group=group), 0),
        "gather that only splits": (lambda x: gather(x, False, group), 0),
        "copy below that": (lambda x: copy(gather(x, False, group), group), 0),
        "gather of own rows": (
            lambda x: gather(copy(x, group).chunk(RANKS)[group.rank()], group=group),
            None,
        ),
        "asynchronous gather": (
            lambda x: mappings.async_gather_from_sequence_parallel_region(x, group=group).wait(),
            0,
        ),
        "gather of the last dimension": (lambda x: last(x, group), -1),
        "copy on a group of the same ranks": (lambda x: copy(x, twin), None),
        "copy on another group": (lambda x: copy(x, alone), None),
        "gather on another group": (lambda x: gather(x, group=alone), None),
        "copy above another group's": (lambda x: copy(copy(x, group), alone), None),
        "two copies": (lambda x: copy(copy(x, group), group), None),
        "a layer of the body": (
            lambda x: mappings.reduce_from_tensor_model_parallel_region(
                copy(x, group) / RANKS, group
            ),
            None,
        ),
    }


def check_regions(mappings, loss):
    for name, (above, cut) in megatrons_regions(mappings).items():
        print(name)
        assert_summed_once(loss, above, cut)


@pytest.mark.parametrize("loss", LOSSES)
def test_below_each_of_megatrons_regions(pair, loss):
    pair.run(with_megatron, check_regions, loss)


STEPS = [
    lambda x: x.transpose(0, -2),
    lambda x: x.transpose(0, -2).contiguous(),
    lambda x: x.reshape(-1, x.shape[-1]),
    lambda x: x.flatten(0, -2).t().T,
    lambda x: x[None].squeeze(0),
    lambda x: x.expand(2, *x.shape)[1],
    lambda x: x[: len(x) // 2 + 1],
    lambda x: x.chunk(2)[0],
    lambda x: x.split([len(x), 0])[0],
    lambda x: x[None].unbind()[0],
    lambda x: x[torch.arange(len(x), device=DEVICE) % 3 == 0],
    lambda x: x.index_select(0, torch.arange(len(x), device=DEVICE).flip(0)),
    lambda x: x.double(),
    lambda x: x[...],
]


def check_views(mappings):
    from megatron.core.utils import make_viewless_tensor

    steps = [*STEPS, lambda x: make_viewless_tensor(x[...], True, keep_graph=True)]
    regions, draw = list(megatrons_regions(mappings).values()), random.Random(0)
    for step in steps:
        chain = [step, *draw.choices(steps, k=3)]
        between = functools.partial(functools.reduce, lambda x, step: step(x), chain)
        for above, cut in (*regions[1:3], draw.choice(regions)):
            assert_summed_once(cross_entropy, above, cut, between)


def test_through_random_views_and_casts(pair):
    pair.run(with_megatron, check_views)


def checkpointed(loss, *kinds):
    for reentrant in kinds:
        loss = functools.partial(checkpoint, loss, use_reentrant=reentrant)
    return loss


def check_checkpoints(mappings, kinds):
    for above, cut in list(megatrons_regions(mappings).values())[:4]:
        for loss in LOSSES:
            assert_summed_once(checkpointed(loss, *kinds), above, cut)

        def inside(leaf, *others, above=above):
            return cross_entropy(above(leaf), *others)

        assert_summed_once(checkpointed(inside, *kinds), cut=cut)


@pytest.mark.parametrize("kinds", [(False,), (True,), (True, True), (False, True)], ids=str)
def test_a_checkpoint_hides_no_region(pair, kinds):
    pair.run(with_megatron, check_checkpoints, kinds)


def check_inputs_alike(mappings):
    def loss(input, rows, target):
        def inside(input, other):
            return cross_entropy(input, rows, target) + other.sum()

        return checkpoint(inside, input, input.sin(), use_reentrant=True)

    with pytest.raises(RuntimeError, match=r"which input of a reentrant checkpoint.*=False"):
        assert_summed_once(loss, *megatrons_regions(mappings)["copy"])


def test_a_reentrant_checkpoint_of_inputs_that_look_alike_is_refused(pair):
    pair.run(with_megatron, check_inputs_alike)


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", **options)


def check_compiled(mappings):
    copy, _ = megatrons_regions(mappings)["copy"]
    for above, whole in ((unchanged, True), (copy, False)):
        assert_summed_once(compiled(cross_entropy), above)
        told = functools.partial(cross_entropy, whole_gradient=whole)
        assert_summed_once(compiled(told, fullgraph=True), above)
    with pytest.raises(Exception, match="Megatron is imported"):
        assert_summed_once(compiled(cross_entropy, fullgraph=True), copy)
    hidden = compiled(lambda x: copy(x).clone())
    with pytest.raises(RuntimeError, match="Megatron is imported"):
        assert_summed_once(cross_entropy, hidden)
    assert_summed_once(functools.partial(cross_entropy, whole_gradient=False), hidden)
    with pytest.raises(RuntimeError, match="Megatron is imported"):
        assert_summed_once(exported(cross_entropy), copy)


def test_under_a_compiler_it_never_guesses(pair):
    pair.run(with_megatron, check_compiled)


def check_wrapped_region(mappings):
    from torch.distributed.tensor import DeviceMesh

    mesh = DeviceMesh.from_group(dist.group.WORLD, "cpu")
    loss = functools.partial(of_dtensors, mesh)
    assert_summed_once(loss, *megatrons_regions(mappings)["copy"], device="cpu")


def test_a_region_above_a_dtensor(pair):
    pair.run(with_megatron, check_wrapped_region)


def check_global_group(mappings):
    """megatron-core 0.12 keeps no group on the node."""
    region = mappings.copy_to_tensor_model_parallel_region(
        torch.randn(4, 8, requires_grad=True), dist.group.WORLD
    )
    del region.grad_fn.group
    call = (region, torch.randn(ROWS, 8), torch.arange(4))
    explain = functools.partial(flce.explain, *call, of=flce.vocab_parallel_linear_logprobs)
    with pytest.raises(RuntimeError, match="cannot tell the group of megatron"):
        explain(**LAYOUT)
    name = "get_tensor_model_parallel_group"
    with mock.patch.object(mappings, name, return_value=dist.group.WORLD, create=True):
        assert "1/2 of dX" in explain(**LAYOUT).reason


def test_a_region_without_a_group_works_on_megatrons_global_one(pair):
    pair.run(with_megatron, check_global_group)


# Without Megatron


def on_all_ranks(loss, **options):
    return functools.partial(loss, shard_sizes=[ROWS] * dist.get_world_size(), **options)


def summed_by_a_hook(leaf):
    def summed(gradient):
        dist.all_reduce(total := gradient.clone())
        return total

    view = leaf[...]
    view.register_hook(summed)
    return view


def exported(loss):
    class Loss(torch.nn.Module):
        def forward(self, *arguments):
            return loss(*arguments)

    def run(input, *others):
        example = (input.detach().requires_grad_(), *others)
        return torch.export.export(Loss(), example).module()(input, *others)

    return run


def check_told(wrap):
    for loss in LOSSES[:3] if wrap is unchanged else LOSSES[:1]:
        for above, whole in ((unchanged, None), (unchanged, True), (summed_by_a_hook, False)):
            assert_summed_once(wrap(on_all_ranks(loss, whole_gradient=whole)), above)


def in_one_graph(loss):
    return compiled(loss, fullgraph=True)


@pytest.mark.parametrize("wrap", [unchanged, in_one_graph, exported])
def test_an_explicit_value_decides_and_the_default_is_whole(ranks, wrap):
    ranks.run(check_told, wrap)


def check_dtensors():
    from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard

    mesh, loss = DeviceMesh.from_group(dist.group.WORLD, "cpu"), on_all_ranks(cross_entropy)

    for gradient in (None, [Replicate()], [Partial()]):
        for placement, cut in ((Replicate(), None), (Shard(0), 0)):

            def above(leaf, gradient=gradient, placement=placement):
                return DTensor.from_local(leaf, mesh, [placement]).full_tensor(
                    grad_placements=gradient
                )

            assert_summed_once(loss, above, cut, device="cpu")
            assert_summed_once(functools.partial(of_dtensors, mesh), above, cut, device="cpu")


def test_dtensors(ranks):
    ranks.run(check_dtensors)


def check_explain():
    batch = make_batch(torch.float32, vocab=ROWS)
    call, ranks = (*batch.leaves()[:2], batch.target), dist.get_world_size()
    explain = on_all_ranks(flce.explain, of=flce.vocab_parallel_linear_cross_entropy)
    whole, share = explain(*call), explain(*call, whole_gradient=False)
    assert "the whole of dX" in whole.reason
    assert f"1/{ranks} of dX" in share.reason
    assert (share.launches, share.peak_bytes) == (whole.launches + 1, whole.peak_bytes)
    with pytest.raises(TypeError, match="whole_gradient must be True or False, got 'no'"):
        explain(*call, whole_gradient="no")


def test_explain_says_what_each_rank_gets(ranks):
    ranks.run(check_explain)


def check_arithmetic_below_a_region():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = init_device_mesh(DEVICE, (dist.get_world_size(),))
    loss = functools.partial(cross_entropy, shard_sizes=None)

    def region(leaf):
        return DTensor.from_local(leaf, mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    def normed(x):
        return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

    for between in (lambda x: x * 0.5, lambda x: 1 - x.tanh()[1:], normed):
        assert_summed_once(loss, region, between=between)
        assert_summed_once(loss, between=between)
    gain = torch.ones((), device=DEVICE, requires_grad=True)
    assert_summed_once(loss, lambda x: region(x * gain))
    with pytest.raises(RuntimeError, match="only some of its operands"):
        assert_summed_once(loss, region, between=lambda x: x * gain)


def test_arithmetic_between_a_region_and_the_call(ranks):
    ranks.run(check_arithmetic_below_a_region)
