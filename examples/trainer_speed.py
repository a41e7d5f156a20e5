"""Time flce beside a trainer's own losses, on one GPU in bfloat16, with a Llama 3 vocabulary.

"megatron" runs forward and backward of a small GPTModel under Megatron's DDP. "torchtitan" runs the
head and the loss alone. Peaks are above what is allocated between two steps.
"""

import argparse
import functools
import gc
import importlib.util
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Step = Callable[[], Tensor]
LENGTH = 1024  # of a sequence


def megatron_steps(sizes: argparse.Namespace) -> Iterator[tuple[str, Step]]:
    from megatron.core import distributed, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import TransformerConfig

    from flce.integrations.megatron import patch_megatron

    on_gpu = sizes.device == "cuda"
    backend = "nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    length = min(LENGTH, sizes.tokens)
    tokens = torch.randint(sizes.vocab, (2, sizes.tokens // length, length), device=sizes.device)
    positions = torch.arange(length).to(tokens).expand_as(tokens[0])
    causal = torch.ones(1, 1, length, length, dtype=torch.bool, device=sizes.device).triu(1)
    mask = torch.ones_like(tokens[0]).float()

    def step(model: Any) -> Tensor:
        model.zero_grad_buffer()
        losses = model(tokens[0], positions, causal, labels=tokens[1], loss_mask=mask)
        (loss := (losses * mask).sum() / mask.sum()).backward()
        model.finish_grad_sync()
        return loss

    for name in ("stock", "cross_entropy_loss_fusion", "flce"):
        torch.manual_seed(0)
        if on_gpu:
            tensor_parallel.model_parallel_cuda_manual_seed(0)
        config = TransformerConfig(
            num_layers=sizes.layers, hidden_size=sizes.hidden, num_attention_heads=16, bf16=True,
            params_dtype=torch.bfloat16, hidden_dropout=0.0, attention_dropout=0.0,
            gradient_accumulation_fusion=False, use_cpu_initialization=not on_gpu,
            cross_entropy_loss_fusion=name == "cross_entropy_loss_fusion",
        )  # fmt: skip
        model = GPTModel(config, gpt_layer_specs.get_gpt_layer_local_spec(), sizes.vocab, length)
        model.to(sizes.device, torch.bfloat16)
        ddp_config = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True)
        model = distributed.DistributedDataParallel(config, ddp_config, model)
        yield name, functools.partial(step, patch_megatron(model) if name == "flce" else model)
    dist.destroy_process_group()


def torchtitan_head(sizes: argparse.Namespace) -> Any:
    """Import its `Linear` without its attention, which needs a newer PyTorch than the loss does."""
    for package in ("torchtitan.models.common", "torchtitan.models.common.linear"):
        spec = importlib.util.find_spec(package)
        assert spec is not None
        sys.modules[package] = importlib.util.module_from_spec(spec)
    from torchtitan.models.common.linear.linear import Linear

    with torch.device(sizes.device):
        return Linear.Config(in_features=sizes.hidden, out_features=sizes.vocab).build().bfloat16()


def torchtitan_steps(sizes: argparse.Namespace) -> Iterator[tuple[str, Step]]:
    from torchtitan.components.loss import ChunkedLossWrapper
    from torchtitan.distributed.local_compile import apply_local_compile

    from flce.integrations.torchtitan import FusedLoss

    head = torchtitan_head(sizes)
    hidden = torch.randn(sizes.tokens, sizes.hidden).to(head.weight).requires_grad_()
    labels = torch.randint(sizes.vocab, (sizes.tokens,), device=sizes.device)
    count = torch.tensor(sizes.tokens, device=sizes.device)
    apply_local_compile(["loss"])  # as its models do

    def step(loss_fn: Any) -> Tensor:
        loss, _ = loss_fn(hidden, labels, count)
        loss.backward()
        hidden.grad = head.weight.grad = None
        return loss

    for kind in (ChunkedLossWrapper, FusedLoss):
        loss_fn = kind.Config().build()
        loss_fn.set_lm_head(head)
        yield kind.__name__, functools.partial(step, loss_fn)


def measure(step: Step, on_gpu: bool) -> str:
    """Run steps back to back for a second or more, after a few that compile."""
    loss = [step().item() for _ in range(3)][-1]
    gc.collect()  # the last model
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    before, start, steps = torch.cuda.memory_allocated(), time.perf_counter(), 0
    while time.perf_counter() - start < 1:
        [step().detach() for _ in range(5)][-1].item()
        steps += 5
    milliseconds = 1000 * (time.perf_counter() - start) / steps
    peak = (torch.cuda.max_memory_allocated() - before) / 2**20
    return f"loss {loss:.4f}  {milliseconds:7.1f} ms  {peak:6.0f} MiB"


def main() -> None:
    trainers = {"megatron": megatron_steps, "torchtitan": torchtitan_steps}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer", choices=trainers)
    parser.add_argument("--device", default="cuda")
    for name, default in {"tokens": 8192, "hidden": 2048, "vocab": 128256, "layers": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    sizes = parser.parse_args()
    torch.manual_seed(0)
    for name, step in trainers[sizes.trainer](sizes):
        print(f"{name:26} {measure(step, sizes.device == 'cuda')}", flush=True)


if __name__ == "__main__":
    main()
