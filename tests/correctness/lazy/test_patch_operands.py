"""Logits are those of their operands at the head's call, whatever the model changes afterwards."""

import contextlib
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from harness import DEVICE, assert_near
from patched import cross_entropy, lazy_linear, step, with_its_own_forward
from tiny_models import VOCAB, make_inputs

import flce

WRITES = {
    "in place": lambda tensor: tensor.detach().mul_(0.5),
    "through .data": lambda tensor: tensor.data.mul_(0.5),
    "one element": lambda tensor: tensor.data[(-1,) * tensor.ndim].add_(1),
    "by NumPy": lambda tensor: tensor.detach().numpy().fill(1),
    "new data": lambda tensor: setattr(tensor, "data", tensor.data / 2),
}


def changing(name, write, after_the_loss=False):
    """Return a model with a frozen head, which real logits allow to change `name`."""

    def forward(model, hidden, labels):
        head, hidden = model.lm_head, hidden.clone()
        factor, term = torch.linspace(1, 2, VOCAB), torch.linspace(0, 3, VOCAB)
        logits = head(hidden) + term
        logits = (logits.detach() * factor if name == "factor" else 0) + logits
        operands = {"hidden": hidden, "factor": factor, "term": term, **head._parameters}
        if not after_the_loss:
            write(operands[name])
        loss = cross_entropy(logits, labels)
        if after_the_loss:
            write(operands[name])
        return loss, logits

    torch.manual_seed(0)
    model = with_its_own_forward(forward)
    model.lm_head = torch.nn.Linear(32, VOCAB).requires_grad_(False)
    return model


def assert_alike(ours, theirs):
    (output, gradients), (stock, stock_gradients) = (
        step(m, make_inputs(0)) for m in (ours, theirs)
    )
    assert_near(output[0].detach(), stock[0].detach(), 1e-5)
    assert_near(gradients, stock_gradients, 1e-4)
    return output[1], stock[1]


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("name", ["hidden", "bias", "factor", "term"])
def test_an_operand_changed_before_the_loss(name, write):
    logits, _ = assert_alike(flce.patch(changing(name, write)), changing(name, write))
    assert logits is None


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("name", ["hidden", "bias"])
def test_an_operand_changed_before_it_is_read_again(name, write):
    """`recompute` reads it in backward, and evaluation makes the logits last."""
    ours, theirs = (changing(name, write, after_the_loss=True).eval() for _ in range(2))
    logits = assert_alike(flce.patch(ours, recompute=True, return_stats=True), theirs)
    assert_near(*(each.detach() for each in logits), 1e-6)


@pytest.mark.parametrize("how", WRITES)
@pytest.mark.parametrize("copied", [False, True])
def test_a_weight_changed_before_the_loss(how, copied):
    ours, theirs = flce.patch(changing("weight", WRITES[how])), changing("weight", lambda _: None)
    if copied:
        ours.lm_head.register_forward_hook(lambda *_: None)
    if copied or how == "new data":
        assert_alike(ours, theirs)
    else:
        with pytest.raises(flce.FusionError, match="weight was changed in place"):
            ours(**make_inputs())


def test_labels_changed_after_the_loss():
    def forward(model, hidden, labels):
        loss = cross_entropy(model.lm_head(hidden), labels)
        labels.zero_()
        return {"loss": loss}

    model, tokens = with_its_own_forward(forward), make_inputs()["input_ids"]
    best = model.lm_head(model.model(tokens).last_hidden_state).argmax(-1)
    assert flce.patch(model, return_stats=True)(tokens, best)["token_accuracy"] == 1


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=0.05, fused=True).step()


CHANGES = {
    "negated": lambda weight: weight.data.neg_(),
    "doubled": lambda weight: weight.data.mul_(2),
    "rows swapped": lambda weight: weight.data.copy_(weight.data.flip(0)),
    "one element": lambda weight: weight.data[5, 7].add_(0.05),
    "stepped": fused_step,
    "freed": lambda weight: weight.untyped_storage().resize_(0),
}
LAYOUTS = {
    "dense": lambda make: make(12, 4096),
    "odd rows": lambda make: make(12, 9),
    "transposed": lambda make: make(16, 12).T,
    "misaligned": lambda make: make(12 * 16 + 1)[1:].view(12, 16),
}
READS = [
    lambda z: F.cross_entropy(z, torch.arange(3)),
    lambda z: z * torch.ones(z.shape[-1]),
    lambda z: (2 * z).cumsum(-1),
    lambda z: z.logsumexp(-1),
    lambda z: z.sum(-1),
]


@pytest.mark.filterwarnings("ignore:flce")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_each_read_notices_each_change_of_a_weight(layout, dtype):
    for change in CHANGES.values():
        weight = torch.nn.Parameter(LAYOUTS[layout](lambda *size: torch.randn(size, dtype=dtype)))
        hidden = torch.randn(3, weight.shape[1], dtype=dtype)
        unread = [lazy_linear(hidden, weight, strict=False)[:, :10] for _ in READS]
        assert READS[0](lazy_linear(hidden, weight)).isfinite()
        change(weight)
        for read, logits in zip(READS, unread, strict=True):
            with pytest.raises(flce.FusionError, match="weight was changed in place"):
                read(logits)


