"""Measure a whole training step of a random language model with its own loss, Liger's and flce's.

A step is forward, backward and fused AdamW, all in bfloat16. Only the loss differs between the
rows. It needs a GPU with 80 GB, transformers, and liger-kernel for Liger's row. To fit
llama-3-8b there, pass --batch 2 --checkpoint.
"""

import argparse
import statistics
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

import flce
from flce.bench.measure import MIB, GpuMeter, Step

LLAMA_3_2_1B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "use_cache": False,
}
QWEN_2_5_0_5B = {
    **LLAMA_3_2_1B,
    "model_type": "qwen2",
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}
QWEN_3_0_6B = {
    **LLAMA_3_2_1B,
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "head_dim": 128,
}
LLAMA_3_8B = {
    **LLAMA_3_2_1B,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "tie_word_embeddings": False,
}
MODELS: dict[str, Any] = {
    "llama-3-8b": LLAMA_3_8B,
    "llama-3.2-1b": LLAMA_3_2_1B,
    "qwen2.5-0.5b": QWEN_2_5_0_5B,
    "qwen3-0.6b": QWEN_3_0_6B,
}
PATCHES: dict[str, Any] = {"flce": {}, "sampled": {"grad_precision": "sampled"}}


def own_loss(model: Any, tokens: Tensor) -> Tensor:
    return model(tokens, labels=tokens).loss


def liger_loss(model: Any, tokens: Tensor) -> Tensor:
    ligers = import_module(f"liger_kernel.transformers.model.{model.config.model_type}")
    return ligers.lce_forward(model, tokens, labels=tokens).loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="llama-3.2-1b", help="its shape")
    parser.add_argument("--batch", type=int, default=4, help="sequences (default: 4)")
    parser.add_argument("--length", type=int, default=4096, help="tokens each (default: 4096)")
    parser.add_argument("--checkpoint", action="store_true", help="recompute each layer")
    parser.add_argument("--seconds", type=float, default=4.5, help="a row (default: 4.5)")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("needs a CUDA GPU, and none is available")

    torch.manual_seed(0)
    meter = GpuMeter()
    with meter.device:
        config = AutoConfig.for_model(**MODELS[arguments.model])
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, (arguments.batch, arguments.length))
    if arguments.checkpoint:
        model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0, fused=True)  # every row sees one model

    def training_step(loss: Callable[[Any, Tensor], Tensor], name: str) -> Step:
        def run() -> None:
            loss(model, tokens).backward()
            optimizer.step()
            optimizer.zero_grad()

        if name in PATCHES:
            return Step(run, prepare=lambda: flce.patch(model, **PATCHES[name]))
        return Step(run, prepare=lambda: flce.unpatch(model))

    losses = {"stock": own_loss, "liger": liger_loss, **dict.fromkeys(PATCHES, own_loss)}
    if not find_spec("liger_kernel"):
        print("liger-kernel is not installed, so its row is left out")
        del losses["liger"]
    steps = [training_step(loss, name) for name, loss in losses.items()]
    for step in steps:
        step()
    durations = meter.window(steps, arguments.seconds * len(steps))
    print(f"{meter.name}, {tokens.numel()} tokens a step")
    print(f"{'':8} {'loss':>8} {'ms':>8} {'tokens/s':>9} {'peak MiB':>9}")
    for (name, loss), step, calls in zip(losses.items(), steps, durations, strict=True):
        peak = (torch.cuda.memory_allocated() + meter.peak_bytes(step)) / MIB
        seconds, value = statistics.median(calls), loss(model, tokens).item()
        rate = tokens.numel() / seconds
        print(f"{name:8} {value:8.4f} {seconds * 1e3:8.1f} {rate:9.0f} {peak:9.0f}")


if __name__ == "__main__":
    main()
