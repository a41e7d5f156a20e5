"""Time and peak memory of cross_entropy, beside device copies of as many bytes."""

import functools

import pytest
import torch

import flce
from flce.bench.operations.cross_entropy import floor, make_inputs
from flce.bench.workloads import Workload, loss_step


@pytest.mark.parametrize("mode", ["forward", "backward"])
def test_cross_entropy(gate, mode):
    inputs = make_inputs(Workload(16384, 0, 131072), torch.device("cuda"))
    function = functools.partial(flce.cross_entropy, reduction="none")
    gate(loss_step(function, inputs, mode), floor(inputs, mode))
