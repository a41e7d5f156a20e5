"""Measure the error of each kind of gradient on a pretrained model's head, against float64.

The text is the Python language reference. FP8's row needs a Hopper GPU.
"""

import argparse
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from fine_tune import CONTEXT, head_inputs, read_rows
from torch import Tensor
from transformers import AutoModelForCausalLM

import flce

TOKENS = 4096  # of a batch
FP8_HIDDEN = 2048  # a narrower head would stay in bfloat16, so it is padded with zeros
Batch = tuple[Tensor, Tensor, Tensor]  # hidden states, the head, and targets


def eager(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
    logits = F.linear(hidden, head).to(torch.promote_types(hidden.dtype, torch.float32))
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def in_fp8(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
    hidden, head = (F.pad(x, (0, max(0, FP8_HIDDEN - x.shape[-1]))) for x in (hidden, head))
    reason = flce.explain(hidden, head, target, grad_precision="fp8").reason
    if "run in FP8" not in reason:
        raise ValueError(reason)
    return flce.linear_cross_entropy(hidden, head, target, grad_precision="fp8")


def gradients(loss: Callable[..., Tensor], batch: Batch, dtype: torch.dtype) -> list[Tensor]:
    leaves = [x.detach().to(dtype).requires_grad_() for x in batch[:2]]
    return [x.double() for x in torch.autograd.grad(loss(*leaves, batch[2]), leaves)]


def print_errors(batch: Batch, other: Batch) -> None:
    exact = gradients(eager, batch, torch.float64)
    losses: dict[str, Callable[..., Tensor]] = {
        "eager": eager,
        "exact": flce.linear_cross_entropy,
        "FP8": in_fp8,
    }
    for samples in (2**power for power in range(4, 13)):
        options = {"grad_precision": "sampled", "grad_samples": samples}
        losses[f"{samples} samples"] = functools.partial(flce.linear_cross_entropy, **options)
    print(f"{'':14} {'dX':>7} {'dW':>7}")
    for name, loss in losses.items():
        try:
            pairs = zip(gradients(loss, batch, torch.bfloat16), exact, strict=True)
            print(
                f"{name:14}", *[f"{(ours - true).norm() / true.norm():.1e}" for ours, true in pairs]
            )
        except ValueError as refusal:
            print(f"{name:14} {refusal}")
    difference = gradients(eager, other, torch.float64)[1] - exact[1]
    print(f"{'another batch':14} {'':7} {difference.norm() / exact[1].norm():.1e}")


@torch.no_grad()
def real_batches(name: str, device: str) -> list[Batch]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).eval()
    batches = [
        head_inputs(model, x) for x in read_rows(name).to(device).split(TOKENS // CONTEXT)[:2]
    ]
    return [(hidden.bfloat16(), head.bfloat16(), target) for hidden, head, target in batches]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    torch.manual_seed(0)
    print_errors(
        *real_batches(parser.parse_args().model, "cuda" if torch.cuda.is_available() else "cpu")
    )
