"""A program hands its compiled kernels the arguments that the JIT wrapper would."""

import subprocess
import sys

import pytest
import torch
from harness import FUSED, loss_options, make_batch, on_routes, planned

from flce.kernels.launch import Tiled
from flce.kernels.program import _Binder
from flce.linear.engines import fused
from flce.plan.buffers import Buffer


def assert_bound(given, bound, memory):
    if isinstance(given, Buffer):
        assert bound == memory[given.owner].data_ptr() + given.offset
    elif isinstance(given, Tiled):
        assert_bound(given.matrix, bound.base.data_ptr(), memory)
        assert (*bound.shape, *bound.strides) == (*given.matrix.shape, *given.matrix.strides)
        assert tuple(bound.block_shape) == given.block
    elif isinstance(given, tuple):
        for pair in zip(given, bound, strict=True):
            assert_bound(*pair, memory)
    else:
        assert bound is given


@on_routes(FUSED)
@pytest.mark.parametrize("names", [["weight", "label_smoothing"], ["recompute", "softcap"]])
def test_each_run_binds_its_own_addresses(route, names):
    batch = make_batch(route.dtype, 300, bias=True)
    plan = planned(batch, "triton", chunk_size=128, **loss_options(names, batch.target, 300))
    launches = fused.program(plan.passes[-1]).launches
    binder = _Binder(launches)
    memories = [{owner: torch.empty(16) for owner in binder.owners} for _ in range(2)]
    for memory, bound in [(memory, binder.bind(memory)) for memory in memories]:
        for launch, arguments in zip(launches, bound, strict=True):
            assert_bound(launch.arguments, arguments[: len(launch.arguments)], memory)


COUNTING_COMPILATIONS = """
import torch, triton, flce
compiled, launched = [], []
triton.knobs.runtime.jit_post_compile_hook = lambda **about: compiled.append(about["repr"])

def train(tokens, shift):
    head = torch.randn(1001, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    hidden = head.new_ones(shift + 64 * tokens)[shift:].view(tokens, 64).requires_grad_()
    labels = torch.randint(1001, (shift + tokens,), device="cuda")[shift:]
    weights = torch.rand(shift + tokens, device="cuda")[shift:]
    options = {"chunk_size": 256, "token_weights": weights}
    flce.linear_cross_entropy(hidden, head, labels, z_loss=0.1 + shift, **options).backward()
    flce.linear_cross_entropy(hidden, head, labels, backend="cublas", **options).backward()
    flce.linear_logprobs(hidden, head, labels, chunk_size=256).logprobs.backward(weights)
    flce.cross_entropy(hidden @ head.T, labels, reduction="none").backward(weights)

train(100, 0)
first = len(compiled)
for shift, tokens in enumerate([1, 16, 257, 2048, 2049, 70000]):
    train(tokens, shift)
assert first and compiled[first:] == [], compiled[first:]
triton.knobs.runtime.launch_enter_hook.add(launched.append)
train(100, 0)
assert len(launched) > 20, "a profiler's hook sees the launches"
torch.cuda.synchronize()
"""


@pytest.mark.gpu
def test_a_new_n_or_alignment_compiles_nothing():
    run = subprocess.run(
        [sys.executable, "-c", COUNTING_COMPILATIONS], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
