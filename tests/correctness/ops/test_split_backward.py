"""A backward for the input and a later one for the head, as a zero-bubble pipeline runs them."""

import itertools

import pytest
import torch
from gemms import counted_gemms
from harness import GRADIENT_BOUND, assert_near, make_batch

import flce
from flce import reference


def cross_entropy(input, head, bias, target, **options):
    return flce.linear_cross_entropy(input, head, target, linear_bias=bias, **options)


def objective(input, head, bias, target, **options):
    def mean(scores):
        return -scores.logprobs.sum() / (target != -100).sum()

    return flce.linear_objective(input, head, target, mean, linear_bias=bias, **options)[0]


def exact_gradients(batch):
    input, head, bias = leaves = batch.leaves(torch.float64)
    loss = reference.linear_cross_entropy(input, head, batch.target, linear_bias=bias)
    return torch.autograd.grad(loss, leaves)


@pytest.mark.parametrize("loss_of", [cross_entropy, objective])
def test_pytorchs_pipeline_stage_takes_three_gemms(route, loss_of):
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    batch = make_batch(route.dtype, bias=True)
    input, *parameters = leaves = batch.leaves()
    with counted_gemms() as count:
        loss = loss_of(input.clone(), *parameters, batch.target, backend=route.backend)
        _, groups = stage_backward_input([2 * loss], None, [input], iter(parameters))
        stage_backward_weight(iter(parameters), groups)
    assert count.products == 3
    for leaf, expected in zip(leaves, exact_gradients(batch), strict=True):
        assert_near(leaf.grad, 2 * expected, GRADIENT_BOUND[route.dtype])


@pytest.mark.parametrize("loss_of", [cross_entropy, objective])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_any_order_of_partial_backwards(loss_of, dtype):
    batch = make_batch(dtype, 20, 8, 30, bias=True)
    expected = exact_gradients(batch)
    for order in itertools.product([(0,), (1,), (1, 2), (0, 1, 2)], repeat=3):
        leaves = batch.leaves()
        loss = loss_of(*leaves, batch.target, backend="torch")
        for scale, asked in enumerate(order, 2):
            found = torch.autograd.grad(scale * loss, [leaves[x] for x in asked], retain_graph=True)
            for at, gradient in zip(asked, found, strict=True):
                assert_near(gradient, scale * expected[at], GRADIENT_BOUND[dtype], what=str(order))
