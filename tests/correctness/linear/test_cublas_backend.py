"""Float32 logits in pieces, and the devices and settings under which PyTorch fails them."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from budgets import H100, explained_on, phases_of
from harness import (
    CUBLAS,
    CUBLAS_BF16,
    CUBLAS_HALF,
    GRADIENT_BOUND,
    PORTABLE_BF16,
    PORTABLE_HALF,
    assert_bare_bound,
    assert_results,
    check,
    loss_and_gradients,
    loss_options,
    make_batch,
    on_routes,
    planned,
    poisoned_memory,
    run_flce,
    transposed,
)
from scores import check_objective, with_k_targets

import flce
from flce import _compat, problem
from flce.backends import matmul
from flce.problem import GPU_MODELS, Device


@pytest.mark.quick_cases(2)
@pytest.mark.sanitizer
@on_routes(CUBLAS_BF16, CUBLAS_HALF)
@pytest.mark.parametrize(
    "names", ["bias softcap", "label_smoothing weight", "label_smoothing softcap", "recompute bias"]
)
def test_logits_in_several_gemms(route, names):
    batch = make_batch(route.dtype, 1024, 16, 4500, bias="bias" in names, ignored=0.8)
    options = loss_options(names.split(), batch.target, 4500)
    assert phases_of(planned(batch, route.backend, **options))[0].logits_width < 4500
    check(batch, route, max_counted="count", **options)


@pytest.mark.sanitizer
@on_routes(CUBLAS, CUBLAS_BF16)
def test_a_head_that_lies_class_after_class_is_read_in_place(route):
    batch = make_batch(route.dtype, hidden=50)
    batch.head = transposed(batch.head)
    assert "linear_weight" not in planned(batch, route.backend).passes[0].memory.copies
    check(batch, route)
    check_objective(with_k_targets(batch, 3), route)


@pytest.mark.parametrize("architecture", GPU_MODELS)
def test_only_old_gpus_plan_to_widen_bfloat16(architecture):
    device = H100._replace(architecture=architecture)
    for dtype in (torch.bfloat16, torch.float16):
        plan = explained_on(device, 4096, 2048, 32000, dtype=dtype, backend="cublas")
        widens = architecture in ("sm_70", "sm_75") and dtype == torch.bfloat16
        assert (plan.passes[0].phases[0].temporary_bytes > 0) == widens


@on_routes(CUBLAS_BF16, PORTABLE_BF16)
def test_bfloat16_on_an_old_gpu_asks_for_no_float32_result(route):
    old = Device("cuda", has_triton=True, architecture="sm_75")
    with (
        poisoned_memory(),  # it imports Dynamo, which must see the real addmm
        mock.patch.object(matmul, "describe", return_value=old),
        mock.patch.object(torch, "addmm", side_effect=RuntimeError("needs capability 8.0")),
    ):
        check(make_batch(route.dtype, vocab=5000), route)


@pytest.mark.parametrize(
    ("hip", "override", "expected"),
    [(None, "", "sm_120"), (None, "sm80", "sm_80"), ("7.0", "", "gfx942")],
)
def test_a_gpus_architecture(monkeypatch, hip, override, expected):
    properties = mock.Mock(major=12, minor=0, gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", override)
    assert problem.describe.__wrapped__(torch.device("cuda"), "auto").architecture == expected


def test_calls_in_any_mode_may_follow_one_another(route):
    batch = make_batch(route.dtype)
    losses = []
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad) * 2:
        with mode():
            operands = (batch.input, batch.head, batch.target)
            losses.append(float(flce.linear_cross_entropy(*operands, backend=route.backend)))
    assert len(set(losses)) == 1


@pytest.fixture
def _float16_accumulation():
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    yield
    torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.gpu
@on_routes(CUBLAS_HALF, PORTABLE_HALF)
def test_float16_accumulation_is_left_to_the_rest_of_the_model(route, request):
    batch = make_batch(route.dtype, 3000, 512, 2000)

    def step(_):
        leaves = batch.leaves()
        loss = flce.linear_cross_entropy(*leaves[:2], batch.target, backend=route.backend)
        return loss_and_gradients(loss, leaves)

    expected = step(0)
    request.getfixturevalue("_float16_accumulation")
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(step, range(12)):
            assert all(map(torch.equal, results, expected))
    assert torch.backends.cuda.matmul.allow_fp16_accumulation
    assert_results(expected, batch, route)


REDUCTIONS = {
    torch.float16: "allow_fp16_reduced_precision_reduction",
    torch.bfloat16: "allow_bf16_reduced_precision_reduction",
}


def product_on_a_gpu(monkeypatch, dtype, result, body):
    """Return a product as a GPU would be asked for it, with `body` in the place of cuBLAS."""
    monkeypatch.setattr(matmul, "describe", lambda *_: H100)
    monkeypatch.setattr(matmul, "_plain", lambda *_: body())
    operand, out = mock.Mock(dtype=dtype, is_cuda=True, shape=(8, 8)), torch.empty(8, 8).to(result)
    multiply = matmul.function_for(operand, out)
    return lambda: multiply(operand, operand, out, False)


@pytest.mark.parametrize("setting", [(True, True), (False, True), (False, False)], ids=str)
@pytest.mark.parametrize("dtype", REDUCTIONS, ids=str)
def test_a_narrow_result_is_reduced_in_float32_and_the_setting_survives(
    monkeypatch, request, dtype, setting
):
    flags, name, seen = torch.backends.cuda.matmul, REDUCTIONS[dtype], []

    def look():
        seen.append((getattr(flags, name), getattr(flags, f"{name}_split_k")))

    request.addfinalizer(lambda: setattr(flags, name, True))
    setattr(flags, name, setting)
    for result in (dtype, torch.float32):
        product_on_a_gpu(monkeypatch, dtype, result, look)()
    look()
    assert seen == [(False, setting[1]), setting, setting]


@pytest.mark.usefixtures("_float16_accumulation")
def test_the_settings_are_off_until_the_last_threads_gemm_ends(monkeypatch):
    settings, libraries, seen = torch.backends.cuda, ["ck"], []

    def preferred(library=None):
        libraries.extend([library] if library else [])
        return _compat.CK_BLAS if libraries[-1] == "ck" else None

    def look():
        flags = (settings.matmul.allow_fp16_accumulation, libraries[-1] == "ck")
        seen.append((*flags, settings.matmul.allow_fp16_reduced_precision_reduction))

    def body():
        if threading.current_thread() is not caller:
            raise MemoryError
        with ThreadPoolExecutor(1) as pool, pytest.raises(MemoryError):
            pool.submit(product).result()
        look()

    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(settings, "preferred_blas_library", preferred)
    caller = threading.current_thread()
    product = product_on_a_gpu(monkeypatch, torch.float16, torch.float16, body)
    product()
    look()
    assert (seen, libraries) == ([(False,) * 3, (True,) * 3], ["ck", "cublas", "ck"])


@pytest.mark.gpu
@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("shape", [(32768, 64, 64), (16384, 256, 128), (4096, 128, 16)], ids=str)
@pytest.mark.parametrize("dtype", REDUCTIONS, ids=str)
def test_split_k_rounds_no_partial_sum(dtype, shape, add):
    """Few tiles and a long sum make cuBLAS split it. Its halves cancel, exactly only in float32."""
    tokens, classes, hidden = shape
    exps = torch.randint(2, (tokens, classes), device="cuda").to(dtype)
    rows = torch.randint(8, (tokens, hidden), device="cuda").to(dtype)
    half = tokens // 2 - 8  # the last 16 tokens make the result
    shuffled = torch.randperm(half, device="cuda")
    exps[half : 2 * half], rows[half : 2 * half] = exps[shuffled], -rows[shuffled]
    for by_class in (exps.T, exps.T.contiguous()):
        out = torch.ones(classes, hidden, dtype=dtype, device="cuda")
        matmul.run(matmul.wgrad(by_class.T, rows, out, add, widens=False))
        assert torch.equal(out.double(), by_class.double() @ rows.double() + int(add))
    assert getattr(torch.backends.cuda.matmul, REDUCTIONS[dtype])


@pytest.mark.gpu
@on_routes(CUBLAS_BF16, CUBLAS_HALF, PORTABLE_BF16, PORTABLE_HALF)
def test_long_chunks_on_a_small_head_keep_the_bound(route):
    batch, options = make_batch(route.dtype, 65536, 64, 256), {"reduction": "sum"}
    results = run_flce(batch, route.backend, chunk_size=32768, **options)
    assert_bare_bound(results, batch, GRADIENT_BOUND[route.dtype], **options)
