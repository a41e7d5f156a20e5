"""Every architecture of transformers, shrunk: patched, it matches itself."""

import inspect

import pytest
import torch
import transformers
from harness import assert_near
from manual import ROOT
from patched import step
from tiny_models import SMALL, VOCAB, make_inputs
from transformers.models.auto import modeling_auto

import flce

FAMILIES = {
    "causal": "CAUSAL_LM",
    "vision": "IMAGE_TEXT_TO_TEXT",
    "seq2seq": "SEQ_TO_SEQ_CAUSAL_LM",
    "speech": "SPEECH_SEQ_2_SEQ",
    "masked": "MASKED_LM",
}
ALWAYS = ["vision-llava", "seq2seq-t5", "seq2seq-bart", "speech-whisper", "masked-bert"]
# By class, with what the warning must say. docs/transformers.md lists them.
NOT_FUSED = {
    "FSMTForConditionalGeneration": "Embedding, cannot be fused",
    "MobileBertForMaskedLM": "without calling its LM head",
}

MORE_SIZES = {
    **dict.fromkeys(["moe_intermediate_size", "ffn_dim", "decoder_ffn_dim", "encoder_ffn_dim"], 48),
    **dict.fromkeys(["decoder_layers", "num_experts_per_tok", "n_group", "topk_group"], 1),
    **dict.fromkeys(["encoder_layers", "num_decoder_layers", "num_encoder_layers", "depth"], 1),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["qk_rope_head_dim", "rotary_dim", "hidden_size_per_layer_input"], 16),
    **dict.fromkeys(["decoder_vocab_size", "vocab_size_per_layer_input"], VOCAB),
    **dict.fromkeys(["src_vocab_size", "tgt_vocab_size"], VOCAB),
    **dict.fromkeys(["decoder_attention_heads", "encoder_attention_heads", "num_heads"], 2),
    **dict.fromkeys(["d_ff", "embed_dim", "out_hidden_size", "embedding_size"], 32),
    "max_source_positions": 16,
    "num_kv_shared_layers": 0,
    "use_cache": False,  # a hybrid model of one layer may have no attention to cache
    **dict.fromkeys(["chunk_size", "mamba_chunk_size"], 4),  # or a state-space scan takes gigabytes
}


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
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 1
    return config


def inputs_for(family, model):
    inputs = make_inputs()
    if family != "speech" or "input_ids" in inspect.signature(model.forward).parameters:
        return inputs
    config, name = model.config, model.main_input_name
    if name == "input_values":
        audio = torch.randn(2, 4000)
    elif hasattr(config, "num_mel_bins"):
        audio = torch.randn(2, config.num_mel_bins, 32)
    else:
        audio = torch.randn(2, 32, getattr(config, "input_feat_per_channel", 160))
    return {name: audio, "labels": inputs["labels"]}


def architectures():
    seen = set()
    for family, table in FAMILIES.items():
        for kind, name in getattr(modeling_auto, f"MODEL_FOR_{table}_MAPPING_NAMES").items():
            usual = f"{family}-{kind}" in ALWAYS
            if usual or name not in seen:
                marks = [] if usual else [pytest.mark.exhaustive]
                yield pytest.param(family, kind, name, marks=marks, id=f"{family}-{kind}")
            seen.add(name)


@pytest.mark.filterwarnings("error:flce.patch")
@pytest.mark.parametrize(("family", "kind", "name"), list(architectures()))
def test_it_matches_itself(family, kind, name):
    try:
        config, model_class = transformers.AutoConfig.for_model(kind), getattr(transformers, name)
        if model_class.config_class is not type(config):
            config = config.get_text_config()
        with torch.device("meta"):
            assert model_class(shrink(config)).num_parameters() < 3e7, "too large"
        model = model_class(config).float().train()
        inputs = inputs_for(family, model)
        step(model, inputs)  # some layers initialize themselves in their first call
        output, gradients = step(model, inputs)
        assert output.loss.isfinite() & gradients.isfinite().all(), "not finite"
    except Exception as error:
        if f"{family}-{kind}" in ALWAYS:
            raise
        pytest.skip(f"does not train unpatched at this size: {type(error).__name__}")
    if name in NOT_FUSED:
        with pytest.warns(UserWarning, match=NOT_FUSED[name]):
            ours, own_gradients = step(flce.patch(model), inputs)
    else:
        ours, own_gradients = step(flce.patch(model, strict=True), inputs)
        assert type(ours.logits) is not torch.Tensor
    assert_near(ours.loss.detach(), output.loss.detach(), 1e-5)
    assert_near(own_gradients, gradients, 1e-4)


def test_the_manual_lists_those_that_are_not_fused():
    page = (ROOT / "docs" / "transformers.md").read_text("utf-8")
    assert [name for name in NOT_FUSED if name not in page] == []
