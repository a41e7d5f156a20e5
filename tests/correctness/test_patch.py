"""flce.patch on tiny transformers models, against the same models unpatched."""

import copy
import inspect
import pickle

import peft
import pytest
import torch
import transformers
from harness import assert_near
from tiny_models import ARCHITECTURES, SMALL, VOCAB, make_model
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import flce
from flce.integrations.lazy_logits import LazyLogits

MORE_SIZES = {
    **dict.fromkeys(["moe_intermediate_size", "ffn_dim", "decoder_ffn_dim", "encoder_ffn_dim"], 48),
    **dict.fromkeys(["decoder_layers", "num_experts_per_tok", "n_group", "topk_group"], 1),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["qk_rope_head_dim", "rotary_dim", "hidden_size_per_layer_input"], 16),
    **dict.fromkeys(["decoder_vocab_size", "vocab_size_per_layer_input"], VOCAB),
    "decoder_attention_heads": 2,
    "num_kv_shared_layers": 0,
    "use_cache": False,  # a hybrid model of one layer may have no attention to cache
    **dict.fromkeys(["chunk_size", "mamba_chunk_size"], 4),  # or a state-space scan takes gigabytes
}


def make_inputs():
    tokens = torch.randint(3, VOCAB, (2, 9))
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens % 4 == 0, -100)}


def step(model, inputs):
    """Return the output, and all the gradients as one vector."""
    torch.manual_seed(1)  # for dropout
    output = model(**inputs)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(output[0], trained, materialize_grads=True)
    return output, torch.cat([gradient.flatten() for gradient in gradients])


def assert_fused_like_stock(model, **extra):
    """Compare a patched model with itself unpatched."""
    inputs = {**make_inputs(), **extra}
    output, gradients = step(model, inputs)
    stock_output, stock_gradients = step(flce.unpatch(model), inputs)
    assert output.logits is None
    assert stock_output.logits is not None
    assert_near(output.loss.detach(), stock_output.loss.detach(), 1e-5)
    assert_near(gradients, stock_gradients, 1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_same_loss_and_gradients_without_logits(architecture):
    assert_fused_like_stock(flce.patch(make_model(architecture)))


def shrink(config):
    """Give a config, and the configs inside it, the small value of each size that it has."""
    for name, value in {**SMALL, **MORE_SIZES}.items():
        known = vars(config).get(config.attribute_map.get(name, name), "absent")
        if isinstance(known, int) or (known is None and name in SMALL):
            setattr(config, name, value)
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            shrink(value)
        elif name.endswith("layer_types") and value:
            setattr(config, name, value[-1:])
    return config


@pytest.mark.exhaustive
@pytest.mark.parametrize("architecture", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_every_architecture_matches_or_refuses(architecture):
    try:
        config = shrink(AutoConfig.for_model(architecture))
        with torch.device("meta"):
            assert AutoModelForCausalLM.from_config(config).num_parameters() < 3e7, "too large"
        model = AutoModelForCausalLM.from_config(config).float().train()
        output, gradients = step(model, make_inputs())
        assert output.loss.isfinite() & gradients.isfinite().all(), "not finite"
    except Exception as error:
        pytest.skip(f"does not train unpatched at this size: {type(error).__name__}")
    try:
        assert_fused_like_stock(flce.patch(model))
    except flce.FusionError as error:
        pytest.xfail(str(error))


def test_the_models_own_loss_arguments_still_apply():
    shifted = torch.randint(VOCAB, (2, 9))
    assert_fused_like_stock(flce.patch(make_model()), shift_labels=shifted, num_items_in_batch=50)


def test_gradient_checkpointing():
    model = flce.patch(make_model())
    model.gradient_checkpointing_enable()
    assert_fused_like_stock(model)


def test_per_instance_repeatable_and_reversible():
    model, other = make_model(), make_model()
    attributes, signature = set(vars(model)), inspect.signature(model.forward)
    flce.patch(flce.patch(model))
    assert inspect.signature(model.forward) == signature
    assert other(**make_inputs()).logits is not None
    assert_fused_like_stock(model)
    assert set(vars(flce.unpatch(model))) == attributes


def test_the_options_reach_the_loss():
    with pytest.raises(ValueError, match="chunk_size"):
        flce.patch(make_model(), chunk_size=0)(**make_inputs())


def test_evaluation_gives_real_logits_unless_loss_only():
    model, inputs = flce.patch(make_model()).eval(), make_inputs()
    with_logits = model(**inputs)
    assert with_logits.logits.shape == (2, 9, VOCAB)
    without = flce.patch(model, loss_only=True)(**inputs)
    assert without.logits is None
    assert torch.allclose(without.loss, with_logits.loss)


def test_saving_and_generating_are_unchanged(tmp_path):
    model, prompt = make_model("gpt2").eval(), make_inputs()["input_ids"]
    keys, text = list(model.state_dict()), model.generate(prompt, max_new_tokens=4)
    flce.patch(model, loss_only=True).save_pretrained(tmp_path)
    assert list(model.state_dict()) == keys
    for each in (model, AutoModelForCausalLM.from_pretrained(tmp_path)):
        assert torch.equal(each.generate(prompt, max_new_tokens=4), text)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_uses_its_own_weights(clone):
    model = flce.patch(make_model())
    twin = clone(model)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert_fused_like_stock(twin)


def test_embeddings_resized_after_patching():
    model = flce.patch(make_model())
    model.resize_token_embeddings(VOCAB + 9, mean_resizing=False)
    assert_fused_like_stock(model)


def with_lora(model, *targets):
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=list(targets), init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def test_lora_on_the_body_before_or_after_patching():
    assert_fused_like_stock(flce.patch(with_lora(make_model(), "v_proj")))
    assert_fused_like_stock(with_lora(flce.patch(make_model()), "v_proj"))


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
def test_lora_on_the_head_raises_before_or_after_patching():
    with pytest.raises(flce.FusionError, match=r"plain nn\.Linear, got peft"):
        flce.patch(with_lora(make_model(), "lm_head"))
    with pytest.raises(flce.FusionError, match=r"plain nn\.Linear, got peft"):
        with_lora(flce.patch(make_model()), "lm_head")(**make_inputs())


def test_a_tuple_holds_none_for_the_logits():
    loss, logits, *_ = flce.patch(make_model())(**make_inputs(), return_dict=False)
    assert loss.requires_grad
    assert logits is None


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        (lambda logits: logits.log_softmax(-1), "log_softmax"),
        (lambda logits: torch.sigmoid(logits), "sigmoid"),
        (lambda logits: logits + 1, "an addition"),
        (lambda logits: logits * torch.ones(VOCAB), "a product with a tensor"),
        (lambda logits: logits.tanh().tanh(), "a second tanh"),
        (lambda logits: logits.view(-1), "a reshape"),
        (lambda logits: logits[..., 1:], "the class index"),
        (lambda logits: logits[:, :, 0], "the class index"),
    ],
)
def test_anything_else_on_the_logits_is_named_and_the_head_is_restored(operation, name):
    model = flce.patch(make_model())
    model.lm_head.register_forward_hook(lambda module, inputs, logits: operation(logits))
    with pytest.raises(flce.FusionError, match=f"applies {name}"):
        model(**make_inputs())
    assert "forward" not in vars(model.lm_head)


