"""The manual's `HeadWithLoss` under PyTorch's tensor parallelism."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import assert_near
from manual import run_examples

import flce


def check_colwise_parallel(sequence_parallel, with_fsdp):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    kind = run_examples("docs/distributed.md", "class", torch=torch, flce=flce)["HeadWithLoss"]
    ranks, rank = dist.get_world_size(), dist.get_rank()
    whole, labels = kind(8, 31), torch.randint(31, (2, 2 * ranks))
    hidden = torch.randn(2, 2 * ranks, 8, requires_grad=True)
    expected = F.cross_entropy(F.linear(hidden, whole.weight, whole.bias).mT, labels)
    head = copy.deepcopy(whole)
    expected.backward()

    def own(tensor):
        return tensor.chunk(ranks, 1)[rank] if sequence_parallel else tensor

    mesh = dist.init_device_mesh("cpu", (1, ranks), mesh_dim_names=("dp", "tp"))
    layout = Shard(1) if sequence_parallel else Replicate()
    style = ColwiseParallel(input_layouts=layout, output_layouts=Replicate())
    parallelize_module(head, mesh["tp"], style)
    if with_fsdp:
        fully_shard(head, mesh=mesh["dp"])
    leaf = own(hidden).detach().clone().requires_grad_()
    loss = head(leaf, labels=labels)
    loss.backward()
    assert_near(loss, expected, 1e-5)
    assert_near(leaf.grad, own(hidden.grad), 1e-5)
    for found, wanted in zip(head.parameters(), whole.parameters(), strict=True):
        assert_near(found.grad.full_tensor(), wanted.grad, 1e-5)


@pytest.mark.parametrize("with_fsdp", [False, True])
@pytest.mark.parametrize("sequence_parallel", [False, True])
def test_under_colwise_parallel(ranks, sequence_parallel, with_fsdp):
    ranks.run(check_colwise_parallel, sequence_parallel, with_fsdp)
