"""The TRL hook's entries, against TRL's own."""

import importlib
import inspect
from unittest import mock

import pytest
import torch
from gemms import counted_gemms
from harness import DEVICE, GRADIENT_BOUND, Products, assert_near, loss_and_gradients, make_batch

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


def awkward_ids(targets, width):
    """Rows with padding, with repeats, and of their target alone."""
    ids = torch.randint(300, (len(targets), width), device=DEVICE)
    ids[:, 2] = targets
    ids[::2, -2:], ids[::3, 0] = -1, ids[::3, 1]
    ids[6:7] = ids[6:7].where(ids[6:7] == targets[6:7, None], -1)
    return ids


def score(
    trl_utils, outputs=OUTPUTS, softcap=None, bias=True, tokens=70, dtype=None, ids=(), scale=1.3
):
    batch = make_batch(torch.float32, tokens, bias=bias, ignored=0)
    input, head, bias = batch.leaves()
    batch.target[:10] = torch.nn.functional.linear(input, head, bias).argmax(1)[:10]
    batch.target[10:12] = 0  # the first of equal logits is the top one
    support = awkward_ids(batch.target, 7) if ids else None
    given = (support if "support" in ids else None, support[:, 1:] if "score" in ids else None)
    scores = trl_utils._ChunkedLogProbFunction.apply(
        input.to(dtype), head, bias, batch.target, 0.7, 128, softcap, scale, outputs, *given
    )
    return with_gradients(scores, [input, head, bias])


@pytest.mark.parametrize("softcap", [None, 9.0])
@pytest.mark.parametrize("bias", [False, True])
def test_every_output_and_its_gradient(trl_utils, softcap, bias):
    assert_same_when_patched(lambda: score(trl_utils, softcap=softcap, bias=bias))


@pytest.mark.parametrize("output", ["log_probs", *OUTPUTS])
def test_each_output_alone(trl_utils, output):
    assert_same_when_patched(lambda: score(trl_utils, (output,)))


@pytest.mark.parametrize("ids", [["support"], ["score"], ["support", "score"]], ids="-".join)
def test_further_ids_and_their_gradients(trl_utils, ids):
    assert_same_when_patched(lambda: score(trl_utils, softcap=9.0, ids=ids))


@pytest.mark.parametrize("scale", [0.0, -1.3])
@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"softcap": 9.0, "ids": ["support", "score"]}], ids=str
)
def test_a_logit_scale_that_is_not_positive(trl_utils, scale, options):
    assert_same_when_patched(lambda: score(trl_utils, scale=scale, **options))


def test_a_target_outside_its_support_joins_it(trl_utils):
    """TRL's value, with that value's gradient. TRL's own gradient is another here."""
    batch = make_batch(torch.float32, ignored=0)
    ids = (batch.target[:, None] + torch.arange(4, device=DEVICE)) % 300

    def run(dtype, logprobs_of):
        input, head, _ = leaves = batch.leaves(dtype)
        return loss_and_gradients(logprobs_of(input, head), leaves)

    def of_trl(input, head):
        return trl_utils._ChunkedLogProbFunction.apply(
            input, head, None, batch.target, 1.0, 128, None, 1.0, (), ids[:, 1:]
        )[0]

    exact = run(torch.float64, lambda x, w: (x @ w.T).gather(1, ids).log_softmax(1)[:, 0])
    assert_near(run(torch.float32, of_trl)[0], exact[0], 1e-5)
    hook.patch_trl()
    for found, wanted in zip(run(torch.float32, of_trl), exact, strict=True):
        assert_near(found, wanted, 1e-5)


def test_an_empty_support_leaves_the_target_certain(trl_utils):
    batch = make_batch(torch.float32, ignored=0)
    input, head, _ = batch.leaves()
    padding = torch.full((70, 3), -1, device=DEVICE)
    hook.patch_trl()
    logprobs, *_, scored = trl_utils._ChunkedLogProbFunction.apply(
        input, head, None, batch.target, 1.0, 128, None, 1.0, (), padding, padding
    )
    assert not any(x.any() for x in with_gradients([logprobs, scored], [input, head]))


@pytest.mark.parametrize("options", [{}, {"softcap": 9.0, "ids": ["support", "score"]}])
def test_a_batch_without_tokens(trl_utils, options):
    assert_same_when_patched(lambda: score(trl_utils, tokens=0, **options))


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
    def passes(*outputs):
        with Products() as products:
            score(trl_utils, outputs)
        return len(products.passes)

    hook.patch_trl()
    assert passes("mean_logits") == passes() == passes("log_sum_sq_probs") - 1


