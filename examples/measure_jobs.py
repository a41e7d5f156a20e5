"""Measure the calls that real jobs make, beside the peers that are installed.

Each call runs back to back, forward and backward. Its time is a multiple of the head's three bare
GEMMs in bfloat16, and its peak memory is above the inputs. It needs a GPU with 80 GB.
"""

import argparse
import dataclasses
import functools
import statistics
from collections.abc import Callable, Iterator
from importlib import import_module

import torch
import torch.nn.functional as F
from torch import Tensor

import flce
from flce.bench.measure import MIB, GpuMeter, Step
from flce.bench.operations import jsd
from flce.bench.operations.linear_cross_entropy import (
    LINEAR_CROSS_ENTROPY,
    make_inputs,
    softmax_floor,
)
from flce.bench.workloads import Inputs, LossFunction, Operation, Workload, loss_step
from flce.integers import ceil_div, next_power_of_two

Calls = Iterator[tuple[str, Callable[[], Step]]]  # a step is built only if its peer is there
Job = Callable[[Workload, Inputs], Calls]
LLAMA = (4096, 128256)
_ROW = 1024  # tokens of a completion
_TRL_CLASSES = 32768  # of a tile, as its trainers pass it


def providers(
    names: str,
    workload: Workload,
    inputs: Inputs,
    around: Callable[[LossFunction], LossFunction] = lambda loss: loss,
    operation: Operation = LINEAR_CROSS_ENTROPY,
) -> Calls:
    def step(name: str) -> Step:
        return loss_step(around(operation.providers[name](workload)), inputs, "full")

    return ((name, functools.partial(step, name)) for name in names.split())


def frozen(workload: Workload, inputs: Inputs) -> Calls:
    input, head, target = inputs
    names = "flce flce-least liger cut-cross-entropy"
    return providers(names, workload, (input, head.detach(), target))


def autocast(workload: Workload, inputs: Inputs) -> Calls:
    wide = (*(x.detach().float().requires_grad_() for x in inputs[:2]), inputs[2])
    return providers("flce-least eager", workload, wide, torch.autocast("cuda", torch.bfloat16))


def float16(workload: Workload, inputs: Inputs) -> Calls:
    half = (*(x.detach().half().requires_grad_() for x in inputs[:2]), inputs[2])
    return providers("flce flce-least liger eager cut-cross-entropy", workload, half)


def accumulating(workload: Workload, inputs: Inputs) -> Calls:
    def step(name: str) -> Step:
        loss = LINEAR_CROSS_ENTROPY.providers[name](workload)
        return Step(lambda: loss(*inputs).backward())

    return ((name, functools.partial(step, name)) for name in ("flce", "eager", "liger"))


def many_losses(workload: Workload, inputs: Inputs) -> Calls:
    def in_16_calls(loss: LossFunction) -> LossFunction:
        return lambda input, head, target: torch.stack(
            [loss(x, head, y) for x, y in zip(input.chunk(16), target.chunk(16), strict=True)]
        ).sum()

    return providers("flce eager", workload, inputs, in_16_calls)


def many_tokens(workload: Workload, inputs: Inputs) -> Calls:
    repeated = (inputs[0].detach().repeat(10, 1).requires_grad_(), inputs[1], inputs[2].repeat(10))
    return providers("flce-least", workload, repeated)


def with_losses(inputs: Inputs, losses: dict[str, LossFunction]) -> Calls:
    return ((name, functools.partial(loss_step, x, inputs, "full")) for name, x in losses.items())


def grpo(workload: Workload, inputs: Inputs, bonus: float = 0.0) -> Calls:
    """The entropy is always computed. With a bonus, it gets a gradient too."""
    labels = inputs[2].view(-1, _ROW)
    old = torch.randn(labels.shape, device="cuda") * 0.1
    old += flce.linear_logprobs(*(x.detach() for x in inputs)).logprobs.view_as(old)
    advantages = torch.randn_like(old[:, :1])

    def clipped(scores: flce.TokenScores, advantages: Tensor, old: Tensor) -> Tensor:
        ratio = (scores.logprobs.view_as(old) - old).exp()
        gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).sum()
        assert scores.entropy is not None
        return -(gain + bonus * scores.entropy.sum() if bonus else gain) / labels.numel()

    def objective(input: Tensor, head: Tensor, _: Tensor) -> Tensor:
        rows = input.view(*labels.shape, -1)
        return flce.linear_objective(rows, head, labels, clipped, advantages, old, entropy=True)[0]

    def logprobs(*arguments: Tensor) -> Tensor:
        return clipped(flce.linear_logprobs(*arguments, entropy=True), advantages, old)

    def trl(input: Tensor, head: Tensor, target: Tensor) -> Tensor:
        function = import_module("trl.kernels").ChunkedLogProbFunction
        logprobs, entropy, *_ = function.apply(
            input, head, None, target, 1.0, _TRL_CLASSES, None, 1.0, ("entropy",), None, None
        )
        return clipped(flce.TokenScores(logprobs, logprobs, entropy, target), advantages, old)

    def liger(input: Tensor, head: Tensor, target: Tensor) -> Tensor:
        """On Hopper it needs the CuTe DSL."""
        module = import_module("liger_kernel.ops.fused_linear_scaled_cross_entropy")
        nll, entropy = module.LigerFusedLinearScaledCrossEntropyFunction.apply(
            input, head, target, return_entropy=True
        )
        return clipped(flce.TokenScores(-nll, nll, entropy, target), advantages, old)

    losses: dict[str, LossFunction] = {
        "objective": objective,
        "logprobs": logprobs,
        "trl": trl,
        "liger": liger,
    }
    return with_losses(inputs, losses)


