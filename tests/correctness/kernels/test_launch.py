"""A program hands its compiled kernels the arguments that the JIT wrapper would."""

import random
import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
from budgets import H100, explained_on, program_of
from harness import FUSED, loss_options, make_batch, on_routes, planned

from flce import _compat
from flce.runtime import launch, program
from flce.runtime.launch import Dynamic, TmaDescriptor
from flce.runtime.program import with_values
from flce.runtime.workspace import Buffer


def assert_bound(given, bound, memory):
    if isinstance(given, Buffer):
        assert bound == memory[given.owner].data_ptr() + given.offset
    elif isinstance(given, TmaDescriptor):
        assert_bound(given.matrix, bound.base.data_ptr(), memory)
        assert (*bound.shape, *bound.strides) == (*given.matrix.shape, *given.matrix.strides)
        assert tuple(bound.block_shape) == given.block
    elif isinstance(given, Dynamic):
        assert bound == 300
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
    recorded = program_of(plan.passes[-1], 300)
    memory, known = {owner: torch.empty(16) for owner in recorded.owners}, {}
    bases = {owner: tensor.data_ptr() for owner, tensor in memory.items()} | {launch.TOKENS: 300}
    for each in recorded.launches:
        assert_bound(each.arguments, with_values(each.arguments, bases, known), memory)


class Recording:
    """A kernel that lists what it is launched with, and counts how often it is made ready."""

    def __init__(self):
        self.launched, self.readied = [], 0

    def ready(self, grid, stream, arguments):
        self.readied += 1
        plain = [x.base if hasattr(x, "block_shape") else x for x in arguments]
        return self.launched.append, ((grid, plain),)


def test_a_run_readies_only_the_launches_whose_addresses_or_sizes_changed(monkeypatch):
    kernel, choose = Recording(), random.Random(0)
    monkeypatch.setattr(program, "load_kernels", lambda launches, *_: [kernel] * len(launches))
    for name, value in [
        ("triton_interprets", False),
        ("current_device", -1),
        ("current_stream", 0),
    ]:
        monkeypatch.setattr(_compat, name, lambda *_, value=value: value)
    (plan,) = explained_on(H100, 2048, 2048, frozen=True, max_scratch="least").passes
    steps = program_of(plan, 2048).steps
    reused, places = program.Program(steps), [torch.empty(16) for _ in range(30)]
    tensors = dict(zip(reused.owners, places, strict=False))

    def launched(each, tokens):
        kernel.launched.clear()
        each.run(plan.run_of(tokens)._replace(tensors=tensors))
        return list(kernel.launched)

    launched(reused, 2048)
    launched(reused, 2047)
    assert kernel.readied == len(steps) + 2, "only two kernels take N"
    for _ in range(20):
        tensors[choose.choice(reused.owners)] = choose.choice(places)
        tokens = choose.choice([2048, 2047, 1900])
        assert launched(reused, tokens) == launched(program.Program(steps), tokens)


def test_this_tritons_launcher_splits_into_its_two_halves(monkeypatch):
    from triton.backends.nvidia import driver

    monkeypatch.setattr(type(triton.runtime.driver), "active", None)  # it needs a GPU
    launched, launcher = [], object.__new__(driver.CudaLauncher)
    signature = {"count": "i32", "matrix": "tensordesc<bf16[16, 16]>"}
    launcher.launch = driver.wrap_handle_tensordesc(lambda *x: launched.append(x), signature, [])
    for name in driver.CudaLauncher.__call__.__code__.co_names:
        vars(launcher).setdefault(name, 0)
    matrix = Buffer(torch.bfloat16, (32, 32))
    arguments = (1, 1, 1, 0, 0, (), None, None, None, 7, TmaDescriptor(matrix, 16, 16).over(matrix))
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
    assert loaded == [[each.compile() for each in launches] for launches in programs]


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
