"""The loss of an LM head, without its logits."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from flce.operands import Head
from flce.ops import checks
from flce.ops.criterion import run_criterion
from flce.ops.linear_operators import LinearOperator
from flce.ops.operator import as_rows
from flce.ops.reduction import LossStats
from flce.options import Backend, ChunkSize, Options, Reduction

OPERATOR = LinearOperator("linear_cross_entropy", Options)


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[True],
    **options: Any,
) -> LossStats: ...
def linear_cross_entropy(  # type: ignore[misc]
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: Reduction = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    token_weights: Tensor | None = None,
    divisor: float | Tensor | None = None,
    return_stats: bool = False,
    chunk_size: ChunkSize = None,
    accum_dtype: torch.dtype | None = None,
    recompute: bool = False,
    backend: Backend = "auto",
    options: None = None,
) -> Tensor | LossStats:
    """Compute `cross_entropy(linear(input, linear_weight, linear_bias), target)`, chunk by chunk.

    Args:
        input: Hidden states, `(..., H)`.
        linear_weight: The head, `(V, H)`.
        target: Class indices, `(...)`.
        linear_bias: `(V,)`.
        weight: Class weights, `(V,)`, as in `F.cross_entropy`.
        reduction: `"mean"`, `"sum"` or `"none"`. A mean over no tokens is 0.
        ignore_index: The target of tokens that do not count. None means -100.
        label_smoothing: As in `F.cross_entropy`.
        logit_scale: Multiplies the logits, after the bias.
        softcap: Turns the scaled logits into `softcap * tanh(logits / softcap)`.
        z_loss: Adds `z_loss * lse**2` to each counted token's loss.
        token_weights: Multiplies each token's loss, `(...)`. The mean's divisor stays.
        divisor: Replaces the mean's divisor, for gradient accumulation.
        return_stats: Return a `LossStats` instead of the loss alone.
        chunk_size: Tokens a chunk. None is tuned for speed, `"auto"` for the least scratch.
        accum_dtype: The dtype in which the chunks of the weight gradient are added up.
        recompute: Make the logits again in backward: slower, with almost no scratch.
        backend: `"triton"`, `"torch"`, `"compile"`, or `"auto"`: Triton wherever it can serve.
        options: Only None, so that a call of PyTorch's function of this name carries over.

    Returns:
        The loss in float32, or in float64 for float64 input.
    """
    checks.check_pytorchs_options(options)
    head, dtype = checks.check_head(Head(input, linear_weight, linear_bias))
    checked = checks.make_options(
        Options,
        dtype,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        return_stats=return_stats,
        accum_dtype=accum_dtype,
        recompute=recompute,
        backend=backend,
        chunk_size=chunk_size,
    )
    vocab = linear_weight.shape[0]
    return run_loss(OPERATOR, head, vocab, target, weight, token_weights, divisor, checked)


def run_loss(
    operator: LinearOperator,
    head: Head,
    vocab: int,  # of all ranks, where the head is a shard
    target: Tensor,
    weight: Tensor | None,
    token_weights: Tensor | None,
    divisor: float | Tensor | None,
    options: Options,
) -> Tensor | LossStats:
    checks.check_criterion(head.input, vocab, target, weight, token_weights)
    divisor = checks.checked_divisor(divisor, options.reduction, head.input.device)
    rows = Head(as_rows(head.input), head.weight, head.bias)
    return run_criterion(operator, rows, target, weight, token_weights, divisor, options)