def distil(beta, count, counted=0.7, scales=(1.3, 0.8), **options):
    student, teacher = (make_batch(torch.float32, (3, 7), width, bias=True) for width in (48, 24))
    input, head, bias = leaves = student.leaves()
    mask = (torch.rand(3, 7, device=DEVICE) < counted).int()
    results = importlib.import_module("trl.trainer.distillation_trainer")._chunked_divergence_loss(
        input, teacher.input, head, teacher.head.requires_grad_(), mask, beta, count, bias,
        teacher.bias, *scales, 9.0, 5.0, 0.7, **options,
    )  # fmt: skip
    return with_gradients(results, leaves)


@pytest.mark.parametrize(("beta", "count"), [(0.0, None), (0.3, 40), (1.0, torch.tensor(12.5))])
def test_the_distillation_loss_and_its_gradients(trl_utils, beta, count):
    assert_same_when_patched(lambda: distil(beta, count))


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_the_distillation_loss_takes_four_gemms(trl_utils, beta):
    hook.patch_trl()
    with counted_gemms() as gemms:
        distil(beta, None)
    assert gemms.products == 4


@pytest.mark.parametrize("scales", [(0.0, 0.8), (1.3, 0.0), (-1.3, 0.8), (1.3, -0.8)], ids=str)
def test_distilling_with_a_logit_scale_that_is_not_positive(trl_utils, scales):
    assert_same_when_patched(lambda: distil(0.3, None, scales=scales))


def test_distilling_no_tokens(trl_utils):
    assert_same_when_patched(lambda: distil(0.5, None, counted=0))


def test_a_padded_head_scores_only_its_vocabulary(trl_utils):
    head_function = trl_utils._ChunkedLogProbFunction
    if "vocab_size" not in inspect.signature(head_function.forward).parameters:
        pytest.skip("needs TRL 1.21")

    def scores(vocab_size=257):
        batch = make_batch(torch.float32, bias=True, ignored=0)
        leaves = batch.leaves()
        arguments = (batch.target % 257, 0.7, 128, None, 1.3, OUTPUTS, None, None, vocab_size)
        return with_gradients(trl_utils._ChunkedLogProbFunction.apply(*leaves, *arguments), leaves)

    assert_same_when_patched(lambda: scores() + distil(0.3, None, vocab_size=257))
    with pytest.raises(ValueError, match="vocab_size=301 does not fit a head of 300 rows"):
        scores(301)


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


def test_a_bad_option_is_named_at_once_and_changes_nothing(trl_utils):
    hook.patch_trl()
    ours = trl_utils._ChunkedLogProbFunction
    with pytest.raises(ValueError, match="grad_samples=64 needs grad_precision='sampled'"):
        hook.patch_trl(grad_samples=64)
    assert trl_utils._ChunkedLogProbFunction is ours


@pytest.mark.parametrize("ids", [(), ("support", "score")])
def test_the_options_reach_every_call(trl_utils, ids):
    options = {"grad_precision": "sampled", "grad_samples": 64, "max_scratch": 2**30}
    hook.patch_trl(chunk_size=7)
    hook.patch_trl(**options)
    with (
        mock.patch.object(flce, "linear_logprobs", wraps=flce.linear_logprobs) as logprobs,
        mock.patch.object(flce, "linear_cross_entropy", wraps=flce.linear_cross_entropy) as loss,
    ):
        score(trl_utils, softcap=9.0, ids=ids)
    for call in (*logprobs.call_args_list, *loss.call_args_list):
        assert call.kwargs.items() >= {**options, "chunk_size": None}.items()
    assert (logprobs.call_count, loss.call_count) == (2, 1)


@pytest.mark.parametrize("masked", [False, True])
def test_the_kernel_for_real_logits_is_not_given_lazy_ones(trl_utils, monkeypatch, masked):
    batch = make_batch(torch.float32, 20, ignored=0)
    (input, head, _), mask = batch.leaves(), batch.target % 3 > 0 if masked else None

    def results(logits):
        torch.manual_seed(0)
        function = trl_utils.selective_log_softmax_and_entropy
        return with_gradients(function(logits, batch.target, True, 0.7, mask), [input, head])

    expected = results(input @ head.T)
    hook.patch_trl()
    monkeypatch.setattr(trl_utils, "_supports_trl_loss_kernel", lambda *_: True)  # as on a GPU
    ours = results(flce.lazy_logits(input, head, strict=True))
    for actual, theirs in zip(ours, expected, strict=True):
        assert_near(actual.detach(), theirs.detach(), 1e-5)
