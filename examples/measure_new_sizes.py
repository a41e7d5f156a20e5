"""Measure calls whose number of tokens is new each time, as after `hidden[mask]` or with packing.

N falls by one on each call. The calls run back to back, forward and backward, and the time is the
mean on the host's clock, with all planning in it. A second pass repeats the same sizes.
"""

import argparse
import time

import torch

from flce.bench.operations.linear_cross_entropy import LINEAR_CROSS_ENTROPY, make_inputs
from flce.bench.workloads import Inputs, LossFunction, Workload

WORKLOAD = Workload(2048, 2048, 128256, weights="linear")


def milliseconds(loss: LossFunction, inputs: Inputs, sizes: range) -> float:
    input, head, target = inputs
    torch.cuda.synchronize()
    start = time.perf_counter()
    for tokens in sizes:
        rows = input.detach()[:tokens].requires_grad_()
        trained = (rows, head) if head.requires_grad else (rows,)
        torch.autograd.grad(loss(rows, head, target[:tokens]), trained)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(sizes) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=400, help="of a pass (default: 400)")
    calls, most = parser.parse_args().calls, WORKLOAD.tokens
    if not 0 < calls < most:
        parser.error(f"--calls must be from 1 to {most - 1}")
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU, and none is available")
    input, head, target = make_inputs(WORKLOAD, torch.device("cuda"))
    sizes = range(most - 1, most - 1 - calls, -1)
    print(f"N from {sizes[0]} to {sizes[-1]} on {torch.cuda.get_device_name()}")
    for kind, weight in (("trained", head), ("frozen", head.detach())):
        inputs = (input, weight, target)
        for name in ("eager", "flce", "flce-least"):
            loss = LINEAR_CROSS_ENTROPY.providers[name](WORKLOAD)
            milliseconds(loss, inputs, range(most, most + 1))  # compiles the kernels
            new, repeated = (milliseconds(loss, inputs, sizes) for _ in range(2))
            print(f"  {kind:8} {name:11} new {new:6.2f} ms, repeated {repeated:6.2f} ms")


if __name__ == "__main__":
    main()
