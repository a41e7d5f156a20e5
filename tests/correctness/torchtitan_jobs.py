"""A tiny Llama in torchtitan's own training engine, on the CPU. Import this in a rank only."""

import tempfile
from dataclasses import dataclass, fields
from unittest import mock

import torch
import torch.nn.functional as F
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

# torchtitan picks its device once, when it is imported.
with mock.patch("torch._utils._get_available_device_type", return_value="cpu"):
    import torchtitan.tools.utils  # noqa: F401

from torchtitan import training_engine
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.config.configs import DebugConfig, TrainingConfig
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.models.common.attention.attention import InnerAttention
from torchtitan.models.common.linear import Linear
from torchtitan.models.llama3 import flavors

TOKENS, VOCAB, MICROBATCHES = 16, 2048, 4


class CausalAttention(InnerAttention):
    """torchtitan's own kernels have no backward on the CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, q_THK, k_THK, v_THV, **_):
        by_head = (x.transpose(0, 1) for x in (q_THK, k_THK, v_THV))
        return F.scaled_dot_product_attention(*by_head, is_causal=True).transpose(0, 1)


def make_engine(loss, tied=False, head=None, dtype="float32", typechecking=False, **layout):
    """`head` is a subclass of the head's config, and the values of its own fields."""
    _clear_sharding_prop_cache()  # it would hand FSDP an earlier engine's mesh
    parallelism, attention = ParallelismConfig(**layout), CausalAttention.Config()
    with mock.patch.object(flavors, "get_attention_config", return_value=attention):
        model = flavors.build_model_config("debugmodel", parallelism=parallelism, seq_len=TOKENS)
    model.layers, model.local_compile_regions = model.layers[:2], []
    model.enable_weight_tying = tied
    if head is not None:
        kept = {x.name: getattr(model.lm_head, x.name) for x in fields(model.lm_head)}
        model.lm_head = head[0](**kept | head[1])
    for _, linear, *_ in model.traverse(Linear.Config):
        linear.inplace_wgrad_accum = dtype == "float32"  # no CPU GEMM widens its output
    training = TrainingConfig(
        num_tokens_per_microbatch_per_dp_rank=TOKENS, max_context_length=TOKENS,
        disable_cuda_graphs=True, mixed_precision_param=dtype,
    )  # fmt: skip
    config = training_engine.TrainingEngine.Config(
        loss=loss, training=training, parallelism=parallelism,
        debug=DebugConfig(seed=0, spmd_typechecking=typechecking),
    )  # fmt: skip
    if "ZeroBubble" in parallelism.pipeline_parallel_schedule:
        config.activation_remat = None  # its layers allow only one backward
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(training_engine, "build_device_memory_monitor"),
        mock.patch("torchtitan.tools.utils.get_local_device", return_value=torch.device("cpu")),
    ):
        engine = config.build(model_config=model, max_num_documents=None, output_dir=folder)
        engine._initialize_model(hf_assets_path=folder)
        engine.optim = mock.Mock()  # `train` steps the weights
        engine._initialize_forward_backward()
    for module in (x for part in engine.model_parts for x in part.modules()):
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
    return engine


def make_microbatch(seed):
    """Each has a number of ignored tokens of its own."""
    tokens = torch.randint(VOCAB, (TOKENS + 1,), generator=torch.Generator().manual_seed(seed))
    labels = tokens[1:].clone()
    labels[: seed % (TOKENS + 1)] = -100
    count = (labels != -100).sum()
    return TokenizedTrainingMicrobatch(
        input=tokens[:-1].clone(), labels=labels, positions=torch.arange(TOKENS),
        padding_mask=torch.zeros(TOKENS, dtype=torch.bool), loss_token_counts=count,
        routing_token_counts=count,
    )  # fmt: skip


def train(engine, steps=2):
    """Return every step's loss, and this rank's part of every gradient."""
    context, results = engine.parallelism_context, {}
    replicas = context.dp_shard * context.dp_replicate
    replica = torch.distributed.get_rank() // context.tp % replicas
    for step in range(steps):
        seeds = torch.arange(replicas * MICROBATCHES).view(replicas, -1) * 3 + step + 1
        everyones = [[make_microbatch(seed) for seed in own] for own in seeds.tolist()]
        count, own = sum(x.loss_token_counts for y in everyones for x in y), everyones[replica]
        results[f"step {step}, loss"] = engine.forward_backward(
            microbatch_groups=[own] if context.pp_enabled else [[x] for x in own],
            global_loss_token_counts=count, global_routing_token_counts=count,
        ).loss.detach()  # fmt: skip
        for name, parameter in (x for part in engine.model_parts for x in part.named_parameters()):
            results[f"step {step}, {name}"] = parameter.grad.to_local().clone()
            with torch.no_grad():
                parameter -= 0.05 * parameter.grad
            parameter.grad = None
    return results
