"""Measure distillation, top-k and float16 beside `torch.compile` and their own bare GEMMs.

Each call runs back to back. Its peak memory is above the inputs. It needs a GPU with 80 GB.
"""

import argparse
import functools
import statistics
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import flce
from flce.bench.measure import MIB, GpuMeter, Step
from flce.bench.operations import jsd, linear_cross_entropy
from flce.bench.operations.linear_cross_entropy import make_inputs, softmax_floor
from flce.bench.workloads import Workload, loss_step

Steps = Iterator[tuple[str, Step]]  # the first is the one to compare the others with
GPU = torch.device("cuda")
LLAMA, QWEN = (4096, 128256), (1024, 151936)
LOSS_SCALE, K, CHUNK = 65536, 64, 1024


def forward_kl(input: Tensor, head: Tensor, teacher_input: Tensor, teacher_head: Tensor) -> Tensor:
    log_q = F.linear(input, head).log_softmax(1, dtype=torch.float32)
    log_p = F.linear(teacher_input, teacher_head).log_softmax(1, dtype=torch.float32)
    return (log_p.exp() * (log_p - log_q)).sum(1).mean()


def reverse_kl(input: Tensor, head: Tensor, teacher_input: Tensor, teacher_head: Tensor) -> Tensor:
    return forward_kl(teacher_input, teacher_head, input, head)


def distillation(hidden: int, vocab: int) -> Steps:
    inputs = jsd.make_linear_inputs(Workload(8192, hidden, vocab, weights="linear"), GPU)
    yield "bare GEMMs", jsd.linear_floor(inputs, "full", softmax_floor)
    even = functools.partial(jsd.linear_eager, target=None)
    peers: dict[float, Callable[..., Tensor]] = {0: forward_kl, 1: reverse_kl, 0.5: even}
    for beta, peer in peers.items():
        own = functools.partial(flce.linear_jsd, beta=beta)
        yield f"flce, beta {beta}", loss_step(own, inputs[:4], "full")
        compiled = torch.compile(peer, dynamic=False)
        yield f"compile, beta {beta}", loss_step(compiled, inputs[:4], "full")


def top_k() -> Steps:
    inputs = make_inputs(Workload(16384, *LLAMA, weights="linear"), GPU)
    input, head = (x.detach() for x in inputs[:2])

    @torch.compile(dynamic=False)
    def of_a_chunk(rows: Tensor) -> tuple[Tensor, Tensor]:
        logits = F.linear(rows, head)
        values, indices = logits.topk(K)
        return values - logits.float().logsumexp(1, keepdim=True), indices

    def in_chunks() -> list[Tensor]:
        return [torch.cat(x) for x in zip(*map(of_a_chunk, input.split(CHUNK)), strict=True)]

    yield "bare GEMM", softmax_floor(inputs, "forward")
    yield "flce", Step(lambda: flce.linear_topk(input, head, K))
    yield "compile, in chunks", Step(in_chunks)
    yield "flce, k=1024", Step(lambda: flce.linear_topk(input, head, 1024))


def float16() -> Steps:
    inputs = make_inputs(Workload(8192, *LLAMA, torch.float16, weights="linear"), GPU)

    def scaled(loss: Callable[..., Tensor]) -> Step:
        return loss_step(lambda *operands: LOSS_SCALE * loss(*operands), inputs, "full")

    yield "bare GEMMs", softmax_floor(inputs, "full")
    yield "flce", scaled(flce.linear_cross_entropy)
    yield "compile", scaled(torch.compile(linear_cross_entropy.eager, dynamic=False))
    yield "eager", scaled(linear_cross_entropy.eager)
    wider = make_inputs(Workload(8192, *LLAMA, weights="linear"), GPU)
    yield "bare GEMMs, bfloat16", softmax_floor(wider, "full")


JOBS: dict[str, Callable[[], Steps]] = {
    "distillation": functools.partial(distillation, *LLAMA),
    "distillation-narrow": functools.partial(distillation, *QWEN),
    "top-k": top_k,
    "float16": float16,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS, help="(default: all)")
    parser.add_argument("--seconds", type=float, default=1.0, help="a call (default: 1)")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU, and none is available")
    meter = GpuMeter()
    for job in arguments.jobs:
        print(f"{job} on {meter.name}")
        steps, bare = dict(JOBS[job]()), 0.0
        peaks = {name: (step(), meter.peak_bytes(step) / MIB)[1] for name, step in steps.items()}
        meter.window([*steps.values()][:1], arguments.seconds)  # an idle card is quicker at first
        for name, step in steps.items():
            seconds = statistics.median(meter.window([step], arguments.seconds)[0])
            bare = bare or seconds
            print(
                f"  {name:22} {seconds / bare:5.3f} {seconds * 1e3:8.2f} ms {peaks[name]:6.0f} MiB"
            )


if __name__ == "__main__":
    main()
