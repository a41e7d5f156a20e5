"""`patch` and `unpatch`: the fused loss inside any model of `transformers` with an LM head.

The model's own forward runs unchanged. Only its head's GEMM is skipped, and `LazyLogits` stand for
the result. So the model still applies its own label shifts, auxiliary losses and logit scales.
"""

from typing import Any, TypeVar

import torch
from torch import nn

from flce.lazy.patched_class import install, uninstall
from flce.ops import checks
from flce.options import Backend, ChunkSize, GradPrecision, MaxCounted, MaxScratch, Options

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model,
    *,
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
    """Make this model compute its training loss with `linear_cross_entropy`, and return it.

    In training mode, a call with labels then returns the same loss and no logits. Patching again
    replaces the options.

    Args:
        model: A model of `transformers` with an LM head, or a wrapper around one.
        return_stats: Add `token_accuracy` and `predicted_tokens` to the model's output.
        loss_only: Skip the logits in evaluation mode too, where the model otherwise gives them.

    The other arguments are those of `linear_cross_entropy`.
    """
    settings = checks.plain_values(
        label_smoothing=label_smoothing, z_loss=z_loss, return_stats=return_stats,
        chunk_size=chunk_size, accum_dtype=accum_dtype, recompute=recompute, backend=backend,
        max_scratch=max_scratch, max_counted=max_counted, grad_precision=grad_precision,
        grad_samples=grad_samples,
    )  # fmt: skip
    # Autocast may still change the GEMMs' dtype, so check against the most permissive one.
    dtype = torch.float64 if accum_dtype == torch.float64 else torch.bfloat16
    checks.make_options(Options, dtype, **settings)
    loss_only = checks.plain(loss_only)
    checks.check_flag("loss_only", loss_only)
    install(_find_language_model(model), {"loss_only": loss_only, **settings})
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, and return the model. One that is not patched stays as it is."""
    for module in model.modules():
        uninstall(module)
    return model


def _find_language_model(model: nn.Module) -> Any:
    for module in model.modules() if isinstance(model, nn.Module) else ():
        # Look at the class, since a wrapper forwards attribute lookups to the model inside it.
        if hasattr(type(module), "get_output_embeddings"):
            language_model: Any = module
            if language_model.get_output_embeddings() is not None:
                return language_model
    raise TypeError(
        f"model must be a transformers model with an LM head, got {type(model).__name__}"
    )
