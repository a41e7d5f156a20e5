"""The linear loss and scores of a head whose rows are spread over the ranks of a group."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from flce.operands import Head
from flce.ops import checks
from flce.ops.linear_cross_entropy import run_loss
from flce.ops.linear_logprobs import TokenScores, run_scores
from flce.ops.linear_operators import LinearOperator, ScoresOperator
from flce.ops.reduction import LossStats
from flce.ops.shard_layout import local_operands
from flce.options import Backend, ChunkSize, Reduction, ShardedOptions

LOSS_OPERATOR = LinearOperator("vocab_parallel_linear_cross_entropy", ShardedOptions)
SCORES_OPERATOR = ScoresOperator("vocab_parallel_linear_logprobs", ShardedOptions)


@overload
def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[False] = False,
    **options: Any,
) -> Tensor: ...
@overload
def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    return_stats: Literal[True],
    **options: Any,
) -> LossStats: ...
def vocab_parallel_linear_cross_entropy(  # type: ignore[misc]
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    shard_sizes: Sequence[int] | None = None,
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
) -> Tensor | LossStats:
    """Compute `linear_cross_entropy` on every rank of a tensor-parallel group.

    All ranks pass the same tokens and options. Each gets the whole loss, the whole gradient of
    `input`, and the gradients of its own rows.

    Args:
        linear_weight: A DTensor sharded by rows over a 1-D mesh, or this rank's rows. Ranks hold
            consecutive classes in their order, and at least one each.
        group: The ranks that share local rows. None is the default group, or a DTensor's own.
        shard_sizes: Every rank's number of local rows. Without it they are exchanged on each
            call, which waits for the device and breaks a compiled graph.
        linear_bias: Sharded like `linear_weight`.
        weight: The weights of all classes.

    The other arguments, and the result, are those of `linear_cross_entropy`.
    """
    head, target, layout = local_operands(
        Head(input, linear_weight, linear_bias), target, group, shard_sizes
    )
    head, dtype = checks.check_head(head)
    options = checks.make_options(
        ShardedOptions,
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
        **layout,
    )
    return run_loss(
        LOSS_OPERATOR, head, options.vocab, target, weight, token_weights, divisor, options
    )


def vocab_parallel_linear_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    shard_sizes: Sequence[int] | None = None,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    chunk_size: ChunkSize = None,
    backend: Backend = "auto",
) -> TokenScores:
    """Compute `linear_logprobs`, with a head as in `vocab_parallel_linear_cross_entropy`."""
    head, target, layout = local_operands(
        Head(input, linear_weight, linear_bias), target, group, shard_sizes
    )
    head, dtype = checks.check_head(head)
    options = checks.make_options(
        ShardedOptions,
        dtype,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        entropy=entropy,
        backend=backend,
        chunk_size=chunk_size,
        **layout,
    )
    return run_scores(SCORES_OPERATOR, head, target, temperature, options)
