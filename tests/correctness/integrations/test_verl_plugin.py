"""verl's own model code with the plugin, against the same models without fused kernels."""

import importlib.util
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gemms import counted_gemms
from harness import DEVICE, assert_near
from manual import ROOT
from megatron_models import make_inputs, make_model, parallel_state
from ranks import own_ranks

from flce.integrations.verl import patch_verl
from flce.lazy.calls import call

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("verl") is None, reason="needs verl"),
    pytest.mark.skipif(DEVICE == "cuda", reason="its models are set up for the CPU here"),
    pytest.mark.slow,
]
pair = own_ranks(2)
PLUGIN, TEMPERATURE = "flce.integrations.verl_plugin", 0.7


def gradients(model, logprobs, entropy):
    (logprobs.exp().sum() - 0.1 * entropy.square().sum()).backward()
    found = {name: x.grad for name, x in model.named_parameters()}
    return {"logprobs": logprobs.detach().flatten(), "entropy": entropy.detach().flatten(), **found}


def scores_of(logits, labels):
    logprobs = (logits / TEMPERATURE).log_softmax(-1)
    return logprobs.gather(-1, labels[..., None]), -(logprobs.exp() * logprobs).sum(-1)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, value in found.items():
        local = (x.to_local() if hasattr(x, "to_local") else x for x in (value, expected[name]))
        assert_near(*local, 2e-5, what=name)


def check_fsdp_worker(folder, backend, strategy):
    from torch.distributed.fsdp import FullyShardedDataParallel
    from transformers import LlamaConfig, LlamaForCausalLM
    from verl.models.transformers import monkey_patch
    from verl.utils.fsdp_utils import apply_fsdp2
    from verl.workers.config import HFModelConfig

    config = LlamaConfig(
        vocab_size=96, hidden_size=32, intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=4, architectures=["LlamaForCausalLM"],
        tie_word_embeddings=strategy == "fsdp2",
    )  # fmt: skip
    config.save_pretrained(folder := folder / str(dist.get_rank()))
    HFModelConfig(path=str(folder), external_lib=PLUGIN, load_tokenizer=False)

    def make(fused):
        torch.manual_seed(0)
        model = type("Llama", (LlamaForCausalLM,), {})(config)  # verl patches the class
        with mock.patch.object(monkey_patch, "is_trl_available", bool):  # it knows only old ones
            monkey_patch.apply_monkey_patch(model, 1, False, fused, backend)
        if strategy == "fsdp":
            return FullyShardedDataParallel(model, device_id=torch.device("cpu"))
        apply_fsdp2(model, {"mesh": dist.init_device_mesh("cpu", (2,))}, {})
        return model

    stock, model = make(False), make(True)
    tokens = torch.randint(96, (2, 2, 9))[dist.get_rank()]
    expected = gradients(stock, *scores_of(stock(input_ids=tokens).logits, tokens.roll(-1, -1)))
    with counted_gemms() as count:
        output = model(input_ids=tokens, temperature=TEMPERATURE, return_dict=True)
        assert_same(gradients(model, output.log_probs, output.entropy), expected)
    assert count.products
    assert output.log_probs.shape == (tokens.shape if backend == "torch" else (18,))


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_an_fsdp_workers_model(pair, tmp_path, backend, strategy):
    pair.run(check_fsdp_worker, tmp_path, backend, strategy)


def check_megatron_worker(settings):
    with parallel_state(tp=2):
        # verl's fixes for old releases of Megatron do not import beside 0.21.
        sys.modules.setdefault("verl.models.mcore.patch", mock.Mock())
        from verl.models.mcore import model_forward_fused as fused  # before the patch

        patch_verl(chunk_size=8)
        stock, model, inputs = make_model(**settings), make_model(**settings), make_inputs(0)
        inputs = {name: x[:1] for name, x in inputs.items()}  # verl packs a batch into one row
        labels = inputs.pop("labels")
        logits = stock(**inputs, runtime_gather_output=True)
        with mock.patch("flce.integrations.verl.call", wraps=call) as spy:
            output = model(
                **inputs, labels=labels, output_processor=fused.fused_output_processor,
                output_processor_context=fused.FusedOutputProcessorContext(TEMPERATURE),
            )  # fmt: skip
        assert spy.call_args.kwargs["chunk_size"] == 8
        found = gradients(model, output.log_probs, output.entropy)
        assert_same(found, gradients(stock, *scores_of(logits, labels)))


@pytest.mark.skipif(importlib.util.find_spec("megatron") is None, reason="needs megatron-core")
@pytest.mark.parametrize("settings", [{}, {"sequence_parallel": True, "tied": True}], ids=str)
def test_a_megatron_workers_model(pair, settings):
    pair.run(check_megatron_worker, settings)


def test_the_environment_variable():
    program = (
        "from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy as found\n"
        "print(found.func.__module__)"
    )
    environment = {**os.environ, "VERL_USE_EXTERNAL_MODULES": PLUGIN}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, cwd=ROOT)
    assert printed.split()[-1] == b"flce.integrations.verl"


def check_another_release():
    from verl.utils.experimental.torch_functional import FusedLinearForPPO

    with (
        mock.patch.object(FusedLinearForPPO, "forward", lambda self, hidden: hidden),
        pytest.raises(ImportError, match=r"knows verl 0\.9"),
    ):
        patch_verl()


def test_another_release_is_refused(pair):
    pair.run(check_another_release)
