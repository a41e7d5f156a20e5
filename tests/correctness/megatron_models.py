"""Tiny models, trained by Megatron's own DDP and schedules, on the CPU if there is no GPU."""

import contextlib
import functools
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
from harness import DEVICE

VOCAB, PADDED, LENGTH, BATCH = 100, 128, 16, 2


def _add_wgrad(input, grad_output, main_grad):
    main_grad += grad_output.T.to(main_grad.dtype) @ input.to(main_grad.dtype)


def _on_the_cpu(function):
    def redirected(*args, **kwargs):
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)

    return redirected


@contextlib.contextmanager
def _one_by_one(*_, **__):
    """gloo cannot coalesce the collectives of CUDA tensors."""

    def waiting(collective):
        return lambda *args, **kwargs: collective(*args, **kwargs | {"async_op": False})

    from megatron.core.distributed import param_and_grad_buffer as buffers

    with contextlib.ExitStack() as patches:
        for owner, name in (
            (dist, "all_reduce"),
            (buffers, "dist_all_gather_func"),
            (buffers, "dist_reduce_scatter_func"),
        ):
            patches.enter_context(mock.patch.object(owner, name, waiting(getattr(owner, name))))
        yield mock.Mock()


def _norm(config, hidden_size, eps=1e-5, **_):
    """Megatron's own, without Transformer Engine, refuses sequence parallelism."""
    norm = torch.nn.LayerNorm(hidden_size, eps)
    norm.returns_residual = False
    for parameter in norm.parameters():
        parameter.sequence_parallel = config.sequence_parallel
    return norm


@functools.cache
def prepare_process():
    """Stand in for what Apex and Transformer Engine supply, and for a missing GPU."""
    apex = types.ModuleType("fused_weight_gradient_mlp_cuda")
    apex.wgrad_gemm_accum_fp32 = apex.wgrad_gemm_accum_fp16 = _add_wgrad
    sys.modules.setdefault(apex.__name__, apex)
    torch.compiler.set_stance("force_eager")  # Megatron compiles its small functions
    from megatron.core.distributed import param_and_grad_buffer
    from megatron.core.extensions.transformer_engine import TENorm
    from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer import multi_token_prediction

    param_and_grad_buffer._coalescing_manager = _one_by_one
    TENorm.__new__ = WrappedTorchNorm.__new__ = lambda _, *args, **kwargs: _norm(*args, **kwargs)
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False
    if DEVICE == "cuda":
        return
    for name in ("empty", "zeros", "ones", "tensor", "arange", "full"):
        setattr(torch, name, _on_the_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda self, *_, **__: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.current_stream = torch.cuda.Stream = mock.MagicMock()
    random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()


@contextlib.contextmanager
def parallel_state(tp=1, pp=1, cp=1):
    prepare_process()
    from megatron.core import parallel_state, tensor_parallel

    parallel_state.initialize_model_parallel(tp, pp, context_parallel_size=cp)
    if DEVICE == "cuda":
        tensor_parallel.model_parallel_cuda_manual_seed(0)
    try:
        yield parallel_state
    finally:
        parallel_state.destroy_model_parallel()


def make_model(tied=False, hybrid=False, dtype=torch.float32, **settings):
    """Return this rank's stage. Every call gives the same weights."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
    from megatron.core.models.hybrid.hybrid_model import HybridModel
    from megatron.core.transformer import ModuleSpec, TransformerConfig

    torch.manual_seed(0)
    config = TransformerConfig(
        num_layers=2, hidden_size=32, num_attention_heads=4, hidden_dropout=0.0,
        attention_dropout=0.0, use_cpu_initialization=True, init_method_std=0.2,
        params_dtype=dtype, pipeline_dtype=dtype, bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        **{"gradient_accumulation_fusion": False} | settings,
    )  # fmt: skip
    spec, mtp = gpt_layer_specs.get_gpt_layer_local_spec(), None
    if config.mtp_num_layers:
        mtp = gpt_layer_specs.get_gpt_mtp_block_spec(config, spec, False)
    build = functools.partial(GPTModel, config, spec, mtp_block_spec=mtp)
    if hybrid:
        stack = ModuleSpec(HybridStack, submodules=HybridStackSubmodules(attention_layer=spec))
        build = functools.partial(HybridModel, config, stack, hybrid_layer_pattern="**")
    model = build(
        vocab_size=PADDED, max_sequence_length=LENGTH, share_embeddings_and_output_weights=tied,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )  # fmt: skip
    # Only Transformer Engine attends across ranks, so here each attends to its own tokens.
    config.context_parallel_size = parallel_state.get_context_parallel_world_size()
    return model.to(DEVICE, dtype)


def make_inputs(seed):
    """A third of the tokens are masked, and the others have uneven weights."""
    draw = torch.Generator().manual_seed(seed)
    tokens = torch.randint(VOCAB, (BATCH, LENGTH + 1), generator=draw)
    inputs = {
        "input_ids": tokens[:, :-1].contiguous(),
        "position_ids": torch.arange(LENGTH).repeat(BATCH, 1),
        "attention_mask": torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1),
        "labels": tokens[:, 1:].contiguous(),
        "loss_mask": torch.randint(3, (BATCH, LENGTH), generator=draw) / 2,
    }
    return {name: tensor.to(DEVICE) for name, tensor in inputs.items()}


def masked_mean(losses, mask):
    return (losses.view(-1) * mask.view(-1)).sum() / mask.sum()


def train(model, loss_of=masked_mean, steps=3, microbatches=2, passes_mask=True, **of_ddp):
    """Return every step's losses and `main_grad`s, by name."""
    from megatron.core import distributed, parallel_state
    from megatron.core.pipeline_parallel import get_forward_backward_func

    ddp_config = distributed.DistributedDataParallelConfig(grad_reduce_in_fp32=True, **of_ddp)
    wrapped = distributed.DistributedDataParallel(model.config, ddp_config, model)
    model.config.finalize_model_grads_func = distributed.finalize_model_grads
    model.config.no_sync_func = wrapped.no_sync
    replica, results = parallel_state.get_data_parallel_rank(with_context_parallel=True), {}

    def forward_step(seeds, stage):
        inputs = make_inputs(next(seeds) * dist.get_world_size() + replica)
        mask = inputs["loss_mask"] if passes_mask else inputs.pop("loss_mask")

        def loss_func(losses):
            loss = loss_of(losses, mask)
            return loss, losses.detach() * mask

        return stage(**inputs), loss_func

    for step in range(steps):
        wrapped.zero_grad_buffer()
        losses = get_forward_backward_func()(
            forward_step_func=forward_step, model=[wrapped], num_microbatches=microbatches,
            data_iterator=iter(range(step * microbatches, 100)), micro_batch_size=BATCH,
            seq_length=LENGTH * model.config.context_parallel_size,
        )  # fmt: skip
        results |= {f"step {step}, losses {at}": x for at, x in enumerate(losses)}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                results[f"step {step}, {name}"] = parameter.main_grad.clone()
                parameter.data -= 0.05 * parameter.main_grad
    return results
