"""The TRL hook, against TRL's own head."""

import copy
from unittest import mock

import pytest
import torch
from harness import DEVICE, assert_near, make_batch

import flce
from flce.integrations import trl as hook


@pytest.fixture
def calls(monkeypatch):
    spy = mock.Mock(wraps=flce.linear_logprobs)
    monkeypatch.setattr(flce, "linear_logprobs", spy)
    return spy


def train(model, folder):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = tokenizers.models.WordLevel({str(word): word for word in range(97)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", bos_token="1", eos_token="2"
    )
    rows = torch.randint(3, 97, (12, 9), generator=torch.Generator().manual_seed(0)).tolist()
    data = datasets.Dataset.from_dict({"input_ids": [r[at % 4 :] for at, r in enumerate(rows)]})
    arguments = trl.SFTConfig(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=1,
        learning_rate=1e-2, logging_steps=1, save_strategy="no", report_to=[], use_cpu=True,
        bf16=False, disable_tqdm=True,
    )  # fmt: skip
    trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    names = ("loss", "grad_norm", "entropy", "mean_token_accuracy")
    return [entry[name] for entry in trainer.state.log_history if "loss" in entry for name in names]


def test_sft_trainer_calls_flce_and_logs_the_same(trl_utils, calls, tmp_path):
    from tiny_models import make_model

    model = make_model("gemma2")
    with mock.patch("trl.trainer.base_trainer.send_telemetry"):
        stock = train(copy.deepcopy(model), tmp_path)
        hook.patch_trl()
        assert train(model, tmp_path) == pytest.approx(stock, rel=1e-4)
    assert calls.call_count == 6


def score(trl_utils, outputs, **ids):
    torch.manual_seed(0)
    batch = make_batch(torch.float32, bias=True, ignored=0)
    input, head, bias = leaves = batch.leaves()
    batch.target[:10] = (input @ head.T + bias).argmax(1)[:10]
    scores = trl_utils._ChunkedLogProbFunction.apply(
        input, head, bias, batch.target, 0.7, 128, 9.0, 1.3, outputs, None, ids.get("score_ids")
    )
    objective = scores[0] @ torch.randn(70, device=DEVICE) + scores[1].sum()
    return [*scores, *torch.autograd.grad(objective, leaves)]


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert_near(ours.detach(), theirs.detach(), 1e-5)


def test_the_same_scores_and_gradients(trl_utils, calls):
    expected = score(trl_utils, ("log_probs", "entropy", "is_top1"))
    hook.patch_trl()
    assert_same(score(trl_utils, ("log_probs", "entropy", "is_top1")), expected)
    assert calls.call_count == 1


@pytest.mark.parametrize("lacking", ["mean_logits", "score_ids"])
def test_what_flce_lacks_goes_back_to_trl_with_a_warning(trl_utils, calls, lacking):
    outputs = ("entropy", "mean_logits") if lacking == "mean_logits" else ("entropy",)
    ids = {"score_ids": torch.ones(70, 2, device=DEVICE).long()} if lacking == "score_ids" else {}
    expected = score(trl_utils, outputs, **ids)
    hook.patch_trl()
    with pytest.warns(UserWarning, match=f"TRL's own head, for {lacking}"):
        assert_same(score(trl_utils, outputs, **ids), expected)
    assert not calls.called


def test_patching_repeats_and_reverses(trl_utils):
    original = trl_utils._ChunkedLogProbFunction
    hook.patch_trl()
    hook.patch_trl()
    hook.unpatch_trl()
    assert trl_utils._ChunkedLogProbFunction is original


def test_another_release_of_trl_is_refused(monkeypatch):
    monkeypatch.setattr(hook.metadata, "version", lambda _: "1.21.0")
    with pytest.raises(ImportError, match=r"needs trl 1\.20, got 1\.21\.0"):
        hook.patch_trl()
