"""Lazy logits follow real ones through what they accept, and name anything else."""

import random

import pytest
import torch
import torch.nn.functional as F
from harness import assert_near

import flce
from flce.integrations.lazy_formula import Product
from flce.integrations.lazy_logits import LazyLogits, Recording

CLASSES = 11


def lazy_linear(hidden, weight, bias=None, **options):
    recording = Recording({"label_smoothing": 0.0, "return_stats": False, **options})
    return LazyLogits.of(Product(hidden, weight, bias), recording)


def leaves():
    shapes = [(2, 3, 8), (CLASSES, 8), (CLASSES,), (CLASSES,), ()]
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def assert_follows(operation):
    hidden, weight, bias, vector, number = tensors = leaves()
    results = []
    for linear in (lazy_linear, F.linear):
        logits = operation(linear(hidden, weight, bias), vector, number)
        logits = logits.reshape(-1, logits.shape[-1])
        loss = (
            F.cross_entropy(logits, torch.arange(len(logits)) % 2, label_smoothing=0.1) + 0 * number
        )
        results.append([loss.detach(), *torch.autograd.grad(loss, tensors, materialize_grads=True)])
    for actual, expected in zip(*results, strict=True):
        torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-11)


def halved_in_place(logits):
    logits.div_(2)  # the name is not bound anew
    return logits


BEFORE_TANH = [
    lambda z, vector, number: z + vector[: z.shape[-1]],
    lambda z, vector, number: vector[None, : z.shape[-1]] * z,
    lambda z, vector, number: z - 0.5 * z.detach(),
    lambda z, vector, number: z * number,
    lambda z, vector, number: 1 + z * -0.7,
    lambda z, vector, number: torch.add(z, z / 3),
]
ANYWHERE = [
    lambda z, *_: z[..., :-1] if z.shape[-1] > 4 else z,
    lambda z, *_: z[..., 1:, :].contiguous() if z.shape[-2] > 1 else z,
    lambda z, *_: z.view(-1, z.size(-1)) if z.is_contiguous() else z.flatten(0, -2),
    lambda z, *_: z.unsqueeze(0).to("cpu", torch.float64),
    lambda z, *_: z[torch.ones(z.shape[:-1], dtype=torch.bool)],
    lambda z, *_: halved_in_place(z.clone()),
    lambda z, *_: 1.7 * z,
]


@pytest.mark.parametrize("seed", range(60))
def test_a_random_chain_of_operations(seed):
    choose = random.Random(seed)
    chain = choose.choices(BEFORE_TANH + ANYWHERE, k=4)
    if seed % 2:
        chain += [lambda z, *_: torch.tanh(z), *choose.choices(ANYWHERE, k=2)]

    def operation(logits, vector, number):
        for link in chain:
            logits = link(logits, vector, number)
        return logits

    assert_follows(operation)


def test_a_trained_bias_after_a_frozen_model():
    hidden, weight, _, vector, _ = leaves()
    gradients = []
    for linear in (lazy_linear, F.linear):
        logits = (linear(hidden.detach(), weight.detach()) + vector).view(6, -1)
        gradients += torch.autograd.grad(F.cross_entropy(logits, torch.arange(6)), vector)
    assert_near(*gradients, 1e-12)


def test_two_losses_of_the_same_logits():
    hidden, weight, *_ = leaves()
    gradients = []
    for linear in (lazy_linear, F.linear):
        logits = linear(hidden, weight)
        loss = F.cross_entropy(logits[0], torch.arange(3))
        loss += F.cross_entropy(2 * logits[1], torch.arange(3), reduction="sum")
        gradients += torch.autograd.grad(loss, weight)
    assert_near(*gradients, 1e-12)


def test_the_models_own_tanh_lifts_a_masked_class():
    mask = torch.zeros(CLASSES).index_fill(0, torch.tensor(5), -torch.inf)
    assert_follows(lambda z, *_: 2 * (3 * (z + mask)).tanh())


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        (lambda z: z.log_softmax(-1), "log_softmax"),
        (lambda z: torch.sigmoid(z), "sigmoid"),
        (lambda z: torch.cat([z, z]), "cat"),
        (lambda z: z.tolist(), "tolist"),
        (lambda z: z.long(), "long"),
        (lambda z: z.to(torch.float8_e5m2), "a cast to torch.float8_e5m2"),
        (lambda z: z + torch.ones(3, 1), r"an addition with a tensor of shape \(3, 1\)"),
        (lambda z: z * z, "a product with a tensor"),
        (lambda z: z.tanh() + 1, "an addition after tanh"),
        (lambda z: z.tanh().tanh(), "a second tanh"),
        (lambda z: torch.add(z, z, alpha=2), "add"),
        (lambda z: torch.zeros(2, 3, CLASSES).add_(z), "add"),
        (lambda z: z.view(-1), "a reshape"),
        (lambda z: z[..., 1:], "the class index"),
        (lambda z: z[:, :, 0], "the class index"),
        (lambda z: z.__setitem__(0, 1), "setitem"),
        (lambda z: F.cross_entropy(z[0], torch.ones(3, CLASSES)), "a cross_entropy with class"),
    ],
)
def test_anything_else_is_named(operation, name):
    with pytest.raises(flce.FusionError, match=f"applies {name}"):
        operation(lazy_linear(*leaves()[:2]))


def test_a_view_that_missed_a_change_in_place_is_refused():
    logits = lazy_linear(*leaves()[:2])
    logits[0].mul_(2)
    with pytest.raises(flce.FusionError, match="in place through one view"):
        F.cross_entropy(logits.view(6, -1), torch.arange(6))


def test_two_different_smoothings_are_refused():
    logits = lazy_linear(*leaves()[:2], label_smoothing=0.2)
    with pytest.raises(flce.FusionError, match=r"smooths its labels by 0\.1"):
        F.cross_entropy(logits[0], torch.arange(3), label_smoothing=0.1)
