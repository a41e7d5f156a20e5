"""What is measured: an operation, its shape, and which passes run."""

import functools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor

from flce.bench.measure import Step

Mode = Literal["forward", "backward", "full", "no-grad-forward"]
Inputs = tuple[Tensor, ...]  # a loss function's arguments; the last is the target
LossFunction = Callable[..., Tensor]
Provider = Callable[["Workload"], LossFunction]  # raises ImportError if its package is missing

MODELS = {  # hidden size, vocabulary
    "gpt2": (768, 50257),
    "smollm2-135m": (576, 49152),
    "qwen2.5-0.5b": (896, 151936),
    "llama-2-7b": (4096, 32000),
    "llama-3.2-1b": (2048, 128256),
    "llama-3-8b": (4096, 128256),
    "llama-3-70b": (8192, 128256),
    "qwen2.5-7b": (3584, 152064),
    "gemma-2-9b": (3584, 256000),
    "gemma-3-4b": (2560, 262208),
}


@dataclass(frozen=True)
class Workload:
    tokens: int
    hidden: int
    vocab: int
    dtype: torch.dtype = torch.bfloat16
    ignored: float = 0.0  # the share of labels, picked at random
    queued: bool = False  # each call waits behind other work, which hides the host's time
    weights: str = "unit"  # or "linear": the initial values of nn.Linear


@dataclass(frozen=True)
class Operation:
    """A loss that can be benchmarked, and its implementations."""

    name: str  # the CSV's kernel_name, which is Liger's for the same operation
    make_inputs: Callable[[Workload, torch.device], Inputs]
    per_token: tuple[int, ...]  # which inputs have one row a token
    providers: Mapping[str, Provider]  # one of them is "eager"
    floor: Callable[[Inputs, Mode], Step]  # the work that no provider can avoid, and nothing else
    throughput_unit: str
    work: Callable[[Workload, Mode], float | None]  # TFLOP or GB of a call, if that is defined
    sweeps: Mapping[str, Callable[[Workload], list[Workload]]]  # by axis; the first is the default
    default: Workload
    uses_hidden: bool = True
    opt_in: frozenset[str] = frozenset()  # providers left out by default
    overwrite_inputs: frozenset[str] = frozenset()  # providers that must run on a copy
    sampling: frozenset[str] = frozenset()  # providers whose gradients are random
    # What `flce bench` shows as the floor, where that is not the gate's calibration, `floor`.
    published_floor: Callable[[Inputs, Mode], Step] | None = None


def random_labels(workload: Workload, generator: torch.Generator) -> Tensor:
    shape, device = (workload.tokens,), generator.device
    labels = torch.randint(workload.vocab, shape, generator=generator, device=device)
    ignored = torch.rand(shape, generator=generator, device=device) < workload.ignored
    return labels.masked_fill(ignored, -100)


def random_matrix(
    rows: int, columns: int, dtype: torch.dtype, generator: torch.Generator
) -> Tensor:
    return torch.randn(rows, columns, dtype=dtype, generator=generator, device=generator.device)


def along(size: str, values: Sequence[Any]) -> Callable[[Workload], list[Workload]]:
    """Return a sweep that sets one size of a workload to each of `values`."""
    return lambda base: [replace(base, **{size: value}) for value in values]


def token_counts() -> list[int]:
    """Return 4096 to 32768 in doublings, with a ragged size between each two."""
    draw, counts = random.Random(0), [4096]
    while counts[-1] < 32768:
        counts += [draw.randrange(counts[-1] + 1, 2 * counts[-1], 2), 2 * counts[-1]]
    return counts


def copy_of(inputs: Inputs) -> Inputs:
    return tuple(tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in inputs)


def loss_step(function: LossFunction, inputs: Inputs, mode: Mode) -> Step:
    """Return one training call of `function`, which leaves no gradient behind."""
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    losses: list[Tensor] = []
    upstream: dict[torch.Size, Tensor] = {}

    def forward() -> None:
        losses.append(function(*inputs))

    def backward() -> None:
        loss = losses.pop()
        if loss.shape not in upstream:
            upstream[loss.shape] = torch.ones_like(loss)
        loss.backward(upstream[loss.shape])
        for leaf in leaves:
            leaf.grad = None

    def full() -> None:
        forward()
        backward()

    if mode == "backward":
        return Step(backward, prepare=forward)
    if mode == "full":
        return Step(full)
    run = functools.partial(function, *inputs)
    return Step(run if mode == "forward" else torch.no_grad()(lambda: run()))
