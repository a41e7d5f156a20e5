"""Gradients that forward stores in float16, before the loss scale is known."""

from typing import Any

import torch
from torch import Tensor

from flce.operands import Criterion
from flce.options import Options
from flce.runtime.workspace import Workspace

_FLOAT16_MAX = torch.finfo(torch.float16).max


def lift(
    criterion: Criterion,
    temperatures: Tensor | None,
    options: Options,
    scale: Tensor,
    lifted: Tensor,  # gets the grad_output to use in place of `scale`
    unit: Tensor,  # gets what the gradients are then multiples of
) -> None:
    lifted.copy_(_lifting_grad_output(criterion, temperatures, options))
    torch.div(scale.expand_as(unit), lifted, out=unit)


def lift_arguments(workspace: Workspace, options: Options) -> tuple[Any, ...]:
    scalars = (workspace.mean.scale, workspace.grad_output[0], workspace.unit)
    return workspace.criterion, workspace.transform.temperatures, options, *scalars


def _lifting_grad_output(
    criterion: Criterion, temperatures: Tensor | None, options: Options
) -> Tensor:
    """Return the value that lifts the logit gradient high in float16's range.

    Made with 1/N instead, most of that gradient would underflow before the loss scale arrives.
    """
    target, smoothing = criterion.target, criterion.smoothing or 0.0
    logit_scale, _ = options.scale_and_cap
    bounds = torch.ones_like(target, dtype=torch.float32)  # of each token's logit gradient
    if criterion.class_weight is not None:  # only those of the targets: others may be far larger
        weights = criterion.class_weight[target.clamp(0, len(criterion.class_weight) - 1)]
        bounds = weights.abs() * (1 - smoothing)
    if criterion.smoothing_weight is not None:
        bounds = bounds + smoothing * criterion.smoothing_weight.abs().mean()
    if options.z_loss:
        bounds = bounds + 2 * options.z_loss * _FLOAT16_MAX * max(1.0, logit_scale)
    if criterion.token_weights is not None:
        bounds = bounds * criterion.token_weights.abs()
    if temperatures is not None:
        bounds = bounds / temperatures
    bound = bounds.where(target != criterion.ignore_index, 0).max()
    return _FLOAT16_MAX / 4 / (bound * logit_scale).clamp_min(1e-20)
