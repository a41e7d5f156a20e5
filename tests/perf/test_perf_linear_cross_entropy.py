"""Time, memory and error of linear_cross_entropy, beside the bare GEMMs of each shape."""

import functools
import itertools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import flce
from flce import reference
from flce.bench.accuracy import errors, loss_case
from flce.bench.operations.linear_cross_entropy import eager, floor, make_inputs
from flce.bench.workloads import Workload, loss_step

CUDA = torch.device("cuda")
LLAMA_HEAD = (4096, 128256)
SHAPES = [
    (16384, *LLAMA_HEAD),
    (4096, *LLAMA_HEAD),
    (16384, 3584, 256000),
    (32768, 768, 128256),
    (16384, 768, 50257),
]
LOSS_OPTIONS = ("reduction", "softcap", "z_loss", "label_smoothing")


def beside_the_floor(inputs, mode="full", dtype=torch.float32, **options):
    function = functools.partial(flce.linear_cross_entropy, **options)
    of_the_loss = {name: options[name] for name in LOSS_OPTIONS if name in options}
    plain = functools.partial(reference.linear_cross_entropy, **of_the_loss)
    return loss_case(function, plain, inputs, floor(inputs, mode), mode, dtype=dtype)


def beside_eager(workload, **options):
    """The host sets the pace here, so the calibration is host-bound too, and hosts differ more."""
    inputs = make_inputs(workload, CUDA)
    function = functools.partial(flce.linear_cross_entropy, **options)
    return loss_case(function, eager, inputs, loss_step(eager, inputs, "full")) | {
        "time_limit": 0.3
    }


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_default(gate, shape):
    gate(**beside_the_floor(make_inputs(Workload(*shape), CUDA)))


def test_many_chunks(gate):
    """Its 20 chunks add up dW in float32. In bfloat16, each would round it again."""
    gate(**beside_the_floor(make_inputs(Workload(131072, 576, 49152), CUDA)))


def test_forward_only(gate):
    gate(**beside_the_floor(make_inputs(Workload(*SHAPES[0]), CUDA), "no-grad-forward"))


def test_half_ignored(gate):
    gate(**beside_the_floor(make_inputs(Workload(*SHAPES[0], ignored=0.5), CUDA)))


def test_nine_tenths_ignored(gate):
    gate(**beside_the_floor(make_inputs(Workload(*SHAPES[0], ignored=0.9), CUDA)))


def test_last_chunk_that_needs_split_k(gate):
    """Unsplit, its counted tokens would fill 1.2 waves of dgrad."""
    gate(**beside_the_floor(make_inputs(Workload(*SHAPES[1], ignored=0.22), CUDA)))


@pytest.mark.parametrize("spread", [1, 4], ids=["flat", "peaked"])
def test_fp8(gate, spread):
    input, head, target = make_inputs(Workload(8192, *LLAMA_HEAD), CUDA)
    head = (spread * head.detach()).requires_grad_()
    gate(**beside_the_floor((input, head, target), grad_precision="fp8"))


def test_z_loss(gate):
    gate(**beside_the_floor(make_inputs(Workload(*SHAPES[1]), CUDA), z_loss=1e-4))


def test_label_smoothing(gate):
    gate(**beside_the_floor(make_inputs(Workload(*SHAPES[1]), CUDA), label_smoothing=0.1))


def test_frozen_head(gate):
    """It takes the vocabulary in slices."""
    input, head, target = make_inputs(Workload(*SHAPES[1]), CUDA)
    gate(**beside_the_floor((input, head.detach(), target)))


def test_recompute(gate):
    gate(**beside_the_floor(make_inputs(Workload(*SHAPES[0]), CUDA), recompute=True))


def test_under_a_checkpoint(gate):
    def checkpointed(*inputs):
        return checkpoint(flce.linear_cross_entropy, *inputs, use_reentrant=False)

    inputs = make_inputs(Workload(*SHAPES[1]), CUDA)
    gate(**loss_case(checkpointed, eager, inputs, floor(inputs, "full")))


