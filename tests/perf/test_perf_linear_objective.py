"""Time and peak memory of linear_objective, beside the three bare products of its head."""

import pytest
import torch

import flce
from flce.bench.operations.linear_cross_entropy import floor, make_inputs
from flce.bench.workloads import Workload, loss_step

ROWS, ROW = 4, 1024


def beside_the_floor(objective, ids_a_token=None):
    inputs = input, head, target = make_inputs(
        Workload(ROWS * ROW, 4096, 128256), torch.device("cuda")
    )
    target = target.view(ROWS, ROW)
    if ids_a_token:
        target = (target[..., None] + 997 * torch.arange(ids_a_token, device=target.device)) % len(
            head
        )
    weights = torch.full(target.shape, 1 / target.numel(), device=target.device)

    def loss(input, head):
        rows = input.view(ROWS, ROW, -1)
        return flce.linear_objective(rows, head, target, objective, weights, entropy=True)[0]

    return loss_step(loss, (input, head), "full"), floor(inputs, "full")


def weighted(scores, weights):
    return -(scores.logprobs * weights).sum()


def with_an_entropy_bonus(scores, weights):
    return -((scores.logprobs + 0.01 * scores.entropy) * weights).sum()


@pytest.mark.parametrize("objective", [weighted, with_an_entropy_bonus])
def test_objective(gate, objective):
    gate(*beside_the_floor(objective))


def test_k_targets(gate):
    gate(*beside_the_floor(weighted, ids_a_token=32))


def with_rows_that_meet(scores, weights):
    return weighted(scores, weights).square()


def test_gradients_made_again(gate):
    gate(*beside_the_floor(with_rows_that_meet))
