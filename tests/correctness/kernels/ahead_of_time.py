"""Compile what small calls would launch, for a GPU that need not be there.

Run as a script, without TRITON_INTERPRET: `ahead_of_time.py sm_90`. It prints one JSON list
with the resources of each kernel variant, and the call that first needed it.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

sys.path.insert(0, str(Path(__file__).parents[2] / "perf"))

from static_gate import absent_gpu
from static_gate.compiled import resources, waits_for_each_product

import flce

VOCAB, HIDDEN = 20001, 128
SAMPLED = dict(grad_precision="sampled", grad_samples=128)


def leaf(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def vector(size, dtype=torch.float32, shift=0):
    return torch.empty(shift + size, dtype=dtype, device="meta")[shift:]


def labels(tokens, shift=0):
    return vector(tokens, torch.int64, shift)


def linear(tokens, dtype=torch.bfloat16, bias=False, shift=0, **options):
    head = (leaf(tokens, HIDDEN, dtype=dtype), leaf(VOCAB, HIDDEN, dtype=dtype))
    options["linear_bias"] = leaf(VOCAB, dtype=dtype) if bias else None
    return flce.linear_cross_entropy(*head, labels(tokens, shift), **options)


def usual_losses(tokens, shift):
    logits, head = leaf(shift + tokens, VOCAB)[shift:], (leaf(tokens, HIDDEN), leaf(VOCAB, HIDDEN))
    target, weights = labels(tokens, shift), vector(tokens, shift=shift)
    yield linear(tokens, shift=shift, chunk_size=128)
    yield linear(tokens, shift=shift, chunk_size=128, recompute=True)
    yield flce.cross_entropy(logits, target, token_weights=weights)
    yield flce.jsd(logits, logits, target)
    yield flce.linear_jsd(*head, *head, target, chunk_size=128)
    yield flce.linear_jsd(*head, *head, target, chunk_size=128, cross_entropy_weight=0.5, divisor=9)
    yield flce.linear_jsd(*head, *head, target, chunk_size=128, beta=1, token_weights=weights)
    yield flce.linear_topk(*head, 5, chunk_size=128).logprobs


def weighted(scores):
    return (scores.logprobs.sum(-1) + scores.entropy).sum()


def scored_losses(tokens, shift):
    head = (leaf(tokens, HIDDEN), leaf(VOCAB, HIDDEN))
    ids, temperature = labels(3 * tokens, shift).view(tokens, 3), vector(tokens, shift=shift)
    options = dict(temperature=temperature, entropy=True, chunk_size=128)
    yield flce.linear_objective(*head, ids, weighted, **options)[0]


def default_losses(tokens):
    """On a large head, N decides between all the default schedules."""
    input, head, target = leaf(tokens, 2048), leaf(128256, 2048), labels(tokens)
    yield flce.linear_cross_entropy(input, head, target)
    yield flce.linear_cross_entropy(input, head.detach(), target)
    yield flce.linear_cross_entropy(input, head, target, reduction="none")


def fp8_losses(tokens):
    input, head, target = leaf(tokens, 4096), leaf(128256, 4096), labels(tokens)
    yield flce.linear_cross_entropy(input, head, target, grad_precision="fp8")


def sampled_losses(tokens, shift=0):
    yield linear(tokens, shift=shift, **SAMPLED)


def rare_sampled_losses():
    yield linear(100, torch.float16, bias=True, label_smoothing=0.1, **SAMPLED)
    yield linear(100, torch.float32, **SAMPLED)
    head = (leaf(100, HIDDEN), leaf(VOCAB, HIDDEN))
    capped = dict(softcap=30.0, temperature=vector(100), entropy=True, **SAMPLED)
    yield weighted(flce.linear_logprobs(*head, labels(300).view(100, 3), **capped))


def rare_losses():
    options = dict(bias=True, weight=vector(VOCAB), logit_scale=0.5, z_loss=1e-4, return_stats=True)
    yield linear(100, label_smoothing=0.1, **options).loss
    yield linear(100, torch.float16, softcap=30.0, label_smoothing=0.1, **options).loss
    yield linear(100, torch.float16)
    yield linear(100, torch.float16, backend="cublas")
    yield linear(100, torch.float32, max_counted=50)
    yield linear(3000, max_scratch="least", softcap=30.0, **options).loss
    logits, head = leaf(100, VOCAB), (leaf(100, HIDDEN), leaf(VOCAB, HIDDEN))
    yield flce.cross_entropy(logits, labels(100), softcap=30.0)
    yield flce.jsd(logits, logits, beta=1e-3)
    yield flce.linear_logprobs(*head, labels(100), entropy=True).logprobs
    heads = (leaf(600, HIDDEN), head[1]) * 2
    mixed = dict(cross_entropy_weight=0.5, student_bias=leaf(VOCAB), student_softcap=30.0)
    yield flce.linear_jsd(*heads, labels(600), max_scratch="least", beta=1e-3, **mixed)
    yield shard_loss()


def shard_loss():
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    head = (leaf(100, HIDDEN), leaf(VOCAB, HIDDEN))
    return flce.vocab_parallel_linear_cross_entropy(*head, labels(100), shard_sizes=[VOCAB] * 2)


def rare_products():
    """Options sit in the fused products' epilogues, where they could outgrow shared memory."""
    options = dict(bias=True, weight=vector(VOCAB), logit_scale=0.5, z_loss=1e-4, return_stats=True)
    head = (leaf(100, HIDDEN), leaf(VOCAB, HIDDEN))
    yield linear(100, softcap=30.0, **options).loss
    yield linear(100, softcap=30.0, recompute=True, **options).loss
    yield flce.linear_logprobs(*head, labels(100), entropy=True).entropy
    capped = dict(softcap=30.0, temperature=vector(100), entropy=True)
    yield flce.linear_objective(*head, labels(100), weighted, **capped)[0]
    yield weighted(flce.linear_logprobs(*head, labels(300).view(100, 3), **capped))
    yield linear(100, torch.float16, softcap=30.0, recompute=True, **options).loss
    sides = dict(student_bias=leaf(VOCAB), student_softcap=30.0, teacher_bias=leaf(VOCAB))
    for beta in (0, 0.5):
        yield flce.linear_jsd(*head, *head, beta=beta, return_stats=True, **sides).loss
    yield flce.linear_topk(*head, 1024, softcap=30.0, temperature=vector(100)).logprobs
    yield flce.linear_jsd(*head, *head, backend="cublas")
    wide = (leaf(8192, 4096), leaf(VOCAB, 4096), labels(8192))
    smoothed = dict(label_smoothing=0.1, weight=vector(VOCAB), accum_dtype=torch.float32)
    yield flce.linear_cross_entropy(*wide, grad_precision="fp8", **smoothed)
    yield flce.linear_objective(*wide, weighted, entropy=True, grad_precision="fp8")[0]


