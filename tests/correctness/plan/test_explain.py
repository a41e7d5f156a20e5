"""`flce.explain` returns the plan that the call runs, and its figures are true."""

import functools
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from budgets import H100, explained_on, meta_call, program_of
from harness import (
    DEVICE,
    FUSED,
    LAYOUTS,
    LOSS_OPTIONS,
    compatible,
    loss_and_gradients,
    loss_options,
    make_batch,
    on_routes,
    planned,
    run_flce,
)
from scores import with_k_targets
from torch.utils._python_dispatch import TorchDispatchMode

import flce
from flce.bench.measure import MIB, GpuMeter, Step
from flce.plan import ranges
from flce.plan.planner import CACHED_PLANS
from flce.problem import Device
from flce.runtime.workspace import buffers_of


def forward_on(device, *sizes, **options):
    return explained_on(device, *sizes, **options).passes[0]


@pytest.mark.parametrize(
    ("device", "changes", "route", "reason"),
    [
        (H100, {}, "fused", "Hopper"),
        (H100, {"dtype": torch.float16}, "fused", "16-bit"),
        (H100, {"dtype": torch.float32}, "cublas", "need bfloat16 or float16"),
        (H100, {"dtype": torch.float64}, "torch", "no float64"),
        (H100, {"softcap": 30.0, "label_smoothing": 0.1}, "cublas", "softcap"),
        (H100, {"backend": "cublas"}, "cublas", "asked for"),
        (H100, {"backend": "compile"}, "compile", "asked for"),
        (H100._replace(architecture="sm_80"), {}, "cublas", "need a Hopper GPU, not sm_80"),
        (H100._replace(architecture="gfx942"), {}, "cublas", "not gfx942"),
        (H100._replace(architecture="sm_95"), {}, "cublas", "sm_95, is unknown"),
        (H100._replace(has_triton=False), {}, "torch", "not installed"),
        (Device("cpu", has_triton=True), {}, "torch", "on the cpu"),
    ],
)
def test_the_backend_and_its_reason(device, changes, route, reason):
    step = forward_on(device, **changes)
    assert step.backend.name == route
    assert reason in step.backend.reason


@pytest.mark.parametrize(
    ("architecture", "max_counted", "words"),
    [
        ("sm_80", None, 'ignored tokens too, so max_counted="count" pays'),
        ("sm_80", "count", "waits once for the count"),
        ("sm_80", 9000, "at most max_counted tokens"),
        ("sm_90", "count", "nothing waits"),
    ],
)
def test_the_reason_says_what_ignored_tokens_cost(architecture, max_counted, words):
    device = H100._replace(architecture=architecture)
    assert words in explained_on(device, max_counted=max_counted).reason


@pytest.mark.parametrize("backend", ["triton", "cublas"])
def test_triton_refuses_cpu_tensors_outside_the_interpreter(backend):
    with pytest.raises(ValueError, match=f"'{backend}' needs CUDA tensors, got cpu"):
        forward_on(Device("cpu", has_triton=True), backend=backend)


@on_routes(FUSED)
@pytest.mark.parametrize(
    ("trained", "options", "products"),
    [
        ("input head", {}, "logits_gemm dgrad wgrad"),
        ("input", {}, "logits_gemm dgrad"),
        ("head", {}, "logits_gemm wgrad"),
        ("input", {"reduction": "none"}, "logits_gemm dgrad"),
        ("input head", {"recompute": True}, "logits_gemm recompute_gemm dgrad wgrad"),
        ("input head", {"label_smoothing": 0.9}, "logits_gemm recompute_gemm dgrad wgrad"),
        ("", {}, "logits_gemm"),
    ],
)
def test_only_the_needed_gemms_run(route, trained, options, products):
    batch = make_batch(route.dtype)
    input, head = batch.input.requires_grad_("input" in trained), batch.head
    head.requires_grad_("head" in trained)
    plan = flce.explain(input, head, batch.target, backend=route.backend, **options)
    launches = [x for step in plan.passes for x in program_of(step, len(input)).launches]
    gemms = [x.kernel.fn.__name__[1:] for x in launches if "num_stages" in x.constants]
    assert gemms == products.split()
    assert plan.products == len(gemms)
    scratch = [(x.scratch.exps, step.workspace.saved) for step in plan.passes for x in step.phases]
    assert bool(buffers_of(scratch)) == bool(trained)