@pytest.mark.parametrize(
    "operation",
    [
        lambda z: z[..., :-1, :].contiguous().view(-1, z.size(-1)),
        lambda z: z[:, 1:, :50].reshape((-1, 50)),
        lambda z: z[torch.tensor([[True, False, True]] * 2)],
        lambda z: (2 * torch.tanh(z.float() / 3) / 0.7).view(6, -1)[2:],
    ],
)
def test_lazy_logits_follow_real_ones(operation):
    head, hidden = torch.nn.Linear(8, VOCAB), 3 * torch.randn(2, 3, 8)
    real = operation(head(hidden))
    lazy = operation(LazyLogits.of(hidden, head, {}))
    criterion, target = torch.nn.CrossEntropyLoss(label_smoothing=0.1), torch.arange(len(real))
    assert lazy.shape == real.shape
    assert torch.allclose(criterion(lazy, target), criterion(real, target))


def test_a_model_without_a_head_is_refused():
    with pytest.raises(TypeError, match="with an LM head, got LlamaModel"):
        flce.patch(make_model().model)


def train(model, folder, **settings):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(3, VOCAB, (24, 9), generator=generator)
    data = [{"input_ids": row, "labels": row.masked_fill(row % 3 == 0, -100)} for row in rows]
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=3, num_train_epochs=1,
        learning_rate=1e-2, logging_steps=1, save_strategy="no", report_to=[], use_cpu=True,
        disable_tqdm=True, **settings,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_a_trainer_run_with_accumulation_matches_the_unpatched_one(tmp_path):
    stock = make_model()
    patched, outputs = flce.patch(copy.deepcopy(stock)), []
    patched.lm_head.register_forward_hook(lambda module, inputs, out: outputs.append(type(out)))
    assert train(patched, tmp_path) == pytest.approx(train(stock, tmp_path), rel=1e-4)
    assert outputs == [LazyLogits] * 12


def test_the_trainers_label_smoothing_does_not_turn_fusion_off_silently(tmp_path):
    with pytest.warns(UserWarning, match="label_smoothing_factor"):
        train(flce.patch(make_model()), tmp_path, label_smoothing_factor=0.1, max_steps=1)


def test_under_torch_compile():
    torch._dynamo.reset()
    assert_fused_like_stock(torch.compile(flce.patch(make_model()), backend="aot_eager"))
