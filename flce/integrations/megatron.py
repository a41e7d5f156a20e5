"""The loss of Megatron Core's language models, through their `output_processor` hook."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from megatron.core import __version__
from megatron.core.models.common.language_module.language_module import LanguageModule
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.tensor_parallel.layers import ColumnParallelLinear
from torch import Tensor, nn

from flce import FusionError, _compat
from flce.integrations.adapter import checked_options, equal_shards, name_of, with_method
from flce.integrations.masked_losses import token_losses

Model = TypeVar("Model", bound=nn.Module | Sequence[nn.Module])

_OPTIONS = "_flce_options"
_OF_THE_HOOK = {
    "hidden_states", "output_layer", "output_weight", "labels", "loss_mask", "scale_logits",
    "config",
}  # fmt: skip


def patch_megatron(model: Model, **options: Any) -> Model:
    """Make a call with labels return its per-token losses without logits, and return the model.

    Patching again replaces the options.

    Args:
        model: A `GPTModel` or a `HybridModel`, a wrapper around one, or a list of pipeline chunks.
        options: `max_scratch`, `max_counted`, `grad_precision`, `grad_samples`, `chunk_size` and
            `backend`, as in `flce.linear_cross_entropy`.
    """
    options = checked_options(options)
    chunks = model if isinstance(model, Sequence) else [model]
    modules = [x for chunk in chunks if isinstance(chunk, nn.Module) for x in chunk.modules()]
    if not (found := [x for x in modules if isinstance(x, GPTModel | HybridModel)]):
        raise TypeError(f"model must hold a GPTModel or a HybridModel, got {type(model).__name__}")
    last_stages: list[Any] = [x for x in found if x.post_process]
    for stage in last_stages:
        _check_release(stage)
        _check_head(stage)
    for stage in last_stages:
        if _OPTIONS not in vars(stage):
            for name in _entries(stage):
                entry = getattr(stage, name)
                hooked = functools.partial(_call_with_hook, stage, entry)
                setattr(stage, name, functools.update_wrapper(hooked, entry))
        setattr(stage, _OPTIONS, options)
    return model


def _entries(stage: Any) -> list[str]:
    return [name for name in ("forward", "build_schedule_plan") if hasattr(stage, name)]


def _check_release(stage: Any) -> None:
    for name in _entries(stage):
        parameters = inspect.signature(getattr(stage, name)).parameters
        if not {"labels", "output_processor"} <= parameters.keys():
            raise _unknown(f"{type(stage).__name__}.{name} lacks labels or output_processor")
    if not hasattr(ColumnParallelLinear, "_forward_impl"):
        raise _unknown("ColumnParallelLinear has no _forward_impl")


def _unknown(reason: str) -> ImportError:
    return ImportError(f"flce knows megatron-core 0.21, but with {__version__}, {reason}")


def _check_head(stage: Any) -> None:
    """Refuse what would run between the hidden states and the loss, since the hook skips it."""
    layer = stage.output_layer
    for owner, own_class, names in (
        (layer, ColumnParallelLinear, ("forward", "_forward_impl")),
        (stage, LanguageModule, ("_scale_logits", "compute_language_model_loss")),
    ):
        for name in names:
            if (used := name_of(getattr(owner, name, None))) != name_of(getattr(own_class, name)):
                raise FusionError(f"flce stands in for {own_class.__name__}.{name}, got {used}")
    loss = stage.vocab_parallel_cross_entropy
    if not name_of(loss).startswith("megatron.core.") or (
        getattr(loss, "keywords", {}).get("label_smoothing")
    ):
        raise FusionError(f"flce stands in for Megatron's plain cross-entropy, got {loss}")
    if stage.config.defer_embedding_wgrad_compute:
        raise FusionError("defer_embedding_wgrad_compute needs the logits' gradient; turn it off")
    if layer.gtp_remat_size > 1:
        raise FusionError("flce cannot gather a head that generalized tensor parallelism shards")


def _call_with_hook(stage: Any, entry: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(entry).bind_partial(*args).arguments | kwargs
    stock = ("inference_context", "inference_params", "output_processor")
    if given.get("labels") is None or any(given.get(name) is not None for name in stock):
        return entry(*args, **kwargs)
    _check_head(stage)  # an adapter or a quantizer may have come since
    # dW goes through autograd, and DDP drops such a gradient once a layer has added its own to
    # `main_grad`. Multi-token prediction would do that, in the head and in a tied embedding.
    stage.output_layer.gradient_accumulation_fusion = False
    if stage.share_embeddings_and_output_weights:
        stage.shared_embedding_or_output_weight().zero_out_wgrad = True
    hook = functools.partial(_losses, getattr(stage, _OPTIONS))
    return entry(*args, **kwargs | {"output_processor": hook})


@_compat.disable_dynamo
def _losses(options: dict[str, Any], /, **given: Any) -> Tensor:
    """Megatron's hidden states are [s, b, h], and its labels, mask and losses are [b, s]."""
    if missing := _OF_THE_HOOK - given.keys():
        raise _unknown(f"output_processor gets no {', '.join(sorted(missing))}")
    labels, mask = given["labels"].T, given["loss_mask"]
    if mask is not None:
        mask = mask.reshape(given["labels"].shape).T

    def project(
        input: Tensor, weight: Tensor, bias: Tensor | None, allreduce_dgrad: bool,
        sequence_parallel: bool, tp_group: Any, **_: Any,
    ) -> Tensor:  # fmt: skip
        own = {"linear_bias": bias, "logit_scale": given["scale_logits"](1.0)}
        if tp_group is not None and tp_group.size() > 1:
            own |= equal_shards(weight, tp_group, allreduce_dgrad or sequence_parallel)
            own["sequence_parallel"] = sequence_parallel
        # The steps before a capture must run, and so compile, the kernels that it will record.
        may_wait = given["config"].cuda_graph_impl != "full_iteration"
        return token_losses(input, weight, labels, mask, may_wait, **own, **options)

    layer, weight = given["output_layer"], given["output_weight"]
    with with_method(layer, "_forward_impl", project):
        losses, _ = layer(given["hidden_states"], weight=weight, runtime_gather_output=False)
    return losses.T.contiguous()
