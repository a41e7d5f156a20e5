"""`patch`, `unpatch` and `lazy_logits`: the fused loss for any model and any loss code.

The model's own forward runs unchanged. Only its head's GEMM is skipped, and `LazyLogits` stand for
the result. So the model still applies its own label shifts, auxiliary losses and logit scales.
"""

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from flce import _compat
from flce.lazy.capture import report_head
from flce.lazy.distributed import project_any
from flce.lazy.errors import FusionError, NeedsValues
from flce.lazy.head_check import why_not_fused
from flce.lazy.patched_call import policy_of
from flce.lazy.patched_class import install, uninstall
from flce.lazy.state import CallState, Policy
from flce.ops import checks
from flce.ops.sharded_heads import is_dtensor
from flce.options import Backend, ChunkSize, GradPrecision, MaxCounted, MaxScratch, Options

Model = TypeVar("Model", bound=nn.Module)
_warned = WeakIdKeyDictionary()  # the warnings of `lazy_logits`, by weight


def patch(
    model: Model,
    *,
    head: nn.Module | str | None = None,
    strict: bool = False,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    return_stats: bool = False,
    loss_only: bool = False,
    max_scratch: MaxScratch = None,
    max_counted: MaxCounted = None,
    grad_precision: GradPrecision = None,
    grad_samples: int | None = None,
    chunk_size: ChunkSize = None,
    accum_dtype: torch.dtype | None = None,
    recompute: bool = False,
    backend: Backend = "auto",
) -> Model:
    """Make this model skip its logits in training, and return it.

    In training mode, a call with labels then returns the same loss and no logits. A call without
    labels returns lazy logits, from which any loss code can take its loss. Patching again replaces
    the options.

    Args:
        model: Any module with an LM head, or a wrapper around one.
        head: That submodule, or its dotted name. None asks the model's `get_output_embeddings`.
        strict: Raise `FusionError` where the logits would otherwise be computed, with a warning.
        return_stats: Add `token_accuracy` and `predicted_tokens` to the model's output.
        loss_only: Skip the logits in evaluation mode too, where the model otherwise gives them.

    The other arguments are those of `linear_cross_entropy`.
    """
    settings = checked_options(
        label_smoothing=label_smoothing, z_loss=z_loss, return_stats=return_stats,
        chunk_size=chunk_size, accum_dtype=accum_dtype, recompute=recompute, backend=backend,
        max_scratch=max_scratch, max_counted=max_counted, grad_precision=grad_precision,
        grad_samples=grad_samples,
    )  # fmt: skip
    settings |= {"loss_only": _flag("loss_only", loss_only), "strict": _flag("strict", strict)}
    owner, settings["head"], module = _find_head(model, head)
    if isinstance(module, nn.Module) and (cause := why_not_fused(module)):
        report_head(policy_of(settings), module, cause)
    install(owner, settings)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, and return the model. One that is not patched stays as it is."""
    for module in model.modules():
        uninstall(module)
    return model


@_compat.disable_dynamo
def lazy_logits(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    *,
    strict: bool = False,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    max_scratch: MaxScratch = None,
    max_counted: MaxCounted = None,
    grad_precision: GradPrecision = None,
    grad_samples: int | None = None,
    chunk_size: ChunkSize = None,
    accum_dtype: torch.dtype | None = None,
    recompute: bool = False,
    backend: Backend = "auto",
) -> Tensor:
    """Return `F.linear(input, linear_weight, linear_bias)` as lazy logits.

    Use it where the head is no module, as with a tied embedding. The options are those of `patch`.
    """
    options = checked_options(
        label_smoothing=label_smoothing, z_loss=z_loss, chunk_size=chunk_size,
        accum_dtype=accum_dtype, recompute=recompute, backend=backend, max_scratch=max_scratch,
        max_counted=max_counted, grad_precision=grad_precision, grad_samples=grad_samples,
    )  # fmt: skip
    operands = (input, linear_weight, linear_bias)
    if not any(isinstance(x, Tensor) and is_dtensor(x) for x in operands):
        checks.check_head(*operands)
    policy = Policy(options, _flag("strict", strict), _warned.setdefault(linear_weight, set()))
    try:
        return project_any(*operands, CallState(policy), _compat.fsdp_may_free(linear_weight))
    except NeedsValues as error:
        cause = f"lazy_logits computes the full logits: {error}"
    if policy.loss_options:
        raise FusionError(policy.dropped(cause))
    policy.report(cause)
    return F.linear(*operands)


def checked_options(**given: Any) -> dict[str, Any]:
    """Check options of `linear_cross_entropy` before there is a call."""
    options = checks.plain_values(**given)
    # Autocast may still change the GEMMs' dtype, so check against the most permissive one.
    dtype = torch.float64 if options.get("accum_dtype") == torch.float64 else torch.bfloat16
    checks.make_options(Options, dtype, **options)
    return options


def _flag(name: str, value: Any) -> bool:
    checks.check_flag(name, value := checks.plain(value))
    return value


def _find_head(model: Any, head: Any) -> tuple[nn.Module, str | None, Any]:
    """Return the module to patch, the head's name in it if one was given, and the head."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module with an LM head, got {type(model).__name__}")
    if head is None:
        for module in model.modules():
            # Look at the class, since a wrapper forwards attribute lookups to the model inside it.
            if hasattr(type(module), "get_output_embeddings"):
                own = module.get_output_embeddings()  # type: ignore[operator]
                if own is not None:
                    return module, None, own
        raise TypeError(
            f"model must be a transformers model with an LM head, got {type(model).__name__}. "
            f"For any other, pass head. {_linear_layers(model)}"
        )
    if not isinstance(head, str | nn.Module):
        raise TypeError(f"head must be a submodule, its name or None, got {type(head).__name__}")
    model = _compat.uncompiled(model)
    for name, module in model.named_modules(remove_duplicate=False):
        if name and (module is head or name == head):
            return model, name, module
    raise ValueError(
        f"head must be a submodule of the model or its dotted name, got {head!r}. "
        f"{_linear_layers(model)}"
    )


def _linear_layers(model: nn.Module) -> str:
    layers = [(name, x) for name, x in model.named_modules() if name and isinstance(x, nn.Linear)]
    if not layers:
        return "It has no linear layer; call flce.lazy_logits where it computes its logits."
    layers.sort(key=lambda layer: -layer[1].out_features)
    names = ", ".join(f"{name!r} ({layer.out_features})" for name, layer in layers[:10])
    more = f", and {len(layers) - 10} more" if len(layers) > 10 else ""
    return f"Its linear layers, with their outputs, are {names}{more}."