class NothingRuns(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator.overloadpacket.__name__ in ("detach", "promote_types")
        return operator(*args)


def test_it_explains_every_function_and_runs_nothing(route):
    batch = make_batch(route.dtype)
    (input, head, _), target = batch.leaves(), batch.target
    logits = input @ head.T
    explain = functools.partial(flce.explain, backend=route.backend)
    of_rows = functools.partial(flce.explain, backend=route.row_backend)
    with NothingRuns():
        plans = [
            explain(input, head, target, divisor=3),
            explain(input, head, target, of=flce.linear_logprobs, temperature=0.7),
            explain(input, head, input, head, target, of=flce.linear_jsd),
            of_rows(logits, target, of=flce.cross_entropy),
            of_rows(logits, target=target, of=flce.cross_entropy),
            of_rows(logits, logits, of=flce.jsd),
        ]
    assert [plan.products for plan in plans] == [3, 3, 4, 0, 0, 0]
    assert plans[0].route == route.name
    assert plans[0].peak_bytes - plans[0].scratch_bytes == input.nbytes + head.nbytes + 4
    assert [line.split()[0] for line in str(plans[0]).splitlines()] == [
        "route", "reason", "products", "scratch", "peak", "launches",
    ]  # fmt: skip


def test_it_checks_as_the_call_does():
    with pytest.raises(ValueError, match="softcap must be positive"):
        flce.explain(*meta_call(), softcap=-1.0)
    with pytest.raises(TypeError, match="temperature"):
        flce.explain(*meta_call(), temperature=2.0)
    with pytest.raises(ValueError, match=r"of must be one of flce\.linear_cross_entropy"):
        flce.explain(*meta_call(), of=print)


def test_the_call_runs_the_very_plan_and_the_cache_holds_no_tensor(route):
    run_flce(make_batch(route.dtype), route.backend)  # a first call also plans for other N
    batch = make_batch(route.dtype, tokens=71)
    (step,) = planned(batch, route.backend).passes
    misses = ranges._cached.cache_info().misses
    run_flce(batch, route.backend)
    assert ranges._cached.cache_info().misses == misses
    assert ranges._cached.cache_info().maxsize == CACHED_PLANS
    memory = weakref.ref(batch.head.untyped_storage())
    del batch
    gc.collect()
    assert memory() is None
    assert step.backend.name == route.name


def test_calls_of_one_plan_that_are_alive_together_share_nothing(route):
    batches = [make_batch(route.dtype) for _ in range(4)]
    expected = [run_flce(batch, route.backend) for batch in batches]

    def forward(batch):
        leaves = batch.leaves()[:2]
        return flce.linear_cross_entropy(*leaves, batch.target, backend=route.backend), leaves

    # Triton's interpreter keeps its state in globals.
    with ThreadPoolExecutor(4 if DEVICE == "cuda" or route.name == "torch" else 1) as pool:
        alive = list(pool.map(forward, batches * 5))
    for (loss, leaves), results in zip(alive, expected * 5, strict=True):
        assert all(map(torch.equal, loss_and_gradients(loss, leaves), results))


def random_call(seed, dtype, tokens, hidden, vocab):
    """Return a function of flce with arguments that reach every schedule and every copy."""
    choose = random.Random(seed)
    batch = make_batch(dtype, (2, tokens // 2), hidden, vocab, bias=choose.random() < 0.4)
    if choose.random() < 0.3:
        batch.input, batch.target = choose.choice(LAYOUTS[:4])(batch.input), batch.target.int()
    input, head, bias = batch.leaves()
    for leaf in (input, head, bias):
        if leaf is not None and choose.random() < 0.25:
            leaf.requires_grad_(False)
    options = {"linear_bias": bias, "chunk_size": choose.choice([None, tokens // 3, tokens // 10])}
    if seed % 3 == 2:
        options = {"linear_bias": bias, "max_scratch": choose.choice(["least", 2**25, 2**30])}
    if seed % 4 == 3:
        options["entropy"] = choose.random() < 0.5
        if seed % 8 == 7:
            options["temperature"] = torch.rand(2, 1, device=DEVICE) + 0.5
            batch = with_k_targets(batch, 2)
        return flce.linear_logprobs, (input, head, batch.target), options
    names = choose.sample([*LOSS_OPTIONS, "recompute"], 3)
    while not compatible(names) or {"softcap", "label_smoothing"} <= set(names):
        names.pop()
    options |= loss_options(names, batch.target, vocab)
    options.pop("upstream", None)
    options["return_stats"] = choose.random() < 0.3
    if "label_smoothing" in names and seed % 2:
        options["label_smoothing"] = 0.9
    return flce.linear_cross_entropy, (input, head, batch.target), options


def as_a_step(function, arguments, options):
    leaves = [x for x in (*arguments, *options.values()) if getattr(x, "requires_grad", False)]
    ones = {}

    def run():
        result = function(*arguments, **options)
        loss = result if isinstance(result, torch.Tensor) else result[0]
        if leaves:
            if not ones:
                ones["made in the warm-up"] = torch.ones_like(loss)
            torch.autograd.grad(loss, leaves, *ones.values())

    run()
    return Step(run)


def assert_peak(function, arguments, options):
    plan = flce.explain(*arguments, of=function, **options)
    with torch.autograd.set_multithreading_enabled(False):  # its thread frees a gradient late
        measured = GpuMeter().peak_bytes(as_a_step(function, arguments, options))
    assert abs(plan.peak_bytes - measured) <= min(0.02 * measured, 2 * MIB), (measured, plan)


@pytest.mark.gpu
@on_routes(FUSED)
@pytest.mark.parametrize("seed", range(24))
def test_peak_bytes_are_the_allocators(route, seed):
    function, arguments, options = random_call(seed, route.dtype, 3000, 512, 20001)
    assert_peak(function, arguments, {**options, "backend": "triton"})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("backend", ["cublas", "torch"])
def test_peak_bytes_between_pytorchs_gemms(backend, seed, dtype):
    function, arguments, options = random_call(seed, dtype, 3000, 512, 20001)
    assert_peak(function, arguments, {**options, "backend": backend})


@pytest.mark.gpu
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "name", ["autocast", "cross_entropy", "in place", "jsd", "linear_jsd", "mixed"]
)
def test_peak_bytes_of_the_other_calls(name, reduction):
    batch = make_batch(torch.float32 if name == "autocast" else torch.bfloat16, 3000, 512, 20001)
    input, head, _ = batch.leaves()
    logits = (batch.input @ batch.head.T).requires_grad_()
    heads = (input, head, batch.input, batch.head)
    function, arguments, options = {
        "autocast": (flce.linear_cross_entropy, (input, head), {}),
        "cross_entropy": (flce.cross_entropy, (logits,), {}),
        "in place": (flce.cross_entropy, (logits,), {"inplace_backward": True}),
        "jsd": (flce.jsd, (logits, logits.detach()), {}),
        "linear_jsd": (flce.linear_jsd, heads, {}),
        "mixed": (flce.linear_jsd, heads, {"cross_entropy_weight": 0.5}),
    }[name]
    with torch.autocast("cuda", torch.bfloat16, enabled=name == "autocast"):
        assert_peak(function, (*arguments, batch.target), {**options, "reduction": reduction})


def assert_launches_are_the_programs(plan, tokens):
    for step in plan.passes:
        around = len(step.memory.copies) + len(step.memory.rounded)
        assert step.launches(step.run_of(tokens)) == len(program_of(step, tokens).steps) + around


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_launches_on_the_cublas_backend_are_its_kernels_and_gemms(dtype, seed):
    function, arguments, options = random_call(seed, dtype, 3000, 64, 20001)
    plan = flce.explain(*arguments, of=function, backend="cublas", **options)
    assert_launches_are_the_programs(plan, 3000)


@on_routes(FUSED)
@pytest.mark.parametrize("seed", range(24))
def test_launches_are_the_programs_and_the_profilers(route, seed):
    sizes = (3000, 512, 20001) if DEVICE == "cuda" else (3000, 64, 20001)
    function, arguments, options = random_call(seed, route.dtype, *sizes)
    plan = flce.explain(*arguments, of=function, backend="triton", **options)
    assert_launches_are_the_programs(plan, 3000)
    if DEVICE == "cuda":
        step = as_a_step(function, arguments, options)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            step()
            torch.cuda.synchronize()
        on_gpu = [
            x.name for x in profile.events() if x.device_type == torch.autograd.DeviceType.CUDA
        ]
        assert plan.launches == len(on_gpu), on_gpu
