"""Lazy logits follow real ones through the operations that keep them lazy."""

import pytest
import torch
import torch.nn.functional as F
from harness import assert_near
from patched import lazy_linear

import flce
from flce import reference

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


def test_a_constant_assigned_to_some_classes():
    def assign(z, *_):
        z[..., [1, 4]] = -3.0  # class 1 is a target, and gets no gradient
        z[:, :, 9:] = torch.tensor(0.5)
        return z.masked_fill(torch.arange(CLASSES) == 7, -2) / 2

    assert_follows(assign)


@pytest.mark.parametrize("tokens", [(), (0,), (2, 0), (1,)], ids=str)
def test_one_token_or_none(tokens):
    hidden = torch.randn(*tokens, 8, dtype=torch.float64, requires_grad=True)
    weight, target, results = leaves()[1], torch.ones(tokens, dtype=torch.long), []
    for linear in (lazy_linear, F.linear):
        z = linear(hidden, weight)
        answers = [
            F.cross_entropy(z.movedim(-1, min(1, len(tokens))), target, reduction="none"),
            z.gather(-1, target[..., None])[..., 0], z.logsumexp(axis=-1), z.amax(-1), z.sum(-1),
        ]  # fmt: skip
        results.append([*answers, *torch.autograd.grad(sum(answers).sum(), (hidden, weight))])
    torch.testing.assert_close(*results)


def test_masked_classes_and_ignored_tokens_in_pieces():
    hidden, weight, *_ = leaves()
    target, results = torch.tensor([[1, -100, 2], [-100, -100, -100]]), []
    for linear in (lazy_linear, F.linear):
        z = linear(hidden, weight)
        z[..., 5:] = -torch.inf
        pairs = zip(z, target, strict=True)
        loss = (
            sum(F.cross_entropy(*pair, reduction="sum") for pair in pairs) + z.logsumexp(-1).sum()
        )
        results.append([loss, *torch.autograd.grad(loss, (hidden, weight))])
    torch.testing.assert_close(*results)


def test_they_print_and_report_their_layout_without_a_pass():
    hidden, weight, *_ = leaves()
    logits, real = lazy_linear(hidden, weight)[:, 1:], F.linear(hidden, weight)[:, 1:]
    weight.data.zero_()  # any pass would now raise
    text = "LazyLogits(shape=(2, 2, 11), dtype=torch.float64, device='cpu')"
    assert str(logits) == f"{logits}" == text
    for ask in (
        lambda z: (z.shape, z.size(-1), len(z), z.ndim, z.numel(), z.stride(), z.is_contiguous()),
        lambda z: (z.dtype, z.device, z.requires_grad, z.is_floating_point(), z.element_size()),
        lambda z: (z.new_zeros(2).dtype, torch.ones_like(z).shape, torch.ones(1).type_as(z).dtype),
    ):
        assert ask(logits) == ask(real)


@pytest.mark.parametrize(
    ("operation", "error"),
    [
        (lambda z: z.view(7, -1), RuntimeError),
        (lambda z: z[:, 1:].view(-1, CLASSES), RuntimeError),
        (lambda z: z[2], IndexError),
        (lambda z: z.gather(-1, torch.full((2, 3, 1), CLASSES)), IndexError),
        (lambda z: z.gather(-1, torch.full((2, 3, 1), -100)), IndexError),
        (lambda z: [z.argmax(-1), z.gather(-1, torch.full((2, 3, 1), -1))], IndexError),
        (lambda z: F.cross_entropy(z.unbind()[0], torch.tensor([0, 1, CLASSES])), IndexError),
    ],
)
def test_what_real_logits_reject_is_rejected(operation, error):
    with pytest.raises(error) as raised:
        operation(lazy_linear(*leaves()[:2]))
    assert not isinstance(raised.value, flce.FusionError)


@pytest.mark.parametrize("pieces", [1, 3])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("spelling", ["cross_entropy", "nll_loss"])
def test_z_loss_and_smoothing_apply_to_a_mean_or_sum(pieces, reduction, spelling):
    hidden, weight, bias, *_ = leaves()
    options, labels = {"z_loss": 0.1, "label_smoothing": 0.2}, torch.tensor([1, 2, -100, 4, 5, 6])
    logits = lazy_linear(hidden, weight, bias, **options).flatten(0, 1)
    logits = logits if spelling == "cross_entropy" else logits.log_softmax(-1)
    real, loss = F.linear(hidden, weight, bias).flatten(0, 1), getattr(F, spelling)
    ours = theirs = 0
    for lazy, own, target in zip(*[x.chunk(pieces) for x in (logits, real, labels)], strict=True):
        ours += loss(lazy, target, reduction=reduction)
        theirs += reference.cross_entropy(own, target, reduction=reduction, **options)
    results = [[x, *torch.autograd.grad(x, (hidden, weight, bias))] for x in (ours, theirs)]
    for actual, expected in zip(*results, strict=True):
        assert_near(actual.detach(), expected.detach(), 1e-10)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: 2 * logits.sum(-1))
    backward = staticmethod(lambda ctx, of: 2 * of[..., None].expand(*of.shape, CLASSES))


@pytest.mark.filterwarnings("ignore:flce")
@pytest.mark.parametrize("option", ["z_loss", "label_smoothing"])
@pytest.mark.parametrize(
    "use",
    [
        lambda z: F.cross_entropy(z[0], torch.arange(3), reduction="none"),
        lambda z: z.log_softmax(-1).gather(-1, torch.zeros(2, 3, 1, dtype=torch.long)),
        lambda z: z.logsumexp(-1),
        lambda z: z.max(-1).values,
        lambda z: z.cumsum(-1),
        lambda z: z.clamp_(-1, 1),
        Doubled.apply,
    ],
)
def test_any_other_differentiated_use_raises_while_such_an_option_is_set(option, use):
    logits = lazy_linear(*leaves()[:2], strict=False, **{option: 0.1})
    logits.max(-1), logits.detach().cumsum(-1), logits.argsort(-1)  # metrics are welcome
    with pytest.raises(flce.FusionError, match=f"would leave out flce's {option}"):
        use(logits).sum().backward()


def test_a_bad_argument_is_named():
    hidden, weight, *_ = leaves()
    with pytest.raises(ValueError, match=r"input must have shape \(\.\.\., 8\)"):
        flce.lazy_logits(hidden[..., 1:], weight)
    with pytest.raises(ValueError, match="grad_samples=64 needs"):
        flce.lazy_logits(hidden, weight, grad_samples=64)
    with pytest.raises(TypeError, match="strict must be True or False"):
        flce.lazy_logits(hidden, weight, strict=1)


def test_two_different_smoothings_are_refused():
    logits = lazy_linear(*leaves()[:2], label_smoothing=0.2)
    with pytest.raises(flce.FusionError, match=r"smooths its labels by 0\.1"):
        F.cross_entropy(logits[0], torch.arange(3), label_smoothing=0.1)
