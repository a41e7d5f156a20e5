"""The buffers that a loss needs on every backend: its operands and its results."""

import torch

from flce.operands import (
    SAVED_OF_A_DIVERGENCE,
    Array,
    Criterion,
    Distillation,
    GatheredTargets,
    Gradients,
    Head,
    Mean,
    Mixture,
    Results,
    TokenResults,
    Totals,
    Transform,
)
from flce.problem import Layout, Problem
from flce.runtime.workspace import SCRATCH, Allocator, Buffer, Workspace


def cross_entropy_workspace(
    problem: Problem, memory: Allocator, head: Head, made: Results, smoothing_owner: str = SCRATCH
) -> Workspace:
    """`made` has the buffers of the results."""
    operands, options, wide = problem.operands, problem.options, problem.options.loss_dtype
    target, factors = (
        memory.dense(operands.target, torch.int64),
        memory.dense(operands.score_factors),
    )
    if options.objective:
        factors = memory.per_token(wide, 2)
    targets = None
    if problem.k_targets:
        target = memory.per_token(torch.int64)  # each token's first counted id
        gradient = memory.dense(operands.gather_gradient, wide)
        targets = GatheredTargets(
            memory.dense(operands.gather_ids, torch.int64),
            made.loss or memory.dense(operands.gather_logprobs, wide),
            memory.per_token(wide, problem.k_targets) if options.objective else gradient,
        )
    class_weight = memory.dense(operands.class_weight, wide)
    vocab = options.vocab or (len(head.weight) if head.weight else head.input.shape[1])
    weights = mean_weight = whole_bias = None
    if options.label_smoothing and (class_weight or head.bias):
        weights, mean_weight = memory.new(wide, vocab, owner=smoothing_owner), memory.new(wide)
        whole_bias = memory.new(wide, vocab) if options.shards and head.bias else None
    criterion = Criterion(
        target, options.ignore_index, class_weight, memory.dense(operands.token_weights, wide),
        float(options.label_smoothing) or None, weights, mean_weight, float(options.z_loss) or None,
        factors,
    )  # fmt: skip
    transform = Transform.of(head.bias, *options.scale_and_cap)
    return _workspace(problem, memory, head, target, class_weight, made)._replace(
        transform=transform._replace(temperatures=memory.dense(operands.temperatures, wide)),
        criterion=criterion, targets=targets, whole_bias=whole_bias, unit=made.unit,
        samples=made.samples or memory.dense(operands.samples),
        offsets=made.samples and memory.in_place(Layout.dense("offsets", wide)),
    )  # fmt: skip


def divergence_workspace(
    problem: Problem, memory: Allocator, student: Head, teacher: Head, made: Results
) -> Workspace:
    options, target = problem.options, memory.dense(problem.operands.target, torch.int64)
    weight = float(options.cross_entropy_weight)
    of_student = options.tempered(options.student_logit_scale, options.student_softcap)
    of_teacher = options.tempered(options.teacher_logit_scale, options.teacher_softcap)
    distillation = Distillation(
        Transform.of(student.bias, *of_student),
        Transform.of(teacher.bias, *of_teacher),
        float(options.temperature),
        Mixture.of(target, options),
        *((weight, 1 - weight) if weight else (None, None)),
    )
    wide, workspace = options.loss_dtype, _workspace(problem, memory, student, target, None, made)
    if problem.is_backward:  # it is forward's pass again, so it writes the losses too
        workspace = workspace._replace(results=TokenResults(memory.per_token(wide), None))
    workspace = workspace._replace(teacher=teacher, distillation=distillation)
    if student.weight is None:
        return workspace
    token_weights = memory.dense(problem.operands.token_weights, wide)
    return workspace._replace(
        transform=distillation.student,
        criterion=Criterion(target, options.ignore_index, token_weights=token_weights),
        softmaxes=memory.per_token(wide, SAVED_OF_A_DIVERGENCE),
    )


def _workspace(
    problem: Problem, memory: Allocator, head: Head, target: Array, weight: Array, made: Results
) -> Workspace:
    operands, options, wide = problem.operands, problem.options, problem.options.loss_dtype
    gradients = Gradients(*made[-3:])
    grad_output: Array
    if problem.is_backward:
        given, results = operands.grad_output, TokenResults(None, memory.dense(operands.softmax))
        is_strided = given.token_stride is not None
        grad_output = memory.in_place(given) if is_strided else memory.copy(given, given.dtype)
        return Workspace(head, target, results, gradients, grad_output)
    is_reduced, has_one_target = options.reduction != "none", not problem.k_targets
    token_loss = made.loss if has_one_target and not is_reduced else memory.per_token(wide)
    mean = totals = grad_output = None
    if made.scale:
        divisor = memory.dense(operands.divisor)
        mean = Mean(target, options.ignore_index, weight, divisor, made.scale)
    if is_reduced or made.lse:
        negates = made.lse and options.scores and has_one_target and not options.top_k
        logprobs = made.loss if negates else None
        totals = Totals(
            token_loss, made.scale, made.loss if is_reduced else None, logprobs, made.softmax,
            made.lse, made.z_loss, made.counted,
        )  # fmt: skip
    if options.objective:
        grad_output = memory.per_token(wide)
    elif made.scale and (any(gradients) or made.softmax):
        grad_output = for_every_token(memory.new(wide) if made.unit else made.scale, problem.tokens)
    results = TokenResults(token_loss, made.softmax, made.argmax, made.entropy, made.divergence)
    return Workspace(head, target, results, gradients, grad_output, mean, totals)


def for_every_token(scalar: Buffer, tokens: int) -> Buffer:
    return Buffer(scalar.dtype, (tokens,), (0,), scalar.owner, scalar.offset, by_token=True)
