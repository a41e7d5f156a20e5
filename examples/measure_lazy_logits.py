"""Measure losses that are taken from lazy logits, each beside the call that it should match.

Each call runs back to back, forward and backward, and the two of a pair take turns. Peak memory is
above the inputs.
"""

import argparse
import functools
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

import flce
from flce.bench.measure import MIB, CpuMeter, GpuMeter, Meter
from flce.bench.operations.linear_cross_entropy import make_inputs
from flce.bench.workloads import LossFunction, Workload, loss_step

Loss = Callable[[Tensor, Tensor], Tensor]  # of the logits and the target
_PIECE = 128  # tokens, as in litgpt


def log_probabilities(logits: Tensor, target: Tensor) -> Tensor:
    logprobs = logits.log_softmax(-1).gather(-1, target[:, None])
    (logits.argmax(-1) == target).float().mean()
    return logprobs.mean()


def in_pieces(logits: Tensor, target: Tensor) -> Tensor:
    pairs = zip(logits.split(_PIECE), target.split(_PIECE), strict=True)
    return torch.cat([F.cross_entropy(*pair, reduction="none") for pair in pairs]).mean()


def of(linear: Callable[[Tensor, Tensor], Tensor], loss: Loss) -> LossFunction:
    return lambda input, weight, target: loss(linear(input, weight), target)


def with_a_call_a_piece(patch: Callable[[torch.nn.Module], torch.nn.Module]) -> LossFunction:
    """litgpt's fine-tuning calls the head itself once for each piece."""

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.head = torch.nn.Linear(1, 1, bias=False)

        def forward(self, input: Tensor) -> list[Tensor]:
            return [self.head(piece) for piece in input.split(_PIECE)]

    model = patch(Model())

    def loss(input: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        pieces = torch.func.functional_call(model, {"head.weight": weight}, input)
        pairs = zip(pieces, target.split(_PIECE), strict=True)
        return torch.cat([F.cross_entropy(*pair, reduction="none") for pair in pairs]).mean()

    return loss


def pairs(**options: str | None) -> dict[str, tuple[LossFunction, LossFunction]]:
    own: dict = options
    lazy = functools.partial(flce.lazy_logits, strict=True, **own)
    return {
        "a mean / linear_cross_entropy": (
            of(lazy, F.cross_entropy),
            functools.partial(flce.linear_cross_entropy, **own),
        ),
        "gather, accuracy / linear_logprobs": (
            of(lazy, log_probabilities),
            lambda *inputs: flce.linear_logprobs(*inputs, **own).logprobs.mean(),
        ),
        "pieces / unpatched": (of(lazy, in_pieces), of(F.linear, in_pieces)),
        "a call a piece / unpatched": (
            with_a_call_a_piece(functools.partial(flce.patch, head="head", strict=True, **own)),
            with_a_call_a_piece(lambda model: model),
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=3, default=(16384, 4096, 128256), help="N H V")
    parser.add_argument("--grad-precision", choices=["fp8", "sampled"])
    parser.add_argument("--seconds", type=float, default=0.6, help="of a turn (default: 0.6)")
    args, has_gpu = parser.parse_args(), torch.cuda.is_available()
    meter: Meter = GpuMeter() if has_gpu else CpuMeter()
    inputs = make_inputs(Workload(*args.shape), torch.device("cuda" if has_gpu else "cpu"))
    print(*args.shape, "on", torch.cuda.get_device_name() if has_gpu else "the CPU")
    for name, functions in pairs(grad_precision=args.grad_precision).items():
        steps = [loss_step(function, inputs, "full") for function in functions]
        try:
            for step in steps:
                step()  # compiles the kernels
        except ValueError as refusal:  # FP8 does not serve every loss
            print(f"  {name:35} {refusal}")
            continue
        times: list[list[float]] = [[], []]
        for side in (0, 1, 1, 0):
            times[side] += meter.window([steps[side]], args.seconds)[0]
        ours, theirs = (statistics.median(each) * 1e3 for each in times)
        peak, their_peak = (meter.peak_bytes(step) / MIB for step in steps)
        print(
            f"  {name:35} {ours:7.2f} / {theirs:7.2f} ms = {ours / theirs:.3f}"
            f"   {peak:6.0f} / {their_peak:6.0f} MiB"
        )


if __name__ == "__main__":
    main()