def test_in_place(gate):
    gate(**beside_the_floor(make_inputs(Workload(2048, *LLAMA_HEAD), CUDA)))


def test_two_passes(gate):
    gate(**beside_the_floor(make_inputs(Workload(8192, 2048, 128256), CUDA), max_scratch="least"))


@pytest.mark.parametrize("max_scratch", [None, "least"], ids=["default", "least"])
def test_a_new_n_in_every_call(gate, max_scratch):
    """The sizes fill the same tiles, so the GPU's work is the same. No shape recurs soon."""
    input, head, target = inputs = make_inputs(Workload(2048, 2048, 128256), CUDA)
    shapes = itertools.cycle([(*[1] * ones, n) for ones in range(8) for n in range(2048, 1920, -1)])
    function = functools.partial(flce.linear_cross_entropy, max_scratch=max_scratch)

    def step():
        shape = next(shapes)
        rows = input.detach()[: shape[-1]].view(*shape, -1).requires_grad_()
        labels = target[: shape[-1]].view(shape)
        torch.autograd.grad(function(rows, head, labels), (rows, head))

    gate(step, floor(inputs, "full"), errors=lambda: errors(function, eager, inputs))


def test_softmax_kept_until_backward(gate):
    inputs = make_inputs(Workload(2048, *LLAMA_HEAD), CUDA)
    gate(**beside_the_floor(inputs, reduction="none", max_scratch=2**30))


def test_softcap_with_bias(gate):
    input, head, target = make_inputs(Workload(*SHAPES[1]), CUDA)
    inputs = (input, head, torch.randn_like(head[:, 0]).requires_grad_(), target)

    def capped(loss, input, head, bias, target):
        return loss(input, head, target, linear_bias=bias, softcap=30.0)

    function, plain = (functools.partial(capped, x.linear_cross_entropy) for x in (flce, reference))
    gate(**loss_case(function, plain, inputs, floor(inputs, "full")))


def test_softcap_with_confident_targets(gate):
    """Each token's loss is a small difference of logits near the cap, so it shows tanh's error.

    A mean would average that error away, and the rounding of the gradients hides it.
    """
    noise, head, target = make_inputs(Workload(16384, 576, 49152), CUDA)
    input = (5 * noise + 40 * head[target]).detach().requires_grad_()
    inputs = (input, head, target)
    gate(**beside_the_floor(inputs, dtype=torch.float64, softcap=30.0, reduction="none"))


def test_float16(gate):
    gate(**beside_the_floor(make_inputs(Workload(*SHAPES[1], torch.float16), CUDA)))


def test_float16_with_a_loss_scale(gate):
    def scaled(loss):
        return lambda *inputs: 65536 * loss(*inputs)

    inputs = make_inputs(Workload(8192, *LLAMA_HEAD, torch.float16), CUDA)
    losses = map(scaled, (flce.linear_cross_entropy, reference.linear_cross_entropy))
    gate(**loss_case(*losses, inputs, floor(inputs, "full")))


@pytest.mark.parametrize(
    ("ignored", "options"),
    [
        (0.0, {}),
        (0.5, {"max_counted": "count"}),
        (0.0, {"max_scratch": 2**26}),
        (0.0, {"softcap": 30.0, "label_smoothing": 0.1}),
    ],
    ids=["default", "half counted", "64 MiB", "softcap with smoothing"],
)
def test_cublas(gate, ignored, options):
    inputs = make_inputs(Workload(8192, *LLAMA_HEAD, ignored=ignored), CUDA)
    gate(**beside_the_floor(inputs, backend="cublas", **options))


def test_small_call_over_cublas(gate):
    gate(**beside_eager(Workload(512, 576, 49152), backend="cublas"))


@pytest.mark.parametrize(
    "workload",
    [Workload(512, 576, 49152), Workload(1024, 896, 151936, ignored=0.6)],
    ids=["small model", "small masked batch"],
)
def test_small_calls(gate, workload):
    gate(**beside_eager(workload))


def test_launch_bound(gate):
    gate(**beside_eager(Workload(256, 256, 4096)))