def calls(architecture):
    """Yield a name, and its losses. "again" differs from "usual" in N and alignment alone."""
    yield "usual", usual_losses(100, 0)
    yield "usual", scored_losses(100, 0)
    yield "usual", sampled_losses(100)
    if architecture in ("sm_80", "sm_90"):  # what N changes is the same on a whole route
        for shift, tokens in enumerate((1, 16, 129, 257, 1024, 1300)):
            yield "again", usual_losses(tokens, shift)
            yield "again", sampled_losses(tokens**2 // 16 + 1, shift)
        for shift, tokens in enumerate((1, 129, 1300)):
            yield "again", scored_losses(tokens, shift)
        yield "usual", default_losses(700)
        for tokens in (1, 300, 513, 1000, 1500, 2048, 2049, 5000, 20000, 60001):
            yield "again", default_losses(tokens)
    yield "rare", rare_losses()
    yield "rare", rare_sampled_losses()
    if architecture == "sm_90":
        yield "usual", fp8_losses(4096)
        for tokens in (1, 6001, 60001):
            yield "again", fp8_losses(tokens)
        yield "rare", rare_products()


def compile_all(architecture):
    """Return each compiled kernel with the name of the call that first needed it."""
    absent_gpu.install(architecture)
    kernels, variants = {}, {}
    for name, losses in calls(architecture):
        with absent_gpu.Trace() as trace:
            for loss in losses:
                loss.backward(torch.ones_like(loss))
        for launch in (*trace.launches, *trace.prepared):
            kernel = launch.compile()
            assert variants.setdefault(launch.variant(), kernel) is kernel, kernel.name
            kernels.setdefault(kernel, name)
    return kernels


if __name__ == "__main__":
    kernels = compile_all(sys.argv[1])
    rows = [
        {"call": name, **resources(kernel), "serialized": waits_for_each_product(kernel)}
        for kernel, name in kernels.items()
    ]
    print(json.dumps(rows))
