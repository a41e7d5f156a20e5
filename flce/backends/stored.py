"""Gradients that forward makes and stores, for backward to scale by the upstream gradient."""

import torch
from torch import Tensor

from flce.backends.routes import uses_triton
from flce.operands import Criterion
from flce.options import BaseOptions, Options

_FLOAT16_MAX = torch.finfo(torch.float16).max


def stored_dtype(dtype: torch.dtype, options: BaseOptions) -> torch.dtype:
    """In float16 no one scale is safe for a sum before the loss scale is known."""
    return torch.float32 if options.compute_dtype == torch.float16 else dtype


def float16_upstream(criterion: Criterion, options: Options) -> Tensor:
    """Return the upstream value that lifts the logit gradient high in float16's range.

    Made with 1/N instead, most of that gradient would underflow before the loss scale arrives.
    """
    target, smoothing = criterion.target, criterion.smoothing or 0.0
    bounds = torch.ones_like(target, dtype=torch.float32)  # of each token's logit gradient
    if criterion.class_weight is not None:  # only those of the targets: others may be far larger
        weights = criterion.class_weight[target.clamp(0, len(criterion.class_weight) - 1)]
        bounds = weights.abs() * (1 - smoothing)
    if criterion.smoothing_weight is not None:
        bounds = bounds + smoothing * criterion.smoothing_weight.abs().mean()
    if options.z_loss:
        bounds = bounds + 2 * options.z_loss * _FLOAT16_MAX * max(1.0, options.logit_scale)
    if criterion.token_weights is not None:
        bounds = bounds * criterion.token_weights.abs()
    bounds = bounds.where(target != criterion.ignore_index, 0)
    bound = bounds.max() if len(bounds) else bounds.sum()
    return _FLOAT16_MAX / 4 / (bound * options.logit_scale).clamp_min(1e-20)


def scale_stored(
    stored: Tensor, factor: Tensor, dtype: torch.dtype, options: BaseOptions
) -> Tensor:
    """Return `stored * factor` as `dtype`, in the memory of `stored` if the dtype allows."""
    out = stored if stored.dtype == dtype else torch.empty_like(stored, dtype=dtype)
    if not factor.ndim and stored.numel() and uses_triton(stored.device, options):
        from flce.kernels.scale import scale

        with torch.cuda.device_of(stored):
            scale(stored, factor, out)
        return out
    # PyTorch would round a factor without dimensions to the 16 bits of the other operand.
    return torch.mul(stored, torch.atleast_1d(factor), out=out)
