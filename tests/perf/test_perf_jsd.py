"""Time and peak memory of the divergences, beside their floors."""

import functools

import torch

import flce
from flce.bench.operations.jsd import JSD, LINEAR_JSD
from flce.bench.workloads import Workload, loss_step

TWO_HEADS = Workload(4096, 4096, 128256)


def beside_the_floor(operation, function, workload):
    inputs = operation.make_inputs(workload, torch.device("cuda"))
    return loss_step(function, inputs, "full"), operation.floor(inputs, "full")


def test_jsd(gate):
    gate(*beside_the_floor(JSD, flce.jsd, Workload(8192, 0, 2**17, torch.float32)))


def test_linear_jsd(gate):
    gate(*beside_the_floor(LINEAR_JSD, flce.linear_jsd, TWO_HEADS))


def test_linear_jsd_with_cross_entropy(gate):
    mixed = functools.partial(flce.linear_jsd, cross_entropy_weight=0.5, temperature=2.0)
    gate(*beside_the_floor(LINEAR_JSD, mixed, TWO_HEADS))


def test_linear_jsd_least_scratch(gate):
    least = functools.partial(flce.linear_jsd, max_scratch="least")
    gate(*beside_the_floor(LINEAR_JSD, least, TWO_HEADS))
