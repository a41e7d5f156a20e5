"""Time, memory and error of losses on lazy logits, each beside the function it should match."""

import torch
import torch.nn.functional as F

import flce
from flce.bench.accuracy import loss_case
from flce.bench.operations.linear_cross_entropy import make_inputs
from flce.bench.workloads import Workload, loss_step


def beside(lazy, fused):
    inputs = make_inputs(Workload(16384, 4096, 128256), torch.device("cuda"))

    def loss(input, head, target):
        return lazy(flce.lazy_logits(input, head, strict=True), target)

    def plain(input, head, target):
        return lazy(F.linear(input, head), target)

    return loss_case(loss, plain, inputs, loss_step(fused, inputs, "full"))


def test_mean_cross_entropy(gate):
    gate(**beside(F.cross_entropy, flce.linear_cross_entropy))


def test_log_softmax_gather_and_accuracy(gate):
    def lazy(logits, target):
        logprobs = logits.log_softmax(-1).gather(-1, target[:, None])
        (logits.argmax(-1) == target).float().mean()
        return logprobs.mean()

    gate(**beside(lazy, lambda *inputs: flce.linear_logprobs(*inputs).logprobs.mean()))
