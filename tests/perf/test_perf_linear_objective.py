"""Time, memory and error of linear_objective, beside the three bare GEMMs of its head."""

from types import SimpleNamespace

import pytest
import torch

import flce
from flce import reference
from flce.bench.accuracy import errors, loss_case
from flce.bench.operations.linear_cross_entropy import floor, make_inputs
from flce.bench.workloads import Workload

ROWS, ROW = 4, 1024


def beside_the_floor(objective, ids_a_token=None, squared=False):
    input, head, target = make_inputs(Workload(ROWS * ROW, 4096, 128256), torch.device("cuda"))
    if ids_a_token:
        offsets = 997 * torch.arange(ids_a_token, device=target.device)
        target = (target[:, None] + offsets) % len(head)
    inputs, ids = (input, head, target), target.unflatten(0, (ROWS, ROW))
    weights = torch.full(ids.shape, 1 / ids.numel(), device=ids.device)
    whole = (lambda *arguments: objective(*arguments).square()) if squared else objective

    def loss(input, head, _):
        rows = input.view(ROWS, ROW, -1)
        return flce.linear_objective(rows, head, ids, whole, weights, entropy=True)[0]

    def plain(input, head, target):
        logprobs, _, entropy, _ = reference.linear_logprobs(input, head, target)
        return objective(SimpleNamespace(logprobs=logprobs, entropy=entropy), 1 / target.numel())

    case = loss_case(loss, plain, inputs, floor(inputs, "full"))
    if squared:  # a reference must be a mean over the tokens, as the root is
        case["errors"] = lambda: errors(lambda *inputs: loss(*inputs).sqrt(), plain, inputs)
    return case


def weighted(scores, weights):
    return -(scores.logprobs * weights).sum()


def with_an_entropy_bonus(scores, weights):
    return -((scores.logprobs + 0.01 * scores.entropy) * weights).sum()


@pytest.mark.parametrize("objective", [weighted, with_an_entropy_bonus])
def test_objective(gate, objective):
    gate(**beside_the_floor(objective))


def test_k_targets(gate):
    gate(**beside_the_floor(weighted, ids_a_token=32))


def test_gradients_made_again(gate):
    """The square of a sum couples the rows."""
    gate(**beside_the_floor(weighted, squared=True))
