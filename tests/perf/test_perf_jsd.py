"""Time, memory and error of the divergences, beside their floors."""

import functools

import torch

import flce
from flce import reference
from flce.bench.accuracy import loss_case
from flce.bench.operations.jsd import JSD, LINEAR_JSD
from flce.bench.workloads import Workload

CUDA = torch.device("cuda")
TWO_HEADS = Workload(4096, 4096, 128256)


def two_heads(workload=TWO_HEADS, max_scratch=None, **options):
    inputs = LINEAR_JSD.make_inputs(workload, CUDA)
    function = functools.partial(flce.linear_jsd, max_scratch=max_scratch, **options)
    plain = functools.partial(reference.linear_jsd, **options)
    return loss_case(function, plain, inputs, LINEAR_JSD.floor(inputs, "full"))


def test_jsd(gate):
    inputs = JSD.make_inputs(Workload(8192, 0, 2**17, torch.float32), CUDA)
    floor = JSD.floor(inputs, "full")
    gate(**loss_case(flce.jsd, reference.jsd, inputs, floor, dtype=torch.float64))


def test_linear_jsd(gate):
    gate(**two_heads())


def test_linear_jsd_with_cross_entropy(gate):
    gate(**two_heads(cross_entropy_weight=0.5, temperature=2.0))


def test_linear_jsd_least_scratch(gate):
    gate(**two_heads(max_scratch="least"))


def test_reverse_kl(gate):
    gate(**two_heads(beta=1.0))
