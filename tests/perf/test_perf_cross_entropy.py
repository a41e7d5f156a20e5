"""Time, memory and error of cross_entropy, beside device copies of as many bytes."""

import functools

import pytest
import torch

import flce
from flce.bench.accuracy import loss_case
from flce.bench.operations.cross_entropy import eager, floor, make_inputs
from flce.bench.workloads import Workload


@pytest.mark.parametrize("mode", ["forward", "backward"])
def test_cross_entropy(gate, mode):
    inputs = make_inputs(Workload(16384, 0, 131072), torch.device("cuda"))
    function = functools.partial(flce.cross_entropy, reduction="none")
    gate(**loss_case(function, eager, inputs, floor(inputs, mode), mode))
