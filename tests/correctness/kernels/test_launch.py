"""A program hands its compiled kernels the arguments that the JIT wrapper would."""

import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
from harness import FUSED, loss_options, make_batch, on_routes, planned

from flce import _compat
from flce.kernels import launch
from flce.kernels.launch import Tiled
from flce.kernels.program import with_addresses
from flce.linear.engines import tiled_program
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
def test_buffers_become_their_addresses(route, names):
    batch = make_batch(route.dtype, 300, bias=True)
    plan = planned(batch, "triton", chunk_size=128, **loss_options(names, batch.target, 300))
    program = tiled_program.program(plan.passes[-1])
    memory, known = {owner: torch.empty(16) for owner in program.owners}, {}
    bases = {owner: tensor.data_ptr() for owner, tensor in memory.items()}
    for each in program.launches:
        assert_bound(each.arguments, with_addresses(each.arguments, bases, known), memory)


def test_this_tritons_launcher_splits_into_its_two_halves(monkeypatch):
    from triton.backends.nvidia import driver

    monkeypatch.setattr(type(triton.runtime.driver), "active", None)  # it needs a GPU
    launched, launcher = [], object.__new__(driver.CudaLauncher)
    signature = {"count": "i32", "matrix": "tensordesc<bf16[16, 16]>"}
    launcher.launch = driver.wrap_handle_tensordesc(lambda *x: launched.append(x), signature, [])
    for name in driver.CudaLauncher.__call__.__code__.co_names:
        vars(launcher).setdefault(name, 0)
    matrix = Buffer("matrix", torch.bfloat16, (32, 32))
    arguments = (1, 1, 1, 0, 0, (), None, None, None, 7, Tiled(matrix, 16, 16).descriptor(matrix))
    expand, native = _compat._split_launcher(launcher)
    expanded = expand(*arguments)
    assert not launched
    native(*expanded)
    launcher(*arguments)
    assert launched[0] == launched[1]

    tensor = torch.empty(1)
    is_alive = weakref.ref(tensor)
    expand(*arguments[:-2], tensor, arguments[-1])
    del tensor
    assert is_alive() is None

    launcher.gsan_enabled = True
    assert _compat._split_launcher(launcher) == (None, None)


def test_threads_never_get_each_others_launchers(monkeypatch):
    imported = {}  # as in Triton 3.6, where each launcher is a module of the same name

    def import_launcher(kernel):
        imported["launcher"] = kernel
        time.sleep(0.001)
        return imported["launcher"]

    monkeypatch.setattr(type(triton.runtime.driver), "active", mock.Mock())
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(launch, "_loaded", {})
    monkeypatch.setattr(_compat, "build_launcher", import_launcher)
    monkeypatch.setattr(_compat, "LoadedKernel", import_launcher)
    programs = [[mock.Mock() for _ in range(8)] for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        loaded = list(pool.map(launch.load_kernels, programs, [0] * 4))
    assert loaded == [[each.compile() for each in program] for program in programs]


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