def distillation(workload: Workload, inputs: Inputs) -> Calls:
    both = jsd.make_linear_inputs(workload, inputs[0].device)
    mixed = functools.partial(flce.linear_jsd, cross_entropy_weight=0.5, temperature=2.0)
    yield from with_losses(both, {"with cross-entropy": mixed})
    yield from providers("flce flce-least liger", workload, both, operation=jsd.LINEAR_JSD)


def top_k(workload: Workload, inputs: Inputs) -> Calls:
    ids = torch.randint(workload.vocab, (workload.tokens, 32), device="cuda")
    teacher = torch.randn(ids.shape, device="cuda").softmax(1) / len(ids)

    def weighted(scores: flce.TokenScores, teacher: Tensor) -> Tensor:
        return -(teacher * scores.logprobs).sum()

    def objective(input: Tensor, head: Tensor, _: Tensor) -> Tensor:
        return flce.linear_objective(input, head, ids, weighted, teacher)[0]

    def eager(input: Tensor, head: Tensor, _: Tensor) -> Tensor:
        return -(teacher * F.linear(input, head).log_softmax(1).gather(1, ids)).sum()

    return with_losses(inputs, {"objective": objective, "eager": eager})


def peaked(workload: Workload, inputs: Inputs) -> Calls:
    """Logits with a standard deviation of 4. The floor stays that of a flat softmax."""
    input, head, target = inputs
    head = (head.detach() * 4 * 3**0.5).requires_grad_()  # nn.Linear's give a variance of a third
    return providers("flce flce-fp8", workload, (input, head, target))


def over_cublas(workload: Workload, inputs: Inputs) -> Calls:
    """Liger's scratch is the logits of one chunk."""
    tokens = next_power_of_two(ceil_div(workload.tokens, ceil_div(workload.vocab, workload.hidden)))
    budget = tokens * workload.vocab * workload.dtype.itemsize
    lean = functools.partial(flce.linear_cross_entropy, backend="cublas", max_scratch=budget)
    yield from providers("flce-cublas", workload, inputs)
    yield from with_losses(inputs, {"at Liger's scratch": lean})
    yield from providers("flce-cublas-least liger eager", workload, inputs)


def masked_over_cublas(workload: Workload, inputs: Inputs) -> Calls:
    masked = make_inputs(dataclasses.replace(workload, ignored=0.5), inputs[0].device)
    return providers("flce-cublas-count cut-cross-entropy flce-cublas", workload, masked)


JOBS: dict[str, tuple[Job, tuple[int, int, int]]] = {
    "frozen": (frozen, (8192, *LLAMA)),
    "autocast": (autocast, (8192, *LLAMA)),
    "cublas": (over_cublas, (8192, *LLAMA)),
    "cublas-masked": (masked_over_cublas, (8192, *LLAMA)),
    "float16": (float16, (8192, *LLAMA)),
    "accumulating": (accumulating, (2048, *LLAMA)),
    "many-losses": (many_losses, (2048, 2048, 32000)),
    "many-tokens": (many_tokens, (16384, *LLAMA)),
    "grpo": (grpo, (16384, *LLAMA)),
    "grpo-narrow": (grpo, (16384, 1536, 151936)),
    "grpo-bonus": (functools.partial(grpo, bonus=0.01), (16384, *LLAMA)),
    "distillation": (distillation, (4096, *LLAMA)),
    "top-k": (top_k, (16384, *LLAMA)),
    "peaked": (peaked, (16384, *LLAMA)),
    "peaked-gemma": (peaked, (16384, 3584, 256000)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS, help="(default: all)")
    parser.add_argument("--seconds", type=float, default=1.0, help="a call (default: 1)")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU, and none is available")
    meter = GpuMeter()

    def seconds_of(step: Step) -> float:
        step()
        return statistics.median(meter.window([step], arguments.seconds)[0])

    for job in arguments.jobs:
        calls, shape = JOBS[job]
        workload = Workload(*shape, weights="linear")
        inputs = make_inputs(workload, meter.device)
        bare = softmax_floor(inputs, "full")
        meter.window([bare], arguments.seconds)  # a card that has idled is quicker at first
        floor = seconds_of(bare)
        del bare
        print(f"{job} {shape} on {meter.name}: the floor takes {floor * 1e3:.2f} ms")
        for name, make_step in calls(workload, inputs):
            try:
                step = make_step()
                seconds, peak = seconds_of(step), meter.peak_bytes(step) / MIB
                print(f"  {name:20} {seconds / floor:5.2f} {seconds * 1e3:8.2f} ms {peak:6.0f} MiB")
            except ImportError as error:
                print(f"  {name:20} not installed: {error}")


if __name__ == "__main__":
    main()
