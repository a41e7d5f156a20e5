"""A patched model inside a real transformers.Trainer."""

import copy
import importlib
import types
import warnings

import numpy as np
import peft
import pytest
import torch
import transformers
from accelerate import dispatch_model
from harness import assert_near
from manual import run_examples
from patched import NoLogits
from tiny_models import SMALL, VOCAB, make_inputs, make_model

import flce
from flce import reference

ROWS = torch.randint(3, VOCAB, (23, 9), generator=torch.Generator().manual_seed(0))
LABELS = ROWS.masked_fill(ROWS % 3 == 0, -100)
DATA = [{"input_ids": row, "labels": labels} for row, labels in zip(ROWS, LABELS, strict=True)]


def arguments(folder, **settings):
    return transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=3, num_train_epochs=1,
        logging_steps=1, save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True,
        **{"learning_rate": 1e-2, **settings},
    )  # fmt: skip


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def train(model, folder, loss=None, **settings):
    trainer = transformers.Trainer(
        model, arguments(folder, **settings), train_dataset=DATA, compute_loss_func=loss
    )
    trainer.train()
    return logged(trainer, "loss")


def test_a_run_with_accumulation_matches_the_unpatched_one(tmp_path):
    stock = make_model()
    with NoLogits(18):
        losses = train(flce.patch(copy.deepcopy(stock)), tmp_path)
    assert losses == pytest.approx(train(stock, tmp_path), rel=1e-4)


def own_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].transpose(1, 2)
    total = torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum")
    return total / num_items_in_batch


@pytest.mark.parametrize("settings", [{"loss": own_loss}, {"label_smoothing_factor": 0.1}])
@pytest.mark.parametrize("architecture", ["phi", "gemma2"])
@pytest.mark.parametrize("bf16", [False, True])
def test_a_loss_that_the_trainer_takes_itself(tmp_path, settings, architecture, bf16):
    stock, settings = make_model(architecture), {**settings, "bf16": bf16, "optim": "sgd"}
    model, before = copy.deepcopy(stock), stock.lm_head.weight.detach().clone()
    losses = train(flce.patch(model, strict=True), tmp_path, **settings)
    assert losses == pytest.approx(train(stock, tmp_path, **settings), rel=1e-2 if bf16 else 1e-4)
    moves = [each.lm_head.weight.detach() - before for each in (model, stock)]
    assert_near(*moves, 3e-2 if bf16 else 1e-3)


def test_the_patchs_options_apply_under_compute_loss_func(tmp_path):
    model = flce.patch(make_model(), strict=True, z_loss=0.1, label_smoothing=0.2)
    losses = train(copy.deepcopy(model), tmp_path, own_loss)
    assert losses == pytest.approx(train(model, tmp_path), rel=1e-5)


@pytest.mark.parametrize("kind", ["llama", "mamba", "prompt tuning"])
def test_the_manuals_way_to_log_token_accuracy(tmp_path, kind):
    model = make_model("mamba" if kind == "mamba" else "llama")
    if kind == "prompt tuning":
        config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        model = peft.get_peft_model(model, config)
    best = model(ROWS).logits.argmax(-1)[:, :-1]
    best = torch.nn.functional.pad(best, (1, 0), value=-100)[:, -9:]  # each beside its label
    labels = LABELS.clone()
    labels[:, 1:3] = best[:, 1:3]
    best[labels == -100] = -100
    data = [{"input_ids": row, "labels": own} for row, own in zip(ROWS, labels, strict=True)]
    expected = float((best == labels)[best != -100].float().mean())
    args = arguments(tmp_path, learning_rate=0.0, per_device_eval_batch_size=2)
    given = {"model": model, "args": args, "train_data": data, "eval_data": data}
    trainer = run_examples("docs/transformers.md", "Trainer", flce=flce, **given)["trainer"]
    with NoLogits(18):
        trainer.train()
        assert trainer.evaluate()["eval_token_accuracy"] == pytest.approx(expected)
        assert np.array_equal(trainer.predict(data).predictions, best)
    assert len(logged(trainer, "token_accuracy")) == len(logged(trainer, "loss")) == 4
    assert np.mean(logged(trainer, "token_accuracy")) == pytest.approx(expected, abs=0.03)


