"""An operation that needs the values gets real logits, with one warning, or raises if strict."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_near
from patched import lazy_linear
from torch.utils.checkpoint import checkpoint

import flce

CLASSES = 11
TARGET = torch.arange(6).view(2, 3)


def loss(logits):
    return F.cross_entropy(logits.mT, TARGET.to(logits.device))


def assert_like_real(use, device="cpu", dtype=torch.float64, bound=1e-10, **options):
    results, shapes = [], [(2, 3, 8), (CLASSES, 8)]
    head = [torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    for linear in (lambda *head: flce.lazy_logits(*head, **options), F.linear):
        value = use(linear(*head))
        (value.real.double().square().sum() + sum(x.sum() for x in head)).backward()
        results.append([value.detach().real.double(), *[x.grad for x in head]])
        head = [x.detach().requires_grad_() for x in head]
    for actual, expected in zip(*results, strict=True):
        assert_near(actual, expected, bound)


def then_the_loss(change):
    return lambda z: [change(z), loss(z)][1]


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        ctx.save_for_backward(logits)
        return logits.square()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class Halved(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: logits.clone())
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


class Negated(torch.autograd.Function):
    """It works in place, and its gradient is not that of its forward."""

    @staticmethod
    def forward(ctx, logits):
        ctx.mark_dirty(logits)
        return logits.neg_()

    backward = staticmethod(lambda ctx, gradient: 3 * gradient)


@torch.library.custom_op("flce_test::tanh", mutates_args=())
def named_like_a_rule(logits: torch.Tensor) -> torch.Tensor:
    return logits.cos()


@torch.library.custom_op("flce_test::halve", mutates_args=["logits"])
def halve(logits: torch.Tensor) -> None:
    logits.div_(2)


def through_a_leaf(logits):
    leaf = logits.detach().requires_grad_()
    loss(leaf).backward()
    logits.backward(leaf.grad)
    return leaf.grad


def with_the_retained_gradient(logits):
    logits.retain_grad()
    loss(logits).backward()
    return logits.grad


USES = [
    (lambda z: torch.sigmoid(z), "sigmoid"),
    (lambda z: z.topk(2, 1).values, "topk"),
    (lambda z: z.topk(3, largest=False).values, "topk with largest=False"),
    (lambda z: (-z.softmax(-1)).topk(3).values, "topk"),
    (lambda z: torch.topk(z.detach(), 3, out=(z.new_empty(0), torch.empty(0).long()))[0], "topk"),
    (lambda z: z.log_softmax(1).sum(), "log_softmax"),
    (lambda z: z.mean(0), "mean over tokens alone"),
    (lambda z: torch.cat([z, z], -1), "cat along the classes"),
    (lambda z: torch.cat([z, torch.ones(1, 3, CLASSES)]), "cat"),
    (lambda z: torch.tensor(z.tolist()), "tolist"),
    (lambda z: torch.tensor(z.detach().numpy()), "numpy"),
    (lambda z: pickle.loads(pickle.dumps(z.detach())), "reduce_ex"),
    (lambda z: copy.deepcopy(z.detach()), "deepcopy"),
    (lambda z: z.to(torch.long), "a cast to torch.int64"),
    (lambda z: z + torch.ones(3, 1), r"an addition with a tensor of shape \(3, 1\)"),
    (lambda z: z * z, "a product of two lazy tensors"),
    (lambda z: z.tanh() + 1, "an addition after tanh"),
    (lambda z: torch.add(z, z, alpha=2), "add"),
    (lambda z: torch.zeros(2, 3, CLASSES).add_(z), "add"),
    (lambda z: z * 1j, "mul"),
    (lambda z: z.view(-1), "a reshape"),
    (lambda z: z[:, :, 0], "an index of the classes"),
    (lambda z: z[z.detach().numpy() > 0], "numpy"),
    (lambda z: F.cross_entropy(z[0], torch.ones(3, CLASSES).double()), "a cross_entropy with"),
    (then_the_loss(lambda z: z.__setitem__(0, 1)), "an assignment to some tokens"),
    (then_the_loss(lambda z: z[..., 0].zero_()), "an index of the classes"),
    (then_the_loss(lambda z: F.relu(z[0], inplace=True)), "relu"),
    (then_the_loss(lambda z: z.detach().numpy().fill(1)), "numpy"),
    (then_the_loss(lambda z: setattr(z, "data", z.data / 2)), r"an assignment to \.data"),
    (then_the_loss(torch.no_grad()(lambda z: z.mul_(2))), "a change in place under no_grad"),
    (then_the_loss(lambda z: z[0].mul_(2)), "a change in place through another view"),
    (then_the_loss(lambda z: z.data.mul_(2)), "a change in place through another view"),
    (then_the_loss(lambda z: halve(z.detach())), "halve"),
    (lambda z: named_like_a_rule(z.detach()), "tanh"),
    (Squared.apply, "square"),
    (lambda z: Squared.apply(z[:, 1:].log_softmax(-1)).sum() + loss(z), "square"),
    (then_the_loss(lambda z: Negated.apply(z)), "a change in place under no_grad"),
    (through_a_leaf, "a leaf's gradient"),
    (with_the_retained_gradient, "retain_grad"),
    (lambda z: checkpoint(loss, z, use_reentrant=True), "a leaf's gradient"),
]


@pytest.mark.parametrize(("use", "name"), USES)
def test_it_is_right_and_named(use, name):
    with pytest.warns(UserWarning, match=f"flce: {name}") as caught:
        assert_like_real(use)
    assert len(caught) == 1
    with pytest.raises(flce.FusionError, match=f"^{name}.*strict=True"):
        assert_like_real(use, strict=True)


def test_one_warning_names_the_operation_the_line_and_the_memory():
    weight = torch.randn(2**14, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for tokens in (256, 8):
            line = inspect.currentframe().f_lineno + 1
            flce.lazy_logits(torch.randn(tokens, 8), weight).cumsum(-1)
    ((message, place),) = [(str(x.message), (x.filename, x.lineno)) for x in caught]
    assert place == (__file__, line)
    assert f"cumsum, at {__file__}:{line}," in message
    assert message.endswith("shape (256, 16384), which take 16 MiB")


def test_a_look_at_some_rows_leaves_the_rest_lazy():
    logits = flce.lazy_logits(torch.randn(2, 3, 8), torch.randn(CLASSES, 8))
    with pytest.warns(UserWarning, match=r"shape \(2, 11\)"):
        logits[:, -1].sort()
    assert type(logits.log_softmax(-1)) is not torch.Tensor


@pytest.mark.filterwarnings("ignore:flce")
def test_a_function_sees_a_change_in_place_or_raises():
    assert_like_real(lambda z: [z.div_(2), Squared.apply(z)][1])
    for source in (torch.clone, Halved.apply):
        assert_like_real(lambda z, source=source: [z := source(z), z.clamp_(-1, 1), loss(z)][2])
        with pytest.raises(flce.FusionError, match="make that change out of place"):
            assert_like_real(
                lambda z, source=source: [z := source(z), z.clamp_(-1, 1), Squared.apply(z)][2]
            )


def test_the_gradient_of_lazy_logits_has_no_values():
    logits = lazy_linear(torch.randn(2, 3, 8), torch.randn(CLASSES, 8, requires_grad=True))
    with pytest.raises(flce.FusionError, match="retain_grad"):
        torch.autograd.grad(loss(logits), logits)[0].norm()


def test_a_function_with_kernels():
    def use(logits):
        return flce.cross_entropy(logits, TARGET.to(DEVICE), backend="triton")

    with pytest.warns(UserWarning, match="needs the values"):
        assert_like_real(use, DEVICE, torch.float32, 1e-5)


def test_ligers_kernel_which_overwrites_the_logits():
    function = pytest.importorskip("liger_kernel.transformers.functional").liger_cross_entropy

    def use(logits):
        return function(logits.view(6, CLASSES), TARGET.flatten().to(DEVICE))

    with pytest.warns(UserWarning, match="needs the values"):
        assert_like_real(use, DEVICE, torch.float32, 1e-5)
