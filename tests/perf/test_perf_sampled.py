"""Time and peak memory of sampled gradients, each beside all three bare GEMMs of its head."""

import functools

import torch

import flce
from flce.bench.operations.linear_cross_entropy import floor, make_inputs
from flce.bench.workloads import Workload, loss_step

sampled_loss = functools.partial(flce.linear_cross_entropy, grad_precision="sampled")


def grpo(input, head, target):
    scores = flce.linear_logprobs(input, head, target, entropy=True, grad_precision="sampled")
    advantages = torch.linspace(-1, 1, len(target), device=target.device)
    ratio = (scores.logprobs - scores.logprobs.detach()).exp()
    # The backward of `clamp` and `minimum` differs between releases of PyTorch.
    limit = 1 + 0.2 * advantages.sign()
    gain = torch.where((ratio - limit) * advantages > 0, limit, ratio) * advantages
    return -(gain + 0.01 * scores.entropy).mean()


def beside_the_floor(function, tokens, frozen_head=False):
    input, head, target = make_inputs(Workload(tokens, 4096, 128256), torch.device("cuda"))
    inputs = (input, head.detach() if frozen_head else head, target)
    return loss_step(function, inputs, "full"), floor(inputs, "full")


def test_default(gate):
    gate(*beside_the_floor(sampled_loss, 16384))


def test_frozen_head(gate):
    gate(*beside_the_floor(sampled_loss, 8192, frozen_head=True))


def test_grpo_with_entropy(gate):
    gate(*beside_the_floor(grpo, 16384))
