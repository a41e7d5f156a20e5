"""The Jensen-Shannon divergence of a student from a teacher, with or without their heads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flce.backends import divergence
from flce.operands import GradientDtypes, Head, Mixture
from flce.ops import checks
from flce.ops.operator import Dtypes, Forward, LossOperator, Tensors, as_rows
from flce.ops.reduction import divergence_scale
from flce.options import Backend, ChunkSize, DivergenceOptions, Reduction


class _Divergence(LossOperator[DivergenceOptions]):
    """Nothing of forward would shorten backward, so it is the same pass with other upstream."""

    def stores(self, needed: list[bool], options: DivergenceOptions) -> bool:
        # In float16, gradients made ahead of the loss scale would underflow.
        return options.reduction != "none" and options.compute_dtype != torch.float16

    def backward(
        self,
        tensors: Tensors,
        options: DivergenceOptions,
        state: Tensor,
        upstream: Tensor,
        wanted: Dtypes,
    ) -> Tensors:
        return self.forward(tensors, options, upstream, wanted).stored

    def run(
        self,
        trained: Tensors,
        target: Tensor | None,
        teacher: Tensors,
        shape: torch.Size,
        options: DivergenceOptions,
    ) -> Tensor:
        target = None if target is None else target.long().flatten()
        teacher = [None if tensor is None else tensor.detach() for tensor in teacher]
        scale = divergence_scale(trained[0], target, options)
        loss = self((*trained, target, *teacher), scale, options)[0]
        return loss.view(shape) if options.reduction == "none" else loss


class _Jsd(_Divergence):
    def forward(
        self, tensors: Tensors, options: DivergenceOptions, upstream: Tensor | None, wanted: Dtypes
    ) -> Forward:
        log_q, target, log_p = tensors
        loss, gradient = divergence.jsd(
            log_q, log_p, Mixture.of(target, options), options, upstream
        )
        return Forward(loss, stored=[gradient])


class _LinearJsd(_Divergence):
    def forward(
        self, tensors: Tensors, options: DivergenceOptions, upstream: Tensor | None, wanted: Dtypes
    ) -> Forward:
        student, teacher = Head(*tensors[:3]), Head(*tensors[4:])
        loss, gradients = divergence.linear_jsd(
            student,
            teacher,
            Mixture.of(tensors[3], options),
            options,
            upstream,
            GradientDtypes(*wanted),
        )
        return Forward(loss, stored=gradients)

    def flops(self, shapes: Sequence[Any], gradients: Sequence[bool]) -> int:
        return 2 * shapes[0][0] * (shapes[1].numel() * (1 + sum(gradients[:2])) + shapes[5].numel())


JSD = _Jsd(
    "jsd", DivergenceOptions, trained="Tensor log_q", constant="Tensor? target, Tensor log_p"
)
LINEAR_JSD = _LinearJsd(
    "linear_jsd",
    DivergenceOptions,
    trained="Tensor student_input, Tensor student_weight, Tensor? student_bias",
    constant="Tensor? target, Tensor teacher_input, Tensor teacher_weight, Tensor? teacher_bias",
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
    checks.check_classes("log_q", log_q)
    checks.check_tensor("log_p", log_p, checks.FLOATS, log_q.device, log_q.shape)
    if target is not None:
        checks.check_target(target, log_q)
    options = checks.make_options(
        DivergenceOptions, log_q.dtype, teacher_dtype=log_p.dtype, reduction=reduction,
        ignore_index=ignore_index, backend=backend, beta=beta,
    )  # fmt: skip
    checks.check_teacher_dtype("log_p", options)
    return JSD.run([as_rows(log_q)], target, [as_rows(log_p)], log_q.shape[:-1], options)


def linear_jsd(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    target: Tensor | None = None,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    student_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    student_softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    chunk_size: ChunkSize = None,
    accum_dtype: torch.dtype | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Compute `jsd` between the softmaxes of two heads, chunk by chunk, from unrounded logits.

    Args:
        student_input: Hidden states, `(..., H)`.
        student_weight: The head, `(V, H)`.
        teacher_input: Hidden states of the same tokens. Their size and dtype may differ.
        teacher_weight: The teacher's head, over the same vocabulary. The teacher gets no gradient.
        temperature: Divides both sides' logits, after their bias, scale and softcap.

    The other arguments are those of `jsd` and, for each side, of `linear_cross_entropy`.
    """
    student, dtype = checks.check_head(
        Head(student_input, student_weight, student_bias),
        ("student_input", "student_weight", "student_bias"),
    )
    teacher, teacher_dtype = checks.check_head(
        Head(teacher_input, teacher_weight, teacher_bias),
        ("teacher_input", "teacher_weight", "teacher_bias"),
        student_input.device,
    )
    options = checks.make_options(
        DivergenceOptions,
        dtype,
        teacher_dtype=teacher_dtype,
        reduction=reduction,
        ignore_index=ignore_index,
        backend=backend,
        beta=beta,
        temperature=temperature,
        student_logit_scale=student_logit_scale,
        student_softcap=student_softcap,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
        accum_dtype=accum_dtype,
        chunk_size=chunk_size,
    )
    checks.check_teacher_dtype("teacher_input", options)
    shape, hidden = student_input.shape[:-1], teacher_weight.shape[1]
    checks.check_tensor("teacher_input", teacher_input, checks.FLOATS, shape=(*shape, hidden))
    vocab = student_weight.shape[0]
    checks.check_tensor("teacher_weight", teacher_weight, checks.FLOATS, shape=(vocab, hidden))
    if target is not None:
        checks.check_target(target, student_input)
    trained = (as_rows(student_input), student_weight, student.bias)
    constant = (as_rows(teacher_input), teacher_weight, teacher.bias)
    return LINEAR_JSD.run(trained, target, constant, shape, options)
