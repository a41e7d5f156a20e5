"""`linear_jsd` of two heads whose rows are spread alike over the ranks of a group."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
import torch.distributed as dist
from torch import Tensor

from flce.operands import Head
from flce.ops import autograd, jsd
from flce.ops.autograd import Call
from flce.ops.reduction import DistillationStats, loss_or_distillation_stats
from flce.ops.shard_layout import check_known_layout
from flce.ops.vocab_parallel import check_shard
from flce.options import Backend, ChunkSize, GradPrecision, MaxCounted, MaxScratch, Reduction


@overload
def vocab_parallel_linear_jsd(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    target: Tensor | None = ..., *, return_stats: Literal[False] = ..., **options: Any,
) -> Tensor: ...  # fmt: skip
@overload
def vocab_parallel_linear_jsd(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    target: Tensor | None = ..., *, return_stats: Literal[True], **options: Any,
) -> DistillationStats: ...  # fmt: skip
@overload
def vocab_parallel_linear_jsd(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    target: Tensor | None = ..., *, return_stats: bool, **options: Any,
) -> Tensor | DistillationStats: ...  # fmt: skip
def vocab_parallel_linear_jsd(  # type: ignore[misc]
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    target: Tensor | None = None,
    *,
    group: "dist.ProcessGroup | None" = None,
    shard_sizes: Sequence[int] | None = None,
    whole_gradient: bool | None = None,
    sequence_parallel: bool = False,
    beta: float = 0.5,
    temperature: float = 1.0,
    cross_entropy_weight: float = 0.0,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    token_weights: Tensor | None = None,
    divisor: float | Tensor | None = None,
    return_stats: bool = False,
    student_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    max_scratch: MaxScratch = None,
    max_counted: MaxCounted = None,
    grad_precision: GradPrecision = None,
    chunk_size: ChunkSize = None,
    accum_dtype: torch.dtype | None = None,
    recompute: bool = False,
    backend: Backend = "auto",
) -> Tensor | DistillationStats:
    """Compute `linear_jsd`, with each head as in `vocab_parallel_linear_cross_entropy`.

    Every rank must hold the same classes of both heads. Under `sequence_parallel`, both inputs
    hold this rank's slice of the tokens.
    """
    call = check(
        student_input, student_weight, teacher_input, teacher_weight, student_bias, teacher_bias,
        target=target, group=group, shard_sizes=shard_sizes, whole_gradient=whole_gradient,
        sequence_parallel=sequence_parallel, beta=beta, temperature=temperature,
        cross_entropy_weight=cross_entropy_weight, ignore_index=ignore_index, reduction=reduction,
        token_weights=token_weights, divisor=divisor, return_stats=return_stats,
        student_logit_scale=student_logit_scale, student_softcap=student_softcap,
        teacher_logit_scale=teacher_logit_scale, teacher_softcap=teacher_softcap,
        max_scratch=max_scratch, max_counted=max_counted, grad_precision=grad_precision,
        chunk_size=chunk_size, accum_dtype=accum_dtype, recompute=recompute, backend=backend,
    )  # fmt: skip
    return loss_or_distillation_stats(
        autograd.apply("vocab_parallel_linear_jsd", jsd.OPERATOR, call)
    )


def check(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    student_bias: Tensor | None,
    teacher_bias: Tensor | None,
    **arguments: Any,
) -> Call:
    teacher = Head(teacher_input, teacher_weight, teacher_bias)
    return check_shard(
        _check_local, student_input, student_weight, linear_bias=student_bias, teacher=teacher,
        **arguments,
    )  # fmt: skip


def _check_local(
    input: Tensor, weight: Tensor, target: Any, bias: Any, teacher: Head, **values: Any
) -> Call:
    return jsd.check_linear_jsd(input, weight, *teacher[:2], target, bias, teacher.bias, **values)


def check_alone(**arguments: Any) -> Call:
    """Return the checks of a shard for `explain`, which may not ask the other ranks."""
    weight, target, sizes = (arguments[x] for x in ("student_weight", "target", "shard_sizes"))
    for name in ("student_input", "teacher_input"):
        check_known_layout(arguments[name], weight, target, sizes)
    return check(**arguments, gathers=False)
