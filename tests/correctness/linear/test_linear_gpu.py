"""What only a GPU can show: real sizes, streams, graphs, syncs and device asserts."""

import functools
import subprocess
import sys

import pytest
import torch
from harness import (
    CUBLAS_BF16,
    CUBLAS_HALF,
    FAST_ROUTES,
    FUSED,
    FUSED_HALF,
    GRADIENT_BOUND,
    Batch,
    assert_near,
    assert_results,
    check,
    loss_and_gradients,
    loss_options,
    make_batch,
    on_routes,
    planned,
    run_flce,
    run_reference,
)

import flce
from flce.bench.measure import GpuMeter
from flce.bench.operations.linear_cross_entropy import make_inputs
from flce.bench.workloads import Workload, loss_step

pytestmark = pytest.mark.gpu

large = pytest.mark.usefixtures("_most_of_the_memory")


def reference_in_slices(batch, dtype):
    """Return the summed loss and its gradients, never holding more than 2^28 logits."""
    step, loss, grad_inputs, grad_head = max(1, 2**28 // len(batch.head)), 0, [], None
    for rows, labels in zip(batch.input.split(step), batch.target.split(step), strict=True):
        results = run_reference(Batch(rows, batch.head, labels), dtype, reduction="sum")
        loss += results[0]
        grad_inputs.append(results[1])
        grad_head = results[2] if grad_head is None else grad_head.add_(results[2])
    return loss, torch.cat(grad_inputs), grad_head


@large
@on_routes(FUSED, CUBLAS_BF16, FUSED_HALF, CUBLAS_HALF)
@pytest.mark.parametrize(
    ("tokens", "hidden", "vocab", "options"),
    [
        (42731, 64, 50257, {"chunk_size": 42731}),  # over 2^31 logits in one chunk
        (70000, 64, 1000, {"chunk_size": 70000}),
        (163840, 256, 32000, {}),
        (5000, 4096, 128256, {}),
        (6001, 2560, 128256, {}),  # in uneven chunks of whole waves
        (9000, 768, 50257, {"recompute": True}),
    ],
)
def test_real_sizes(route, tokens, hidden, vocab, options):
    batch = make_batch(route.dtype, tokens, hidden, vocab, ignored=0.0 if options else 0.1)
    ours, again = (run_flce(batch, route.backend, reduction="sum", **options) for _ in range(2))
    assert all(map(torch.equal, ours, again))
    for actual, expected in zip(ours, reference_in_slices(batch, torch.float64), strict=True):
        assert_near(actual, expected, GRADIENT_BOUND[route.dtype])


@large
@on_routes(FUSED, CUBLAS_BF16)
@pytest.mark.parametrize("recompute", [False, True])
def test_a_head_of_over_two_billion_weights(route, recompute):
    """Only the last classes are unmasked, so a small reference speaks for the far end of W."""
    vocab, hidden, kept = 262144 + 512, 8192, 1000
    small = make_batch(route.dtype, 64, hidden, kept, bias=True, ignored=0)
    head, bias = small.head.new_zeros(vocab, hidden), small.bias.new_full((vocab,), -torch.inf)
    head[-kept:], bias[-kept:] = small.head, small.bias
    batch = Batch(small.input, head, small.target + vocab - kept, bias)
    upstream = torch.tensor(2.5, device="cuda")
    loss, grad_input, grad_head, grad_bias = run_flce(
        batch, route.backend, upstream, recompute=recompute
    )
    assert not grad_head[:-kept].any()
    assert_results([loss, grad_input, grad_head[-kept:], grad_bias[-kept:]], small, route, upstream)


@large
@on_routes(FUSED_HALF, CUBLAS_HALF)
def test_float16_with_a_grad_scaler_is_as_accurate_as_eager(route):
    batch = make_batch(route.dtype, 8192, 64, 128256, ignored=0)
    input, head, _ = batch.leaves(torch.float32)
    with torch.autocast("cuda", torch.float16):
        loss = flce.linear_cross_entropy(input, head, batch.target)
    torch.amp.GradScaler(init_scale=65536).scale(loss).backward()
    exact = reference_in_slices(batch, torch.float64)
    eager = run_reference(batch, torch.float16, torch.tensor(65536.0, device="cuda"))
    for ours, expected, theirs in zip((input.grad, head.grad), exact[1:], eager[1:], strict=True):
        assert_near(ours, expected * 65536 / 8192, 0.0, theirs)


@on_routes(*FAST_ROUTES, FUSED_HALF, CUBLAS_HALF)
@pytest.mark.parametrize("names", [[], ["bias", "weight", "label_smoothing"], ["none"]], ids=str)
def test_a_cuda_graph_replays_with_other_labels(route, names):
    """Capture also fails on any host sync."""
    batch = make_batch(route.dtype, 300, bias="bias" in names)
    options = loss_options(names, batch.target, 300)
    upstream = options.pop("upstream", None)

    def step():
        input, head, bias = leaves = batch.leaves()
        loss = flce.linear_cross_entropy(
            input, head, batch.target, linear_bias=bias, chunk_size=128, backend=route.backend,
            **options,
        )  # fmt: skip
        return loss_and_gradients(loss, leaves, upstream)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()
    for ignored in (0.0, 0.9, 0.5):
        batch.target.copy_(make_batch(route.dtype, 300, ignored=ignored).target)
        graph.replay()
        assert_results(results, batch, route, upstream, **options)


def test_runs_on_a_side_stream(route):
    batch = make_batch(route.dtype)
    expected = run_flce(batch, route.backend)
    source, batch.input = batch.input, torch.zeros_like(batch.input)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on any other stream would read the zeros
        batch.input.copy_(source)
        results = run_flce(batch, route.backend)
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device(route):
    with torch.cuda.device(1):
        batch = make_batch(route.dtype)
    check(batch, route)


@on_routes(FUSED)
def test_auto_takes_the_fused_backend(route):
    assert planned(make_batch(route.dtype), "auto").route == "fused"


@pytest.mark.parametrize(
    ("backend", "dtype", "label"),
    [("triton", "bfloat16", 300), ("triton", "float32", -1), ("torch", "float32", 300)],
)
def test_a_bad_label_is_a_device_assert(backend, dtype, label):
    program = f"""
import torch, flce
input, head = (torch.randn(n, 48, device="cuda", dtype=torch.{dtype}) for n in (2, 300))
target = torch.tensor([0, {label}], device="cuda")
print(flce.linear_cross_entropy(input, head, target, backend="{backend}").item())
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode != 0
    assert "a target is neither a class nor ignore_index" in run.stderr


@on_routes(FUSED)
@pytest.mark.parametrize("recompute", [False, True])
def test_torch_compile_copies_no_gradient(route, recompute):
    torch._dynamo.reset()
    inputs = make_inputs(Workload(512, 1024, 32000), torch.device("cuda"))
    function = functools.partial(flce.linear_cross_entropy, recompute=recompute)
    peaks = []
    for variant in (function, torch.compile(function, fullgraph=True)):
        step = loss_step(variant, inputs, "full")
        step()
        peaks.append(GpuMeter().peak_bytes(step))
    assert peaks[1] - peaks[0] < inputs[0].nbytes / 2
