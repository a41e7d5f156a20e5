"""verl's call shape, against the reference. `test_vocab_parallel.py` covers its process group."""

import pytest
import torch
from harness import assert_near, make_batch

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