@pytest.mark.filterwarnings("ignore:flce")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("ignored", [False, True])
def test_a_read_after_a_step_is_right_or_raises(change, ignored):
    hidden = torch.randn(8, 16, device=DEVICE)
    weight = torch.nn.Parameter(torch.randn(12, 16, device=DEVICE))
    target = torch.tensor([5, -100 if ignored else 5] * 4, device=DEVICE)
    logits, real = lazy_linear(hidden, weight, strict=False), F.linear(hidden, weight).detach()
    F.cross_entropy(logits, target).backward()
    CHANGES[change](weight)
    reads = {
        "argmax": lambda z: z.argmax(-1).float(),
        "logsumexp": lambda z: z[2:].logsumexp(-1),
        "loss": lambda z: F.cross_entropy(z, target),
        "gather": lambda z: z[:, [5]],
        "amax": lambda z: z.amax(-1),
        "mean": lambda z: z.mean(),
        "values": lambda z: z.sin(),
    }
    answered = set()
    for name, read in reads.items():
        with contextlib.suppress(flce.FusionError), torch.no_grad():
            assert_near(read(logits), read(real), 1e-5, what=name)
            answered.add(name)
    assert answered >= ({"logsumexp", "argmax"} if not ignored and change != "freed" else set())
    assert not answered & {"loss", "gather", "mean", "values"}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("pieces", [1, 2])
def test_the_input_of_a_trained_head_changed_before_the_loss(write, pieces):
    hidden, weight = torch.randn(4, 16), torch.randn(12, 16, requires_grad=True)
    logits, expected = (f(hidden, weight).chunk(pieces)[-1] for f in (lazy_linear, F.linear))
    write(hidden)
    with contextlib.suppress(flce.FusionError):
        assert_near(logits.logsumexp(-1).detach(), expected.logsumexp(-1).detach(), 1e-5)


@pytest.mark.parametrize("tokens", [4, 40])
def test_a_weight_changed_between_two_pieces(tokens):
    hidden, weight, target = torch.randn(tokens, 16), torch.randn(12, 16), torch.arange(2)
    (first, second, *_), real = (
        linear(hidden, weight).split(2) for linear in (lazy_linear, F.linear)
    )
    F.cross_entropy(first, target)
    weight.data[1, 7] += 1
    if tokens > 16:  # the weight was copied
        assert_near(F.cross_entropy(second, target), F.cross_entropy(real[1], target), 1e-5)
    else:
        with pytest.raises(flce.FusionError, match="weight was changed in place"):
            F.cross_entropy(second, target)


def test_a_weight_changed_before_a_shared_backward():
    weight = torch.randn(12, 16, requires_grad=True)
    loss = sum(piece.logsumexp(-1) for piece in lazy_linear(torch.randn(4, 16), weight))
    weight.data[5, 7] += 1
    with pytest.raises(flce.FusionError, match="weight was changed in place"):
        loss.backward()


def test_a_nan_in_the_weight_is_no_change():
    weight = torch.randn(12, 9).index_fill(0, torch.tensor(3), torch.nan)
    assert READS[0](lazy_linear(torch.randn(3, 9), weight)).isnan()


def test_a_weight_made_under_inference_mode():
    with torch.inference_mode():
        hidden, weight = torch.randn(3, 8), torch.randn(12, 8)
        logits = lazy_linear(hidden, weight)
        assert_near(READS[0](logits), READS[0](F.linear(hidden, weight)), 1e-5)
        weight.mul_(2)
        with pytest.raises(flce.FusionError, match="weight was changed in place"):
            READS[0](logits)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_unchanged_weight_passes_on_a_gpu(layout):
    weight = LAYOUTS[layout](lambda *size: torch.randn(size, device=DEVICE).bfloat16())
    hidden, target = torch.randn(3, weight.shape[1]).to(weight), torch.arange(3, device=DEVICE)
    expected = flce.linear_cross_entropy(hidden, weight, target)
    assert_near(F.cross_entropy(lazy_linear(hidden, weight), target), expected, 1e-5)


@pytest.mark.gpu
def test_a_write_through_data_is_a_device_assert():
    program = """
import torch, flce
class Model(torch.nn.Module):
    def forward(self, hidden, labels):
        logits = self.head(hidden)
        self.head.weight.data[5, 7] += 1
        return (torch.nn.functional.cross_entropy(logits, labels),)
    def get_output_embeddings(self):
        return self.head
model = Model()
model.head = torch.nn.Linear(48, 300, device="cuda")
hidden, labels = torch.randn(2, 48, device="cuda"), torch.arange(2, device="cuda")
print(flce.patch(model)(hidden, labels=labels)[0].item())
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode != 0
    assert "weight was changed in place" in run.stderr