def test_predict_under_loss_only_says_why_it_has_nothing(tmp_path):
    trainer = transformers.Trainer(flce.patch(make_model(), loss_only=True), arguments(tmp_path))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "flce")
        assert trainer.evaluate(DATA)["eval_loss"] > 0
    with pytest.warns(UserWarning, match="no predictions.*return_stats=True"):
        trainer.predict(DATA)


@pytest.mark.parametrize("liger_first", [False, True])
def test_ligers_forward_keeps_flces_loss(tmp_path, monkeypatch, liger_first):
    liger = pytest.importorskip("liger_kernel.transformers")
    stock = make_model()
    # Liger's other kernels need a GPU, and it would put them in the classes of the whole process.
    only_the_loss = {"rope": False, "rms_norm": False, "swiglu": False}
    monkeypatch.setattr(type(stock), "forward", type(stock).forward)
    model = copy.deepcopy(stock)
    if liger_first:
        liger.apply_liger_kernel_to_llama(model=model, **only_the_loss)
    flce.patch(model, z_loss=0.1)
    settings = {"use_liger_kernel": True, "liger_kernel_config": only_the_loss}
    losses = train(model, tmp_path, **settings)
    assert model.forward.__name__ == "lce_forward"
    assert losses == pytest.approx(train(flce.patch(stock, z_loss=0.1), tmp_path), rel=1e-5)


def with_ligers_forward(family):
    """Where they make logits, Falcon's drops `shift_labels`, and Qwen's `num_items_in_batch`."""
    pytest.importorskip("liger_kernel.transformers")
    if family == "llama":
        model = make_model()
    elif family == "falcon_h1":
        mamba = {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 4, "mamba_chunk_size": 4}
        model = transformers.FalconH1ForCausalLM(transformers.FalconH1Config(**SMALL, **mamba))
    else:
        rope = {"rope_type": "default", "mrope_section": [2, 3, 3]}
        config = transformers.Qwen2VLConfig(
            text_config={**SMALL, "rope_parameters": rope},
            vision_config={"depth": 1, "embed_dim": 16, "hidden_size": 32, "num_heads": 2},
        )
        model = transformers.Qwen2VLForConditionalGeneration(config)
    stock, module = copy.deepcopy(model), f"liger_kernel.transformers.model.{family}"
    model.forward = types.MethodType(importlib.import_module(module).lce_forward, model)
    return model.train(), stock


@pytest.mark.parametrize("family", ["llama", "falcon_h1", "qwen2_vl"])
@pytest.mark.parametrize("given", ["shift_labels", "both", "both, with a device map"])
def test_ligers_forward_keeps_the_arguments_of_the_loss(family, given):
    (model, stock), inputs = with_ligers_forward(family), make_inputs()
    tokens, target = inputs["input_ids"], make_inputs()["labels"]
    if "device map" in given:
        dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    output = flce.patch(model, z_loss=0.1)(
        **{"input_ids": tokens} if given == "shift_labels" else inputs,
        shift_labels=target, num_items_in_batch=torch.tensor(50), return_dict=True,
    )  # fmt: skip
    expected = reference.cross_entropy(stock(tokens).logits, target, z_loss=0.1, divisor=50)
    assert output.logits is None
    assert_near(output.loss.detach(), expected.detach(), 1e-5)


def test_ligers_skip_logits_in_evaluation_takes_flces_loss():
    (model, stock), inputs = with_ligers_forward("llama"), make_inputs()
    output = flce.patch(model, strict=True).eval()(**inputs, skip_logits=True)
    assert output.logits is None
    assert_near(output.loss.detach(), stock(**inputs).loss.detach(), 1e-5)


def test_a_forward_with_a_loss_of_its_own_is_named(trl_utils):
    model = flce.patch(make_model())
    trl_utils.add_fused_lm_head(model)
    with pytest.warns(UserWarning, match=r"forward from trl\.trainer\.utils never calls"):
        assert model(**make_inputs(), fused_lm_head=True).loss > 0
    assert model(**make_inputs()).logits is None
