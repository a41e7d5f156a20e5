"""Cuts a batch into vocabulary shards, and joins what the ranks make of them."""

import torch
import torch.distributed as dist
from harness import DEVICE

import flce

SIZES = [300, 1, 131]  # uneven, and one shard spans two tiles
loss_of = flce.vocab_parallel_linear_cross_entropy


def own_leaves(batch, sizes=SIZES, group=None):
    input, *sharded = batch.leaves()
    rank = dist.get_rank(group)
    parts = (None if x is None else x.detach().split(sizes)[rank].clone() for x in sharded)
    return [input, *(None if part is None else part.requires_grad_() for part in parts)]


def joined(results, replicated, group=None):
    """Join the shards of the gradients. The first `replicated` results must agree bit for bit."""
    everyone = [None] * dist.get_world_size(group)
    dist.all_gather_object(everyone, [result.cpu() for result in results], group)
    for other in everyone:
        torch.testing.assert_close(other[:replicated], everyone[0][:replicated], rtol=0, atol=0)
    shards = [
        torch.cat(parts).to(DEVICE) for parts in list(zip(*everyone, strict=True))[replicated:]
    ]
    return [*results[:replicated], *shards]
