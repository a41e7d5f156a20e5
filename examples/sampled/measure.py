"""Measure sampled gradients beside exact ones, on a flat softmax and on one like real text's.

A cell is time over the floor of the same run / peak MiB. Calls run back to back, in bfloat16.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import flce
from flce.bench.measure import MIB, GpuMeter, Step
from flce.bench.operations.linear_cross_entropy import make_inputs, softmax_floor
from flce.bench.workloads import Inputs, Workload, loss_step

LLAMA_HEAD = (4096, 128256)


def frozen(input: Tensor, head: Tensor, target: Tensor, **options: Any) -> Tensor:
    return flce.linear_cross_entropy(input, head.detach(), target, **options)


def grpo(input: Tensor, head: Tensor, target: Tensor, **options: Any) -> Tensor:
    scores = flce.linear_logprobs(input, head, target, entropy=True, **options)
    assert scores.entropy is not None
    advantages = torch.linspace(-1, 1, len(target), device=target.device)
    ratio = (scores.logprobs - scores.logprobs.detach()).exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
    return -(gain + 0.01 * scores.entropy).mean()


CALLS: list[tuple[tuple[int, int, int], str, Callable[..., Any]]] = [
    ((16384, *LLAMA_HEAD), "", flce.linear_cross_entropy),
    ((4096, *LLAMA_HEAD), "", flce.linear_cross_entropy),
    ((16384, 2048, 128256), "", flce.linear_cross_entropy),
    ((16384, 1024, 151936), "", flce.linear_cross_entropy),
    ((32768, 768, 128256), "", flce.linear_cross_entropy),
    ((8192, *LLAMA_HEAD), "frozen head", frozen),
    ((16384, *LLAMA_HEAD), "GRPO with entropy", grpo),
    ((8192, *LLAMA_HEAD), "cublas", functools.partial(flce.linear_cross_entropy, backend="cublas")),
]


@torch.no_grad()
def like_text(inputs: Inputs) -> Inputs:
    """Give the classes Zipf's frequencies, in the targets and in a peaked softmax."""
    input, head = inputs[0].clone(), 2 * inputs[1]
    log_frequencies = -torch.arange(1, len(head) + 1, device=head.device).log()
    input[:, 0], head[:, 0] = 1, log_frequencies
    target = log_frequencies.exp().multinomial(len(input), replacement=True)
    return input.requires_grad_(), head.requires_grad_(), target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=1.0, help="a cell (default: 1)")
    seconds = parser.parse_args().seconds
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU, and none is available")
    meter = GpuMeter()

    def median(step: Step) -> float:
        step()
        return statistics.median(meter.window([step], seconds)[0])

    print(f"{meter.name}\n{'':40} {'floor':>8}  exact, sampled, sampled on skewed classes")
    for shape, name, loss in CALLS:
        flat = make_inputs(Workload(*shape), meter.device)
        sampled = functools.partial(loss, grad_precision="sampled")
        pairs: list[Any] = [(loss, flat), (sampled, flat), (sampled, like_text(flat))]
        steps = [loss_step(function, inputs, "full") for function, inputs in pairs]
        for step in steps:  # compile first, so that the card is equally warm for every cell
            step()
        floor = median(softmax_floor(flat, "full"))
        cells = [f"{median(x) / floor:.3f} / {meter.peak_bytes(x) / MIB:4.0f}" for x in steps]
        print(f"{f'{shape} {name}':40} {floor * 1e3:5.1f} ms ", "   ".join(cells), flush=True)


if __name__ == "__main__":
    main()
