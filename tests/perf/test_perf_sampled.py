"""Time, memory and error of sampled gradients, each beside all three bare GEMMs of its head."""

import functools

import torch

import flce
from flce import reference
from flce.bench.accuracy import loss_case
from flce.bench.operations.linear_cross_entropy import eager, floor, make_inputs
from flce.bench.workloads import Workload

CUDA = torch.device("cuda")
sampled_loss = functools.partial(flce.linear_cross_entropy, grad_precision="sampled")


def beside_the_floor(function, plain, inputs):
    return loss_case(function, plain, inputs, floor(inputs, "full"), sampled=True)


def test_default(gate):
    inputs = make_inputs(Workload(16384, 4096, 128256), CUDA)
    gate(**beside_the_floor(sampled_loss, eager, inputs))


def test_frozen_head(gate):
    input, head, target = make_inputs(Workload(8192, 4096, 128256), CUDA)
    gate(**beside_the_floor(sampled_loss, eager, (input, head.detach(), target)))


def grpo(logprobs, entropy, advantages):
    ratio = (logprobs - logprobs.detach()).exp()
    # The backward of `clamp` and `minimum` differs between releases of PyTorch.
    limit = 1 + 0.2 * advantages.sign()
    gain = torch.where((ratio - limit) * advantages > 0, limit, ratio) * advantages
    return -(gain + 0.01 * entropy).mean()


def test_grpo_with_entropy(gate):
    input, head, target = make_inputs(Workload(16384, 4096, 128256), CUDA)
    advantages = torch.linspace(-1, 1, len(target), device=target.device)

    def function(input, head, advantages, target):
        scores = flce.linear_logprobs(input, head, target, entropy=True, grad_precision="sampled")
        return grpo(scores.logprobs, scores.entropy, advantages)

    def plain(input, head, advantages, target):
        logprobs, _, entropy, _ = reference.linear_logprobs(input, head, target)
        return grpo(logprobs, entropy, advantages)

    gate(**beside_the_floor(function, plain, (input, head, advantages, target)))
