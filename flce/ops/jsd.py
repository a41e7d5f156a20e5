"""The Jensen-Shannon divergence of a student from a teacher, with or without their heads."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from flce.operands import RETURNED, Operands, Results, Wanted
from flce.ops import autograd, checks
from flce.ops.autograd import Call
from flce.ops.operators import Operator
from flce.ops.reduction import DistillationStats, loss_or_distillation_stats
from flce.ops.run import run_pass
from flce.options import (
    Backend,
    ChunkSize,
    DivergenceOptions,
    GradPrecision,
    MaxCounted,
    MaxScratch,
    Reduction,
)


def jsd(
    log_q: Tensor,
    log_p: Tensor,
    target: Tensor | None = None,
    *,
    beta: float = 0.5,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    backend: Backend = "auto",
) -> Tensor:
    """Compute `beta * KL(P || M) + (1 - beta) * KL(Q || M)`, with `M = beta * P + (1 - beta) * Q`.

    Args:
        log_q: The student's log-probabilities, `(..., V)`. Entries may be -inf.
        log_p: The teacher's, likewise. It gets no gradient.
        target: Labels, `(...)`, which only say which tokens to ignore.
        beta: The teacher's share. 0 means `KL(P || Q)`, and 1 means `KL(Q || P)`.
        ignore_index: The label of tokens that do not count.
        reduction: `"mean"` over the counted tokens, `"sum"`, or `"none"`: one value a token.
        backend: As in `linear_cross_entropy`.

    Returns:
        The loss in float32, or in float64 for float64 input.
    """
    call = check_jsd(
        log_q, log_p, target, beta=beta, ignore_index=ignore_index, reduction=reduction,
        backend=backend,
    )  # fmt: skip
    return autograd.apply("jsd", OPERATOR, call).loss


def check_jsd(log_q: Tensor, log_p: Tensor, target: Tensor | None, **values: Any) -> Call:
    checks.check_classes("log_q", log_q)
    checks.check_tensor("log_p", log_p, checks.FLOATS, log_q.device, log_q.shape)
    if target is not None:
        checks.check_target(target, log_q)
    options = checks.make_options(
        DivergenceOptions, log_q.dtype, teacher_dtype=log_p.dtype, **values
    )
    checks.check_backend_without_head(options)
    checks.check_teacher_dtype("log_p", options)
    return Call(Operands(log_q, target=target, teacher_input=log_p.detach()), options)


@overload
def linear_jsd(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    target: Tensor | None = ..., *, return_stats: Literal[False] = ..., **options: Any,
) -> Tensor: ...  # fmt: skip
@overload
def linear_jsd(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    target: Tensor | None = ..., *, return_stats: Literal[True], **options: Any,
) -> DistillationStats: ...  # fmt: skip
@overload
def linear_jsd(
    student_input: Tensor, student_weight: Tensor, teacher_input: Tensor, teacher_weight: Tensor,
    target: Tensor | None = ..., *, return_stats: bool, **options: Any,
) -> Tensor | DistillationStats: ...  # fmt: skip
def linear_jsd(  # type: ignore[misc]
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    target: Tensor | None = None,
    *,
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
    """Compute `jsd` between the softmaxes of two heads, chunk by chunk, from unrounded logits.

    Args:
        student_input: Hidden states, `(..., H)`.
        student_weight: The head, `(V, H)`.
        teacher_input: Hidden states of the same tokens. Their size and dtype may differ.
        teacher_weight: The teacher's head, over the same vocabulary. The teacher gets no gradient.
        target: Labels, `(...)`, which say which tokens to ignore. Without them all tokens count.
        beta: The teacher's share of the mixture. 0 means the forward `KL(teacher || student)`,
            and 1 means the reverse `KL(student || teacher)`.
        temperature: Divides both sides' logits, after their bias, scale and softcap.
        cross_entropy_weight: With a weight `a` in [0, 1], the loss is `a * CE + (1 - a) * JSD`.
            CE takes the student's logits before the temperature, and needs a target.
        return_stats: Return a `DistillationStats` instead of the loss alone. It costs no GEMM.
        grad_precision: Only None.

    The other arguments are those of `jsd` and, for each side, of `linear_cross_entropy`.

    Returns:
        The loss in float32, or in float64 for float64 input.
    """
    call = check_linear_jsd(
        student_input, student_weight, teacher_input, teacher_weight, target, student_bias,
        teacher_bias, divisor, token_weights, beta=beta, temperature=temperature,
        cross_entropy_weight=cross_entropy_weight, ignore_index=ignore_index,
        reduction=reduction, student_logit_scale=student_logit_scale,
        student_softcap=student_softcap, teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap, chunk_size=chunk_size, accum_dtype=accum_dtype,
        backend=backend, max_scratch=max_scratch, max_counted=max_counted,
        grad_precision=grad_precision, return_stats=return_stats, recompute=recompute,
    )  # fmt: skip
    return loss_or_distillation_stats(autograd.apply("linear_jsd", OPERATOR, call))


def check_linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    target: Tensor | None,
    student_bias: Tensor | None,
    teacher_bias: Tensor | None,
    divisor: float | Tensor | None = None,
    token_weights: Tensor | None = None,
    **values: Any,
) -> Call:
    names = ("student_input", "student_weight", "student_bias")
    dtype, autocast = checks.check_head(student_input, student_weight, student_bias, names)
    names = ("teacher_input", "teacher_weight", "teacher_bias")
    teacher_dtype, _ = checks.check_head(
        teacher_input, teacher_weight, teacher_bias, names, student_input.device
    )
    options = checks.make_options(
        DivergenceOptions, dtype, teacher_dtype=teacher_dtype, autocast=autocast, **values
    )
    checks.check_teacher_dtype("teacher_input", options)
    shape, hidden = student_input.shape[:-1], teacher_weight.shape[1]
    checks.check_tensor("teacher_input", teacher_input, checks.FLOATS, shape=(*shape, hidden))
    checks.check_same_vocabulary(student_weight.shape[0], teacher_weight.shape[0])
    if target is not None:
        checks.check_target(target, student_input)
    elif options.cross_entropy_weight > 0:
        raise ValueError("a cross_entropy_weight above 0 needs a target, got target=None")
    checks.check_token_weights(token_weights, student_input)
    as_tensor, as_number = checks.split_divisor(divisor, options.reduction, student_input.device)
    operands = Operands(
        student_input, student_weight, student_bias, target, None, token_weights, as_tensor,
        teacher_input=teacher_input.detach(), teacher_weight=teacher_weight.detach(),
        teacher_bias=None if teacher_bias is None else teacher_bias.detach(),
    )  # fmt: skip
    return Call(operands, options, as_number)


class Divergence(torch.autograd.Function):
    """Backward scales the gradients from forward, or else runs the whole pass again."""

    @staticmethod
    def forward(
        ctx: Any, student_input: Tensor, student_weight: Tensor | None, student_bias: Tensor | None,
        operands: Operands, wanted: Wanted, options: DivergenceOptions,
    ) -> tuple[Tensor | None, ...]:  # fmt: skip
        results = run_pass(operands, wanted, options)
        Divergence.save(ctx, operands, results, options)
        return results[:RETURNED]

    @staticmethod
    def save(ctx: Any, operands: Operands, results: Results, options: DivergenceOptions) -> None:
        ctx.function = "jsd" if operands.linear_weight is None else "linear_jsd"
        autograd.save(ctx, operands, results, options)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        autograd.refuse_double_backward(ctx.function)
        if grad_output is None:
            return autograd.NO_GRADIENTS
        return autograd.Backward(ctx, OPERATOR).gradients(grad_output)


OPERATOR = Operator("jsd", DivergenceOptions, Divergence)
