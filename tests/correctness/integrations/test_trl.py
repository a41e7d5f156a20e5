"""The TRL hook's entries, against TRL's own."""

import importlib
from unittest import mock

import pytest
import torch
from harness import DEVICE, GRADIENT_BOUND, assert_near, make_batch

import flce
from flce.integrations import trl as hook

OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def with_gradients(results, leaves):
    """Add the gradients of a random mix of the results that have one."""
    mix = sum((x * torch.randn_like(x)).sum() for x in results if x is not None and x.requires_grad)
    return [*results, *torch.autograd.grad(mix, [leaf for leaf in leaves if leaf is not None])]


def assert_same_when_patched(run, bound=1e-5):
    torch.manual_seed(0)
    expected = run()
    hook.patch_trl()
    torch.manual_seed(0)
    for at, (ours, theirs) in enumerate(zip(run(), expected, strict=True)):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert (ours.dtype, ours.requires_grad) == (theirs.dtype, theirs.requires_grad)
            assert_near(ours.detach(), theirs.detach(), bound, what=f"result {at}")


def score(trl_utils, outputs=OUTPUTS, softcap=None, bias=True, tokens=70, dtype=None):
    batch = make_batch(torch.float32, tokens, bias=bias, ignored=0)
    input, head, bias = batch.leaves()
    batch.target[:10] = torch.nn.functional.linear(input, head, bias).argmax(1)[:10]
    scores = trl_utils._ChunkedLogProbFunction.apply(
        input.to(dtype), head, bias, batch.target, 0.7, 128, softcap, 1.3, outputs, None, None
    )
    return with_gradients(scores, [input, head, bias])


@pytest.mark.parametrize("softcap", [None, 9.0])
@pytest.mark.parametrize("bias", [False, True])
def test_every_output_and_its_gradient(trl_utils, softcap, bias):
    assert_same_when_patched(lambda: score(trl_utils, softcap=softcap, bias=bias))


@pytest.mark.parametrize("output", ["log_probs", *OUTPUTS])
def test_each_output_alone(trl_utils, output):
    assert_same_when_patched(lambda: score(trl_utils, (output,)))


@pytest.mark.parametrize("softcap", [None, 9.0])
def test_a_batch_without_tokens(trl_utils, softcap):
    assert_same_when_patched(lambda: score(trl_utils, softcap=softcap, tokens=0))


@pytest.mark.parametrize("autocast", [False, True])
def test_a_float32_head_multiplies_in_bfloat16(trl_utils, autocast):
    def run(narrow):
        torch.manual_seed(0)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=narrow and autocast):
            dtype = torch.bfloat16 if narrow and not autocast else None
            return score(trl_utils, OUTPUTS[:3], dtype=dtype)

    exact, theirs = run(False), run(True)
    hook.patch_trl()
    for ours, wanted, eager in zip(run(True), exact, theirs, strict=True):
        if wanted is not None:
            assert ours.dtype == eager.dtype
            assert_near(
                ours.detach(), wanted.detach(), GRADIENT_BOUND[torch.bfloat16], eager.detach()
            )


def test_the_mean_logit_takes_no_pass_over_the_logits(trl_utils):
    hook.patch_trl()
    with mock.patch("flce.integrations.trl_head.flce", wraps=flce) as spy:
        score(trl_utils, ("entropy", "mean_logits", "is_top1"))
    assert [name for name, *_ in spy.method_calls] == ["linear_logprobs"]


def distil(beta, count, counted=0.7):
    student, teacher = (make_batch(torch.float32, (3, 7), width, bias=True) for width in (48, 24))
    input, head, bias = leaves = student.leaves()
    mask = (torch.rand(3, 7, device=DEVICE) < counted).int()
    results = importlib.import_module("trl.trainer.distillation_trainer")._chunked_divergence_loss(
        input, teacher.input, head, teacher.head.requires_grad_(), mask, beta, count, bias,
        teacher.bias, 1.3, 0.8, 9.0, 5.0, 0.7,
    )  # fmt: skip
    return with_gradients(results, leaves)


@pytest.mark.parametrize(("beta", "count"), [(0.0, None), (0.3, 40), (1.0, torch.tensor(12.5))])
def test_the_distillation_loss_and_its_gradients(trl_utils, beta, count):
    assert_same_when_patched(lambda: distil(beta, count))


def test_distilling_no_tokens(trl_utils):
    assert_same_when_patched(lambda: distil(0.5, None, counted=0))


def entries():
    import trl.trainer.base_trainer as base
    import trl.trainer.distillation_trainer as distillation
    import trl.trainer.sft_trainer as sft
    import trl.trainer.utils as utils

    return [dict(vars(x)) for x in (utils, distillation, base._BaseTrainer, sft.SFTTrainer)]


def test_patching_repeats_and_reverses(trl_utils):
    before = entries()
    hook.patch_trl()
    hook.patch_trl()
    assert entries() != before
    hook.unpatch_trl()
    assert entries() == before


def test_the_release_number_does_not_matter(trl_utils, monkeypatch):
    own = trl_utils._ChunkedLogProbFunction
    monkeypatch.setattr(hook, "metadata", mock.Mock(version=lambda _: "9.0.0"))
    hook.patch_trl()
    assert trl_utils._ChunkedLogProbFunction is not own


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("utils._ChunkedLogProbFunction.forward", r"has _ChunkedLogProbFunction\(hidden, new=1\)"),
        ("distillation_trainer._chunked_divergence_loss", r"_loss\(hidden, new=1\) where flce"),
    ],
)
def test_another_signature_is_refused_and_nothing_changes(trl_utils, entry, message):
    def changed(hidden, new=1): ...

    with mock.patch(f"trl.trainer.{entry}", changed):
        before = entries()
        with pytest.raises(ImportError, match=message):
            hook.patch_trl()
        assert entries() == before


def test_a_missing_entry_is_named(trl_utils, monkeypatch):
    monkeypatch.delattr(trl_utils, "_ChunkedLogProbFunction")
    with pytest.raises(ImportError, match=r"has no trl\.trainer\.utils\._ChunkedLogProbFunction"):
        hook.patch_trl()


def test_a_missing_trl_is_named(monkeypatch):
    monkeypatch.setattr(
        hook.metadata, "version", mock.Mock(side_effect=hook.metadata.PackageNotFoundError)
    )
    with pytest.raises(ImportError, match="trl is not installed"):
        hook.patch_trl()
