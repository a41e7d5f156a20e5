"""Calls of `linear_jsd`, and their comparison with float64."""

import torch
from harness import (
    CUBLAS_BF16,
    GRADIENT_BOUND,
    PORTABLE,
    assert_near,
    loss_and_gradients,
    make_batch,
    on_routes,
    poisoned_memory,
)

import flce
from flce import reference

both_backends = on_routes(CUBLAS_BF16, PORTABLE)
STUDENT = ("student_input", "student_weight", "student_bias")
OPTIONS = {
    "temperature": 2.5,
    "student_logit_scale": 1.7,
    "student_softcap": 4.0,
    "teacher_logit_scale": 0.6,
    "teacher_softcap": 3.0,
    "student_bias": True,
    "teacher_bias": True,
    "beta": 0.2,
}


def make_call(dtype, tokens=10, vocab=100, hidden=24, **options):
    """Return the arguments of a call. The teacher's hidden size differs from the student's."""
    student = make_batch(dtype, tokens, hidden, vocab, options.get("student_bias"), ignored=0)
    teacher = make_batch(dtype, tokens, hidden + 9, vocab, options.get("teacher_bias"))
    student.target.view(-1)[1::4] = -100
    return {
        **options,
        **dict(zip(STUDENT, (student.input, student.head, student.bias), strict=True)),
        "teacher_input": teacher.input,
        "teacher_weight": teacher.head,
        "teacher_bias": teacher.bias,
        "target": student.target,
    }


def results_of(function, call, upstream=None, dtype=None, trained=STUDENT):
    def floating(value):
        return isinstance(value, torch.Tensor) and value.is_floating_point()

    call = {k: v.detach().to(dtype) if floating(v) else v for k, v in call.items()}
    leaves = [call[name].requires_grad_() for name in trained if call[name] is not None]
    return loss_and_gradients(function(**call), leaves, upstream)


def run(call, route, upstream=None, trained=STUDENT, **execution):
    with poisoned_memory():
        call = {**call, **execution, "backend": route.backend}
        return results_of(flce.linear_jsd, call, upstream, trained=trained)


def assert_results(results, call, dtype, upstream=None, trained=STUDENT, loss_bound=None):
    """No allowance for eager's error: the logits are never rounded."""
    exact = results_of(reference.linear_jsd, call, upstream, torch.float64, trained)
    loss_dtype = torch.promote_types(dtype, torch.float32)
    assert results[0].dtype == loss_dtype
    assert_near(results[0], exact[0], loss_bound or GRADIENT_BOUND[loss_dtype], what="loss")
    for actual, expected in zip(results[1:], exact[1:], strict=True):
        assert_near(actual, expected, GRADIENT_BOUND[dtype], what="gradient")


def check(call, route, upstream=None, trained=STUDENT, **execution):
    tensors = [value for value in call.values() if isinstance(value, torch.Tensor)]
    before = [tensor.clone() for tensor in tensors]
    results = run(call, route, upstream, trained, **execution)
    assert all(map(torch.equal, before, tensors))
    assert_results(results, call, route.dtype, upstream, trained)
