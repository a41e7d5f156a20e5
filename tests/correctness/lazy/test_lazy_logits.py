"""Lazy logits follow real ones through what they accept, and name anything else."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_near
from patched import lazy_linear

import flce

CLASSES = 11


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


@pytest.mark.parametrize(
    "operation",
    [
        lambda z, vector, number: z * number / (number + 3),
        lambda z, vector, number: number - z * 0,
        lambda z, vector, number: vector - z,
        lambda z, vector, number: z.double() - torch.tensor(-128, dtype=torch.int8) * (vector > 0),
        lambda z, vector, number: z.clone().mul_(2) + z[[1, 0]].sub_(vector) + z,
        lambda z, vector, number: [z.double().mul_(2), z][1],
    ],
)
def test_operands_and_copies_at_the_edges(operation):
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
        (lambda z: z[torch.ones(z.shape, dtype=torch.bool).numpy()], "the class index"),
        (lambda z: z[[[0, 1], [1, 2]]], "an index that is a list of indices"),
        (lambda z: z.__setitem__(0, 1), "setitem"),
        (lambda z: setattr(z, "data", z.data / 2), r"an assignment to \.data"),
        (lambda z: setattr(z, "data", torch.zeros(z.shape)), r"an assignment to \.data"),
        (torch.no_grad()(lambda z: z.mul_(2)), "a change in place under no_grad"),
        (lambda z: z * 1j, "mul"),
        (lambda z: z / 0, "a product with inf"),
        (lambda z: F.cross_entropy(z[0], torch.ones(3, CLASSES)), "a cross_entropy with class"),
    ],
)
def test_anything_else_is_named(operation, name):
    with pytest.raises(flce.FusionError, match=f"applies {name}"):
        operation(lazy_linear(*leaves()[:2]))


@pytest.mark.parametrize("view", [lambda z: z[0], lambda z: z.data, torch.Tensor.detach])
def test_a_view_that_missed_a_change_in_place_is_refused(view):
    logits = lazy_linear(*leaves()[:2])
    view(logits).mul_(2)
    with pytest.raises(flce.FusionError, match="in place through one view"):
        F.cross_entropy(logits.view(6, -1), torch.arange(6))


def test_two_different_smoothings_are_refused():
    logits = lazy_linear(*leaves()[:2], label_smoothing=0.2)
    with pytest.raises(flce.FusionError, match=r"smooths its labels by 0\.1"):
        F.cross_entropy(logits[0], torch.arange(3), label_smoothing=0.1)
