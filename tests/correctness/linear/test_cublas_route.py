"""Float32 logits in pieces, and the devices and settings under which PyTorch refuses them."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from budgets import H100, explained_on, stages_of
from harness import (
    CUBLAS,
    CUBLAS_BF16,
    CUBLAS_HALF,
    PORTABLE_BF16,
    PORTABLE_HALF,
    assert_results,
    check,
    loss_and_gradients,
    loss_options,
    make_batch,
    on_routes,
    planned,
    transposed,
)
from scores import check_objective, with_k_targets

import flce
from flce import _compat
from flce.linear.engines import matmul
from flce.plan import devices
from flce.plan.devices import GPU_MODELS, Device


@pytest.mark.sanitizer
@on_routes(CUBLAS_BF16, CUBLAS_HALF)
@pytest.mark.parametrize(
    "names", ["bias softcap", "label_smoothing weight", "label_smoothing softcap", "recompute bias"]
)
def test_logits_in_several_pieces(route, names):
    batch = make_batch(route.dtype, 1024, 16, 4500, bias="bias" in names, ignored=0.8)
    options = loss_options(names.split(), batch.target, 4500)
    assert stages_of(planned(batch, route.backend, **options))[0].piece < 4500
    check(batch, route, max_counted="count", **options)


@pytest.mark.sanitizer
@on_routes(CUBLAS, CUBLAS_BF16)
def test_a_head_that_lies_class_after_class_is_read_in_place(route):
    batch = make_batch(route.dtype, hidden=50)
    batch.head = transposed(batch.head)
    assert "linear_weight" not in planned(batch, route.backend).passes[0].copies
    check(batch, route)
    check_objective(with_k_targets(batch, 3), route)


@pytest.mark.parametrize("architecture", GPU_MODELS)
def test_only_old_gpus_plan_to_widen_bfloat16(architecture):
    device = H100._replace(architecture=architecture)
    for dtype in (torch.bfloat16, torch.float16):
        plan = explained_on(device, 4096, 2048, 32000, dtype=dtype, backend="cublas")
        widens = architecture in ("sm_70", "sm_75") and dtype == torch.bfloat16
        assert (plan.passes[0].stages[0].temporary_bytes > 0) == widens


@on_routes(CUBLAS_BF16, PORTABLE_BF16)
def test_bfloat16_on_an_old_gpu_asks_for_no_float32_result(route):
    old = Device("cuda", has_triton=True, architecture="sm_75")
    with (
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
    assert devices.describe.__wrapped__(torch.device("cuda"), "auto").architecture == expected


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


@pytest.mark.usefixtures("_float16_accumulation")
def test_both_settings_are_off_until_the_last_product_ends(monkeypatch):
    libraries = [_compat.CK_BLAS]

    def preferred(library=None):
        libraries.extend([library] if library else [])
        return libraries[-1]

    settings = torch.backends.cuda
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(settings, "preferred_blas_library", preferred)
    with matmul._SUSPENSION:
        with pytest.raises(MemoryError), matmul._SUSPENSION:
            raise MemoryError
        assert (settings.matmul.allow_fp16_accumulation, libraries[-1]) == (False, "cublas")
    assert (settings.matmul.allow_fp16_accumulation, libraries[1:]) == (True, ["cublas", "ck"])
