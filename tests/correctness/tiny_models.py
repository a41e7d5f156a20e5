"""Causal LMs of transformers, small enough to train in milliseconds."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 97
SMALL = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.3,  # logits large enough that a lost scale or cap shows
}
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},  # tied
    "phi": {},  # a bias
    "gemma2": {"final_logit_softcapping": 2.0},
    "granite": {"logits_scaling": 3.0},  # divides
    "cohere": {"logit_scale": 0.3},  # multiplies
    "mixtral": {"num_local_experts": 3, "output_router_logits": True},  # an auxiliary loss
    "qwen3": {"tie_word_embeddings": True},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},  # projects before its head
    "mamba": {},  # shifts by slicing the logits, into nn.CrossEntropyLoss
    "bloom": {},
    "gpt_neox": {},
}


def make_model(architecture="llama"):
    config = AutoConfig.for_model(architecture, **SMALL, **ARCHITECTURES[architecture])
    return AutoModelForCausalLM.from_config(config).train()


def make_inputs(seed=None, tokens=9):
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    ids = torch.randint(3, VOCAB, (2, tokens), generator=generator)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 4 == 0, -100)}
