"""Calls of `linear_jsd`, and their comparison with float64."""

import functools

import torch
from harness import (
    CUBLAS_BF16,
    FUSED,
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

every_backend = on_routes(FUSED, CUBLAS_BF16, PORTABLE)
HEADS = ("student_input", "student_weight", "teacher_input", "teacher_weight")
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
    teacher = make_batch(dtype, tokens, hidden + 8, vocab, options.get("teacher_bias"))
    student.target.view(-1)[1::4] = -100
    return {
        **options,
        **dict(zip(STUDENT, (student.input, student.head, student.bias), strict=True)),
        "teacher_input": teacher.input,
        "teacher_weight": teacher.head,
        "teacher_bias": teacher.bias,
        "target": student.target,
    }


def as_trained(call, route):
    """Return the call's `explain`, the call itself, and the student's leaves."""
    leaves = {
        name: call[name].detach().requires_grad_() for name in STUDENT if call[name] is not None
    }
    options = {**call, **leaves, "backend": route.backend}
    heads = [options.pop(name) for name in (*HEADS, "target")]
    explain = functools.partial(flce.explain, *heads, of=flce.linear_jsd, **options)
    return explain, functools.partial(flce.linear_jsd, *heads, **options), [*leaves.values()]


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


def assert_stats(stats, call):
    """Compare a `DistillationStats` with float64."""
    wide = {k: v.double() if k.startswith(("student", "teacher")) and torch.is_tensor(v) else v
            for k, v in call.items()}  # fmt: skip
    plain = {"cross_entropy_weight": 0, "token_weights": None, "divisor": None, "reduction": "none"}
    assert_near(stats.divergence, reference.linear_jsd(**{**wide, **plain}).detach(), 1e-5)
    target = torch.zeros_like(stats.argmax) if call["target"] is None else call["target"]
    *_, entropy, argmax = reference.linear_logprobs(
        wide["student_input"], wide["student_weight"], target, linear_bias=wide["student_bias"],
        logit_scale=call.get("student_logit_scale", 1), softcap=call.get("student_softcap"),
        temperature=call.get("temperature", 1),
    )  # fmt: skip
    assert_near(stats.entropy, entropy.detach(), 1e-5)
    assert torch.equal(stats.argmax, argmax)
    assert not any(x.requires_grad for x in stats[1:])
