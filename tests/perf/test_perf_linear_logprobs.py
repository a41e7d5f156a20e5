"""Time, memory and error of linear_logprobs, each beside all three bare GEMMs of its head."""

import torch

import flce
from flce import reference
from flce.bench.accuracy import loss_case
from flce.bench.operations.linear_cross_entropy import floor, make_inputs
from flce.bench.workloads import Workload


def beside_the_floor(mode, entropy_bonus=0.0, frozen_head=False):
    input, head, target = make_inputs(Workload(16384, 4096, 128256), torch.device("cuda"))
    inputs = (input, head.detach() if frozen_head else head, target)

    def with_the_bonus(logprobs, entropy):
        return logprobs + entropy_bonus * entropy if entropy_bonus else logprobs

    def function(*inputs):
        scores = flce.linear_logprobs(*inputs, entropy=bool(entropy_bonus))
        return with_the_bonus(scores.logprobs, scores.entropy)

    def plain(*inputs):
        logprobs, _, entropy, _ = reference.linear_logprobs(*inputs)
        return with_the_bonus(logprobs, entropy)

    return loss_case(function, plain, inputs, floor(inputs, "full"), mode)


def test_with_entropy(gate):
    gate(**beside_the_floor("full", entropy_bonus=0.01))


def test_frozen_head(gate):
    gate(**beside_the_floor("full", frozen_head=True))


def test_no_gradients(gate):
    gate(**beside_the_floor("no-grad-forward"))
