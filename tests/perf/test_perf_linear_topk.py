"""Time, memory and error of linear_topk, beside the one bare GEMM of its head."""

import torch
import torch.nn.functional as F

import flce
from flce.bench.accuracy import loss_case
from flce.bench.operations.linear_cross_entropy import floor, make_inputs
from flce.bench.workloads import Workload

K = 64


def test_no_gradients(gate):
    def plain(input, head):
        logprobs = F.linear(input, head).log_softmax(1)
        return logprobs.topk(K).values, logprobs

    inputs, mode = (
        make_inputs(Workload(16384, 4096, 128256), torch.device("cuda")),
        "no-grad-forward",
    )
    calibration = floor(inputs, mode)
    gate(
        **loss_case(lambda *head: flce.linear_topk(*head, K), plain, inputs[:2], calibration, mode)
    )
