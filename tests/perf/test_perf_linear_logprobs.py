"""Time and peak memory of linear_logprobs, each beside all three bare products of its head."""

import torch

import flce
from flce.bench.operations.linear_cross_entropy import floor, make_inputs
from flce.bench.workloads import Workload, loss_step


def logprobs(*inputs):
    return flce.linear_logprobs(*inputs).logprobs


def with_an_entropy_bonus(*inputs):
    scores = flce.linear_logprobs(*inputs, entropy=True)
    return scores.logprobs + 0.01 * scores.entropy


def beside_the_floor(function, mode, frozen_head=False):
    input, head, target = make_inputs(Workload(16384, 4096, 128256), torch.device("cuda"))
    inputs = (input, head.detach() if frozen_head else head, target)
    return loss_step(function, inputs, mode), floor(inputs, "full")


def test_with_entropy(gate):
    gate(*beside_the_floor(with_an_entropy_bonus, "full"))


def test_frozen_head(gate):
    gate(*beside_the_floor(logprobs, "full", frozen_head=True))


def test_no_gradients(gate):
    gate(*beside_the_floor(logprobs, "no-grad-forward"))
