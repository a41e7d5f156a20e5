"""The linear loss and scores of a head whose rows are spread over the ranks of a group."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from flce.operands import Head
from flce.ops import (
    autograd,
    checks,
    linear_cross_entropy,
    linear_logprobs,
    linear_objective,
    regions,
    token_slices,
)
from flce.ops.autograd import Call
from flce.ops.linear_logprobs import TokenScores
from flce.ops.objective import Objective
from flce.ops.reduction import LossStats, loss_or_stats
from flce.ops.shard_layout import check_known_layout, local_operands, local_teacher
from flce.options import Backend, ChunkSize, GradPrecision, MaxCounted, MaxScratch, Reduction


@overload
def vocab_parallel_linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *,
    group: "dist.ProcessGroup | None" = ..., shard_sizes: Sequence[int] | None = ...,
    whole_gradient: bool | None = ..., sequence_parallel: bool = ...,
    linear_bias: Tensor | None = ..., weight: Tensor | None = ..., reduction: Reduction = ...,
    ignore_index: int | None = ..., label_smoothing: float = ..., logit_scale: float = ...,
    softcap: float | None = ..., z_loss: float = ..., token_weights: Tensor | None = ...,
    divisor: float | Tensor | None = ..., return_stats: Literal[False] = ...,
    max_scratch: MaxScratch = ..., max_counted: MaxCounted = ...,
    chunk_size: ChunkSize = ..., accum_dtype: torch.dtype | None = ..., recompute: bool = ...,
    backend: Backend = ...,
    grad_precision: GradPrecision = ..., grad_samples: int | None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def vocab_parallel_linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *,
    group: "dist.ProcessGroup | None" = ..., shard_sizes: Sequence[int] | None = ...,
    whole_gradient: bool | None = ..., sequence_parallel: bool = ...,
    linear_bias: Tensor | None = ..., weight: Tensor | None = ..., reduction: Reduction = ...,
    ignore_index: int | None = ..., label_smoothing: float = ..., logit_scale: float = ...,
    softcap: float | None = ..., z_loss: float = ..., token_weights: Tensor | None = ...,
    divisor: float | Tensor | None = ..., return_stats: Literal[True],
    max_scratch: MaxScratch = ..., max_counted: MaxCounted = ..., chunk_size: ChunkSize = ...,
    accum_dtype: torch.dtype | None = ..., recompute: bool = ..., backend: Backend = ...,
    grad_precision: GradPrecision = ..., grad_samples: int | None = ...,
) -> LossStats: ...  # fmt: skip
@overload
def vocab_parallel_linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *,
    group: "dist.ProcessGroup | None" = ..., shard_sizes: Sequence[int] | None = ...,
    whole_gradient: bool | None = ..., sequence_parallel: bool = ...,
    linear_bias: Tensor | None = ..., weight: Tensor | None = ..., reduction: Reduction = ...,
    ignore_index: int | None = ..., label_smoothing: float = ..., logit_scale: float = ...,
    softcap: float | None = ..., z_loss: float = ..., token_weights: Tensor | None = ...,
    divisor: float | Tensor | None = ..., return_stats: bool,
    max_scratch: MaxScratch = ..., max_counted: MaxCounted = ..., chunk_size: ChunkSize = ...,
    accum_dtype: torch.dtype | None = ..., recompute: bool = ..., backend: Backend = ...,
    grad_precision: GradPrecision = ..., grad_samples: int | None = ...,
) -> Tensor | LossStats: ...  # fmt: skip
def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    shard_sizes: Sequence[int] | None = None,
    whole_gradient: bool | None = None,
    sequence_parallel: bool = False,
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
    max_scratch: MaxScratch = None,
    max_counted: MaxCounted = None,
    grad_precision: GradPrecision = None,
    grad_samples: int | None = None,
    chunk_size: ChunkSize = None,
    accum_dtype: torch.dtype | None = None,
    recompute: bool = False,
    backend: Backend = "auto",
) -> Tensor | LossStats:
    """Compute `linear_cross_entropy` on every rank of a tensor-parallel group.

    All ranks pass the same tokens and options. Each gets the whole loss, the gradient of `input`,
    and the gradients of its own rows.

    Args:
        linear_weight: A DTensor sharded by rows over a 1-D mesh, or this rank's rows. Ranks hold
            consecutive classes in their order, and at least one each.
        group: The ranks that share local rows. None is the default group, or a DTensor's own.
        shard_sizes: Every rank's number of local rows. Without it they are exchanged on each
            call, which waits for the device and breaks a compiled graph.
        whole_gradient: True gives each rank the whole gradient of `input`. False gives it a share,
            for the caller to add up over the group. None gives a share if `input` comes, through
            views, casts and arithmetic, from a region that adds it up, as Megatron's do.
        sequence_parallel: `input` holds only this rank's equal slice of dimension 0, and gets that
            slice's gradient. `target`, every other per-token argument and the results stay whole.
        linear_bias: Sharded like `linear_weight`.
        weight: The weights of all classes.

    The other arguments, and the result, are those of `linear_cross_entropy`.
    """
    call = check_shard(
        linear_cross_entropy.check, input, linear_weight, target, linear_bias, group, shard_sizes,
        whole_gradient, sequence_parallel, weight=weight, token_weights=token_weights,
        divisor=divisor, reduction=reduction, ignore_index=ignore_index,
        label_smoothing=label_smoothing, logit_scale=logit_scale, softcap=softcap, z_loss=z_loss,
        return_stats=return_stats, chunk_size=chunk_size, accum_dtype=accum_dtype,
        recompute=recompute, backend=backend, max_scratch=max_scratch, max_counted=max_counted,
        grad_precision=grad_precision, grad_samples=grad_samples,
    )  # fmt: skip
    name = "vocab_parallel_linear_cross_entropy"
    return loss_or_stats(autograd.apply(name, linear_cross_entropy.OPERATOR, call))


def vocab_parallel_linear_logprobs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    shard_sizes: Sequence[int] | None = None,
    whole_gradient: bool | None = None,
    sequence_parallel: bool = False,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    max_scratch: MaxScratch = None,
    max_counted: MaxCounted = None,
    grad_precision: GradPrecision = None,
    grad_samples: int | None = None,
    chunk_size: ChunkSize = None,
    backend: Backend = "auto",
) -> TokenScores:
    """Compute `linear_logprobs`, with a head as in `vocab_parallel_linear_cross_entropy`."""
    call = check_shard(
        linear_logprobs.check, input, linear_weight, target, linear_bias, group, shard_sizes,
        whole_gradient, sequence_parallel, temperature=temperature, ignore_index=ignore_index,
        logit_scale=logit_scale, softcap=softcap, entropy=entropy, chunk_size=chunk_size,
        backend=backend, max_scratch=max_scratch, max_counted=max_counted,
        grad_precision=grad_precision, grad_samples=grad_samples,
    )  # fmt: skip
    name = "vocab_parallel_linear_logprobs"
    return TokenScores(*autograd.apply(name, linear_logprobs.OPERATOR, call)[:4])


def vocab_parallel_linear_objective(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    objective: Objective,
    *per_row: Tensor | None,
    group: "dist.ProcessGroup | None" = None,
    shard_sizes: Sequence[int] | None = None,
    whole_gradient: bool | None = None,
    sequence_parallel: bool = False,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    max_scratch: MaxScratch = None,
    max_counted: MaxCounted = None,
    grad_precision: GradPrecision = None,
    grad_samples: int | None = None,
    chunk_size: ChunkSize = None,
    backend: Backend = "auto",
) -> tuple[Tensor, TokenScores]:
    """Compute `linear_objective`, with a head as in `vocab_parallel_linear_cross_entropy`.

    Every rank runs the objective, on the same scores and the same `per_row`.
    """
    call = check_shard(
        linear_objective.check, input, linear_weight, target, linear_bias, group, shard_sizes,
        whole_gradient, sequence_parallel, objective=objective, per_row=per_row,
        temperature=temperature, ignore_index=ignore_index, logit_scale=logit_scale,
        softcap=softcap, entropy=entropy, chunk_size=chunk_size, backend=backend,
        max_scratch=max_scratch, max_counted=max_counted, grad_precision=grad_precision,
        grad_samples=grad_samples,
    )  # fmt: skip
    return linear_objective.apply("vocab_parallel_linear_objective", call, objective, per_row)


def check_shard(
    check: Callable[..., Call],
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None,
    group: "dist.ProcessGroup | None",
    shard_sizes: Sequence[int] | None,
    whole_gradient: bool | None,
    sequence_parallel: bool,
    gathers: bool = True,
    teacher: Head | None = None,
    **values: Any,
) -> Call:
    checks.check_flag("sequence_parallel", sequence_parallel := checks.plain(sequence_parallel))
    head = Head(input, linear_weight, linear_bias)
    head, target, group, layout = local_operands(
        head, target, group, shard_sizes, sequence_parallel
    )
    whole = token_slices.gather if gathers else token_slices.as_if_gathered
    if sequence_parallel:
        token_slices.check(head.input, target, group, whole_gradient)
    if teacher is not None:
        values["teacher"] = teacher = local_teacher(teacher, group, sequence_parallel)
        if sequence_parallel:
            token_slices.check_teacher(teacher.input, head.input)
            values["teacher"] = teacher._replace(input=whole(teacher.input.detach(), group))
    if sequence_parallel:
        head = head._replace(input=whole(head.input, group))
    call = check(head.input, head.weight, target, head.bias, **values, **layout)
    if sequence_parallel:
        return call
    shares = regions.count_shares(input, group, whole_gradient)
    divided = regions.with_gradient_divided(call.operands.input, shares)
    return call._replace(operands=call.operands._replace(input=divided))


def planning(check: Callable[..., Call]) -> Callable[..., Call]:
    """Return the checks of a shard for `explain`, which may not ask the other ranks."""

    def check_alone(**arguments: Any) -> Call:
        names = ("input", "linear_weight", "target", "shard_sizes")
        check_known_layout(*map(arguments.__getitem__, names))
        return check_shard(check, **arguments, gathers=False)

    return check_alone
