"""Train a head whose rows are spread over all ranks, and compare its loss with one process's.

    torchrun --standalone --nproc-per-node 2 examples/vocab_parallel.py

It takes one GPU a rank over NCCL if there are enough, and otherwise the CPU over gloo.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import flce

TOKENS, HIDDEN, VOCAB, STEPS = 512, 64, 5001, 5


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = "cuda" if on_gpus else "cpu"
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)  # the ranks of a tensor-parallel group share one batch
    hidden = torch.randn(TOKENS, HIDDEN, device=device)
    labels = torch.randint(VOCAB, (TOKENS,), device=device)
    whole = torch.randn(VOCAB, HIDDEN, device=device) / HIDDEN**0.5
    sharded = distribute_tensor(whole.clone(), mesh, [Shard(0)])
    heads = [torch.nn.Parameter(sharded), torch.nn.Parameter(whole)]
    optimizers = [torch.optim.SGD([head], lr=10) for head in heads]

    for step in range(STEPS):
        loss = flce.vocab_parallel_linear_cross_entropy(hidden, heads[0], labels)
        alone = flce.linear_cross_entropy(hidden, heads[1], labels)
        (loss + alone).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: sharded {loss.item():.5f}, one process {alone.item():.5f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
