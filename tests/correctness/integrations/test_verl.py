"""verl's call against the reference. test_vocab_parallel_regions.py has it under Megatron."""

import pytest
import torch
import torch.distributed as dist
from harness import assert_near, make_batch
from ranks import WORLD

from flce import reference
from flce.integrations.verl import linear_cross_entropy


@pytest.mark.parametrize(
    ("reduction", "reduce"), [("none", torch.clone), ("sum", torch.sum), ("Mean", torch.mean)]
)
def test_gives_flat_logprobs_and_entropy(reduction, reduce):
    batch = make_batch(torch.float32, tokens=(3, 7), ignored=0)
    input, head, _ = batch.leaves()
    ours = linear_cross_entropy(input, head, batch.target, 0.8, reduction, None)
    logprobs, _, entropy, _ = reference.linear_logprobs(input, head, batch.target, temperature=0.8)
    expected = (reduce(logprobs.flatten()), entropy.flatten())

    def results(logprobs, entropy):
        gradients = torch.autograd.grad(logprobs.sum() + entropy.square().sum(), [input, head])
        return [logprobs.detach(), entropy.detach(), *gradients]

    for found, wanted in zip(results(*ours), results(*expected), strict=True):
        assert_near(found, wanted, 1e-5)


def test_an_unknown_reduction_is_named():
    batch = make_batch(torch.float32, ignored=0)
    with pytest.raises(ValueError, match=r"reduction must be one of .*, got 'max'"):
        linear_cross_entropy(batch.input, batch.head, batch.target, 1.0, "max")


def summed_over_ranks(tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total


def check_caller(caller):
    batch = make_batch(torch.float32, tokens=4 * WORLD, vocab=50 * WORLD, ignored=0)
    rank = dist.get_rank()
    input, head, _ = batch.leaves(torch.float64)
    logprobs, _, entropy, _ = reference.linear_logprobs(input, head, batch.target, temperature=0.8)
    (logprobs + entropy.square()).sum().backward()

    own = slice(4 * rank, 4 * rank + 4) if caller == "sequence parallel" else slice(None)
    leaf = batch.input[own].clone().requires_grad_()
    rows = batch.head.chunk(WORLD)[rank].clone().requires_grad_()
    hidden = batch.input.clone()
    hidden[own] = leaf  # with the sum below, an all-gather whose backward is a reduce-scatter
    if caller != "no sum":
        hidden.register_hook(summed_over_ranks)
    arguments = (hidden, rows, batch.target, 0.8, "none", dist.group.WORLD)
    options = {} if caller == "no sum" else {"whole_gradient": False}  # no graph shows a hook
    scores = linear_cross_entropy(*arguments, **options)
    (scores[0] + scores[1].square()).sum().backward()
    assert_near(leaf.grad, input.grad[own], 1e-5)
    assert_near(rows.grad, head.grad.chunk(WORLD)[rank], 1e-5)
    for no_gradients in (torch.no_grad, torch.inference_mode):
        with no_gradients():
            assert_near(linear_cross_entropy(*arguments)[0], logprobs.detach(), 1e-5)


@pytest.mark.parametrize("caller", ["sequence parallel", "replicated", "no sum"])
def test_each_caller_with_a_group_gets_the_gradients_of_one_process(ranks, caller):
    ranks.run(check_caller, caller)
