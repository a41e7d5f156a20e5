"""`topk` over the classes of lazy logits, against real logits."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, GRADIENT_BOUND, assert_near
from patched import lazy_linear

import flce
from flce.lazy.head import Head

CLASSES = 40


def operands(dtype=torch.float64, classes=CLASSES):
    shapes = [(2, 6, 32), (classes, 32), (classes,)]
    return [(torch.randn(x, device=DEVICE) / 2).to(dtype).requires_grad_() for x in shapes]


def assert_like_real(use, head):
    ours, theirs = (use(linear, *head) for linear in (lazy_linear, F.linear))
    assert type(ours) is torch.return_types.topk
    for actual, expected in zip(ours, theirs, strict=True):
        assert type(actual) is torch.Tensor
        assert actual.is_contiguous()
        torch.testing.assert_close(actual, expected)
    upstream = torch.randn_like(theirs.values)
    gradients = [torch.autograd.grad(x.values, head, upstream) for x in (ours, theirs)]
    torch.testing.assert_close(*gradients)


USES = {
    "logits": lambda z: z.topk(5),
    "keywords": lambda z: torch.topk(input=z, k=np.int64(1), dim=2, largest=True),
    "all classes": lambda z: z.log_softmax(-1).topk(CLASSES),
    "probabilities": lambda z: (3 * z.softmax(-1)).topk(4),
    "class axis": lambda z: z.transpose(1, 2).topk(3, 1, True, True),
    "one token": lambda z: z[1, -1].topk(7),
    "no tokens": lambda z: z[:, :0].topk(2),
    "some rows": lambda z: z[:, [4, 1]].topk(2),
    "some classes": lambda z: z[..., 8:30].topk(6),
    "softcap": lambda z: (torch.tanh(z / 3) * 3 / 0.7).topk(5),
    "negated": lambda z: (-z).topk(5),
    "cast": lambda z: z.to(torch.float64, copy=True).topk(5),
}


@pytest.mark.parametrize("name", USES)
def test_values_indices_and_gradients(name):
    assert_like_real(lambda linear, *head: USES[name](linear(*head)), operands())


def test_a_lora_term():
    def use(linear, hidden, weight, bias, down, up):
        return (linear(hidden, weight, bias) + 0.5 * linear(hidden @ down, up)).topk(5)

    adapter = [torch.randn(x, device=DEVICE).double().requires_grad_() for x in [(32, 4), (40, 4)]]
    assert_like_real(use, [*operands(), *adapter])


def test_the_largest_k():
    head = operands(classes=1100)
    assert_like_real(lambda linear, *head: linear(*head).topk(1024), head)
    with pytest.warns(UserWarning, match="topk with k=1025"):
        values = flce.lazy_logits(*head).topk(1025).values
    torch.testing.assert_close(values, F.linear(*head).topk(1025).values)
    with pytest.raises(flce.FusionError, match="topk with k=1025"):
        lazy_linear(*head).topk(1025)


def test_an_unsorted_result_has_the_same_classes():
    head = operands()
    ours, theirs = (x(*head).topk(5, sorted=False).indices for x in (lazy_linear, F.linear))
    assert torch.equal(ours.sort().values, theirs.sort().values)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize("form", [torch.clone, lambda z: z.softmax(-1)], ids=["logits", "softmax"])
def test_more_than_the_unmasked_classes_on_each_backend(route, form):
    head, results = operands(route.dtype), []
    wide = [x.detach().float().requires_grad_() for x in head]
    assert lazy_linear(*head, backend=route.backend).topk(1).values.dtype == route.dtype
    upstream = torch.randn(2, 6, 8, device=DEVICE)
    for z, leaves in ((lazy_linear(*head, backend=route.backend), head), (F.linear(*wide), wide)):
        z[..., 6:] = -torch.inf
        values, indices = form(z.float()).topk(8)
        results.append([values, indices[..., :6], *torch.autograd.grad(values, leaves, upstream)])
    ours, theirs = results
    torch.testing.assert_close(ours[:2], theirs[:2], rtol=1e-4, atol=1e-5)
    for pair in zip(ours[2:], theirs[2:], strict=True):
        assert_near(*pair, GRADIENT_BOUND[route.dtype])


def test_the_options_reach_forward_and_backward():
    of_forward = {"max_scratch": 2**26, "chunk_size": 4, "backend": "torch"}
    options, seen, call = of_forward | {"grad_precision": "sampled"}, [], Head._call
    with mock.patch.object(Head, "_call", lambda *a, **k: seen.append(k) or call(*a, **k)):
        lazy_linear(*operands(torch.float32), **options).topk(5).values.sum().backward()
    forward, backward = seen
    assert of_forward.items() <= forward.items()
    assert options.items() <= backward.items()


def test_the_caller_may_change_the_results_in_place():
    def use(linear, *head):
        logits = linear(*head)
        values = logits.topk(1).values
        logits.topk(1).indices.zero_()
        return torch.return_types.topk((values.mul_(2), logits.argmax(-1)))

    assert_like_real(use, operands())


@pytest.mark.parametrize("changed", [0, 1], ids=["input", "weight"])
def test_a_changed_operand_is_refused(changed):
    logits = lazy_linear(*(head := operands()))
    logits.topk(3)
    head[changed].detach().mul_(2)
    with pytest.raises(flce.FusionError, match="changed in place"):
        logits.topk(3)


@pytest.mark.parametrize("option", [{"z_loss": 0.1}, {"label_smoothing": 0.1}], ids=str)
def test_a_loss_option_allows_the_indices_but_refuses_to_train_the_values(option):
    head, target = operands(), torch.randint(CLASSES, (12,), device=DEVICE)
    logits = lazy_linear(*head, **option).flatten(0, 1)
    assert torch.equal(logits.topk(5).indices, F.linear(*head).flatten(0, 1).topk(5).indices)
    expected = flce.linear_cross_entropy(
        head[0].flatten(0, 1), head[1], target, linear_bias=head[2], **option
    )
    losses = F.cross_entropy(logits, target), expected
    torch.testing.assert_close(*[(x, *torch.autograd.grad(x, head)) for x in losses])
    with pytest.raises(flce.FusionError, match="topk is differentiated"):
        lazy_linear(*head, **option).topk(5).values.sum().backward()
